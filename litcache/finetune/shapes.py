"""The shapes that a record of training data may have: a pair, a conversation or a text."""

import json
import re
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from litcache.errors import LitCacheError
from litcache.files import decode_text, parse_json, plain_data
from litcache.files.records import field_name, is_missing, looks_like_json
from litcache.finetune.options import DataArgs
from litcache.finetune.rows import TrainingRow
from litcache.text.messages import REASONING_FIELDS, is_conversation, read_messages

_PROMPTS = ("instruction", "prompt", "question", "input")
_REPLIES = ("output", "completion", "response", "answer")
_CONTEXTS = ("input", "context")
_SYSTEMS = ("system", "system_prompt")
_CONVERSATIONS = ("messages", "conversations", "conversation")
_NAMED_FIELDS = 8
_PYTHON_LITERAL = re.compile(r"[\[{(]+'")  # what pandas writes in a CSV for a list or a dict


class NothingToLearnError(Exception):
    """A record is well formed but teaches nothing, so it is counted and left out."""

    def __init__(self, cause: str, place: str) -> None:
        super().__init__(cause, place)
        self.cause = cause
        self.place = place


class RecordReader:
    """Turns the records of one source into rows, and remembers which of their fields no row has taken."""

    def __init__(self, options: DataArgs, need_replies: bool) -> None:
        columns = (options.prompt_column, options.response_column, options.text_column)
        self.named_columns = [field_name(column) for column in columns if column is not None]
        self._need_replies = need_replies
        self._prompts = _names_to_try(options.prompt_column, _PROMPTS)
        self._replies = _names_to_try(options.response_column, _REPLIES)
        (self._text,) = _names_to_try(options.text_column, ("text",))
        self._only_text = options.text_column is not None
        self._unnamed_side = _unnamed_side(options, need_replies)
        self._beside_text: set[str] = set()
        self._beside_messages: set[str] = set()

    def is_header(self, names: Collection[str], below_data: bool) -> bool:
        """Whether a table's row with these cells names its columns. Below data, one word such as "text" is a value."""
        has_prompt = any(name in names for name in self._prompts)
        has_reply = any(name in names for name in self._replies)
        is_pair = has_prompt and (has_reply or not self._need_replies)
        if self.named_columns:
            return all(name in names for name in self.named_columns) and (is_pair or self._only_text)
        return is_pair or (not below_data and any(name in names for name in ("text", "chosen", *_CONVERSATIONS)))

    def header_remedy(self) -> str:
        if self.named_columns:
            return f"It must have {' and '.join([*map(repr, self.named_columns), *self._unnamed_side])}."
        return "Choose from them with prompt_column and response_column, or text_column."

    def row(self, given: Any, place: str) -> TrainingRow:
        """Raises LitCacheError for a malformed record, and NothingToLearnError for one that is to be left out."""
        if isinstance(given, str):
            return _text_row(_Record({self._text: given}, place), self._text)
        record = _Record({"messages": given} if isinstance(given, list) else given, place)
        if not self.named_columns and record.first_present(("chosen", "rejected")):
            raise LitCacheError(
                f"{place} has 'chosen' and 'rejected': preference training is not supported. "
                "To train on the chosen replies alone, give response_column chosen."
            )
        if self._is_text(record):
            row = _text_row(record, self._text)
            self._beside_text.update(record.unused())
        else:
            row = self._conversation_row(record)
            self._beside_messages.update(record.unused())
        return row

    def warn_of_unused_fields(self, source: str) -> None:
        """A user who has named the columns has chosen to leave the others, and is told only of reasoning."""
        unused = self._beside_messages
        if self.named_columns:
            unused = unused.intersection(REASONING_FIELDS)
        elif self._beside_text:
            warnings.warn(
                f"{source} is taken as plain text, without {_listed(self._beside_text)}. To learn one as a reply, "
                "give prompt_column text and response_column.",
                stacklevel=2,
            )
        if unused and self._need_replies:
            warnings.warn(f"These fields of {source} are not used: {_listed(unused)}.", stacklevel=2)

    def _is_text(self, record: "_Record") -> bool:
        if self.named_columns:
            return self._only_text
        if not record.first_present(["text"]) or record.first_filled(_CONVERSATIONS):
            return False
        has_both_sides = record.first_present(self._prompts) and record.first_present(self._replies)
        is_pair = has_both_sides and record.first_filled([*self._prompts, *self._replies])
        return not is_pair

    def _conversation_row(self, record: "_Record") -> TrainingRow:
        field = self._conversation_field(record)
        if field is not None:
            messages = read_messages(record.data(field), record.place_of(field))
        else:
            field = record.first_present(self._replies) or self._replies[0]
            messages = self._pair(record, field)
        system = record.first_filled(_SYSTEMS)
        if system is not None and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": record.text(system)})
        if not self.named_columns:
            _add_reasoning(record, messages[-1])
        if self._need_replies:
            _check_replies(messages, record.place_of(field))
        return TrainingRow(record.place, messages, tools=_tools(record))

    def _conversation_field(self, record: "_Record") -> str | None:
        """The field that holds the record's messages, or None if the record is a pair."""
        if self.named_columns:
            return None
        if filled := record.first_filled(_CONVERSATIONS):
            return filled
        blank = record.first_present(_CONVERSATIONS)
        if blank and not record.first_present(self._prompts):
            raise NothingToLearnError("empty", record.place_of(blank))
        return None

    def _pair(self, record: "_Record", reply_field: str) -> list[dict[str, Any]]:
        prompt_field = record.first_present(self._prompts) or self._prompts[0]
        messages = _turns(record, prompt_field, "user")
        last = messages[-1]
        for name in _CONTEXTS:
            if name not in (prompt_field, reply_field) and record.first_filled([name]):
                last["content"] = f"{last['content']}\n\n{record.text(name)}".strip("\n")
        if not last["content"].strip():
            raise NothingToLearnError("empty", record.place_of(prompt_field))
        messages = _history(record) + messages
        if self._need_replies:
            messages += _turns(record, reply_field, "assistant")
        return messages


