"""One pass through the network: what goes in, and what comes out."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from litcache import ops
from litcache.attention import MultiHeadSelfAttention
from litcache.caches.base import LayerSpec
from litcache.caches.inputs import Inputs
from litcache.caches.table import SequenceTable
from litcache.errors import LitCacheError


class Output(NamedTuple):
    """What a step gives, for all of its tokens or for one sequence's. Either is None if it was not asked for."""

    logits: Tensor | None  # [rows that need them, vocabulary]
    hidden: Tensor | None  # [tokens, hidden_layers, width]


class _Padding:
    """Moves between sequences that are packed into one row and a padded batch of them."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        grid = torch.arange(max(lengths)).expand(len(lengths), -1)
        real = grid < torch.tensor(lengths)[:, None]
        self.positions = grid[real].to(device)
        self._shape = grid.shape
        self._places = real.flatten().nonzero()[:, 0].to(device)

    def pad(self, x: Tensor) -> Tensor:
        """[1, tokens, ...] -> [sequences, longest, ...]. The zeros come last, where no real token sees them."""
        padded = x.new_zeros(self._shape.numel(), *x.shape[2:]).index_copy(0, self._places, x[0])
        return padded.view(*self._shape, *x.shape[2:])

    def unpad(self, x: Tensor) -> Tensor:
        return x.flatten(0, 1).index_select(0, self._places)[None]


@dataclass(frozen=True, kw_only=True)
class Step:
    """All that one pass through the network works on. Modules pass it on, and mixers call `mix`.

    Prefill, decoding and training are all steps. They differ only in how the tokens are laid out, which the three
    constructors describe.
    """

    tokens: Tensor  # [rows, tokens]
    positions: Tensor  # [tokens]
    long_rope: Tensor  # [tokens]: 1 where LongRoPE's frequencies for long sequences apply
    logit_rows: Tensor | None = None  # the tokens that need logits; None is all
    only_best: bool = False  # whether each row's logits below its largest may be -inf
    hidden_layers: Sequence[int] = ()  # the blocks whose outputs are wanted
    table: SequenceTable | None = None
    padding: _Padding | None = None
    unrecordable: Collection[nn.Module] = ()  # parts of the network that must run as Python
    recompute_blocks: bool = False  # activation checkpointing
    layer_embeddings: Tensor | None = None  # [rows, tokens, blocks * size], if the model has them
    shared: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)  # see `share`

    # Each block sets these for its mixer.
    mha: MultiHeadSelfAttention | None = None
    rotation: Tensor | None = None  # of RoPE, if the block has it

    @classmethod
    def whole(cls, tokens: Tensor, long_rope_after: int | None = None) -> "Step":
        """Each row of [rows, tokens] is a whole sequence, and there is no cache."""
        positions = torch.arange(tokens.size(1), device=tokens.device)
        long_rope = torch.full_like(positions, is_long(len(positions), long_rope_after))
        return cls(tokens=tokens, positions=positions, long_rope=long_rope)

    @classmethod
    def packed(
        cls, tokens: Tensor, lengths: Sequence[int], long_rope_after: int | None, recompute_blocks: bool = False
    ) -> "Step":
        """Whole sequences of these lengths follow one another in [tokens], so only mixing spends work on padding."""
        padding = _Padding(lengths, tokens.device)
        long_sequences = torch.tensor([is_long(length, long_rope_after) for length in lengths], dtype=torch.int64)
        long_rope = long_sequences.repeat_interleave(torch.tensor(lengths)).to(tokens.device)
        return cls(
            tokens=tokens[None],
            positions=padding.positions,
            long_rope=long_rope,
            padding=padding,
            recompute_blocks=recompute_blocks,
        )

    @classmethod
    def cached(
        cls,
        table: SequenceTable,
        hidden_layers: Sequence[int],
        unrecordable: Collection[nn.Module],
        only_best: bool = False,
    ) -> "Step":
        """The table's sequences follow one another in one row, and each carries on from its cache."""
        return cls(
            tokens=table.tokens[None],
            positions=table.positions,
            long_rope=table.long_rope,
            logit_rows=table.logit_rows if len(table.logit_rows) < table.size else None,
            only_best=only_best,
            hidden_layers=hidden_layers,
            table=table,
            unrecordable=unrecordable,
        )

    def mix(self, inputs: Inputs, layer: LayerSpec) -> Tensor:
        """Attention or recurrence in one of the mixer's cache slots. Tensors are [rows, tokens, heads, size]."""
        assert self.mha is not None
        if self.table is None or not self.table.wants_mixer_input(layer):
            inputs = inputs._replace(x=None)
        if self.padding is None:
            return self.mha(inputs, layer, self.table)
        return self.padding.unpad(self.mha(inputs.map(self.padding.pad), layer, None))

    def share(self, k: Tensor, v: Tensor, layer: LayerSpec) -> None:
        """Keeps a shared slot's keys and values for `attend_again`, where there is no cache that does."""
        if self.table is None:
            self.shared.setdefault(layer.index, (k, v))  # a checkpointed block comes a second time

    def attend_again(self, q: Tensor, layer: LayerSpec) -> Tensor:
        """Attention over an earlier block's shared slot, to which it adds nothing."""
        if self.table is not None:
            return self.table.attend_again(q[0], layer)[None]
        if layer.index not in self.shared:
            raise LitCacheError(f"A block that reads block {layer.index}'s keys cannot run alone. Call the model.")
        return self.mix(Inputs(q, *self.shared[layer.index]), layer)

    def call(self, module: nn.Module, x: Tensor, *arguments: object, shape: Sequence[int] | None = None) -> Tensor:
        """Calls a part of the network.

        A recording runs an unrecordable part only later, so it must be told the result's `shape`, unless that is x's.
        """
        if module in self.unrecordable:
            return ops.current().call(lambda x: module(x, *arguments), [x], shape or x.shape)
        output: Tensor = module(x, *arguments)
        return output

    def call_block(self, block: nn.Module, x: Tensor, rotation: Tensor | None, mha: MultiHeadSelfAttention) -> Tensor:
        """Calls a block, with activation checkpointing if the step asks for that."""
        if self.recompute_blocks and torch.is_grad_enabled():
            output: Tensor = checkpoint(block, x, rotation, mha, self, use_reentrant=False)
            return output
        return self.call(block, x, rotation, mha, self)


def is_long(length: int, long_rope_after: int | None) -> bool:
    """Whether a sequence of this length takes LongRoPE's frequencies for long sequences."""
    return long_rope_after is not None and length > long_rope_after
