"""What the pool needs of a strategy beyond `allocate` and `attend`, and how it is done for a user's own."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import ClassVar

import torch
from torch import Tensor

from litcache import ops
from litcache.caches.base import AppendOnly, KVCache, LayerSpec, Marks, Mutable, Ring, State
from litcache.caches.inputs import Inputs
from litcache.caches.shard import Place
from litcache.errors import CacheError
from litcache.ops.delta_rule import RawGates
from litcache.ops.reference import SlotKind
from litcache.ops.table import SlotRows, StateRow

Methods = tuple[object, object] | None


def methods_of(strategy: KVCache) -> Methods:
    """The functions behind its `allocate` and `attend`, by which to tell whether a user has replaced them."""
    return getattr(strategy.allocate, "__func__", None), getattr(strategy.attend, "__func__", None)


def copy_into_corner(target: Tensor, source: Tensor) -> None:
    """Copies the part that both have, from the start of each dimension."""
    corner = tuple(slice(min(sizes)) for sizes in zip(target.shape, source.shape, strict=True))
    target[corner] = source[corner]


class Driver:
    """Runs one strategy in one cache slot, for all sequences.

    This class serves any strategy, from its `attend` and from the marks on its tensors. Each built-in strategy has a
    subclass, which knows its kernels and the layout of its tensors.

    Attributes:
        marks: The strategy's tensors for one token, on the meta device.
        ring: One of them, if they are the ring of a sliding window.
    """

    strategy_class: ClassVar[type] = KVCache
    kernel_methods: ClassVar[Methods] = None  # the `allocate` and `attend` that its kernels match
    evicts: ClassVar[bool] = False

    def __init__(self, strategy: KVCache, layer: LayerSpec) -> None:
        self.strategy = strategy
        self.layer = layer
        self.marks = {
            name: replace(mark, tensor=torch.empty(mark.tensor.shape, dtype=mark.tensor.dtype, device="meta"))
            for name, mark in self.allocate(1).items()
        }
        self.ring = next((mark for mark in self.marks.values() if isinstance(mark, Ring)), None)

    def allocate(self, capacity: int) -> Marks:
        marks = self.strategy.allocate(self.layer, capacity)
        if not isinstance(marks, Mapping) or not all(isinstance(x, AppendOnly | Mutable) for x in marks.values()):
            raise CacheError(f"{self.name}.allocate must return {{name: AppendOnly(...) or Mutable(...)}}.")
        return marks

    @property
    def name(self) -> str:
        """The strategy's name, as errors and saved caches give it."""
        return type(self.strategy).__name__

    @property
    def output_shape(self) -> tuple[int, int]:
        """The heads and the size of one token's output."""
        return max(self.layer.query_heads, self.layer.value_heads), self.layer.value_size

    # Running a step

    def attend(self, inputs: Inputs, state: State, positions: Tensor) -> Tensor:
        """Calls the strategy for one sequence's tokens, and checks what it gives."""
        gates = ops.REFERENCE.activate_gates(inputs.gates) if isinstance(inputs.gates, RawGates) else inputs.gates
        recurrent_arguments = () if gates is None else (gates,)
        output = self.strategy.attend(inputs.q, inputs.k, inputs.v, state, positions, *recurrent_arguments)
        expected = (len(positions), *self.output_shape)
        if not isinstance(output, Tensor) or output.shape != expected:
            found = list(output.shape) if isinstance(output, Tensor) else output
            raise CacheError(f"{self.name}.attend must return {list(expected)}, not {found}.")
        return output

    @property
    def has_kernels(self) -> bool:
        """Whether `run_kernels` does what the strategy's `attend` does. A subclass may have changed that."""
        return methods_of(self.strategy) == self.kernel_methods

    @property
    def kind(self) -> SlotKind:
        """Which kernels it needs."""
        return "attention" if self.layer.kind == "attention" else self.layer.rule

    def uses_kernels(self, operators: ops.Operators) -> bool:
        """Whether these operators have kernels for it."""
        return self.has_kernels and operators.has_kernels_for(self.kind)

    def run_kernels(self, operators: ops.Operators, inputs: Inputs, table: Tensor, slot: int) -> Tensor:
        """Attends for all of a step's sequences at once."""
        raise NotImplementedError

    def rows(self, state: State) -> SlotRows:
        """Where the kernels find the state."""
        return StateRow(), ()

    @property
    def reads_mixer_input(self) -> bool:
        return False

    def room(self, past: int) -> float:
        """The most tokens that it can take at once after `past`. In a ring, more would overwrite keys still in view."""
        if self.ring is None:
            return math.inf
        return max(self.ring.capacity - past, self.ring.capacity - self.ring.window + 1)

    def evict(self, state: State, past: int) -> None:
        """Evicts, if that is due after `past` tokens. A driver that `evicts` is asked before each call that attends."""

    # Copying state in and out

    @property
    def shares_segments(self) -> bool:
        """Whether its state is a `Store` whose entries forks can share."""
        return False

    def positions(self, state: State, length: int) -> list[Tensor]:
        """For each KV head, the positions of the entries that it holds."""
        if self.layer.kind == "recurrent":
            raise CacheError(f"Block {self.layer.index} is recurrent, and holds no entries. Ask an attention block.")
        raise CacheError(f"Which entries {self.name} holds is its own affair.")

    def read(self, state: State, name: str, length: int, min_rewind_length: int) -> Tensor:
        """A tensor in the form that files and checkpoints hold, perhaps a view.

        Of a ring, it gives enough entries to rewind to any length from `min_rewind_length` on.
        """
        mark = state.marks[name]
        if isinstance(mark, AppendOnly):
            return mark.tensor.narrow(mark.dim, 0, length)
        return mark.tensor

    def token_dim(self, name: str) -> int:
        """The dimension of an append-only tensor, as files hold it, that runs over the tokens."""
        mark = self.marks[name]
        assert isinstance(mark, AppendOnly)
        return mark.dim

    def read_range(self, state: State, name: str, start: int, stop: int) -> Tensor:
        """What `read` gives of an append-only tensor, for just these tokens."""
        return state[name].narrow(self.token_dim(name), start, stop - start)

    def write(self, state: State, name: str, tensor: Tensor, length: int) -> None:
        """The inverse of `read`."""
        copy_into_corner(state[name], tensor)

    def shape_in_file(self, name: str, length: int, min_rewind_length: int, compressed: int) -> Sequence[int] | None:
        """The shape that `read` gives if so many tokens are `compressed`. None if the capacity may decide it."""
        mark = self.marks[name]
        shape = list(mark.tensor.shape)
        if isinstance(mark, AppendOnly):
            shape[mark.dim] = length
            return shape
        return shape if self.has_kernels else None

    def place(self, name: str, length: int) -> Place:
        """Where what `read` gives on this rank belongs in the tensor of all ranks' heads."""
        if self.layer.shard is None:
            return {}
        raise CacheError(
            f"kv_cache {self.name} cannot be saved or loaded under generate_strategy tensor_parallel, since "
            f"the layout of its {name!r} is its own. Use sequential."
        )
