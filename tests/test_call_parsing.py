"""Thinking and tool calls are read back from token ids, in every format, however the text is cut."""

import json
import random

import pytest
import tiny
from call_templates import DIALECTS, QUOTED, QWEN_TAGS, Dialect, each, template_of, tool, write_tokenizer
from transformers.utils.chat_parsing import parse_response

from litcache.text.calls.cursor import MalformedCallError
from litcache.text.calls.detection import formats_of
from litcache.text.calls.formats import CALL_FORMATS
from litcache.text.calls.literals import parse_literal
from litcache.text.calls.parser import ReplyRules, Stage, new_parser
from litcache.text.calls.writing import write_calls
from litcache.text.parts import CallArguments, CallEnd, CallStart, ToolCall, join_parts
from litcache.text.prompts import encode_prompt
from litcache.text.reply_stream import ReplyStream
from litcache.text.tokenizer import Tokenizer

HI = {"role": "user", "content": "Hi"}
PROPERTIES = {
    "text": {"type": "string"},
    "zip": {"$ref": "#/$defs/zip"},
    "code": {"enum": ["94103", "true"]},
    "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "count": {"type": "integer"},
    "flag": {"type": "boolean"},
    "data": {"type": "object"},
    "items": {"type": "array"},
}
TOOLS = [tool("f", PROPERTIES, **{"$defs": {"zip": {"type": "string"}}}), tool("f.g-h", {})]
FUNCTIONS = {t["function"]["name"]: t["function"]["parameters"] for t in TOOLS}
JSON_CALL = '<tool_call>\n{"name": "f", "arguments": {"text": "007", "count": 2}}\n</tool_call>'
XML_CALL = (
    "<tool_call>\n<function=f>\n<parameter=text>\n007\n</parameter>\n"
    "<parameter=count>\n2\n</parameter>\n</function>\n</tool_call>"
)
CALL = ToolCall("f", {"text": "007", "count": 2})


def tokenizer_of(folder, name, tags=None, **options):
    dialect = DIALECTS[name]
    return Tokenizer(write_tokenizer(folder, template_of(dialect), dialect.tags if tags is None else tags, **options))


def format_of(tokenizer):
    return formats_of(tokenizer, tokenizer.chat_template).with_tools


def parts_of_ids(tokenizer, ids, stage=Stage.OPEN, stop=()):
    stream = ReplyStream(tokenizer, new_parser(format_of(tokenizer), ReplyRules(FUNCTIONS), stage), stop, True)
    parts = []
    for token in [*ids, None]:
        parts += stream.push(token, last=token is None)[1]
        if stream.stopped:
            break
    return parts


def parse(tokenizer, text, stage=Stage.OPEN):
    """What the text comes to, which must be the same by tokens, whole, and cut at any point."""
    reply_format = format_of(tokenizer)
    expected = join_parts(parts_of_ids(tokenizer, tokenizer.encode(text, False), stage))
    marked = reply_format.marks.marked(text)
    for cut in range(len(marked) + 1):
        parser = new_parser(reply_format, ReplyRules(FUNCTIONS), stage)
        assert join_parts(parser.push(marked[:cut], False) + parser.push(marked[cut:], True)) == expected
    return expected


def random_arguments(draw):
    def text():
        return "".join(draw.choices(['"', "'", "\\", "\n", " ", "é", "😀", "a", "7", "{", "]", ",", "<", "\t"], k=6))

    def value(depth):
        makers = [text, lambda: draw.choice([0, -3, 2.5, 1e-7, True, None])]
        if depth:
            makers += [lambda: [value(depth - 1) for _ in range(2)], lambda: {"k": value(depth - 1), "e": []}]
        return draw.choice(makers)()

    arguments = {"text": text(), "zip": "94103", "code": draw.choice(["94103", "true"]), "count": draw.randint(-9, 99)}
    arguments |= {"note": draw.choice([None, "No", "None of it", ""]), "flag": draw.random() < 0.5}
    arguments |= {"data": {"k": value(2)}, "items": [value(2)]}
    return dict(draw.sample(sorted(arguments.items()), draw.randint(5, 8)))


def test_every_format_has_a_template_here():
    assert DIALECTS.keys() == CALL_FORMATS.keys()


