"""Tools through `LLM.complete`: what is enforced, what the template is given, and what is refused."""

import itertools
import json
import random
import warnings

import jsonschema
import numpy as np
import pytest
import tiny
import torch
from call_templates import DIALECTS, QWEN_TAGS, template_of, tool, write_tokenizer

from litcache import LitCacheError
from litcache.cli import main
from litcache.cli.chat import Chat
from litcache.generate.job import Job
from litcache.generate.options import GenerationOptions
from litcache.text.assets import TextAssets
from litcache.text.calls.formats import CALL_FORMATS
from litcache.text.calls.writing import write_calls
from litcache.text.parts import ToolCall, join_parts

HI = {"role": "user", "content": "Hi"}
SMALL = {"type": "integer", "minimum": 3, "maximum": 70}
POINT = {
    "type": "object",
    "properties": {"x": SMALL, "tag": {"type": "string"}},
    "required": ["x"],
    "additionalProperties": False,
}
TOOLS = [
    tool(
        "get",
        {
            "city": {"type": "string"},
            "zip": {"enum": ["94103", "None", "9410"]},
            "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
            "code": {"type": "string", "pattern": "^[0-9]{2}$"},
            "either": {"type": ["string", "boolean"], "maxLength": 3},
        },
        ["zip", "code"],
    ),
    tool(
        "get_more",
        {"at": {"$ref": "#/$defs/point"}, "path": {"type": "array", "items": POINT}, "n": SMALL},
        ["at"],
        **{"$defs": {"point": POINT}},
    ),
    {"name": "now"},
]
SCHEMAS = {
    "get": TOOLS[0]["function"]["parameters"],
    "get_more": TOOLS[1]["function"]["parameters"],
    "now": {"maxProperties": 0},
}
STRICT = [{"name": "get", "parameters": SCHEMAS["get"], "strict": True}]
ANSWER = {
    "type": "object",
    "properties": {"name": {"const": "<tool_call>"}},
    "required": ["name"],
    "additionalProperties": False,
}
ROUNDS = 20


def assets_of(folder, template, tags="", **options):
    return TextAssets.read(None, write_tokenizer(folder, template, tags, **options), None)


def request_of(assets, prompt="Hi", length=4000, **options):
    options = GenerationOptions(**{"max_new_tokens": 1500} | options)
    return next(iter(Job(prompt, options, lambda _: assets, 320, length)))


def shown(assets, prompt, **options):
    return assets.tokenizer.decode(request_of(assets, prompt, **options).tokens, skip_special_tokens=False)


def run(request, tokenizer, seed, wish=""):
    """Random logits, with a liking for tags and punctuation so that it ends. It first says the `wish`, where it may."""
    draw = np.random.default_rng(seed)
    wished = tokenizer.encode(wish, False)
    liked = [*tokenizer.encode('"]})', False), *tokenizer.added_tokens]
    endings = [
        tokenizer.encode(tag, False) for tag in ("</parameter>", "</param>", "</arg_value>", '<|"|>', "</think>")
    ]
    endings += [tokenizer.encode(tag, False) for tag in ("[/THINK]", "<channel|>", "<|end|><|start|>assistant")]
    while not request.done:
        logits = draw.gumbel(size=320).astype(np.float32)
        logits[liked] += 2
        if not wished and draw.random() < 0.3:
            wished = list(endings[draw.integers(len(endings))])
        if wished:
            logits[wished[0]] += 50
        token = request.sampler.choose(logits, request.tokens)
        wished = wished[1:] if wished[:1] == [token] else []
        request.add(token, None)
    return join_parts(request.parts)


def validate(calls):
    for call in calls:
        jsonschema.validate(call.arguments, SCHEMAS[call.name])


