"""From a user's files to conversations and texts. A bad row is named here, before any model is needed."""

import json
import math
import os
import re
import warnings
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from litcache.errors import LitCacheError
from litcache.files import as_path, parse_json, read_text
from litcache.finetune.options import DataArgs
from litcache.text.records import JSON_SUFFIXES, field_name, json_records, looks_like_json, table_records

Data = str | os.PathLike[str] | Sequence[Any]

_PROMPTS = ("instruction", "prompt", "question", "input")
_REPLIES = ("output", "completion", "response", "answer")
_SYSTEMS = ("system", "system_prompt")
_CONVERSATIONS = ("messages", "conversations", "conversation")
_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    "tool": "tool",
}
_TABLE_SUFFIXES = (".csv", ".tsv")
_TEXT_SUFFIXES = (".txt", ".md")
_NAMED_ROWS = 5


class TrainingRow(NamedTuple):
    """A conversation or, if it has no messages, a text."""

    place: str
    messages: Sequence[dict[str, Any]] = ()
    text: str = ""
    tools: Any = None


class TrainingRows(NamedTuple):
    train: list[TrainingRow]
    validation: list[TrainingRow] | None


def name_places(places: Sequence[str]) -> str:
    more = len(places) - _NAMED_ROWS
    return "; ".join(places[:_NAMED_ROWS]) + (f"; and {more} more" if more > 0 else "")


def read_rows(data: Data, options: DataArgs, need_replies: bool = True) -> TrainingRows:
    reader = _Reader(options, need_replies)
    if isinstance(data, list | tuple):
        train, validation = reader.rows({f"data, item {n}": x for n, x in enumerate(data, start=1)}, "data"), None
    else:
        path = as_path(data)  # type: ignore[arg-type]
        train_files, validation_files = _sort_folder(path) if path.is_dir() else ([path], [])
        train, validation = reader.files(train_files), reader.files(validation_files) or None
    return TrainingRows(train, validation if options.val_data is None else reader.files([as_path(options.val_data)]))


def _sort_folder(folder: Path) -> tuple[list[Path], list[Path]]:
    suffixes = (*JSON_SUFFIXES, *_TABLE_SUFFIXES, *_TEXT_SUFFIXES)
    files = sorted(path for path in folder.iterdir() if path.suffix.lower() in suffixes and path.name[0] != ".")

    def named(paths: list[Path], *words: str) -> list[Path]:
        return [path for path in paths if set(words) & set(re.findall("[a-z]+", path.stem.lower()))]

    validation = named(files, "val", "valid", "validation", "dev", "eval")
    others = [path for path in files if path not in validation and path.stem.lower() not in ("readme", "license")]
    train = named(others, "train", "training") or [path for path in others if path not in named(others, "test")]
    if train and (unused := [path.name for path in others if path not in train]):
        warnings.warn(f"By their names, these files in {folder} are not used: {name_places(unused)}.", stacklevel=2)
    if not train:
        raise LitCacheError(f"{folder} has no file to train on. Add one that ends in {', '.join(suffixes)}.")
    return train, validation


class _Reader:
    def __init__(self, options: DataArgs, need_replies: bool) -> None:
        self._need_replies = need_replies
        columns = (options.prompt_column, options.response_column, options.text_column)
        self._named = [field_name(column) for column in columns if column is not None]
        self._prompts, self._replies, self._texts = (
            usual if column is None else (field_name(column),)
            for column, usual in zip(columns, (_PROMPTS, _REPLIES, ("text",)), strict=True)
        )
        self._beside_text: set[str] = set()
        self._only_text = options.text_column is not None

    def files(self, paths: Sequence[Path]) -> list[TrainingRow]:
        return [row for path in paths for row in self.rows(self._records(path), str(path))]

    def rows(self, records: Mapping[str, Any], source: str) -> list[TrainingRow]:
        rows = {place: self._row(record, place) for place, record in records.items()}
        empty = [f"{place}, field {row!r}" for place, row in rows.items() if isinstance(row, str)]
        if len(empty) == len(rows):
            cause = f" Empty: {name_places(empty)}." if empty else ""
            raise LitCacheError(f"{source} has no examples.{cause} Check the file.")
        if others := ", ".join(map(repr, sorted(self._beside_text)[:_NAMED_ROWS])):
            self._beside_text.clear()
            warnings.warn(
                f"{source} is taken as plain text, without {others}. To learn one as a reply, give prompt_column text "
                "and response_column.",
                stacklevel=2,
            )
        if empty:
            warnings.warn(f"Left out {len(empty)} of {len(rows)} rows as empty: {name_places(empty)}.", stacklevel=2)
        return [row for row in rows.values() if isinstance(row, TrainingRow)]

    def _records(self, path: Path) -> Mapping[str, Any]:
        suffix = path.suffix.lower()
        if suffix in (".xlsx", ".xls", ".parquet", ".arrow", ".gz", ".zip", ".pdf", ".docx"):
            raise LitCacheError(f"{path} is not JSON, JSONL, CSV or text. Save it as one of those.")
        text = read_text(path)
        if not text.strip():
            return {}
        if looks_like_json(text) or suffix in JSON_SUFFIXES:
            return json_records(text, str(path), _is_conversation)
        if suffix in _TABLE_SUFFIXES or self._named:
            remedy = f"It must have {' and '.join(map(repr, self._named))}." if self._named else ""
            remedy = remedy or "Choose from them with prompt_column and response_column, or text_column."
            return table_records(text, str(path), self._is_header, remedy)
        return {str(path): text}

    def _is_header(self, names: Collection[str], below_data: bool) -> bool:
        groups = (self._prompts, self._replies) if self._need_replies else (self._prompts,)
        paired = all(set(group) & set(names) for group in groups)
        if self._named:
            return set(self._named) <= set(names) and (paired or self._only_text)
        return paired or (not below_data and bool({"text", "chosen", *_CONVERSATIONS} & set(names)))

    def _row(self, record: Any, place: str) -> TrainingRow | str:
        """A row or, if it is empty, the name of its empty field."""
        if isinstance(record, str):
            return TrainingRow(place, text=record) if record.strip() else "text"
        fields = {"messages": record} if isinstance(record, list) else _fields(record, place)
        if not self._named and {"chosen", "rejected"} & fields.keys():
            raise LitCacheError(
                f"{place} has 'chosen' and 'rejected': preference training is not supported. "
                "To train on the chosen replies alone, give response_column chosen."
            )
        listed = None if self._named else next((name for name in _CONVERSATIONS if fields.get(name)), None)
        prompt, reply = (next((n for n in names if n in fields), None) for names in (self._prompts, self._replies))
        if self._only_text or (not self._named and not listed and not (prompt and reply) and "text" in fields):
            text = _text(fields, self._texts[0], place)
            self._beside_text |= set() if self._only_text else {name for name in fields if name and name != "text"}
            return TrainingRow(place, text=text) if text.strip() else self._texts[0]
        if listed:
            messages = _messages(_unpacked(fields[listed], f"{place}, field {listed!r}"), f"{place}, field {listed!r}")
        else:
            messages = _turns(fields, prompt or self._prompts[0], "user", place)
            extras = [name for name in ("input", "context") if name not in (prompt, reply)]
            for name in filter(fields.get, extras):
                messages[-1]["content"] = f"{messages[-1]['content']}\n\n{_text(fields, name, place)}".strip("\n")
            if not messages[-1]["content"].strip():
                return prompt or ""
            messages = _history(fields, place) + messages
            if self._need_replies:
                messages += _turns(fields, reply or self._replies[0], "assistant", place)
        if (system := next(filter(fields.get, _SYSTEMS), None)) and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": _text(fields, system, place)})
        replies = [message for message in messages[1:] if message["role"] == "assistant"]
        if self._need_replies and not replies:
            raise LitCacheError(f"{place}, field {listed!r}: no assistant replies to a message. Add a reply to learn.")
        if self._need_replies and not any(m["content"].strip() or m.get("tool_calls") for m in replies):
            return listed or reply or ""
        return TrainingRow(place, messages, tools=_unpacked(fields.get("tools") or None, f"{place}, field 'tools'"))


