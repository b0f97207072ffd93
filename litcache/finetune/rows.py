"""Rows of training data, and the tally of what in them is not trained on."""

import json
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

_NAMED_PLACES = 5


class TrainingRow(NamedTuple):
    """A row is a conversation or, if it has no messages, a text. `place` says where the user can find it."""

    place: str
    messages: Sequence[dict[str, Any]] = ()
    text: str = ""
    tools: Any = None


class RowList:
    """Holds rows in about the room that their file takes: a conversation is kept as JSON, and not as objects."""

    def __init__(self) -> None:
        self._rows: list[TrainingRow | bytes] = []
        self.has_conversations = False
        self.has_reasoning = False

    def append(self, row: TrainingRow) -> None:
        if not row.messages:
            self._rows.append(row)
            return
        self._rows.append(json.dumps(row, ensure_ascii=False).encode(errors="surrogatepass"))
        self.has_conversations = True
        self.has_reasoning = self.has_reasoning or any(map(_reasons, row.messages))

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> TrainingRow:
        row = self._rows[index]
        return TrainingRow(*json.loads(row)) if isinstance(row, bytes) else row

    def __iter__(self) -> Iterator[TrainingRow]:
        return (self[index] for index in range(len(self)))


class TrainingRows(NamedTuple):
    """These are all the rows of a run. Without rows of its own, validation takes some of the training examples."""

    train: RowList
    validation: RowList | None


class RowTally:
    """Counts the rows that have each problem, and remembers where the first few are.

    A problem is worded to follow "3 of 50 rows", as in "are left out, as empty".
    """

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._places: defaultdict[str, list[str]] = defaultdict(list)

    def add(self, problem: str, place: str) -> None:
        self._counts[problem] += 1
        if self._counts[problem] <= _NAMED_PLACES:
            self._places[problem].append(place)

    def sentences(self, total: int) -> list[str]:
        return [
            f"{count} of {total} rows {problem}: {name_places(self._places[problem], count)}."
            for problem, count in self._counts.items()
        ]

    def warn(self, total: int) -> None:
        for sentence in self.sentences(total):
            warnings.warn(sentence, stacklevel=2)


def name_places(places: Sequence[str], count: int | None = None) -> str:
    """Lists the first few places, and says how many more there are, of `count` in all."""
    named = "; ".join(places[:_NAMED_PLACES])
    more = (count or len(places)) - _NAMED_PLACES
    return f"{named}; and {more} more" if more > 0 else named


def _reasons(message: dict[str, Any]) -> bool:
    """Whether this is a reply with reasoning, in a field of its own or before `</think>` in its text."""
    if message["role"] != "assistant":
        return False
    before, closing_tag, _ = message["content"].partition("</think>")
    inline = before.replace("<think>", "") if closing_tag else ""
    return bool(inline.strip() or message.get("reasoning_content", "").strip())