@pytest.mark.parametrize("tags", ["special", "added", "text"])
@pytest.mark.parametrize("name", DIALECTS)
def test_noise_makes_valid_calls_in_every_format(tmp_path, name, tags):
    dialect = DIALECTS[name]
    assets = assets_of(
        tmp_path, template_of(dialect), "" if tags == "text" else dialect.tags, special=tags == "special"
    )
    tokenizer = assets.tokenizer
    for seed, choice in enumerate(["required", "get", "get_more"]):
        request = request_of(assets, tools=TOOLS, tool_choice=choice)
        content, _, calls = run(request, tokenizer, seed)
        assert request.finish_reason == "stop" and content == "" and calls
        assert choice == "required" or [call.name for call in calls] == [choice]
        validate(calls)

    # With strict, the model chooses whether to call. A call that it begins is kept to the schema.
    thought = dialect.thinking.format("Hm.")
    bad = write_calls(CALL_FORMATS[name], [{"name": "get", "arguments": {"zip": 5}}])
    _, reasoning, calls = run(request_of(assets, tools=STRICT, parallel_tool_calls=False), tokenizer, 0, thought + bad)
    assert reasoning == "Hm." and len(calls) == 1
    validate(calls)

    # What is right is not hindered, with a schema for the content or without.
    opening = "<|channel|>final<|message|>" if name == "Harmony" else ""
    for schema, answer in ((None, "Just {text}"), (ANSWER, '{"name": "<tool_call>"}')):
        request = request_of(assets, tools=STRICT, json_schema=schema)
        wish = tokenizer.encode(thought + opening) + [tokenizer.encode(character)[0] for character in answer]
        for token in [*wish, tokenizer.eos_id]:
            request.sampler.grammar.advance(token)
            request.add(token, None)
        assert join_parts(request.parts) == (answer, "Hm.", [])
        good = write_calls(CALL_FORMATS[name], [{"name": "get_more", "arguments": {"n": 5}}])
        tools = [tool("get_more", {"n": SMALL})["function"] | {"strict": True}]
        request = request_of(assets, tools=tools, json_schema=schema)
        assert run(request, tokenizer, 0, good + "<|im_end|>") == ("", "", [ToolCall("get_more", {"n": 5})])


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    template = template_of(DIALECTS["Hermes"]) + "{{ '<think>' if enable_thinking }}"
    return tiny.llm("hybrid", write_tokenizer(tmp_path_factory.mktemp("tools"), template, QWEN_TAGS, special=False))


def saying(llm, text, **options):
    """The reply of a model that says this."""
    ids = iter([*llm.tokenizer.encode(text), llm.tokenizer.eos_id])
    return llm.complete(logits_processor=lambda _, logits: logits.index_fill(0, torch.tensor(next(ids)), 99), **options)


def test_a_random_model_makes_valid_calls_after_its_thinking(llm):
    tools = [tool("f", {"n": SMALL, "ok": {"type": "boolean"}}, ["n"])]
    options = {"tools": tools, "tool_choice": "required", "temperature": 2, "seed": 0, "max_new_tokens": 900}
    replies = llm.complete("Hi", num_samples=6, reasoning_effort="high", **options)
    finished = [reply for reply in replies if reply.finish_reason == "stop"]
    assert len(finished) > 2 and all(reply.tool_calls and reply.reasoning and not reply.content for reply in finished)
    for reply in replies:
        for call in reply.tool_calls:
            jsonschema.validate(call.arguments, tools[0]["function"]["parameters"])


def test_a_reply_has_parts_and_goes_back_into_the_conversation(llm):
    text = '<think>Hm.</think>Wait.<tool_call>\n{"name": "now", "arguments": {"a": 1}}\n</tool_call>'
    reply = saying(llm, text, prompt=[HI], tools=TOOLS)
    assert (reply.text, reply.reasoning, reply.content) == (text, "Hm.", "Wait.")
    assert reply.tool_calls == [ToolCall("now", {"a": 1})]
    message = {
        "role": "assistant",
        "content": reply.content,
        "reasoning": reply.reasoning,
        "tool_calls": reply.tool_calls,
    }
    second = llm.complete([HI, message, {"role": "tool", "content": "noon"}], tools=TOOLS, max_new_tokens=1)
    assert second.cached_tokens >= reply.prompt_tokens + len(reply.token_ids) - 1
    for options in ({}, {"tools": TOOLS, "tool_choice": "none"}):
        assert saying(llm, text, prompt=[HI], **options).content == text.removeprefix("<think>Hm.</think>")