class _Record:
    """The fields of one record, by their names in lower case. It notes which of them have been read."""

    def __init__(self, given: Any, place: str) -> None:
        if not isinstance(given, Mapping):
            shown = json.dumps(given, default=repr)[:40]
            raise LitCacheError(f"{place} is {shown}, where an object is needed. Repair it.")
        self.place = place
        self._fields = {field_name(str(name)): value for name, value in given.items()}
        self._read: set[str] = set()

    def place_of(self, name: str) -> str:
        return f"{self.place}, field {name!r}"

    def first_present(self, names: Sequence[str]) -> str | None:
        """The first of these fields that the record has. Nulls come last, since Parquet gives each row every field."""
        present = [name for name in names if name in self._fields]
        with_values = [name for name in present if not is_missing(self._fields[name])]
        return next(iter(with_values or present), None)

    def first_filled(self, names: Sequence[str]) -> str | None:
        return next((name for name in names if _is_filled(self._fields.get(name))), None)

    def has(self, name: str, kind: type) -> bool:
        value = self._fields.get(name)
        return isinstance(value, kind) and _is_filled(value)

    def unused(self) -> list[str]:
        """The fields that hold something and were not read. A column without a name is a table's index."""
        return [name for name, value in self._fields.items() if name and name not in self._read and _is_filled(value)]

    def value(self, name: str) -> Any:
        self._read.add(name)
        return self._fields.get(name)

    def data(self, name: str) -> Any:
        """A field that holds a list or an object, which a table can have only as JSON in a cell."""
        value = self.value(name)
        if isinstance(value, str) and _PYTHON_LITERAL.match(value):
            raise LitCacheError(
                f"{self.place_of(name)} is written as Python prints it, with single quotes, which is not JSON. "
                "Save the data as JSONL or Parquet, or put this column through json.dumps."
            )
        return parse_json(value, self.place_of(name)) if isinstance(value, str) else value

    def text(self, name: str) -> str:
        """A field that holds text. A null is empty, as a blank cell is. A number or an object is taken as its JSON."""
        if name not in self._fields:
            others = [repr(other) for other, given in self._fields.items() if given is not None]
            raise LitCacheError(
                f"{self.place_of(name)}: it is missing, and the row has {', '.join(others) or 'nothing'}. "
                "Add it, or name the fields with prompt_column and response_column."
            )
        value = self.value(name)
        if is_missing(value):
            return ""
        if isinstance(value, bytes):
            return decode_text(value, self.place_of(name))
        if isinstance(value, list) and all(map(_is_text_part, value)):
            return "".join(part["text"] for part in value)
        if isinstance(value, bool | int | float | list | tuple | dict):
            return json.dumps(value, ensure_ascii=False, default=str)
        return str(value)  # text, or a value such as a date or a decimal, which JSON would put in quotes


