"""What a plan's appends gave."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import accumulate

from litcache.caches.history import SequenceKey
from litcache.model.step import Output
from litcache.runtime.micro_batches import Appends


class Outputs(Mapping[SequenceKey, Output]):
    """Each sequence's output. They are views of one tensor, made only when asked for, since a batch needs none.

    Attributes:
        logits: The rows of all sequences, in the order of the appends.
    """

    def __init__(self, appends: Appends, joined: Output) -> None:
        self._appends = appends
        self.logits, self._hidden = joined

    def __getitem__(self, key: SequenceKey) -> Output:
        append = self._appends[key]
        logits = hidden = None
        if self.logits is not None and append.logit_count:
            end = self._logit_ends[key]
            logits = self.logits[end - append.logit_count : end]
        if self._hidden is not None:
            start = self._token_starts[key]
            hidden = self._hidden[start : start + len(append.tokens)]
        return Output(logits, hidden)

    def __iter__(self) -> Iterator[SequenceKey]:
        return iter(self._appends)

    def __len__(self) -> int:
        return len(self._appends)

    @cached_property
    def _logit_ends(self) -> dict[SequenceKey, int]:
        ends = accumulate(append.logit_count for append in self._appends.values())
        return dict(zip(self._appends, ends, strict=True))

    @cached_property
    def _token_starts(self) -> dict[SequenceKey, int]:
        starts = {}
        start = 0
        for key, append in self._appends.items():
            starts[key] = start
            start += len(append.tokens)
        return starts