def test_a_schema_follows_thinking_only_when_that_is_asked_for(llm):
    options = {"prompt": "Hi", "json_schema": {"enum": ["<think>", 5]}}
    reply = saying(llm, "Hm.</think>5", reasoning_effort="low", **options)
    assert (reply.reasoning, reply.content) == ("Hm.", "5")
    reply = llm.complete(template_kwargs={"enable_thinking": True}, **options)
    assert reply.text == reply.content and json.loads(reply.text) in ("<think>", 5)


def test_tools_on_the_command_line(llm, tmp_path, capsys):
    llm.save(tmp_path / "model")
    (tmp_path / "tools.json").write_text(json.dumps(TOOLS))
    flags = ["--tools", str(tmp_path / "tools.json"), "--tool_choice", "now", "--reasoning_effort", "none", "--json"]
    assert main(["generate", str(tmp_path / "model"), "--prompt", "Hi", *flags]) == 0
    assert json.loads(capsys.readouterr().out)["tool_calls"] == [{"name": "now", "arguments": {}}]


@pytest.mark.parametrize("name", ["Hermes", "Qwen XML"])
def test_what_cannot_be_enforced_is_named_by_field(tmp_path, name):
    assets = assets_of(tmp_path, template_of(DIALECTS[name]), QWEN_TAGS)
    properties = {
        "tags": {"type": "array", "items": SMALL, "uniqueItems": True, "minItems": 2, "maxItems": 2},
        "word": {"type": "string", "pattern": "^(?!a)", "maxLength": 2},
        "id": {"type": "string", "format": "uuid4"},
        "pattern": {"type": "string", "format": "path"},
        "n": {"oneOf": [SMALL, {"type": "integer", "minimum": 5, "maximum": 80}]},
    }
    tools = [tool("f", properties, properties, additionalProperties=False)]
    named = r"\.tags: uniqueItems; \w+.word: pattern; \w+.pattern: format; \w+.n: that only one"
    with pytest.warns(UserWarning, match="f" + named):
        (call,) = run(request_of(assets, tools=tools, tool_choice="f"), assets.tokenizer, 0).tool_calls
    with pytest.warns(UserWarning, match="json_schema" + named):
        content = run(request_of(assets, json_schema=tools[0]["function"]["parameters"]), assets.tokenizer, 0).content
    for value in (call.arguments, json.loads(content)):
        assert len(value["tags"]) == 2 and len(value["word"]) <= 2 and value["id"][14] == "4" and 3 <= value["n"] <= 80


@pytest.mark.parametrize(
    ("tools", "message"),
    [
        ([{"name": "f", "parameters": {"type": "array"}}], "schema of an object"),
        ([{"name": "f"}] * 2, "same name"),
        ([{"name": "a b"}], "cannot call tool 1 by its name"),
        ([{"name": f"f{number}"} for number in range(513)], "is 512"),
    ],
)
def test_flawed_tools_are_refused_only_where_calls_are_enforced(tmp_path, tools, message):
    assets = assets_of(tmp_path, template_of(DIALECTS["Qwen XML"]))
    with pytest.warns(UserWarning, match=message):
        request_of(assets, tools=tools, max_new_tokens=1)
    with pytest.raises(LitCacheError, match=message):
        request_of(assets, tools=tools, tool_choice="required")


