"""The grammar of a whole reply, in llguidance's Lark syntax: any thinking, and then calls or content.

It is made from the same formats that the parser reads, and allows only what that reads back as it was meant.
"""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from litcache.generate.enforceable import json_rule, rewritten
from litcache.text.calls.formats import JSON, Bracketed, CallFormat, Tagged, split_pattern
from litcache.text.calls.parser import ReplyFormat, Stage
from litcache.text.calls.reading import NULL_WORDS
from litcache.text.calls.schemas import (
    ANNOTATIONS,
    JsonSchema,
    argument_schema,
    branches,
    is_plain_text,
    listed_values,
    types_of,
)
from litcache.text.calls.tools import OptionError, Toolbox

MAX_ARGUMENTS = 256

_MAX_CHARACTERS = 2**24  # each argument that refers to another part of its schema has a copy of it all
_ANY_TEXT = "/(?s:.*)/"
_SPACE = r"/[ \n]{1,2}/?"
_MARK_OR_BREAK = re.compile("([\ud800-\udfff\n])")
_MARK = re.compile("([\ud800-\udfff])")

_OBJECT_KEYWORDS = ANNOTATIONS | {"type", "properties", "required", "additionalProperties", "x-guidance"}
_ARRAY_KEYWORDS = ANNOTATIONS | {"type", "items"}


def closed(parameters: JsonSchema) -> JsonSchema:
    """The parameters, with no arguments but those named unless the schema asks for them. A model invents others."""
    properties = parameters.get("properties")
    names_all = properties is not None and all(key in properties for key in parameters.get("required", ()))
    if not parameters or (names_all and parameters.keys() <= _OBJECT_KEYWORDS):
        return {"type": "object", "additionalProperties": False, **parameters}
    return {"type": "object", **parameters}