def _is_conversation(items: list[Any]) -> bool:
    return bool(items) and all(isinstance(item, dict) and ("role" in item or "from" in item) for item in items)


def _fields(record: Any, place: str) -> dict[str, Any]:
    if not isinstance(record, Mapping):
        raise LitCacheError(
            f"{place} is {json.dumps(record, default=repr)[:40]}, where an object is needed. Repair it."
        )
    return {field_name(str(name)): value for name, value in record.items()}


def _unpacked(value: Any, place: str) -> Any:
    """A table can hold a list only as JSON in a cell."""
    return parse_json(value, place) if isinstance(value, str) else value


def _text(fields: Mapping[str, Any], name: str, place: str) -> str:
    value = fields.get(name)
    if isinstance(value, list) and all(isinstance(x, dict) and isinstance(x.get("text"), str) for x in value):
        return "".join(part["text"] for part in value)
    if value is None or (isinstance(value, float) and math.isnan(value)):  # as pandas writes a blank
        others = ", ".join(repr(other) for other, given in fields.items() if given is not None) or "nothing"
        raise LitCacheError(
            f"{place}, field {name!r}: it is missing, and the row has {others}. "
            "Add it, or name the fields with prompt_column and response_column."
        )
    if isinstance(value, list | dict) and name in ("content", "value"):
        raise LitCacheError(f"{place}, field {name!r}: it has a part that is not text. Only text is supported.")
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _history(fields: Mapping[str, Any], place: str) -> list[dict[str, Any]]:
    """Alpaca's earlier turns."""
    where = f"{place}, field 'history'"
    pairs = _unpacked(fields.get("history") or [], where)
    if not isinstance(pairs, list) or not all(isinstance(x, list) and list(map(type, x)) == [str, str] for x in pairs):
        raise LitCacheError(f"{where}: it must be a list of [prompt, reply] pairs. Repair it.")
    return [{"role": role, "content": x} for pair in pairs for role, x in zip(("user", "assistant"), pair, strict=True)]


def _turns(fields: Mapping[str, Any], name: str, role: str, place: str) -> list[dict[str, Any]]:
    value = fields.get(name)
    if isinstance(value, list) and _is_conversation(value):
        return _messages(value, f"{place}, field {name!r}")
    return [{"role": role, "content": _text(fields, name, place)}]


def _messages(items: Any, place: str) -> list[dict[str, Any]]:
    if not isinstance(items, list) or not items:
        raise LitCacheError(f"{place}: it must be a list of messages. Repair it.")
    messages = []
    for number, item in enumerate(items, start=1):
        fields = _fields(item, where := f"{place}, message {number}")
        speaker = field_name(_text(fields, "from" if "from" in fields else "role", where))
        if speaker not in _ROLES:
            raise LitCacheError(f"{where}: the role {speaker!r} is unknown. Use system, user, assistant or tool.")
        silent = fields.get("tool_calls") and fields.get("content") is None
        content = "" if silent else _text(fields, "value" if "value" in fields else "content", where)
        others = {name: value for name, value in fields.items() if name not in ("from", "value") and value is not None}
        messages.append(others | {"role": _ROLES[speaker], "content": content})
    return messages