def test_parameters_that_may_be_null_are_enforced_as_an_object(tmp_path):
    assets = assets_of(tmp_path, template_of(DIALECTS["Qwen XML"]))
    parameters = {"type": ["object", "null"], "properties": {"a": {"const": 1}}, "required": ["a"]}
    request = request_of(assets, tools=[{"name": "f", "parameters": parameters}], tool_choice="f")
    assert run(request, assets.tokenizer, 0).tool_calls[0].arguments == {"a": 1}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tools": {"name": "f"}}, "must be a list"),
        ({"tools": [print]}, "not a Python function"),
        ({"tools": [{"type": "web_search"}]}, "Tool 1 must be a function"),
        ({"tool_choice": "required"}, "no tools"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "nwo"}}}, "Did you mean 'now'"),
        (
            {"tools": [tool("f", {"a": {"type": "colour"}})], "tool_choice": "f"},
            r"tool 'f' cannot be followed: [^|%]*$",
        ),
        ({"tools": TOOLS, "raw": True}, "tools needs a prompt"),
        ({"tools": TOOLS, "prompt": [5, 6]}, "tools needs a prompt"),
        ({"tools": TOOLS, "template_kwargs": {"tools": []}}, "twice"),
        ({"tools": STRICT, "ignore_eos": True}, "ignore_eos"),
        ({"reasoning_effort": "huge"}, "must be one of"),
        ({"continue_final_message": True}, "assistant's text"),
        ({"continue_final_message": True, "json_schema": ANSWER}, "has been begun"),
    ],
)
def test_refusals(tmp_path, options, message):
    with pytest.raises(LitCacheError, match=message):
        request_of(assets_of(tmp_path, template_of(DIALECTS["Qwen XML"])), **options)


def test_a_template_whose_calls_cannot_be_read_back_leaves_them_as_text(tmp_path):
    assets = assets_of(tmp_path, template_of(DIALECTS["Hermes"]).replace("tool_call>", "do>"))
    with pytest.warns(UserWarning, match="cannot parse, so they stay in the content"):
        assert "get_more" in shown(assets, "Hi", tools=TOOLS)
    for options in ({"tool_choice": "required"}, {"tools": STRICT}, {"json_schema": ANSWER}):
        with pytest.raises(LitCacheError, match="cannot parse, or enforce"):
            request_of(assets, **{"tools": TOOLS} | options)


CALLS = [{"id": f"call_{i}_of_the_client", "name": "now", "arguments": {"n": i}} for i in range(2)]
RESULTS = [{"role": "tool", "tool_call_id": CALLS[i]["id"], "content": f"result {i}"} for i in (1, 0)]
HISTORY = [HI, {"role": "assistant", "content": "", "tool_calls": CALLS}, *RESULTS]


@pytest.mark.parametrize("name", DIALECTS)
def test_no_call_or_result_of_the_history_is_lost(tmp_path, name):
    text = shown(assets_of(tmp_path, template_of(DIALECTS[name])), HISTORY, tools=TOOLS)
    assert text.count("now") == 3 and text.index("result 0") < text.index("result 1")  # they were sent the other way
    assert DIALECTS[name].several or text.index("result 0") < text.rindex("now") < text.index("result 1")


def test_a_template_with_no_place_for_tools_gets_them_as_text(tmp_path):
    only_turns = (
        "{% for m in messages %}{{ raise_exception('no') if m.role != loop.cycle('user', 'assistant') }}{% endfor %}"
    )
    assets = assets_of(tmp_path, only_turns + tiny.CHATML, "<|tool_call_start|> <|tool_call_end|>")
    turns = shown(assets, HISTORY, tools=[{"name": "now"}], sys_prompt="Be brief.").split("<|im_end|>\n")
    assert turns[0].startswith("<|im_start|>user\nBe brief.\n\n") and '{"name": "now"}' in turns[0]
    assert "<|tool_call_start|>[function_name(" in turns[0] and turns[0].endswith("\n\nHi")
    assert turns[1] == "<|im_start|>assistant\n<|tool_call_start|>[now(n=0), now(n=1)]<|tool_call_end|>"
    assert turns[2].startswith("<|im_start|>user\n<tool_response>\nresult 0") and "result 1" in turns[2]


