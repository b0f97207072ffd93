"""The grammar of a whole reply, in llguidance's Lark syntax: any thinking, and then calls or content.

It is made from the same formats that the parser reads, and allows only what that reads back as it was meant.
"""

import json
from collections.abc import Callable

from litcache.generate.argument_grammar import ArgumentGrammar
from litcache.generate.enforceable import json_rule
from litcache.generate.lark import ANY_TEXT, LarkRules, quoted
from litcache.text.calls.formats import CallFormat, split_pattern
from litcache.text.calls.parser import ReplyFormat, Stage
from litcache.text.calls.schemas import JsonSchema
from litcache.text.calls.tools import Toolbox

_SPACE = r"/[ \n]{1,2}/?"


class ReplyGrammar:
    """Writes the rules for the replies to one request.

    Args:
        toolbox: The tools, whose schemas have been through `enforceable`.
        schema: The schema of the content, which has been through it too.
        is_special: Whether llguidance keeps a token out of all text.

    Attributes:
        unenforced: What the format of the calls cannot express, by field.
    """

    def __init__(
        self,
        reply_format: ReplyFormat,
        toolbox: Toolbox | None,
        schema: JsonSchema | None,
        is_special: Callable[[int], bool],
    ) -> None:
        self._format = reply_format
        self._toolbox = toolbox
        self._schema = schema
        self._rules = LarkRules(reply_format.marks, is_special)
        self._arguments = ArgumentGrammar(self._rules)
        self._answer = self._calls_or_content()
        self.unenforced = self._arguments.unenforced

    def definition(self, stage: Stage) -> str:
        """The grammar of a reply that begins at this stage."""
        thinking = self._format.thinking
        start = self._answer
        if stage == Stage.THINKING or (stage == Stage.OPEN and self._format.can_think):
            call_openings = [each.opening for each in self._format.calls[:1] if each.opening]
            rest = f"{self._rules.text_through(thinking.closing, without=call_openings)} {self._space}"
            whole = f"({self._space} {self._rules.literal(thinking.opening)} {rest})?"
            start = f"{rest if stage == Stage.THINKING else whole} {start}"
        elif stage == Stage.CONTENT and self._format.is_harmony:  # inside a final message, where no call can come
            start = self._rules.rule(ANY_TEXT if self._schema is None else json_rule(self._schema))
        return self._rules.definition(start)

    @property
    def _space(self) -> str:
        """The white space that may stand around thinking. Harmony has none between its messages."""
        return "" if self._format.is_harmony else _SPACE

    def _calls_or_content(self) -> str:
        """The rule for all that follows the thinking."""
        toolbox = self._toolbox
        if toolbox is None:
            return self._content()
        call_format = self._format.calls[0]  # the model's own; the others are only parsed
        rest = self._rest_of_section(call_format, toolbox)
        section = self._rules.rule(f"{self._rules.literal(call_format.opening)} {rest}")
        has_one_section = self._format.is_harmony or not call_format.opening
        repeats = toolbox.several_calls and call_format.separator is None and not has_one_section
        calls = f"({_SPACE} {section})+ {_SPACE}" if repeats else f"{self._space} {section}"
        if toolbox.is_required:
            return self._rules.rule(calls)
        if self._schema is not None or has_one_section:
            return self._rules.rule(f"{calls} | {self._content()}")
        # Strict tools beside free text: whenever the text comes to the opening tag, a valid call follows.
        text_and_section = f"{self._rules.text_through(call_format.opening)} {rest}"
        return self._rules.rule(f"({text_and_section})* {self._rules.text(without=[call_format.opening])}")

    def _content(self) -> str:
        thinking = self._format.thinking
        as_json = None if self._schema is None else self._rules.rule(json_rule(self._schema))
        if self._format.is_harmony:
            return f"{self._rules.literal(thinking.answer_opening)} {as_json or ANY_TEXT}"
        # Where calls have no tag, text may begin neither as one does nor as thinking, which one could follow.
        beginnings = f'("{{" | {quoted(thinking.opening)})'
        return as_json or self._rules.terminal(rf"{ANY_TEXT} & ~(/[ \t\r\n]*/ {beginnings} {ANY_TEXT})")

    def _rest_of_section(self, call_format: CallFormat, toolbox: Toolbox) -> str:
        """What follows the opening tag of a section of calls."""
        options = [self._call(call_format, name, parameters) for name, parameters in toolbox.functions.items()]
        calls = self._rules.rule(" | ".join(options))
        if call_format.separator is not None and toolbox.several_calls:
            calls = f"{calls} ({self._rules.layout(call_format.separator)} {calls})*"
        lead = ""
        if call_format.lead:  # older Mistral models write a space before it
            lead = f'" "? {self._rules.layout(call_format.lead)}'
        return self._rules.rule(f"{lead} {calls} {self._rules.layout(call_format.closing)}")

    def _call(self, call_format: CallFormat, name: str, parameters: JsonSchema) -> str:
        if not call_format.opening:  # as JSON, so that it may begin as the content's schema does
            properties = {"name": {"const": name}, "parameters": parameters}
            call = {"type": "object", "properties": properties, "required": [*properties]}
            return self._rules.json(call | {"additionalProperties": False}, parameters)
        pieces = []
        written_name = json.dumps(name, ensure_ascii=False)[1:-1] if call_format.is_object else name
        for piece in split_pattern(call_format.call):
            if piece == "{arguments}":
                pieces.append(self._arguments.of_function(call_format.arguments, name, parameters))
            elif piece == "{id}":
                pieces.append("/[a-zA-Z0-9]{1,9}/")
            else:
                pieces.append(quoted(written_name) if piece == "{name}" else self._rules.layout(piece))
        return self._rules.rule(" ".join(pieces))
