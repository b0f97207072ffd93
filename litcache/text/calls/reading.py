"""Reads one tool call in any format, and streams it as parts."""

import json
from collections.abc import Mapping

from litcache.text.calls.cursor import Cursor, MalformedCallError, Reading, Write
from litcache.text.calls.formats import JSON, Bracketed, CallFormat, Tagged, split_pattern
from litcache.text.calls.literals import LiteralReader, escaped, parse_literal
from litcache.text.calls.schemas import (
    JsonSchema,
    argument_schema,
    branches,
    is_plain_text,
    type_name,
    types_of,
)
from litcache.text.parts import CallArguments, CallEnd, CallStart, ReplyPart

NULL_WORDS = ("None", "null")
_CDATA, _END_CDATA = "<![CDATA[", "]]>"


class CallReader:
    """Reads one call. It sends nothing before it has the name and has met the arguments.

    Args:
        parts: The reply's parts, to which it appends.
        number: The call's place among the reply's, from 0.
        functions: The schema of each function's parameters.
        is_enforced: Whether a grammar has made the model keep to those.
    """

    def __init__(
        self,
        cursor: Cursor,
        parts: list[ReplyPart],
        number: int,
        functions: Mapping[str, JsonSchema],
        is_enforced: bool,
    ) -> None:
        self.name: str | None = None
        self.has_started = False
        self._cursor = cursor
        self._parts = parts
        self._number = number
        self._functions = functions
        self._is_enforced = is_enforced
        self._unsent: list[str] = []  # arguments that came before the name

    def read(self, call_format: CallFormat) -> Reading[None]:
        if call_format.is_object:
            yield from self._read_object(has_tag=bool(call_format.opening))
            return
        for piece in split_pattern(call_format.call):
            if piece == "{arguments}":
                yield from self.read_arguments(call_format.arguments)
            elif piece in ("{name}", "{id}"):
                yield from self._cursor.skip_space()
                word = yield from self._cursor.run(call_format.name_pattern)
                if not word:
                    raise MalformedCallError
                if piece == "{name}":
                    self.name = word
            else:
                yield from self._cursor.expect(piece)

    def read_arguments(self, syntax: Bracketed | Tagged) -> Reading[None]:
        if isinstance(syntax, Tagged):
            yield from self._read_tagged(syntax)
        else:
            yield from self._cursor.expect(syntax.opening)
            self._write("")
            yield from LiteralReader(self._cursor, syntax).members(syntax, self._write)

    def end(self, *, whole: bool) -> None:
        """Ends the call. Only one that is `whole` gets the last brace of its arguments."""
        if whole:
            self._write("}")
        if self.has_started:
            self._parts.append(CallEnd(self._number, whole))

    def _write(self, text: str) -> None:
        """Adds to the arguments, which begin with a brace."""
        if self.name is None:
            self._unsent.append(text)
            return
        if not self.has_started:
            self.has_started = True
            self._parts.append(CallStart(self._number, self.name))
            text = "".join(["{", *self._unsent, text])
        if text:
            self._parts.append(CallArguments(self._number, text))

    def _read_object(self, *, has_tag: bool) -> Reading[None]:
        """Reads a call that is one JSON object.

        With no tag before it, an object is a call only if it names a function on offer and has arguments.
        """
        literals = LiteralReader(self._cursor, JSON)
        seen: set[str] = set()

        def read_member() -> Reading[None]:
            key = yield from literals.key(JSON)
            key = "arguments" if key == "parameters" else key
            # An unknown member may be an argument in the wrong place, and a second `arguments` would be lost.
            if key in seen or key not in ("name", "arguments", "id", "type"):
                raise MalformedCallError
            seen.add(key)
            if key == "arguments":
                yield from self._read_arguments_member(literals)
                return
            value = yield from literals.whole_value()
            if key == "name":
                if not isinstance(value, str) or not (has_tag or value in self._functions):
                    raise MalformedCallError
                self.name = value

        yield from self._cursor.expect("{")
        yield from literals.items("}", read_member, write=lambda _: None)
        if self.name is None or not (has_tag or "arguments" in seen):
            raise MalformedCallError

    def _read_arguments_member(self, literals: LiteralReader) -> Reading[None]:
        yield from self._cursor.skip_space()
        if (yield from self._cursor.peek()) == "{":
            yield from self.read_arguments(JSON)
            return
        as_text = yield from literals.whole_value()  # as OpenAI's API has them
        arguments = parse_literal(as_text) if isinstance(as_text, str) else None
        if not isinstance(arguments, dict):
            raise MalformedCallError
        self._write(json.dumps(arguments, ensure_ascii=False)[1:-1])

    def _read_tagged(self, syntax: Tagged) -> Reading[None]:
        cursor = self._cursor
        before, between, after = syntax.literals
        parameters = self._functions.get(self.name or "", {})
        objects = branches(parameters, parameters)
        if self._is_enforced:  # a grammar allows only the first
            objects = objects[:1]
        separator = ""
        while (yield from cursor.take(before)):
            pieces: list[str] = []
            yield from cursor.until([between.split()[0], "\n"], pieces.append)
            yield from cursor.expect(between)
            if between.endswith("\n"):
                yield from cursor.take_exactly("\n")
            key = "".join(pieces).strip()
            self._write(f'{separator}"{escaped(key)}": ')
            separator = ", "
            yield from self._read_tagged_value(syntax, argument_schema(key, objects), parameters)
            yield from cursor.expect(after)

    def _read_tagged_value(self, syntax: Tagged, schema: JsonSchema, parameters: JsonSchema) -> Reading[None]:
        cursor = self._cursor
        if self._is_enforced and not is_plain_text(schema, parameters):  # the grammar has asked for JSON
            yield from LiteralReader(cursor, JSON).value(self._write)
            return
        before, _, after = syntax.literals
        value = _UnquotedValue(types_of(schema, parameters), self._write)
        if syntax.cdata and (yield from cursor.take_exactly(_CDATA)):
            yield from cursor.until([_END_CDATA], value.add)
            yield from cursor.expect(_END_CDATA)
        else:
            # A value that runs into the next argument has lost its closing tag, unless a grammar has seen to that.
            tags = [after.split()[0]] if self._is_enforced else [after.split()[0], before]
            line_break = "\n" if after.startswith("\n") else ""
            yield from cursor.until(tags, value.add, trim=lambda text: text.removesuffix(line_break))
        value.end()


class _UnquotedValue:
    """Writes a value that has no quotes as JSON of its schema's type. Text streams once it can be nothing else."""

    def __init__(self, types: set[str], write: Write) -> None:
        self._types = types
        self._write = write
        self._held = ""
        self._is_text = False

    def add(self, text: str) -> None:
        self._held += text
        if not self._is_text and self._must_be_text():
            self._is_text = True
            self._write('"')
        if self._is_text:
            self._write(escaped(self._held))
            self._held = ""

    def end(self) -> None:
        self._write('"' if self._is_text else json.dumps(self._typed(), ensure_ascii=False))

    def _must_be_text(self) -> bool:
        if self._types == {"string", "null"}:
            return not any(word.startswith(self._held) for word in NULL_WORDS)
        return self._types == {"string"}

    def _typed(self) -> object:
        """The value that the text spells. It stays text if it spells none, or one that fits the schema less well."""
        try:
            value = parse_literal(self._held)
        except MalformedCallError:
            return self._held
        fits = type_name(value) in self._types - {"string"}
        return value if fits or "string" not in self._types else self._held