def test_a_user_may_speak_after_a_result(tmp_path):
    rule = "{% for m in messages %}{{ raise_exception('no') if m.role == 'user' and not loop.first "
    rule += "and loop.previtem.role == 'tool' }}{% endfor %}"
    assets = assets_of(tmp_path, rule + template_of(DIALECTS["Ministral 3"]))
    assert "tool:result 1\n\nHi<|im_end|>" in shown(assets, [*HISTORY, HI])


def test_a_template_that_wants_tools_in_the_system_message(tmp_path):
    assets = assets_of(
        tmp_path, "{% for m in messages %}{{ m.content }}{{ '(' + m.tools + ')' if m.tools }}{% endfor %}"
    )
    assert shown(assets, "Hi", tools=[{"name": "now"}]) == '([{"name": "now"}])Hi'


def test_a_tool_that_quotes_a_special_token_stays_text(tmp_path):
    for number, template in enumerate([tiny.CHATML, "{{ tools | tojson }}" + tiny.CHATML]):
        assets = assets_of(tmp_path / str(number), template)
        assert 0 not in request_of(assets, tools=[{"name": "f", "description": "<s>"}]).tokens


@pytest.mark.parametrize("rule", ["{{ raise_exception('first') }}", "{% continue %}"])
def test_system_messages_that_the_template_has_no_place_for(tmp_path, rule):
    template = (
        "{% for m in messages %}{% if m.role == 'system' and not loop.first %}" + rule + "{% endif %}"
        "{{ m.role }}({{ m.content }}){% endfor %}"
    )
    roles = ["system", "developer", "user", "assistant", "system", "user"]
    messages = [{"role": role, "content": str(number)} for number, role in enumerate(roles)]
    assert shown(assets_of(tmp_path, template), messages) == "system(0\n\n1)user(2)assistant(3)user(4)user(5)"


@pytest.mark.parametrize(
    ("effort", "expected"),
    [("none", "low False"), ("medium", "medium True"), ("xhigh", "xhigh True"), ("max", "high True")],
)
def test_reasoning_effort_reaches_the_template(tmp_path, effort, expected):
    assets = assets_of(tmp_path, "{# 'xhigh' #}{{ reasoning_effort }} {{ enable_thinking }}")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert shown(assets, "Hi", reasoning_effort=effort) == expected
    with pytest.warns(UserWarning, match="no setting for reasoning_effort"):
        shown(assets_of(tmp_path, tiny.CHATML + "<think>"), "Hi", reasoning_effort=effort)


def test_a_last_message_is_continued(llm):
    def begun(text):
        return {"prompt": [HI, {"role": "assistant", "content": text}], "continue_final_message": True}

    assert shown(llm.session.assets, **begun("It is ")).endswith("Hi<|im_end|><|im_start|>assistant:It is ")
    assert saying(llm, " noon", **begun("<think>Hm.</think>It is")).content == " noon"
    reply = saying(llm, "well.</think>Noon", **begun("<think>Hm, "))
    assert (reply.reasoning, reply.content) == ("well.", "Noon")


