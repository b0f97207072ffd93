"""How each family writes its thinking and its tool calls. The parser, the grammar and the writer all read these.

White space in a pattern is as the family's template writes it. The parser takes any amount in its place.
"""

import re
from dataclasses import dataclass

from litcache.text.messages import END_THINK, THINK

TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")

_FIELD = re.compile(r"(\{(?:name|arguments|id|key|value)\})")


@dataclass(frozen=True)
class ThinkingFormat:
    """The tags around a reply's thinking, and any around the answer that follows it."""

    opening: str
    closing: str
    answer_opening: str = ""
    answer_closing: str = ""

    @property
    def text(self) -> str:
        """All its literal text, in which tags are looked for."""
        return f"{self.opening} {self.closing} {self.answer_opening} {self.answer_closing}"


@dataclass(frozen=True)
class Bracketed:
    """Arguments between brackets, whose values are literals as in JSON or Python."""

    opening: str
    closing: str
    assignment: str
    separator: str
    quote: str = ""  # a tag on both sides of a string, inside which nothing is escaped

    @property
    def text(self) -> str:
        return self.quote


@dataclass(frozen=True)
class Tagged:
    """Arguments that each follow a pattern. A string has no quotes, so only the schema tells it from a number."""

    pattern: str  # with {key} and {value}
    cdata: bool = False  # whether a string may be wrapped in <![CDATA[ and ]]>

    @property
    def text(self) -> str:
        return self.pattern

    @property
    def literals(self) -> list[str]:
        """What stands before the key, between it and the value, and after the value."""
        return split_pattern(self.pattern)[::2]


JSON = Bracketed("{", "}", ": ", ", ")
PYTHON = Bracketed("(", ")", "=", ", ")
GEMMA = Bracketed("{", "}", ":", ",", quote='<|"|>')

_OBJECT = '{"name": "{name}", "arguments": {arguments}}'


@dataclass(frozen=True)
class CallFormat:
    """One way to write calls.

    They stand in sections. A section is `opening`, `lead`, one call or several with `separator` between, and `closing`.
    """

    opening: str  # if it is empty, a call is the whole reply
    call: str = _OBJECT  # with {name}, {arguments} and perhaps {id}
    closing: str = ""
    arguments: Bracketed | Tagged = JSON
    lead: str = ""
    separator: str | None = None  # None if each call has a section of its own
    end_token: str = ""  # ends a reply with calls, whether or not the checkpoint lists it

    @property
    def is_object(self) -> bool:
        """Whether a call is one JSON object, whose members a model may write in any order."""
        return self.call.lstrip().startswith('{"name"')

    @property
    def name_pattern(self) -> re.Pattern[str]:
        """Matches a name or an id that stands in no JSON string."""
        following = self.call.partition("{name}")[2].lstrip()[:1]
        return re.compile(rf"""[^\s<>(){{}}\[\]"'=,{re.escape(following)}\ud800-\udfff]*""")

    @property
    def text(self) -> str:
        """All its literal text, in which tags are looked for."""
        return f"{self.opening} {self.call} {self.closing} {self.arguments.text} {self.end_token}"


def split_pattern(pattern: str) -> list[str]:
    """Literal text and fields such as {name}, in turn. It begins and ends with text, which may be empty."""
    return _FIELD.split(pattern)


def _listed(opening: str, call: str = _OBJECT, closing: str = "", arguments: Bracketed = JSON) -> CallFormat:
    """A format in which the calls stand in one list, between square brackets."""
    return CallFormat(opening, call, "]" + closing, arguments, lead="[", separator=", ")


def _deepseek(call: str, separator: str) -> CallFormat:
    def tag(words: str) -> str:
        return "<\uff5c" + words.replace(" ", "\u2581") + "\uff5c>"

    inside = tag("tool call begin") + call.replace("<sep>", tag("tool sep")) + tag("tool call end")
    return CallFormat(tag("tool calls begin"), inside, tag("tool calls end"), separator=separator)