@pytest.mark.parametrize("tags", ["special", "added", "text"])
@pytest.mark.parametrize("name", DIALECTS)
def test_what_a_template_writes_is_read_back(tmp_path, name, tags):
    tokenizer = tokenizer_of(tmp_path, name, "" if tags == "text" else None, special=tags == "special")
    assert format_of(tokenizer).calls[0] == CALL_FORMATS[name]
    draw = random.Random(name + tags)
    prompt = encode_prompt(tokenizer, [HI], None, False, None, tools=TOOLS).ids
    for number in range(4):
        calls = [ToolCall("f", random_arguments(draw)), ToolCall("f.g-h", {})][: 2 if DIALECTS[name].several else 1]
        reply = {"role": "assistant", "reasoning": "Let me see.", "tool_calls": calls}
        ids = encode_prompt(tokenizer, [HI, reply], None, False, {"add_generation_prompt": False}, tools=TOOLS).ids
        ids = ids[len(prompt) : -1]
        assert join_parts(parts_of_ids(tokenizer, ids)) == ("", "Let me see.", calls)
        if number == 0 and tags == "text":
            assert parse(tokenizer, tokenizer.decode(ids, skip_special_tokens=False)).tool_calls == calls
        if number == 1:  # and so is what we write for a template that does not
            written = write_calls(CALL_FORMATS[name], [vars(call) for call in calls])
            assert join_parts(parts_of_ids(tokenizer, tokenizer.encode(written, False))).tool_calls == calls


@pytest.mark.parametrize("name", DIALECTS)
def test_a_damaged_call_is_whole_json_or_stays_as_text(tmp_path, name):
    tokenizer = tokenizer_of(tmp_path, name)
    draw = random.Random(name)
    for _ in range(25):
        ids = tokenizer.encode(write_calls(CALL_FORMATS[name], [{"name": "f", "arguments": random_arguments(draw)}]))
        start = draw.randrange(len(ids))
        ids[start : draw.choice([start + 1, start + 9, None])] = draw.choices(ids, k=draw.randint(0, 2))
        arguments = None
        for part in (parts := parts_of_ids(tokenizer, ids)):
            assert isinstance(part, CallArguments | CallEnd) == (arguments is not None)
            if isinstance(part, CallStart | CallArguments):
                arguments = "" if isinstance(part, CallStart) else arguments + part.text
            elif isinstance(part, CallEnd):
                if not part.whole:
                    with pytest.raises(ValueError):
                        json.loads(arguments)
                arguments = None
        content, _, calls = join_parts(parts)
        assert arguments is None and (calls or content or name == "Harmony" or not tokenizer.decode(ids))


@pytest.mark.parametrize("name", DIALECTS)
def test_arguments_stream_as_they_are_written(tmp_path, name):
    tokenizer = tokenizer_of(tmp_path, name)
    written = write_calls(CALL_FORMATS[name], [{"name": "f", "arguments": {"note": "a long text, and more"}}])
    parser = new_parser(format_of(tokenizer), ReplyRules(FUNCTIONS), Stage.OPEN)
    parts = parser.push(parser.marks.marked(written[: written.index(", and more")]), last=False)
    assert parts == [CallStart(0, "f"), CallArguments(0, '{"note": "a long text')]


BROKEN = [
    XML_CALL.replace("007\n</parameter>", "007"),
    XML_CALL.replace("2\n</parameter>", "2"),
    XML_CALL.replace("<parameter=count>", "</function><function=g><parameter=count>"),
    "a <tool_call>{oops</tool_call> b",
    JSON_CALL[:50],
    JSON_CALL.replace("}}", '}, "count": 3}'),
    JSON_CALL.replace("2", "NaN"),
    JSON_CALL.replace("2", "[" * 70 + "]" * 70),
    '<tool_call>{"name": "f", "arguments": {"text": "' + XML_CALL,  # cut off, and not the call that it quotes
]


