"""What a cache strategy is."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Literal, NamedTuple, TypeVar

import torch
from torch import Tensor

from litcache import ops
from litcache.caches.batch import Batch
from litcache.caches.share import Place, Share
from litcache.errors import CacheError
from litcache.ops.codec import Codec
from litcache.ops.delta_rule import Gates
from litcache.ops.reference import Operators

Strategy = TypeVar("Strategy", bound="KVCache")


@dataclass(frozen=True, kw_only=True)
class LayerSpec:
    """What a strategy is told about a layer."""

    index: int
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

    # For the built-in caches: the formats of keys and values if they are not `dtype`, and what moves a key some
    # positions on, if anything does.
    _formats: tuple[str, str] | None = None
    _rotation: Callable[[int], Tensor | None] | None = field(default=None, compare=False, repr=False)
    _share: Share | None = field(default=None, compare=False, repr=False)  # if other ranks have the other heads

    @cached_property
    def _codecs(self) -> tuple[Codec, Codec]:
        keys, values = self._formats or (str(self.dtype).removeprefix("torch."),) * 2
        return Codec(keys, self.key_size), Codec(values, self.value_size)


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
    """Position p is in slot p % slots, and only the last `window` are read. Short rewinds are free."""

    window: int
    slots: int


class State(Mapping[str, Tensor]):
    """The tensors of one sequence in one layer, by name. Assigning to a name copies into its tensor."""

    def __init__(self, layer: LayerSpec, marked: Mapping[str, AppendOnly | Mutable]) -> None:
        self.layer = layer
        self.length = 0  # during `attend`: the tokens that came before this step
        self._marked = dict(marked)

    def __getitem__(self, name: str) -> Tensor:
        return self._marked[name].tensor

    def __setitem__(self, name: str, value: Tensor) -> None:
        if value.shape != self[name].shape:
            raise CacheError(
                f"state[{name!r}] is {list(self[name].shape)} and cannot become {list(value.shape)}. "
                "Allocate it at full capacity and write into it."
            )
        self[name].copy_(value)

    def __iter__(self) -> Iterator[str]:
        return iter(self._marked)

    def __len__(self) -> int:
        return len(self._marked)


class Addresses(NamedTuple):
    """A `Storage` of csrc/kernel.h."""

    first: int = 0
    first_scales: int = 0
    second: int = 0
    second_scales: int = 0
    slots: int = 0
    budget: int = 0
    interval: int = 0
    queries: int = 0


class Inputs(NamedTuple):
    """What a step hands to one layer's cache, for all of its tokens."""

    q: Tensor
    k: Tensor
    v: Tensor
    gates: Gates | None = None

    def per_token(self) -> list[Tensor]:
        return [self.q, self.k, self.v, *(self.gates[:3] if self.gates else ())]

    def with_tensors(self, tensors: list[Tensor]) -> "Inputs":
        q, k, v, *gates = tensors
        return Inputs(q, k, v, self.gates and Gates._make([*gates, self.gates.conv_weight]))


def copy_into_corner(target: Tensor, source: Tensor) -> None:
    """Copies the part that both have, from the start of each dimension."""
    corner = tuple(slice(min(sizes)) for sizes in zip(target.shape, source.shape, strict=True))
    target[corner] = source[corner]


