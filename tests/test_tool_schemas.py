"""Tools as people write them: with Pydantic's schemas, in other APIs' forms, and with the usual mistakes."""

import enum
import json
import warnings
from typing import Literal

import jsonschema
import pydantic
import pytest
from call_templates import DIALECTS, QWEN_TAGS, template_of
from test_tools import HI, assets_of, request_of, run, shown

from litcache import LitCacheError
from litcache.generate.argument_grammar import closed
from litcache.text.calls.flattening import SchemaFlattener
from litcache.text.calls.tools import read_toolbox
from litcache.text.parts import ToolCall

# Like those of gpt-oss and Gemma 4, it shows only the keywords that it knows, and joins an enum's default as text.
PICKY_TEMPLATE = """\
{% macro show(s) %}{{ s.type }}{{ '?' if s.nullable }}{{ s.enum }}\
{{ '=' + s.default if s.enum and s.default is defined }}\
{% if 'items' in s %}<{{ show(s['items']) }}>{% endif %}\
{% for key, each in (s.properties or {}).items() %}({{ key }}:{{ show(each) }}){% endfor %}{% endmacro %}\
{% for t in tools or [] %}{{ t.function.name }} {{ show(t.function.parameters) }}{% endfor %}\
|{{ messages[0].content }}"""
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


class Unit(str, enum.Enum):
    CELSIUS = "celsius"


class Place(pydantic.BaseModel):
    city: str


class Weather(pydantic.BaseModel):
    places: list[Place]
    unit: Unit | None = None
    days: Literal[1, 7] = 1
    notes: dict[str, int] = {}


class Tree(pydantic.BaseModel):
    children: list["Tree"]


def tool_of(model):
    return {"name": "f", "parameters": model.model_json_schema()}


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (Weather, "(places:array<object(city:string)>)(unit:string?['celsius']=null)(days:integer[1, 7]=1)"),
        (Tree, "f object(children:array<object>)|"),
    ],
)
def test_a_template_that_follows_no_reference_shows_nested_models(tmp_path, model, expected):
    assert expected in shown(assets_of(tmp_path, PICKY_TEMPLATE), tools=[tool_of(model)], prompt="Hi")


def test_a_template_that_shows_references_gets_the_schema_as_it_is(tmp_path):
    assets = assets_of(tmp_path, "{{ tools | tojson }}{{ messages[0].content }}")
    assert json.dumps(Weather.model_json_schema()) in shown(assets, "Hi", tools=[tool_of(Weather)])


def test_references_that_multiply_are_spelled_out_only_so_far():
    levels = {str(i): {"properties": {key: {"$ref": f"#/$defs/{i + 1}"} for key in "abcdefghij"}} for i in range(40)}
    flat = SchemaFlattener().tool({"function": {"parameters": {"$ref": "#/$defs/0", "$defs": levels}}})
    assert len(json.dumps(flat)) < 2**21


def test_an_enforced_call_invents_no_field_of_a_nested_model():
    validator = jsonschema.Draft202012Validator(closed(Weather.model_json_schema()))
    assert validator.is_valid({"places": [{"city": "Lima"}], "notes": {"any key": 1}})
    assert not validator.is_valid({"places": [{"city": "Lima", "title": "City"}]})


@pytest.mark.parametrize(
    "composed",
    [
        {"allOf": [{"$ref": "#/$defs/city"}, {"properties": {"zip": {}}, "required": ["zip"]}]},
        {"$ref": "#/$defs/city", "required": ["zip"]},
        {"anyOf": [CITY], "properties": {"zip": {}}},
    ],
)
def test_an_object_of_several_parts_keeps_the_fields_of_all(composed):
    parameters = {"properties": {"at": composed}, "$defs": {"city": CITY}}
    jsonschema.validate({"at": {"city": "Lima", "zip": 1}}, closed(parameters))


@pytest.mark.parametrize("keyword", ["allOf", "required", "properties"])
@pytest.mark.parametrize("value", [5, [{}]])
def test_a_wrong_definition_that_nothing_refers_to_does_no_harm(keyword, value):
    assert closed(CITY | {"$defs": {"unused": CITY | {keyword: value}}})["additionalProperties"] is False


@pytest.mark.parametrize("name", ["input_schema", "inputSchema"])
def test_the_schema_may_have_anthropics_name_or_mcps(name):
    assert read_toolbox([{"name": "f", name: CITY}], "required").functions == {"f": CITY}


@pytest.mark.parametrize(
    "tool",
    [
        {"name": "f", "params": CITY},
        {"name": "f", "properties": CITY["properties"]},
        {"name": "f", "parameters": CITY["properties"]},
        {"type": "function", "function": {"name": "f"}, "parameters": CITY},
    ],
)
def test_a_schema_in_the_wrong_place_is_not_taken_for_no_arguments(tool):
    with pytest.raises(LitCacheError, match=r'Tool 1 .* Write "parameters"'):
        read_toolbox([tool], "required")
    with pytest.warns(UserWarning, match=r'Tool 1 .* Write "parameters"'):
        read_toolbox([tool], "auto")


@pytest.mark.parametrize("word", ["dict", "OBJECT"])
def test_another_word_for_an_object_is_shown_but_not_enforced(tmp_path, word):
    assets = assets_of(tmp_path, template_of(DIALECTS["Qwen XML"]), QWEN_TAGS)
    tools = [{"name": "f", "parameters": {"type": word, "properties": {"size": {"type": "float"}}}}]
    call = "<tool_call>\n<function=f>\n<parameter=size>\n1.5\n</parameter>\n</function>\n</tool_call>"
    request = request_of(assets, tools=tools, max_new_tokens=len(assets.tokenizer.encode(call, False)))
    assert run(request, assets.tokenizer, 0, call).tool_calls == [ToolCall("f", {"size": 1.5})]
    with pytest.raises(LitCacheError, match="cannot be followed"):
        request_of(assets, tools=tools, tool_choice="required")


@pytest.mark.parametrize("parameters", ["none", ["city"], 3])
def test_parameters_that_are_no_schema_reach_a_template_that_needs_descriptions(tmp_path, parameters):
    function = "{{ f.name + f.description }}{{ f.parameters }}"
    assets = assets_of(tmp_path, "{% for f in tools | map(attribute='function') %}" + function + "{% endfor %}")
    with pytest.warns(UserWarning, match="schema of an object"):
        assert shown(assets, "Hi", tools=[{"name": "f", "parameters": parameters}]) == f"f{parameters}"


def test_the_schema_of_a_result_is_not_misplaced():
    assert read_toolbox([{"name": "f", "outputSchema": CITY}], "required").functions == {"f": {}}


def test_objects_in_place_of_dicts_get_a_remedy(tmp_path):
    assets = assets_of(tmp_path, PICKY_TEMPLATE)
    with pytest.raises(LitCacheError, match="model_json_schema"):
        request_of(assets, tools=[Weather])
    with pytest.raises(LitCacheError, match="Message 2 must be a dict, not ToolCall"):
        request_of(assets, [HI, ToolCall("f", {})])


def test_no_effort_warns_only_where_the_template_has_thinking(tmp_path):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        request_of(assets_of(tmp_path / "plain", "{{ messages[0].content }}"), reasoning_effort="none")
    with pytest.warns(UserWarning, match="no setting for reasoning_effort"):
        request_of(assets_of(tmp_path / "thinks", "{{ messages[0].content }}<think>"), reasoning_effort="none")
