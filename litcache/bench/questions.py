"""A user's own questions, from a file of records with a context, a question and an answer."""

import warnings
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from litcache.errors import LitCacheError
from litcache.files import read_text
from litcache.files.records import JSON_SUFFIXES, field_name, is_missing, json_records, looks_like_json
from litcache.files.tables import table_records

# Each field's names, the usual one first. The others are those of SQuAD and LongBench.
_CONTEXT = ("context",)
_QUESTION = ("question", "input")
_ANSWER = ("answer", "answers")
_UNUSED = ("answer_prefix", "choices", "options", "system")  # which look as if they were used
_REMEDY = "Give each record a context, a question and an answer."


class QuestionRecord(NamedTuple):
    """One question about a context. A reply is right if it contains any of the answers."""

    place: str
    context: str
    question: str
    answers: tuple[str, ...]


def read_questions(path: Path, encoding: str | None = None) -> list[QuestionRecord]:
    """The records of JSON lines, a JSON list, or a table."""
    text = read_text(path, encoding)
    records: dict[str, Any]
    if not text.strip():
        records = {}
    elif looks_like_json(text) or path.suffix.lower() in JSON_SUFFIXES:
        records = json_records(text, str(path), lambda _: False)
    else:
        records = table_records(text, str(path), _is_header, _REMEDY)
    if not records:
        raise LitCacheError(f"{path} has no questions. {_REMEDY}")

    questions = []
    unused: set[str] = set()
    for place, record in records.items():
        if not isinstance(record, dict):
            raise LitCacheError(f"{place} is not an object. {_REMEDY}")
        fields = {field_name(name): value for name, value in record.items() if not _is_blank(value)}
        context = _text(_field(fields, _CONTEXT, place), "context", place)
        question = _text(_field(fields, _QUESTION, place), "question", place)
        questions.append(QuestionRecord(place, context, question, _answers(_field(fields, _ANSWER, place), place)))
        unused |= fields.keys() & _UNUSED
    if unused:
        names = ", ".join(map(repr, sorted(unused)))
        warnings.warn(f"The model does not see {names} of {path}. Put that in the question.", stacklevel=2)
    return questions


def _is_header(names: Collection[str], below_data: bool) -> bool:
    return all(any(name in names for name in field) for field in (_CONTEXT, _QUESTION, _ANSWER))


def _is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return is_missing(value) or value == []


def _field(fields: dict[str, Any], names: tuple[str, ...], place: str) -> Any:
    for name in names:
        if name in fields:
            return fields[name]
    raise LitCacheError(f"{place} has no {names[0]}. {_REMEDY}")


def _answers(value: Any, place: str) -> tuple[str, ...]:
    """One answer, a list of them, or SQuAD's {"text": [...]}."""
    if isinstance(value, dict) and "text" in value:
        value = value["text"]
    given = value if isinstance(value, list) else [value]
    answers = tuple(_text(answer, "answer", place) for answer in given if not _is_blank(answer))
    if not answers:
        raise LitCacheError(f"{place} has no answer. {_REMEDY}")
    return answers


def _text(value: Any, name: str, place: str) -> str:
    if isinstance(value, float) and value.is_integer():  # a column of years, after a trip through pandas
        value = int(value)
    if not isinstance(value, str | int | float):
        raise LitCacheError(f"{place}: the {name} must be text, not {str(value)[:60]}.")
    return str(value).strip()
