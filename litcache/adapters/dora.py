"""DoRA: a LoRA after which each output's weights are scaled to a learned length, its magnitude."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from litcache import ops
from litcache.adapters.base import Float32Module
from litcache.adapters.low_rank import LowRank
from litcache.checkpoint.sources import pieces
from litcache.checkpoint.weights import StoredWeights
from litcache.model.adapting import Mixable
from litcache.model.layers import Embedding, Linear
from litcache.model.recordable import recordable
from litcache.ops.low_rank import LowRankUpdate
from litcache.ops.packed import PANEL, Packed, as_weight


class LayerReader:
    """Reads the weight of an adapted layer as float32, whether it is floats, codes, or still in the files.

    It is not a module, so that an adapter can refer to the layer that owns it.
    """

    def __init__(self, layer: Linear | Embedding, name: str, stored: StoredWeights | None) -> None:
        self.layer = layer
        self._name = name  # the weight's name in `stored`
        self._stored = stored

    @property
    def shape(self) -> tuple[int, int]:
        if isinstance(self.layer, Embedding):
            return self.layer.num_embeddings, self.layer.embedding_dim
        return self.layer.out_features, self.layer.in_features

    def blocks(self) -> Iterator[tuple[int, Tensor]]:
        """Yields a few rows at a time, each time with the index of the first."""
        weight = as_weight(self.layer)
        for start, stop in pieces(self.shape, multiple=PANEL):
            if isinstance(weight, Packed):
                yield start, weight.widen(start, stop)
            elif weight.is_meta and self._stored is not None:
                yield start, self._stored.read(self._name, start, stop).to(weight.dtype).float()
            else:
                yield start, weight.detach()[start:stop].float()


@recordable
class DoRA(Float32Module, Mixable):
    """The adapter of one layer: its LoRA, and then a gain for each output, which is magnitude / length.

    Args:
        low_rank: The layer's LoRA.
        magnitudes: A vector for each of the LoRA's updates, by the update's first output. Other outputs have gain 1.
        reader: Reads the layer's weight, on which the lengths depend.
        lengths: The length of each output's weights, for a layer that has only some of its inputs and so cannot
            compute them.
    """

    def __init__(
        self,
        low_rank: LowRank,
        magnitudes: Mapping[int, nn.Parameter],
        reader: LayerReader,
        lengths: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.low_rank = low_rank
        self._starts = sorted(magnitudes)
        for index, start in enumerate(self._starts):
            self.register_parameter(f"magnitude_{index}", magnitudes[start])
        self._reader = reader
        self.whole_lengths: Tensor | None
        self.register_buffer("whole_lengths", lengths, persistent=False)
        self.train(low_rank.training)

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        operators = ops.current()
        y = self.low_rank(x, y)
        gains = ops.constant(self, self._gains)
        bias = getattr(self._reader.layer, "bias", None)
        if bias is None:
            return operators.affine(y, gains)
        # The bias is not scaled, so it is taken out and put back.
        minus, ones, plus = ops.constant((self, "bias"), lambda: (-bias.float(), torch.ones_like(gains), bias.float()))
        return operators.affine(operators.affine(y, gains, minus), ones, plus)

    def merged(self, weight: Tensor) -> Tensor:
        """The layer's weight with this adapter folded in, in float32."""
        gains = self._gains()
        if isinstance(self._reader.layer, Linear):  # its outputs are rows, and an embedding's are columns
            gains = gains.unsqueeze(1)
        return self.low_rank.merged(weight) * gains

    def for_outputs(self, rows: Sequence[int]) -> "DoRA | None":
        """The adapter for a layer that keeps only these outputs, in order."""
        low_rank = self.low_rank.for_outputs(rows)
        if low_rank is None:
            return None
        kept = self._spread(self._magnitudes()).detach()[list(rows)]
        magnitudes = {}
        for update in low_rank.updates():
            magnitudes[update.start] = nn.Parameter(kept[update.start : update.start + update.up.size(1)].clone())
        return DoRA(low_rank, magnitudes, self._reader)

    def for_inputs(self, columns: range, first: bool) -> "DoRA":
        """The adapter for a layer that keeps only these inputs. Ask while the layer still has all of them."""
        return DoRA(self.low_rank.for_inputs(columns, first), self._magnitudes(), self._reader, self._lengths())

    def as_updates(self) -> list[LowRankUpdate]:
        gains = self._gains().detach()
        bias = getattr(self._reader.layer, "bias", None)
        shifts = torch.zeros_like(gains) if bias is None else (1 - gains) * bias.detach()  # the bias is not scaled
        updates = self.low_rank.as_updates()
        return [update._replace(gains=gains[update.outputs], shifts=shifts[update.outputs]) for update in updates]

    def extra_repr(self) -> str:
        """This text is part of a saved cache's fingerprint, so it must not change."""
        return self.low_rank.extra_repr()

    def _magnitudes(self) -> dict[int, nn.Parameter]:
        return {start: getattr(self, f"magnitude_{index}") for index, start in enumerate(self._starts)}

    def _spread(self, parts: Mapping[int, Tensor]) -> Tensor:
        """A value for every output: those of `parts` from their starts on, and 1 elsewhere."""
        rows, columns = self._reader.shape
        outputs = columns if isinstance(self._reader.layer, Embedding) else rows
        values = torch.ones(outputs, device=parts[self._starts[0]].device)
        for start, part in parts.items():
            values[start : start + len(part)] = part
        return values

    def _gains(self) -> Tensor:
        lengths = self._lengths() if self.whole_lengths is None else self.whole_lengths
        gains = {}
        for start, magnitude in self._magnitudes().items():
            gains[start] = magnitude / lengths[start : start + len(magnitude)]
        return self._spread(gains)

    @torch.no_grad()
    def _lengths(self) -> Tensor:
        """The length of each output's weights with the LoRA added. As in the paper, no gradient flows through it."""
        is_embedding = isinstance(self._reader.layer, Embedding)
        squares = []
        for first_row, block in self._reader.blocks():
            with torch.autocast(block.device.type, enabled=False):
                adapted = self.low_rank.merged(block, first_row)
            squares.append(adapted.square().sum(dim=0 if is_embedding else 1))
        total = torch.stack(squares).sum(dim=0) if is_embedding else torch.cat(squares)
        return total.sqrt()
