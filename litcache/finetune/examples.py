"""Examples: token ids, each with a flag that says whether it is trained on."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, overload

import numpy as np

from litcache.finetune.options import TrainingOptions

MAX_HELD_OUT = 200

_TEXT_PROMPT_LENGTH = 16


class Example(NamedTuple):
    """An example is one sequence that the model is trained on."""

    ids: np.ndarray
    trained: np.ndarray  # whether the loss covers each id; never the first, which nothing predicts

    @classmethod
    def of(cls, ids: Sequence[int] | np.ndarray, replies: Sequence[range]) -> "Example":
        trained = np.zeros(len(ids), bool)
        for reply in replies:
            trained[max(1, reply.start) : reply.stop] = True
        return cls(np.array(ids, np.int32), trained)

    @property
    def prompt(self) -> list[int]:
        """The ids before the first reply, or the first few ids of a plain text."""
        length = int(self.trained.argmax())
        if length <= 1:
            length = min(_TEXT_PROMPT_LENGTH, len(self.ids) - 1)
        ids: list[int] = self.ids[:length].tolist()
        return ids


class ExampleList(Sequence[Example]):
    """Holds examples end to end, in five bytes a token. Two arrays for each would outweigh a short one."""

    def __init__(self, examples: Iterable[Example]) -> None:
        self._ids = array("i")
        self._trained = bytearray()
        bounds = array("q", [0])
        for example in examples:
            self._ids.frombytes(example.ids.tobytes())
            self._trained += example.trained.tobytes()
            bounds.append(len(self._ids))
        self._starts = np.array(bounds[:-1])
        self._stops = np.array(bounds[1:])

    def __len__(self) -> int:
        return len(self._starts)

    def __iter__(self) -> Iterator[Example]:
        return (self[index] for index in range(len(self)))

    @overload
    def __getitem__(self, index: int) -> Example: ...

    @overload
    def __getitem__(self, index: slice) -> list[Example]: ...

    def __getitem__(self, index: int | slice) -> Example | list[Example]:
        if isinstance(index, slice):
            return [self[number] for number in range(len(self))[index]]
        tokens = slice(self._starts[index], self._stops[index])
        return Example(np.frombuffer(self._ids[tokens], np.int32), np.frombuffer(self._trained[tokens], bool))

    def take_out(self, indices: Iterable[int]) -> list[Example]:
        """Removes these examples, and returns them in order."""
        ordered = sorted(indices)
        taken = [self[index] for index in ordered]
        self._starts = np.delete(self._starts, ordered)
        self._stops = np.delete(self._stops, ordered)
        return taken


def hold_out(count: int, options: TrainingOptions) -> set[int]:
    """Chooses which of `count` examples are for validation. If their share is less than one example, none is."""
    size = min(int(count * options.data.val_split_fraction), MAX_HELD_OUT)
    return set(np.random.default_rng(options.loop.seed).permutation(count)[:size].tolist())
