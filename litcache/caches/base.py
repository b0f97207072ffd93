"""What a cache strategy is: all that its author sees."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor

from litcache.caches.basis import KeyBasis
from litcache.caches.segment import Segment
from litcache.caches.shard import HeadShard
from litcache.errors import CacheError
from litcache.ops.attention import AttentionOptions
from litcache.ops.codec import Codec
from litcache.ops.packed import Weight
from litcache.ops.recurrence import Rule


class RopeSpec(NamedTuple):
    """How a layer's queries and keys have been rotated."""

    frequencies: Tensor  # [2, pairs]: for short sequences, and for those longer than `long_after`
    amplitude: float
    long_after: int | None


@dataclass(frozen=True, kw_only=True)
class LayerSpec:
    """One cache slot of a block: what a mixer declares, and what a strategy is told."""

    index: int  # of the block
    kind: Literal["attention", "recurrent"]
    query_heads: int
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    scale: float = 1.0  # of attention scores
    window: int | None = None  # a token sees this many, itself included
    conv_size: int = 0
    dtype: torch.dtype = torch.float32  # for stored keys and values
    device: torch.device = torch.device("cpu")  # noqa: RUF009  (immutable)

    # The rest is for the built-in caches.
    rule: Rule = "delta"  # that a recurrent slot follows
    part: int = 0  # tells apart the slots of a block that has several
    input_size: int = 0  # the width of the mixer's input
    formats: tuple[str, str] | None = None  # of keys and of values, if they are not `dtype`
    key_basis: KeyBasis | None = field(default=None, compare=False, repr=False)  # if codes need one of their own
    movable_keys: bool = False  # whether a stored key can be moved to another position
    rope: RopeSpec | None = field(default=None, compare=False, repr=False)
    output_weight: Weight | None = field(default=None, compare=False, repr=False)  # projects the attention's output
    is_shared: bool = False  # whether later blocks attend to it too
    values_are_keys: bool = False  # as in latent attention; the built-in caches then store only the keys
    # With those, what turns the end of an entry into each query head's value: [query heads, outputs, inputs].
    value_weight: Tensor | None = field(default=None, compare=False, repr=False)
    softcap: float | None = None  # see `AttentionOptions`
    sinks: Tensor | None = field(default=None, compare=False, repr=False)  # the mixer's parameter itself
    shard: HeadShard | None = field(default=None, compare=False, repr=False)  # if other ranks have the other heads

    @cached_property
    def attention_options(self) -> AttentionOptions:
        return AttentionOptions(self.scale, self.window, self.softcap, self.sinks)

    @cached_property
    def codecs(self) -> tuple[Codec, Codec]:
        """How keys and values are stored."""
        float_format = str(self.dtype).removeprefix("torch.")
        keys, values = self.formats or (float_format, float_format)
        return Codec(keys, self.key_size), Codec(values, self.value_size, is_alias=self.values_are_keys)


@dataclass(frozen=True)
class AppendOnly:
    """Entry i along `dim` belongs to position i, and never changes once it is written. Rewinding it is free."""

    tensor: Tensor
    dim: int = 0


@dataclass(frozen=True)
class Mutable:
    """Changes in any way as tokens pass. Rewinding it takes a copy, or a replay from one."""

    tensor: Tensor


@dataclass(frozen=True)
class Ring(Mutable):
    """Position p is in place p % capacity, and only the last `window` are read. Short rewinds are free."""

    window: int
    capacity: int


Marks = Mapping[str, AppendOnly | Mutable]  # tensors by name, each marked with how it changes


class State(Mapping[str, Tensor]):
    """The tensors of one sequence in one cache slot, by name. Assigning to a name copies into its tensor.

    Attributes:
        layer: The slot's `LayerSpec`.
        length: During `attend`, the tokens that came before this step.
    """

    def __init__(self, layer: LayerSpec, marks: Marks) -> None:
        self.layer = layer
        self.length = 0
        self.marks = dict(marks)
        # For the built-in attention caches, whose tensors are the tail of a `Store`.
        self.segments: tuple[Segment, ...] = ()
        self.tail_offset = 0

    def __getitem__(self, name: str) -> Tensor:
        return self.marks[name].tensor

    def __setitem__(self, name: str, value: Tensor) -> None:
        if value.shape != self[name].shape:
            raise CacheError(
                f"state[{name!r}] is {list(self[name].shape)} and cannot become {list(value.shape)}. "
                "Allocate it at full capacity and write into it."
            )
        self[name].copy_(value)

    def __contains__(self, name: object) -> bool:
        return name in self.marks

    def __iter__(self) -> Iterator[str]:
        return iter(self.marks)

    def __len__(self) -> int:
        return len(self.marks)


class KVCache(ABC):
    """How a layer remembers a sequence. A strategy holds options only: all that it remembers is in `State`.

    Write `allocate` and `attend`. Batching, growth, rewinding, forking and saving then work on their own.
    """

    layer_kinds: ClassVar[tuple[str, ...]] = ("attention",)

    @abstractmethod
    def allocate(self, layer: LayerSpec, capacity: int) -> Marks:
        """The empty state of one sequence, with room for `capacity` tokens.

        To grow, it is called again, and each old tensor is copied into the start of the new one.
        """

    @abstractmethod
    def attend(self, q: Tensor, k: Tensor, v: Tensor, state: State, positions: Tensor) -> Tensor:
        """Stores a step's tokens and returns their output. All are [tokens, heads, size]; RoPE is applied.

        A recurrent layer passes q, k and v before their convolution, and a sixth argument, `gates`.
        """

    def options(self) -> dict[str, Any]:
        """What a saved cache must agree on: by default, the public attributes that are numbers or strings."""
        plain = bool | int | float | str | None
        return {name: value for name, value in vars(self).items() if name[0] != "_" and isinstance(value, plain)}