@pytest.mark.parametrize("tags", [QWEN_TAGS, ""])
@pytest.mark.parametrize(
    ("stage", "text", "expected"),
    [
        (Stage.OPEN, "  <b> plain <tool  \n", ("  <b> plain <tool  \n", "", 0)),
        (Stage.OPEN, "\n<think>\nA <b>\n</think>\n\nYes ", ("Yes ", "A <b>", 0)),
        (Stage.THINKING, "Cut off </th", ("", "Cut off </th", 0)),
        (Stage.THINKING, f"So.\n</think>\n\nSure.\n\n{JSON_CALL}\n{XML_CALL}\n", ("Sure.", "So.", 2)),
        (Stage.THINKING, f"So.\n{XML_CALL}", ("", "So.", 1)),
        (Stage.THINKING, f"So.\n{JSON_CALL}\n</think>Done", ("Done", "So.", 1)),
        (Stage.THINKING, "Use <tool_call> tags.</think>No", ("No", "Use <tool_call> tags.", 0)),
        (Stage.CONTENT, " <think>", (" <think>", "", 0)),
        (Stage.OPEN, "<tool_call>{'arguments': {'text': '007', 'count': 2,}, 'name': 'f'}</tool_call>", ("", "", 1)),
        (
            Stage.OPEN,
            f"<tool_call>{json.dumps({'name': 'f', 'parameters': json.dumps(CALL.arguments)})}</tool_call>",
            ("", "", 1),
        ),
        *((Stage.OPEN, broken, (broken, "", 0)) for broken in BROKEN),
    ],
)
def test_qwens_formats(tmp_path, tags, stage, text, expected):
    content, reasoning, count = expected
    assert parse(tokenizer_of(tmp_path, "Qwen XML", tags), text, stage) == (content, reasoning, [CALL] * count)


ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
ARGUMENTS = json.dumps(CALL.arguments)


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("Harmony", ANALYSIS + "<|channel|>final<|message|> Yes", (" Yes", "Hm.", 0)),
        ("Harmony", ANALYSIS + "<|channel|>fin", ("", "Hm.", 0)),
        ("Harmony", "No format", ("No format", "", 0)),
        (
            "Harmony",
            "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
            f"<|channel|>commentary to=functions.f <|constrain|>json<|message|>{ARGUMENTS}",
            ("Wait.", "", 1),
        ),
        ("Harmony", "<|channel|>commentary to=functions.f<|message|>{oops", ("{oops", "", 0)),
        ("Llama 3", f' {{"type": "function", "name": "f", "parameters": {ARGUMENTS}}}', ("", "", 1)),
        ("Llama 3", '{"name": "Ann", "parameters": {}}', ('{"name": "Ann", "parameters": {}}', "", 0)),
        ("Llama 3", '{"name": "f"} or {', ('{"name": "f"} or {', "", 0)),
        (
            "Mistral Nemo",
            f'[TOOL_CALLS][{{"name": "f", "arguments": {ARGUMENTS}, "id": "x"}}, {{"na',
            (', {"na', "", 1),
        ),
        (
            "MiniCPM5",
            '<function name="f"><param name="text"><![CDATA[007]]></param><param name="count">2</param></function>',
            ("", "", 1),
        ),
    ],
)
def test_other_formats(tmp_path, name, text, expected):
    content, reasoning, count = expected
    assert parse(tokenizer_of(tmp_path, name), text) == (content, reasoning, [CALL] * count)


@pytest.mark.parametrize("text", ["1e999", "-1e999", '{"a": [2.5E400]}'])
def test_a_number_that_would_become_infinity_is_malformed(text):
    with pytest.raises(MalformedCallError):
        parse_literal(text)


@pytest.mark.parametrize(("text", "number"), [("1e308", 1e308), ("1" + "0" * 400, 10**400)], ids=["float", "integer"])
def test_a_large_number_is_kept(text, number):
    assert parse_literal(text) == number


def test_python_strings_with_quotes_that_are_not_escaped(tmp_path):
    template = template_of(Dialect(f"<|tool_call_start|>[{each(QUOTED)}]<|tool_call_end|>"))
    tokenizer = Tokenizer(write_tokenizer(tmp_path, template))
    text = r"<|tool_call_start|>[f(text='it's \d\x41\u00e9\'')]<|tool_call_end|>"
    assert parse(tokenizer, text).tool_calls == [ToolCall("f", {"text": "it's \\dAé'"})]
    calls = [ToolCall("f", {"text": 'a "b" C:\\new'})]
    ids = encode_prompt(tokenizer, [HI, {"role": "assistant", "tool_calls": calls}], None, False, None).ids
    assert parse(tokenizer, tokenizer.decode(ids)).tool_calls == calls