def _names_to_try(column: str | None, usual: tuple[str, ...]) -> tuple[str, ...]:
    return usual if column is None else (field_name(column),)


def _unnamed_side(options: DataArgs, need_replies: bool) -> list[str]:
    """Describes the column that a table needs besides, if the options name only one side of a pair."""
    if options.text_column is not None:
        return []
    if options.prompt_column is None:
        return ["a column of prompts, which prompt_column can name"]
    if options.response_column is None and need_replies:
        return ["a column of replies, which response_column can name"]
    return []


def _listed(names: Collection[str]) -> str:
    listed = ", ".join(map(repr, sorted(names)[:_NAMED_FIELDS]))
    return f"{listed} and others" if len(names) > _NAMED_FIELDS else listed


def _is_filled(value: Any) -> bool:
    is_empty = isinstance(value, Collection) and len(value) == 0
    return not is_empty and not is_missing(value)


def _is_text_part(item: Any) -> bool:
    """Whether this is a part of a message's content, and not an object of the user's own that has a `text`."""
    if not isinstance(item, dict) or not item.keys() <= {"type", "text"}:
        return False
    return isinstance(item.get("text"), str) and item.get("type") in (None, "text", "input_text", "output_text")


def _text_row(record: _Record, name: str) -> TrainingRow:
    text = record.text(name)
    if not text or text.isspace():
        raise NothingToLearnError("empty", record.place_of(name))
    return TrainingRow(record.place, text=text)


def _turns(record: _Record, name: str, role: str) -> list[dict[str, Any]]:
    """One side of a pair, which is a text or a list of messages."""
    value = record.value(name)
    if is_conversation(value):
        return read_messages(value, record.place_of(name))
    return [{"role": role, "content": record.text(name)}]


def _add_reasoning(record: _Record, message: dict[str, Any]) -> None:
    """Reasoning in a field of the record belongs to its last reply."""
    for name in REASONING_FIELDS:
        if record.has(name, str) and message["role"] == "assistant" and "reasoning_content" not in message:
            message["reasoning_content"] = record.text(name)


def _history(record: _Record) -> list[dict[str, Any]]:
    """The messages of the earlier turns, which Alpaca's format keeps in `history`."""
    if not record.first_filled(["history"]):
        return []
    pairs = record.data("history")
    if not isinstance(pairs, list) or not all(map(_is_pair_of_texts, pairs)):
        raise LitCacheError(f"{record.place_of('history')}: it must be a list of [prompt, reply] pairs. Repair it.")
    messages = []
    for prompt, reply in pairs:
        messages += [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]
    return messages


def _is_pair_of_texts(item: Any) -> bool:
    return isinstance(item, list) and len(item) == 2 and all(isinstance(text, str) for text in item)


def _tools(record: _Record) -> list[Any] | None:
    """The tools that a conversation offers, each in OpenAI's form, which is the one that templates read."""
    name = "functions" if record.has("functions", list) else "tools"  # the first is OpenAI's older name
    given = record.data(name) if record.first_filled([name]) else None
    if not given:
        return None
    tools = []
    for tool in plain_data(given if isinstance(given, list | tuple) else [given], record.place_of(name)):
        if isinstance(tool, str) and looks_like_json(tool):
            tool = parse_json(tool, record.place_of(name))
        is_bare_function = isinstance(tool, dict) and "name" in tool and "type" not in tool
        tools.append({"type": "function", "function": tool} if is_bare_function else tool)
    return tools


def _check_replies(messages: Sequence[dict[str, Any]], place: str) -> None:
    replies = [message for message in messages[1:] if message["role"] == "assistant"]
    if not replies:
        raise LitCacheError(f"{place}: no assistant replies to a message. Add a reply to learn.")
    filled = [reply for reply in replies if reply["content"].strip() or "tool_calls" in reply]
    if not filled:
        raise NothingToLearnError("empty", place)
    if all(reply.get("weight") == 0 for reply in filled):
        raise NothingToLearnError("all their replies have weight 0", place)