THINK_TAGS = ThinkingFormat(THINK, END_THINK)
HARMONY_THINKING = ThinkingFormat(
    "<|channel|>analysis<|message|>", "<|end|><|start|>assistant", "<|channel|>final<|message|>"
)

# Where a model has the tags of several, the first is taken.
THINKING_FORMATS = (
    HARMONY_THINKING,  # gpt-oss
    ThinkingFormat("<|channel>thought", "<channel|>"),  # Gemma 4
    ThinkingFormat("[THINK]", "[/THINK]"),  # Mistral
    ThinkingFormat(THINK, END_THINK, "<response>", "</response>"),  # Granite 3.3
    THINK_TAGS,
)

HERMES = CallFormat("<tool_call>", f"\n{_OBJECT}\n", "</tool_call>")
QWEN_XML = CallFormat(
    "<tool_call>",
    "\n<function={name}>\n{arguments}</function>\n",
    "</tool_call>",
    Tagged("<parameter={key}>\n{value}\n</parameter>\n"),
)
HARMONY_CALL = CallFormat(
    "<|channel|>commentary to=functions.", "{name} <|constrain|>json<|message|>{arguments}", end_token="<|call|>"
)
KIMI = CallFormat(
    "<|tool_calls_section_begin|>",
    "<|tool_call_begin|>functions.{name}:{id}<|tool_call_argument_begin|>{arguments}<|tool_call_end|>",
    "<|tool_calls_section_end|>",
    separator="",
)

CALL_FORMATS = {
    "Hermes": HERMES,  # and Qwen2.5, Qwen3, SmolLM3, Granite 4, Falcon-H1
    "Qwen XML": QWEN_XML,  # Qwen3-Coder, Qwen3.5, Nemotron 3
    "GLM": CallFormat(
        "<tool_call>",
        "{name}\n{arguments}",
        "</tool_call>",
        Tagged("<arg_key>{key}</arg_key>\n<arg_value>{value}</arg_value>\n"),
    ),
    "Harmony": HARMONY_CALL,
    "Gemma 4": CallFormat(
        "<|tool_call>", "call:{name}{arguments}", "<tool_call|>", GEMMA, end_token="<|tool_response>"
    ),
    "Mistral Nemo": _listed("[TOOL_CALLS]"),
    "Mistral Small 3.2": CallFormat("[TOOL_CALLS]", "{name}[CALL_ID]{id}[ARGS]{arguments}"),
    "Ministral 3": CallFormat("[TOOL_CALLS]", "{name}[ARGS]{arguments}"),
    "DeepSeek V3": _deepseek("function<sep>{name}\n```json\n{arguments}\n```", separator="\n"),
    "DeepSeek V3.1": _deepseek("{name}<sep>{arguments}", separator=""),
    "Kimi": KIMI,
    "LFM2": _listed("<|tool_call_start|>", "{name}{arguments}", "<|tool_call_end|>", PYTHON),
    "Olmo 3": CallFormat("<function_calls>", "{name}{arguments}", "</function_calls>", PYTHON, separator="\n"),
    "Nemotron Nano 2": _listed("<TOOLCALL>", closing="</TOOLCALL>"),
    "Phi-4": _listed("<|tool_call|>", closing="<|/tool_call|>"),
    "Granite 3": _listed("<|tool_call|>"),
    "GigaChat 3": CallFormat("function call<|role_sep|>\n"),
    "GigaChat 3.1": CallFormat("<|function_call|>"),
    "Functionary 3.1": CallFormat("<function=", "{name}>{arguments}", "</function>"),
    "MiniCPM5": CallFormat(
        '<function name="',
        '{name}">{arguments}',
        "</function>",
        Tagged('<param name="{key}">{value}</param>', cdata=True),
    ),
    "Llama 3": CallFormat("", '{"name": "{name}", "parameters": {arguments}}'),
}