def test_an_answer_in_tags_of_its_own(tmp_path):
    tokenizer = Tokenizer(write_tokenizer(tmp_path, "<think></think><response></response>" + tiny.CHATML))
    assert parse(tokenizer, "<think>Hm.</think><response>Yes</response>") == ("Yes", "Hm.", [])


@pytest.mark.parametrize("style", ["bytes", "metaspace"])
@pytest.mark.parametrize("special", [True, False])
def test_a_tag_that_is_a_token_counts_only_as_that(tmp_path, style, special):
    tokenizer = tokenizer_of(tmp_path, "Hermes", special=special, style=style)
    text = "<think>a</think>" + JSON_CALL
    spelled = [token for character in text for token in tokenizer.encode("a" + character, False)[-1:]]
    assert join_parts(parts_of_ids(tokenizer, spelled)) == (text, "", [])
    assert join_parts(parts_of_ids(tokenizer, tokenizer.encode(text, False))) == ("", "a", [CALL])


@pytest.mark.parametrize("special", [True, False])
def test_thinking_is_counted_with_its_tags(tmp_path, special):
    tokenizer = tokenizer_of(tmp_path, "Hermes", special=special)
    stream = ReplyStream(tokenizer, new_parser(format_of(tokenizer), ReplyRules(), Stage.OPEN), ())
    for token in tokenizer.encode("<think>hm</think>\nok"):
        stream.push(token, last=False)
    assert stream.reasoning_tokens == 4


def test_stop_strings_apply_to_the_content(tmp_path):
    tokenizer = tokenizer_of(tmp_path, "Qwen XML")
    ids = tokenizer.encode(f"a\n\nb</think>\n\nc\n{XML_CALL}d\ne\n\nf")
    assert join_parts(parts_of_ids(tokenizer, ids, Stage.THINKING, ["\n\n", "007"])) == ("cd\ne", "a\n\nb", [CALL])


FUNCTION = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
XML_OPTIONS = {"tag_pattern": r"<arg (?P<key>\w+)>(?P<value>.*?)</arg>"}
LISTED = {"type": "function", "function": {"name": "{name}", "arguments": "{arguments}"}}


@pytest.mark.parametrize(
    ("field", "call"),
    [
        (
            {"open": "<do>", "content": "json", "transform": {"type": "function", "function": "{content}"}},
            f'<do>{{"name": "f", "arguments": {ARGUMENTS}}}</do>',
        ),
        (
            {"open_pattern": r"\s*<do>\s*use (?P<name>\w+)\|", "content": "json", "transform": FUNCTION},
            f"<do>\nuse f|{ARGUMENTS}</do>",
        ),
        (
            {
                "open_pattern": r"<do=(?P<name>\w+)>",
                "content": "xml-inline",
                "content_args": XML_OPTIONS,
                "transform": FUNCTION,
            },
            "<do=f><arg text>007</arg>\n<arg count>2</arg></do>",
        ),
        (
            {
                "open": "<do>",
                "content": "python-call-list",
                "transform": LISTED,
                "transform_each": True,
                "repeats": False,
            },
            '<do>[f(text="007", count=2)]</do>',
        ),
    ],
)
def test_a_response_template_is_read_as_transformers_reads_it(tmp_path, field, call):
    fields = {"thinking": {"open": "<hm>", "close": "</hm>"}, "content": {}}
    declared = {
        "start_anchor": "assistant\n",
        "fields": fields | {"tool_calls": {"close": "</do>", "repeats": True} | field},
    }
    tokenizer = Tokenizer(write_tokenizer(tmp_path, tiny.CHATML, "<hm> </hm> </do>", response_template=declared))
    text = "<hm>Well.</hm>Here." + call
    expected = parse_response(text, declared, prefix="", tools=TOOLS)
    assert [ToolCall(**found["function"]) for found in expected["tool_calls"]] == [CALL]
    assert parse(tokenizer, text) == (expected["content"], expected["thinking"], [CALL])


@pytest.mark.parametrize(
    "declared",
    [
        7,
        {"fields": []},
        {"fields": {"tool_calls": {"open_pattern": "(a+)+$", "content": "json"}, "thinking": {"open": 1}}},
    ],
)
def test_a_response_template_that_cannot_be_used_changes_nothing(tmp_path, declared):
    assert parse(tokenizer_of(tmp_path, "Hermes", response_template=declared), JSON_CALL).tool_calls == [CALL]
