"""One sequence: its tokens, its storage, and the ways back to a shorter length."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from litcache.caches.base import Inputs
from litcache.caches.batch import Batch, Feed
from litcache.caches.storage import Key, Storage


def common_length(a: list[int], b: list[int]) -> int:
    low, high = 0, min(len(a), len(b))
    while low < high:  # comparing slices is far quicker than a loop over tokens
        middle = (low + high + 1) // 2
        low, high = (middle, high) if a[low:middle] == b[low:middle] else (low, middle - 1)
    return low


@dataclass(eq=False)
class Checkpoint:
    """A copy of the tensors that later tokens overwrite. It never changes, so forks share it."""

    length: int
    tensors: dict[Key, Tensor]
    last_used: int = 0
    nbytes: int = field(init=False)

    def __post_init__(self) -> None:
        self.nbytes = sum(tensor.nbytes for tensor in self.tensors.values())


@dataclass
class Tentative:
    """The state before the tentative tokens, and what each layer's cache was given for them."""

    base: Checkpoint
    log: list[dict[int, Inputs]] = field(default_factory=list)

    @property
    def nbytes(self) -> int:
        return self.base.nbytes + sum(
            x.nbytes for step in self.log for layer in step.values() for x in layer.per_token()
        )


class Sequence:
    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self.layout = storage.layout
        self.tokens: list[int] = []
        self.floor = 0  # rings hold whole windows for the lengths from here on
        self.long_rope = False  # which frequencies its keys were rotated with
        self.checkpoints: dict[int, Checkpoint] = {}
        self.tentative: Tentative | None = None

    def __len__(self) -> int:
        return len(self.tokens)

    def feed(self, tokens: list[int], past: int, logits: int) -> Feed:
        """Readies the storage for a step, which must follow."""
        self.storage.upkeep(past)
        return Feed(tokens, past, logits, self.long_rope, self.storage.states, self.storage.addresses())

    def copy_out(self, keys: Iterable[Key]) -> Checkpoint:
        tensors = self.storage.read(keys, len(self), floor=len(self))
        return Checkpoint(len(self), {key: x.clone(memory_format=torch.contiguous_format) for key, x in tensors})

    def begin_tentative(self) -> None:
        self.tentative = self.tentative or Tentative(self.copy_out(self.layout.replayed))

    def advance(self, tokens: list[int], inputs: dict[int, Inputs] | None, rows: slice) -> None:
        """Records a step. Given the step's `inputs`, of which `rows` are its own, the tokens are tentative."""
        if inputs is None:
            self.tentative = None
        elif inputs and self.tentative:
            own = {i: layer.with_tensors([x[rows].clone() for x in layer.per_token()]) for i, layer in inputs.items()}
            self.tentative.log.append(own)
        self.tokens += tokens
        self.floor = max(self.floor, self.layout.floor_after(len(self)))

    def holds(self, length: int) -> bool:
        """Whether the storage, as it stands, is also that of this length."""
        return length == len(self) or (not self.layout.replayed and length >= self.floor)

    def reachable(self, length: int) -> int:
        length = min(length, len(self))
        if self.holds(length) or (self.tentative and length >= self.tentative.base.length):
            return length
        return max((saved for saved in self.checkpoints if saved <= length), default=0)

    def truncate(self, length: int) -> None:
        """`length` must be reachable, and not zero."""
        tentative, self.tentative = self.tentative, None
        if not self.holds(length):
            if tentative and length >= tentative.base.length:
                self._replay(tentative, length)
            else:
                self.restore(self.checkpoints[length])
        self.forget_after(length)

    def restore(self, checkpoint: Checkpoint) -> None:
        self.storage.write(checkpoint.tensors.items(), checkpoint.length)
        self.floor = self.layout.floor_of_copy(checkpoint.length)

    def forget_after(self, length: int) -> None:
        del self.tokens[length:]
        self.checkpoints = {saved: checkpoint for saved, checkpoint in self.checkpoints.items() if saved <= length}

    def copy_from(self, source: "Sequence", length: int) -> None:
        """Becomes the first `length` tokens of `source`, which must hold that length or have a checkpoint there."""
        held = source.holds(length)
        keys = self.layout.keys if held else self.layout.append_only
        self.storage.write(source.storage.read(keys, length, source.floor), length)
        self.floor = source.floor
        if not held:
            self.restore(source.checkpoints[length])
        self.tokens, self.checkpoints, self.long_rope = list(source.tokens), source.checkpoints, source.long_rope
        self.forget_after(length)

    def _replay(self, tentative: Tentative, length: int) -> None:
        """From the base, runs only the caches again, over the tokens that stay."""
        past = tentative.base.length
        self.storage.write(tentative.base.tensors.items(), past)
        for step in tentative.log:
            count = min(length - past, len(next(iter(step.values())).q))
            if count == 0:
                break
            feeds = [self.feed(self.tokens[past : past + count], past, logits=0)]
            batch = Batch(feeds, self.layout.layers, (), self.layout.device)
            for index, inputs in step.items():
                accepted = inputs.with_tensors([x[:count] for x in inputs.per_token()])
                self.layout.strategies[index]._attend_batch(accepted, batch, index)
            past += count