def test_truncation_keeps_the_system_prompt_and_whole_turns(tmp_path):
    assets = assets_of(tmp_path, tiny.CHATML)
    draw = random.Random(0)
    messages = [{"role": "system", "content": "Be brief."}]
    drops = []
    for _ in range(60):
        messages.append({"role": "user", "content": "u" * draw.randint(1, 60)})
        request = request_of(assets, messages, length=1000, truncate=True, max_new_tokens=100)
        kept = [messages[0], *messages[1 + request.dropped_messages :]]
        assert request.tokens == request_of(assets, kept).tokens and kept[1]["role"] == "user"
        assert len(request.tokens) <= 900 and (request.dropped_messages > 0) == (
            len(request_of(assets, messages, 10**4).tokens) > 900
        )
        drops.append(request.dropped_messages)
        messages.append({"role": "assistant", "content": "a" * draw.randint(1, 60)})
    assert drops == sorted(drops) and 5 < len(set(drops)) < 20  # the beginning stays the same for several turns
    with pytest.raises(LitCacheError, match="leaves no room"):
        request_of(assets, [*messages, {"role": "user", "content": "u" * 999}], length=1000, truncate=True)


def test_chat_shows_thinking_and_truncates(tmp_path, capsys):
    dialect = DIALECTS["Harmony"]
    llm = tiny.llm("dense", write_tokenizer(tmp_path, template_of(dialect), dialect.tags), max_seq_length=200)
    script = llm.tokenizer.encode(dialect.thinking.format("Hm.") + "<|channel|>final<|message|>Yes<|im_end|>")
    ids = itertools.cycle(script)

    def say(_, logits):
        return logits.index_fill(0, torch.tensor(next(ids)), 99)

    chat = Chat(llm.session, GenerationOptions(sys_prompt="Be brief.", truncate=True, logits_processor=say))
    for number in range(5):
        chat.handle(f"Question {number}")
    printed = capsys.readouterr()
    assert printed.out == "<think>Hm.</think>\n\nYes\n" * 5 and "oldest messages are forgotten" in printed.err
    assert chat._messages[0]["content"] == "Be brief." and len(chat._messages) < 11
    assert chat._messages[-1] == {"role": "assistant", "content": "Yes", "reasoning_content": "Hm."}


def random_schema(draw, depth):
    def inner():
        return random_schema(draw, depth - 1)

    leaves = [SMALL, {"type": "string"}, {"type": ["null"]}, {"const": "7"}, {"enum": ["a", None]}, {"enum": ["1", 1]}]
    leaves += [{"type": "boolean"}, {"type": ["string", "null"]}, {"type": "string", "minLength": 2, "maxLength": 3}]
    leaves += [
        {"$ref": "#/$defs/word"},
        {"$ref": "#/$defs/word", "enum": ["x", "z"]},
        {"type": "string", "format": "date"},
    ]
    if depth == 0 or draw.random() < 0.4:
        return draw.choice(leaves)
    return draw.choice(
        [{"anyOf": [inner(), inner()]}, {"type": "array", "items": inner()}, random_object(draw, depth - 1)]
    )


def random_object(draw, depth):
    properties = {key: random_schema(draw, depth) for key in draw.sample(["a", "ab", "B", "x-y", "two words"], 3)}
    others = draw.choice([False, False, SMALL])
    return {
        "type": "object",
        "properties": properties,
        "required": draw.sample([*properties], 2),
        "additionalProperties": others,
    }


@pytest.mark.parametrize("name", ["Hermes", "Qwen XML", "GLM", "Gemma 4", "LFM2", "Llama 3"])
def test_calls_are_valid_for_random_schemas(tmp_path, name):
    assets = assets_of(tmp_path, template_of(DIALECTS[name]), DIALECTS[name].tags)
    draw = random.Random(name)
    finished = 0
    for seed in range(ROUNDS):
        definitions = {"word": {"enum": ["x", "y"]}, "all": random_object(draw, 2)}
        schema = draw.choice([definitions["all"], {"$ref": "#/$defs/all"}]) | {"$defs": definitions}
        request = request_of(assets, tools=[{"name": "f", "parameters": schema}], tool_choice="f")
        content, _, calls = run(request, assets.tokenizer, seed)
        if request.finish_reason == "stop":
            finished += 1
            assert content == "" and len(calls) == 1
            jsonschema.validate(calls[0].arguments, schema)
    assert finished > ROUNDS // 2
