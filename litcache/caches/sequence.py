"""One sequence: its tokens, its storage, and the ways back to a shorter length."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from litcache.caches.history import Compression, History
from litcache.caches.inputs import Inputs
from litcache.caches.layout import TensorKey
from litcache.caches.span import Span
from litcache.caches.step_log import StepLog
from litcache.caches.storage import Storage, copies_of


@dataclass(eq=False)
class Checkpoint:
    """A copy of the tensors that later tokens overwrite. It never changes, so forks share it."""

    length: int
    tensors: dict[TensorKey, Tensor]
    last_used: int = 0
    is_branch_point: bool = False  # whether prompts part from each other here, as the prefix cache has seen
    is_from_file: bool = False
    nbytes: int = field(init=False)

    def __post_init__(self) -> None:
        self.nbytes = sum(tensor.nbytes for tensor in self.tensors.values())


@dataclass
class Tentative:
    """The state before the tentative tokens, and for each of their steps what the replayed slots were given."""

    base: Checkpoint
    log: list[StepLog] = field(default_factory=list)

    @property
    def nbytes(self) -> int:
        return self.base.nbytes + sum(step.nbytes for step in self.log)


class SequenceState:
    """All that the caches remember of one sequence.

    Attributes:
        min_rewind_length: The rings of sliding windows hold whole windows for the lengths from here on.
        long_rope: Whether its keys were rotated with LongRoPE's frequencies for long sequences.
        adapter: The named adapter that computed it.
        is_pinned: Whether it is a prefix that must not make way for another.
    """

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self.layout = storage.layout
        self.tokens: list[int] = []
        self.min_rewind_length = 0
        self.long_rope = False
        self.adapter: str | None = None
        self.checkpoints: dict[int, Checkpoint] = {}
        self.tentative: Tentative | None = None
        self.compression: Compression | None = None
        self.is_pinned = False
        self.last_used = 0

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def settled_length(self) -> int:
        """Its length without the tentative tokens."""
        return self.tentative.base.length if self.tentative else len(self)

    def history(self) -> History:
        return History(self.tokens, self._shortest_held(), tuple(self.checkpoints), self.compression, self.adapter)

    @property
    def compressed_length(self) -> int:
        return 0 if self.compression is None else self.compression.length

    # Going forward

    def begin_step(self, tokens: Sequence[int], past: int, logit_count: int = 0) -> Span:
        """Lets bounded caches evict, and returns the span for these tokens. The caller must then run that step."""
        for slot in self.layout.evicting_slots:
            self.storage.evict(slot, past)
        return Span(self.storage, tokens, past, logit_count, self.long_rope, self.adapter)

    def end_step(self, tokens: Sequence[int], log: Mapping[int, Inputs] | None = None) -> None:
        """Notes that a step has run. With the `log` of its own inputs, the tokens are tentative."""
        if log is None:
            self.tentative = None
        elif log and self.tentative:
            self.tentative.log.append(StepLog.of(log))
        self.tokens += tokens
        self.min_rewind_length = max(self.min_rewind_length, self.layout.min_rewind_length(len(self)))

    def begin_tentative(self) -> None:
        """Keeps a copy to replay from, unless earlier tentative tokens already have one."""
        if self.tentative is None:
            self.tentative = Tentative(self.copy_out(self.layout.replayed))

    def copy_out(self, keys: Iterable[TensorKey]) -> Checkpoint:
        """A checkpoint of these tensors at the present length."""
        tensors = dict(self.storage.read(keys, len(self), min_rewind_length=len(self)))
        return Checkpoint(len(self), dict(zip(tensors, copies_of(list(tensors.values())), strict=True)))

    def copy_from(self, source: "SequenceState", length: int) -> None:
        """Becomes the first `length` tokens of `source`, whose history must reach that length."""
        if source.holds(length):
            self.storage.copy_from(source.storage, self.layout.keys, length, source.min_rewind_length)
            self.min_rewind_length = source.min_rewind_length
        else:
            self.storage.copy_from(source.storage, self.layout.append_only, length, source.min_rewind_length)
            self.restore(source.checkpoints[length])
        self.tokens = list(source.tokens)
        self.checkpoints = source.checkpoints
        self.long_rope = source.long_rope
        self.adapter = source.adapter
        self.compression = source.compression
        self._forget_after(length)

    # Going back

    def holds(self, length: int) -> bool:
        """Whether it can be cut to this length as it is, with no checkpoint and no replay."""
        return length == len(self) or length >= self._shortest_held()

    def _shortest_held(self) -> int:
        """The shortest length that it `holds`."""
        return len(self) if self.layout.replayed else max(self.min_rewind_length, self.compressed_length)

    def reachable(self, length: int) -> int:
        """The largest length up to this one that `truncate` can reach."""
        if length >= self.settled_length:
            return min(length, len(self))
        return self.history().reachable(length)

    def truncate(self, length: int) -> None:
        """Goes back to a length that is reachable, and not zero."""
        tentative = self.tentative
        self.tentative = None
        if not self.holds(length):
            if tentative and length >= tentative.base.length:
                self._replay(tentative, length)
            else:
                self.restore(self.checkpoints[length])
        self._forget_after(length)

    def recover(self, length: int, attempted: int) -> int:
        """Goes back as near as it can to `length` after a step up to `attempted` has failed. Returns where it is.

        Only append-only tensors and the untouched part of rings can be trusted then.
        """
        self.min_rewind_length = max(self.min_rewind_length, self.layout.min_rewind_length(attempted))
        if self.layout.replayed or length < self.min_rewind_length:
            self.tentative = None
            length = max((saved for saved in self.checkpoints if saved <= length), default=0)
            if length:
                self.restore(self.checkpoints[length])
        self._forget_after(length)
        return length

    def restore(self, checkpoint: Checkpoint) -> None:
        """Puts back the tensors that later tokens overwrite."""
        self.storage.write(checkpoint.tensors.items(), checkpoint.length)
        self.min_rewind_length = self.layout.min_rewind_length_of_copy(checkpoint.length)

    def _forget_after(self, length: int) -> None:
        del self.tokens[length:]
        self.checkpoints = {saved: checkpoint for saved, checkpoint in self.checkpoints.items() if saved <= length}
        self.storage.rewind_segments(length)

    def _replay(self, tentative: Tentative, length: int) -> None:
        """From the state before the tentative tokens, runs only the caches again, over those that stay."""
        past = tentative.base.length
        self.storage.write(tentative.base.tensors.items(), past)
        for step in tentative.log:
            count = min(length - past, step.tokens)
            if count == 0:
                break
            step.replay(self.begin_step(self.tokens[past : past + count], past), self.layout)
            past += count