class ReplyGrammar:
    """Writes the rules for one call's replies.

    Args:
        toolbox: Its schemas must be enforceable, as must `schema`, which is that of the content.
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
        self.unenforced: list[str] = []
        self._format = reply_format
        self._marks = reply_format.marks
        self._toolbox = toolbox
        self._schema = schema
        self._is_special = is_special
        self._rules: dict[tuple[str, str], str] = {}  # the name of each, by its options and its body
        self._characters = 0
        self._answer = self._calls_or_content()

    def definition(self, stage: Stage) -> str:
        """The grammar of a reply that begins at this stage."""
        thinking = self._format.thinking
        start = self._answer
        if stage == Stage.THINKING or (stage == Stage.OPEN and self._format.can_think):
            call_openings = [each.opening for each in self._format.calls[:1] if each.opening]
            rest = f"{self._text_through(thinking.closing, without=call_openings)} {self._space}"
            whole = f"({self._space} {self._literal(thinking.opening)} {rest})?"
            start = f"{rest if stage == Stage.THINKING else whole} {start}"
        elif stage == Stage.CONTENT and self._format.is_harmony:  # inside a final message, where no call can come
            start = self._rule(_ANY_TEXT if self._schema is None else json_rule(self._schema))
        rules = [f"{name}{options}: {body}" for (options, body), name in self._rules.items()]
        return "\n".join([f"start: {start}", *rules])

    @property
    def _space(self) -> str:
        return "" if self._format.is_harmony else _SPACE

    def _calls_or_content(self) -> str:
        toolbox = self._toolbox
        if toolbox is None:
            return self._content()
        call_format = self._format.calls[0]
        rest = self._rest_of_section(call_format, toolbox)
        section = self._rule(f"{self._literal(call_format.opening)} {rest}")
        has_one_section = self._format.is_harmony or not call_format.opening
        repeats = toolbox.several_calls and call_format.separator is None and not has_one_section
        calls = f"({_SPACE} {section})+ {_SPACE}" if repeats else f"{self._space} {section}"
        if toolbox.is_required:
            return self._rule(calls)
        if self._schema is not None or has_one_section:
            return self._rule(f"{calls} | {self._content()}")
        return self._rule(f"({self._text_through(call_format.opening)} {rest})* {self._text([call_format.opening])}")

    def _content(self) -> str:
        thinking = self._format.thinking
        as_json = None if self._schema is None else self._rule(json_rule(self._schema))
        if self._format.is_harmony:
            return f"{self._literal(thinking.answer_opening)} {as_json or _ANY_TEXT}"
        # Where calls have no tag, text may begin neither as one does nor as thinking, which one could follow.
        beginnings = f'("{{" | {_quoted(thinking.opening)})'
        return as_json or self._terminal(rf"{_ANY_TEXT} & ~(/[ \t\r\n]*/ {beginnings} {_ANY_TEXT})")

    def _rest_of_section(self, call_format: CallFormat, toolbox: Toolbox) -> str:
        """What follows its opening."""
        calls = self._rule(" | ".join(self._call(call_format, *function) for function in toolbox.functions.items()))
        if call_format.separator is not None and toolbox.several_calls:
            calls = f"{calls} ({self._layout(call_format.separator)} {calls})*"
        lead = f'" "? {self._layout(call_format.lead)}' if call_format.lead else ""  # as older Mistral models write it
        return self._rule(f"{lead} {calls} {self._layout(call_format.closing)}")

    def _call(self, call_format: CallFormat, name: str, parameters: JsonSchema) -> str:
        if not call_format.opening:  # as JSON, so that it may begin as the content's schema does
            properties = {"name": {"const": name}, "parameters": parameters}
            call = {"type": "object", "properties": properties, "required": [*properties]}
            return self._json(call | {"additionalProperties": False}, parameters)
        pieces = []
        written_name = json.dumps(name, ensure_ascii=False)[1:-1] if call_format.is_object else name
        for piece in split_pattern(call_format.call):
            if piece == "{arguments}":
                pieces.append(self._arguments(call_format.arguments, name, parameters))
            elif piece == "{id}":
                pieces.append("/[a-zA-Z0-9]{1,9}/")
            else:
                pieces.append(_quoted(written_name) if piece == "{name}" else self._layout(piece))
        return self._rule(" ".join(pieces))

    def _arguments(self, syntax: Bracketed | Tagged, name: str, parameters: JsonSchema) -> str:
        if syntax == JSON:
            return self._rule(json_rule(parameters))
        # These are written one by one, so a rule about several of them together has no place.
        first, *others = branches(parameters, parameters) or [{}]
        self.unenforced += [f"{name}: {keyword}" for keyword in sorted(first.keys() - _OBJECT_KEYWORDS)]
        if others:
            self.unenforced.append(f"{name}: anyOf, of which only the first can be written")
        return self._object(syntax, first, parameters)

    def _object(self, syntax: Bracketed | Tagged, schema: JsonSchema, root: JsonSchema) -> str:
        required = dict.fromkeys(schema.get("required") or ())
        properties = {key: argument_schema(key, [schema]) for key in [*(schema.get("properties") or {}), *required]}
        if len(properties) > MAX_ARGUMENTS:
            raise OptionError(f"This model's calls can be enforced for up to {MAX_ARGUMENTS} arguments.", "tools")
        keys = [key for key, each in properties.items() if each is not False]
        if isinstance(syntax, Bracketed) and syntax.quote:  # Gemma's template sorts them
            keys.sort(key=str.lower)
        members = []
        for key in keys:
            members.append((self._member(syntax, self._key(syntax, key), properties[key], root), key in required))
        extra = None
        if schema.get("additionalProperties", not keys) is not False:
            other_key = " & ".join(["/[a-zA-Z_][a-zA-Z0-9_]{0,63}/", *(f"~{_quoted(key)}" for key in properties)])
            others = argument_schema("", [{"additionalProperties": schema.get("additionalProperties")}])
            extra = self._member(syntax, self._terminal(other_key), others, root)
        if isinstance(syntax, Tagged):
            return self._in_order(members, extra, separator="")
        inside = self._in_order(members, extra, _quoted(syntax.separator))
        return self._rule(f"{_quoted(syntax.opening)} {inside} {_quoted(syntax.closing)}")

    def _in_order(self, members: Sequence[tuple[str, bool]], extra: str | None, separator: str) -> str:
        """Members, each with whether it is required, and then any number of `extra` ones."""
        later = f"({separator} {extra})*" if extra else ""  # what may follow a member
        first = f"({extra} {later})?" if extra else '""'  # what may stand if none has come yet
        for member, is_required in reversed(members):
            first = self._rule(f"{member} {later}" if is_required else f"{member} {later} | {first}")
            later = self._rule(f"{separator} {member} {later}" if is_required else f"({separator} {member})? {later}")
        return first

    def _key(self, syntax: Bracketed | Tagged, key: str) -> str:
        needs_quotes = isinstance(syntax, Bracketed) and not re.fullmatch(r"[\w.$@-]+", key)
        return _quoted(json.dumps(key, ensure_ascii=False) if needs_quotes else key)

    def _member(self, syntax: Bracketed | Tagged, key: str, schema: Any, root: JsonSchema) -> str:
        if isinstance(syntax, Bracketed):
            return self._rule(f"{key} {_quoted(syntax.assignment)} {self._value(syntax, schema, root)}")
        before, between, after = syntax.literals
        # A line break beside the value is always written, since the parser takes one as the tag's.
        opening = self._layout(between.removesuffix("\n")) + (' "\\n"' if between.endswith("\n") else "")
        closing = after.rstrip()
        if is_plain_text(schema, root):
            value = self._plain_text(schema, root, closing)
            if "null" in types_of(schema, root):
                nulls = [self._literal(closing, text=word) for word in NULL_WORDS]
                value = self._rule(" | ".join([value, *nulls]))
        else:
            value = f"{self._json(schema, root)} {self._literal(closing)}"
        return self._rule(f"{self._layout(before)} {key} {opening} {value} {self._layout(after[len(closing) :])}")

    def _value(self, syntax: Bracketed, schema: Any, root: JsonSchema) -> str:
        """JSON, which the parser takes in any syntax. Where strings have tags for quotes, simple shapes get those."""
        if not syntax.quote or not isinstance(schema, dict):
            return self._json(schema, root)
        if is_plain_text(schema, root):
            text = f"{self._literal(syntax.quote)} {self._plain_text(schema, root, syntax.quote)}"
            return self._rule(f'{text} | "null" | "None"' if "null" in types_of(schema, root) else text)
        if schema.get("type") == "array" and schema.keys() <= _ARRAY_KEYWORDS and isinstance(schema.get("items"), dict):
            item = self._value(syntax, schema["items"], root)
            return self._rule(f'"[" ({item} ({_quoted(syntax.separator)} {item})*)? "]"')
        if schema.get("type") == "object" and schema.keys() <= _OBJECT_KEYWORDS and schema.get("properties"):
            return self._object(syntax, schema, root)
        return self._json(schema, root)

    def _plain_text(self, schema: Any, root: JsonSchema, closing: str) -> str:
        """A string with no quotes of JSON's, and the tag that ends it."""
        options = []
        for branch in branches(schema, root):
            values = listed_values(branch)
            if values is not None:
                options += [self._literal(closing, text=value) for value in values if isinstance(value, str)]
            elif "string" in types_of(branch, root):
                return self._text_through(closing)
        return self._rule(" | ".join(options))

    def _json(self, schema: Any, root: JsonSchema) -> str:
        """The rule for one part of a schema, which may refer to the others."""
        schema = schema if isinstance(schema, dict) else {}
        if '"$ref"' not in json.dumps(schema):
            return self._rule(json_rule(schema))
        return self._rule(json_rule({"allOf": [_moved(schema)], "$defs": {"whole": _moved(root)}}))

    def _text_through(self, closing: str, without: Sequence[str] = ()) -> str:
        """Any text, up to and including the first closing tag."""
        marked = self._marks.marked(closing.lstrip())
        head, *rest = _MARK.split(marked, maxsplit=1)
        tail = self._literal(self._marks.spelled("".join(rest)))
        if not head:
            return f"{self._text([closing.lstrip(), *without])} {tail}"
        lazy = self._rule(self._terminal(f"{self._text(without)} {_quoted(head)}"), "[lazy]")
        return f"{lazy} {tail}"

    def _text(self, without: Sequence[str]) -> str:
        """Any text that holds none of these tags."""
        parts = [_ANY_TEXT]
        for tag in without:
            marked = self._marks.marked(tag)
            tokens = [self._marks.ids[mark] for mark in _MARK.findall(marked)]
            if not any(map(self._is_special, tokens)):
                start = self._marks.spelled(marked[0]) if _MARK.match(marked) else tag
                parts.append(f"~({_ANY_TEXT} {_quoted(start)} {_ANY_TEXT})")
        return self._terminal(" & ".join(parts))

    def _literal(self, literal: str, text: str = "") -> str:
        """Exactly this, in which each tag that is a token must be that token. `text` goes first, and has no tags."""
        pieces = _MARK.split(self._marks.marked(literal))
        pieces[0] = text + pieces[0]
        return " ".join(self._piece(piece) for piece in pieces if piece)

    def _layout(self, literal: str) -> str:
        """The same with line breaks optional, since the templates of one format differ in those."""
        pieces = _MARK_OR_BREAK.split(self._marks.marked(literal))
        return " ".join('"\\n"?' if piece == "\n" else self._piece(piece) for piece in pieces if piece)

    def _piece(self, piece: str) -> str:
        return f"<[{self._marks.ids[piece]}]>" if piece in self._marks.ids else _quoted(piece)

    def _rule(self, body: str, options: str = "") -> str:
        self._characters += len(body)
        if self._characters > _MAX_CHARACTERS:
            raise OptionError("The schemas are too large to be enforced. Shorten them, or offer fewer tools.", "tools")
        return self._rules.setdefault((options, body), f"rule_{len(self._rules)}")

    def _terminal(self, body: str) -> str:
        return self._rules.setdefault((" ", body), f"TEXT_{len(self._rules)}")


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _moved(schema: JsonSchema) -> Any:
    """The schema with its references pointing into a copy of their root that lies under $defs/whole."""

    def redirect(part: dict[str, Any], _: str) -> dict[str, Any]:
        if isinstance(part.get("$ref"), str) and part["$ref"].startswith("#"):
            part["$ref"] = "#/$defs/whole" + part["$ref"][1:]
        return {keyword: value for keyword, value in part.items() if keyword not in ("$id", "$schema")}

    return rewritten(schema, redirect)
