"""Small chat templates that write calls as each family does, with the tags that the family has as tokens."""

import json
from typing import NamedTuple

import tiny
from tokenizers import AddedToken
from tokenizers import Tokenizer as Core


class Dialect(NamedTuple):
    calls: str  # Jinja for the calls in `cs`
    tags: str = ""
    thinking: str = "<think>{}</think>"
    several: bool = True


def each(call, separator=""):
    """In `call`, NAME is the function's name, ARGS its arguments as JSON, and `a` the arguments."""
    call = call.replace("NAME", "{{ c.function.name }}").replace("ARGS_", "{{ a | tojson }}")
    comma = "{{ '' if loop.last else " + repr(separator) + " }}"
    return "{% for c in cs %}{% set a = c.function.arguments %}" + call + comma + "{% endfor %}"


def pairs(pair, separator=""):
    """In `pair`, RAW is a value with no quotes, with Python's constants."""
    pair = pair.replace("RAW", "{{ v | tojson if v is mapping or (v is iterable and v is not string) else v }}")
    comma = "{{ '' if loop.last else " + repr(separator) + " }}"
    return "{% for k, v in a.items() %}" + pair.replace("KEY", "{{ k }}") + comma + "{% endfor %}"


NL = "{{ '\\n' }}"
OBJECT = '{"name": "NAME", "arguments": ARGS_ }'.replace(" }", "{{ '}' }}")
# As LFM2.5's template, it escapes nothing.
QUOTED = "NAME(" + pairs("""KEY={{ '"' ~ v ~ '"' if v is string else v }}""", ", ") + ")"
PYTHON = "NAME(" + pairs("KEY={{ v | tojson if v is string else v }}", ", ") + ")"
GEMMA_VALUE = (
    '{% macro value(v) %}{% if v is string %}<|"|>{{ v }}<|"|>'
    "{% elif v is mapping %}{{ '{' }}{% for k, x in v.items() %}{{ k }}:{{ value(x) }}{{ '' if loop.last else ',' }}"
    "{% endfor %}{{ '}' }}{% elif v is iterable %}[{% for x in v %}{{ value(x) }}{{ '' if loop.last else ',' }}"
    "{% endfor %}]{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
BEGIN, CALL, SEP, END_CALL, END = (
    "<\uff5ctool\u2581" + words + "\uff5c>"
    for words in ("calls\u2581begin", "call\u2581begin", "sep", "call\u2581end", "calls\u2581end")
)
QWEN_TAGS = "<tool_call> </tool_call> <think> </think>"
XML_PAIRS = pairs(f"<parameter=KEY>{NL}RAW{NL}</parameter>{NL}")

DIALECTS = {
    "Hermes": Dialect(each(f"<tool_call>{NL}{OBJECT}{NL}</tool_call>", "\n"), QWEN_TAGS),
    "Qwen XML": Dialect(each(f"<tool_call>{NL}<function=NAME>{NL}{XML_PAIRS}</function>{NL}</tool_call>"), QWEN_TAGS),
    "GLM": Dialect(
        each("<tool_call>NAME" + pairs("<arg_key>KEY</arg_key><arg_value>RAW</arg_value>") + "</tool_call>"),
        QWEN_TAGS + " <arg_key> </arg_key> <arg_value> </arg_value>",
    ),
    "Harmony": Dialect(
        "{% set cs = cs[:1] %}" + each(" to=functions.NAME<|channel|>commentary json<|message|>ARGS_<|call|>"),
        "<|channel|> <|message|> <|end|> <|start|> <|call|> <|constrain|>",
        "<|channel|>analysis<|message|>{}<|end|><|start|>assistant",
        several=False,
    ),
    "Gemma 4": Dialect(
        GEMMA_VALUE + each("<|tool_call>call:NAME{{ value(a) }}<tool_call|>"),
        '<|tool_call> <tool_call|> <|"|> <|channel> <channel|> <|tool_response>',
        "<|channel>thought\n{}<channel|>",
    ),
    "Mistral Nemo": Dialect("[TOOL_CALLS] [" + each(OBJECT, ", ") + "]", "[TOOL_CALLS]"),
    "Mistral Small 3.2": Dialect(
        each("{{ raise_exception('9') if c.id | length != 9 }}[TOOL_CALLS]NAME[CALL_ID]{{ c.id }}[ARGS]ARGS_"),
        "[TOOL_CALLS] [CALL_ID] [ARGS]",
    ),
    "Ministral 3": Dialect(
        each("[TOOL_CALLS]NAME[ARGS]ARGS_"), "[TOOL_CALLS] [ARGS] [THINK] [/THINK]", "[THINK]{}[/THINK]"
    ),
    "DeepSeek V3": Dialect(
        BEGIN + each(f"{CALL}function{SEP}NAME{NL}```json{NL}ARGS_{NL}```{END_CALL}", "\n") + END,
        f"{BEGIN} {CALL} {SEP} {END_CALL} {END}",
    ),
    "DeepSeek V3.1": Dialect(
        BEGIN + each(f"{CALL}NAME{SEP}ARGS_{END_CALL}") + END, f"{BEGIN} {CALL} {SEP} {END_CALL} {END}"
    ),
    "Kimi": Dialect(
        "<|tool_calls_section_begin|>"
        + each("<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>ARGS_<|tool_call_end|>")
        + "<|tool_calls_section_end|>",
        "<|tool_calls_section_begin|> <|tool_call_begin|> <|tool_call_argument_begin|> <|tool_call_end|> "
        "<|tool_calls_section_end|>",
    ),
    "LFM2": Dialect(
        f"<|tool_call_start|>[{each(PYTHON, ', ')}]<|tool_call_end|>", "<|tool_call_start|> <|tool_call_end|>"
    ),
    "Olmo 3": Dialect(
        "<function_calls>" + each(PYTHON, "\n") + "</function_calls>", "<function_calls> </function_calls>"
    ),
    "Nemotron Nano 2": Dialect(f"<TOOLCALL>[{each(OBJECT, ', ')}]</TOOLCALL>"),
    "Phi-4": Dialect(f"<|tool_call|>[{each(OBJECT, ', ')}]<|/tool_call|>", "<|tool_call|> <|/tool_call|>"),
    "Granite 3": Dialect(f"<|tool_call|>[{each(OBJECT, ', ')}]", "<|tool_call|>"),
    "GigaChat 3": Dialect(each(f"function call<|role_sep|>{NL}{OBJECT}"), "<|role_sep|>"),
    "GigaChat 3.1": Dialect(each(f"<|function_call|>{OBJECT}"), "<|function_call|>"),
    "Functionary 3.1": Dialect(each("<function=NAME>ARGS_</function>")),
    "MiniCPM5": Dialect(each('<function name="NAME">' + pairs('<param name="KEY">RAW</param>') + "</function>")),
    "Llama 3": Dialect(
        "{{ raise_exception('one call') if cs | length > 1 }}" + each(OBJECT.replace("arguments", "parameters")),
        several=False,
    ),
}


def template_of(dialect):
    before, after = dialect.thinking.split("{}")
    return (
        "{% for t in tools or [] %}{{ t.function.name }};{% endfor %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}:"
        "{% if m.reasoning_content %}" + before + "{{ m.reasoning_content }}" + after + "{% endif %}{{ m.content }}"
        "{% if m.tool_calls %}{% set cs = m.tool_calls %}" + dialect.calls + "{% endif %}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}"
    )


def write_tokenizer(folder, template, tags="", special=True, style="bytes", **settings):
    tiny.write_tokenizer(folder, style, template, **settings)
    core = Core.from_file(str(folder / "tokenizer.json"))
    core.add_tokens([AddedToken(tag, special=special, normalized=False) for tag in tags.split()])
    core.save(str(folder / "tokenizer.json"))
    return folder


def tool(name, properties, required=(), **more):
    parameters = {"type": "object", "properties": properties, "required": list(required), **more}
    return {"type": "function", "function": {"name": name, "parameters": json.loads(json.dumps(parameters))}}