class KVCache(ABC):
    """How a layer remembers a sequence. A strategy holds options only: all that it remembers is in `State`.

    Write `allocate` and `attend`. Batching, growth, rewinding, forking and saving then work on their own.
    """

    layer_kinds: ClassVar[tuple[str, ...]] = ("attention",)
    _methods_with_kernels: ClassVar[tuple[object, ...]] = ()

    @abstractmethod
    def allocate(self, layer: LayerSpec, capacity: int) -> Mapping[str, AppendOnly | Mutable]:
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

    def _for_layer(self, layer: LayerSpec) -> "KVCache":
        return self

    def _has_kernels(self) -> bool:
        """Whether `_attend_natively` does what `attend` does; a subclass may have changed that."""
        methods = (self.allocate, self.attend)
        return self._methods_with_kernels == tuple(getattr(method, "__func__", None) for method in methods)

    def _attend_natively(self, kernels: Operators, inputs: Inputs, table: Tensor, layer: LayerSpec) -> Tensor:
        raise NotImplementedError

    def _addresses(self, state: State) -> "Addresses":
        raise NotImplementedError

    def _next_pause(self, past: int) -> float:
        """The next length at which a step must end, so that `_upkeep` can run."""
        return math.inf

    def _upkeep(self, state: State, past: int) -> None:
        """Runs before each step that starts where `_next_pause` asked."""
        raise NotImplementedError

    def _attend_batch(self, inputs: Inputs, batch: Batch, index: int) -> Tensor:
        """All of a step's sequences, packed along the first dimension."""
        operators, layer = ops.current(), batch.layers[index]
        expected = [
            (layer.query_heads, layer.key_size),
            (layer.key_heads, layer.key_size),
            (layer.value_heads, layer.value_size),
        ]
        if [x.shape for x in inputs[:3]] != [(batch.size, *shape) for shape in expected]:
            raise CacheError(
                f"Layer {index} no longer has the shape that its cache was made for. Set the caches again."
            )
        if index in batch.logged_layers:
            batch.inputs[index] = inputs
        if self._has_kernels() and operators.reads_storage(
            batch.size, layer._codecs if layer.kind == "attention" else ()
        ):
            return self._attend_natively(operators, inputs, batch.table, layer)
        shape = (max(layer.query_heads, layer.value_heads), layer.value_size)

        def attend_each(*tensors: Tensor) -> Tensor:
            outputs, start = [], 0
            for feed in batch.feeds:
                rows, state = slice(start, start + len(feed.tokens)), feed.states[index]
                q, k, v, gates = inputs_of([x[rows] for x in tensors])
                state.length, start = feed.past, rows.stop
                output = self.attend(q, k, v, state, batch.positions[rows], *([gates] if gates else []))
                if not isinstance(output, Tensor) or output.shape != (len(q), *shape):
                    found = list(output.shape) if isinstance(output, Tensor) else output
                    raise CacheError(f"{type(self).__name__}.attend must return {[len(q), *shape]}, not {found}.")
                outputs.append(output)
            return torch.cat(outputs)

        # Without the tensors, so that a recording does not keep their buffers from being reused.
        inputs_of = inputs.with_tensors([torch.empty(0)] * len(inputs.per_token())).with_tensors
        return operators.call(attend_each, inputs.per_token(), (batch.size, *shape))

    def _saved_name(self) -> str:
        return type(self).__name__

    def _place(self, layer: LayerSpec, name: str, shape: torch.Size) -> Place:
        """Where what `_read` gives on this rank belongs in the tensor of all heads."""
        raise CacheError(
            f"kv_cache {type(self).__name__} cannot be saved or loaded under generate_strategy tensor_parallel, since "
            f"the layout of its {name!r} is its own. Use sequential."
        )

    def _read(self, state: State, name: str, length: int, floor: int) -> Tensor:
        """A tensor as files hold it (perhaps a view), with what the lengths from `floor` to `length` need."""
        marked = state._marked[name]
        return marked.tensor.narrow(marked.dim, 0, length) if isinstance(marked, AppendOnly) else marked.tensor

    def _write(self, state: State, name: str, tensor: Tensor, length: int) -> None:
        """The inverse of `_read`."""
        copy_into_corner(state[name], tensor)


def with_kernels(strategy: type[Strategy]) -> type[Strategy]:
    """Declares that the class's kernels stand for its `allocate` and `attend`, for as long as they are its own."""
    strategy._methods_with_kernels = (strategy.allocate, strategy.attend)
    return strategy
