"""Writes rules in llguidance's Lark syntax, for text in which some tags are tokens."""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from litcache.errors import OptionError
from litcache.generate.enforceable import json_rule, rewritten
from litcache.text.calls.marks import TagMarks
from litcache.text.calls.schemas import JsonSchema

ANY_TEXT = "/(?s:.*)/"

_MAX_CHARACTERS = 2**24  # each argument that refers to another part of its schema has a copy of it all
_MARK_OR_BREAK = re.compile("([\ud800-\udfff\n])")
_MARK = re.compile("([\ud800-\udfff])")


class LarkRules:
    """The rules of one grammar. Each method returns an expression, and keeps any rules that it refers to.

    Args:
        is_special: Whether llguidance keeps a token out of all text.
    """

    def __init__(self, marks: TagMarks, is_special: Callable[[int], bool]) -> None:
        self._marks = marks
        self._is_special = is_special
        self._rule_names: dict[tuple[str, str], str] = {}  # by options and body
        self._terminal_names: dict[str, str] = {}  # by body
        self._characters = 0

    def definition(self, start: str) -> str:
        """The text of the whole grammar, which begins with this expression."""
        rules = [f"{name}{options}: {body}" for (options, body), name in self._rule_names.items()]
        terminals = [f"{name}: {body}" for body, name in self._terminal_names.items()]
        return "\n".join([f"start: {start}", *rules, *terminals])

    def json(self, schema: Any, root: JsonSchema) -> str:
        """The rule for one part of a schema, which may refer to the others."""
        schema = schema if isinstance(schema, dict) else {}
        if '"$ref"' not in json.dumps(schema):
            return self.rule(json_rule(schema))
        return self.rule(json_rule({"allOf": [_moved(schema)], "$defs": {"whole": _moved(root)}}))

    def text_through(self, closing: str, without: Sequence[str] = ()) -> str:
        """Any text, up to and including the first closing tag."""
        marked = self._marks.marked(closing.lstrip())
        head, *rest = _MARK.split(marked, maxsplit=1)
        tail = self.literal(self._marks.spelled("".join(rest)))
        if not head:  # the tag begins with a token, which ends the text by itself
            return f"{self.text([closing.lstrip(), *without])} {tail}"
        # A lazy rule ends at the first place where it matches.
        lazy = self.rule(self.terminal(f"{self.text(without)} {quoted(head)}"), "[lazy]")
        return f"{lazy} {tail}"

    def text(self, without: Sequence[str]) -> str:
        """Any text that holds none of these tags."""
        parts = [ANY_TEXT]
        for tag in without:
            marked = self._marks.marked(tag)
            tokens = [self._marks.ids[mark] for mark in _MARK.findall(marked)]
            if not any(map(self._is_special, tokens)):  # a special token is in no text anyway
                start = self._marks.spelled(marked[0]) if _MARK.match(marked) else tag
                parts.append(f"~({ANY_TEXT} {quoted(start)} {ANY_TEXT})")
        return self.terminal(" & ".join(parts))

    def literal(self, literal: str, text: str = "") -> str:
        """Exactly this text, in which each tag that is a token must be that token. `text` goes before it, as text."""
        pieces = _MARK.split(self._marks.marked(literal))
        pieces[0] = text + pieces[0]
        return " ".join(self._piece(piece) for piece in pieces if piece)

    def layout(self, literal: str) -> str:
        """As `literal`, but line breaks are optional, since the templates of one format differ in those."""
        pieces = _MARK_OR_BREAK.split(self._marks.marked(literal))
        return " ".join('"\\n"?' if piece == "\n" else self._piece(piece) for piece in pieces if piece)

    def _piece(self, piece: str) -> str:
        return f"<[{self._marks.ids[piece]}]>" if piece in self._marks.ids else quoted(piece)

    def rule(self, body: str, options: str = "") -> str:
        """Returns the name of a rule with this body. Rules that are alike share a name."""
        self._characters += len(body)
        if self._characters > _MAX_CHARACTERS:
            raise OptionError("The schemas are too large to be enforced. Shorten them, or offer fewer tools.", "tools")
        return self._rule_names.setdefault((options, body), f"rule_{len(self._rule_names)}")

    def terminal(self, body: str) -> str:
        """Returns the name of a terminal, which llguidance matches as one regular expression."""
        return self._terminal_names.setdefault(body, f"TEXT_{len(self._terminal_names)}")


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _moved(schema: JsonSchema) -> Any:
    """The schema with its references pointing into a copy of their root that lies under $defs/whole."""

    def redirect(part: dict[str, Any], _: str) -> dict[str, Any]:
        if isinstance(part.get("$ref"), str) and part["$ref"].startswith("#"):
            part["$ref"] = "#/$defs/whole" + part["$ref"][1:]
        return {keyword: value for keyword, value in part.items() if keyword not in ("$id", "$schema")}

    return rewritten(schema, redirect)
