"""The one object through which every block mixes tokens."""

from dataclasses import replace
from functools import partial

from torch import Tensor

from litcache import ops
from litcache.caches.base import LayerSpec
from litcache.caches.inputs import Inputs
from litcache.caches.table import SequenceTable
from litcache.errors import LitCacheError, check_integer
from litcache.ops.attention import causal_attention, causal_mask
from litcache.ops.chunked import fastest_delta_rule
from litcache.ops.delta_rule import CHUNK_SIZE
from litcache.ops.recurrence import recurrence

__all__ = ["MultiHeadSelfAttention"]


class MultiHeadSelfAttention:
    """Softmax attention or a recurrence, over whole sequences or through a block's cache. It keeps no state.

    Args:
        scale: Multiplies attention scores.
        chunk_size: The tokens that a recurrence takes at once when there is no cache.
    """

    def __init__(self, scale: float, chunk_size: int = CHUNK_SIZE) -> None:
        check_integer("chunk_size", chunk_size)
        self.scale = scale
        self.chunk_size = chunk_size

    def __call__(self, inputs: Inputs, layer: LayerSpec, table: SequenceTable | None = None) -> Tensor:
        """Inputs and output are [batch, tokens, heads, size].

        With a `table`, its sequences are packed into one row and carry on from their caches. Without, each row is a
        whole sequence.
        """
        if table is not None:
            packed = inputs.map(lambda tensor: tensor[0])
            return table.attend(packed, layer)[None]
        if inputs.gates is not None:
            delta_rule = partial(fastest_delta_rule, dtype=inputs.q.dtype, chunk_size=self.chunk_size)
            output, _ = recurrence((inputs.q, inputs.k, inputs.v), inputs.gates, {}, self.chunk_size, delta_rule)
            return output
        q, k, v = (x.transpose(1, 2) for x in (inputs.q, inputs.k, inputs.v))
        if not layer.attention_options.is_plain:
            if replaces_attention(self):
                raise LitCacheError(
                    f"model.mha overrides scaled_dot_product_attention, which cannot be given block {layer.index}'s "
                    "soft cap or sinks. Override __call__ instead."
                )
            return causal_attention(q, k, v, replace(layer.attention_options, scale=self.scale)).transpose(1, 2)
        tokens = q.size(2)
        mask = None
        if layer.window and layer.window < tokens:
            mask = causal_mask(tokens, tokens, layer.window, q.device)
        return self.scaled_dot_product_attention(q, (k, v), mask, is_causal=mask is None).transpose(1, 2)

    def scaled_dot_product_attention(
        self, query: Tensor, k_and_v: tuple[Tensor, Tensor], mask: Tensor | None = None, *, is_causal: bool = False
    ) -> Tensor:
        """Attention with no cache. In a mask, True is visible.

        Tensors are [batch, heads, tokens, size], with fewer heads in k and v for grouped queries.
        """
        return ops.current().attention(query, *k_and_v, self.scale, mask, is_causal)


_OWN_ATTENTION = MultiHeadSelfAttention.scaled_dot_product_attention


def replaces_attention(mha: MultiHeadSelfAttention) -> bool:
    """Whether a user has overridden `scaled_dot_product_attention`, which the built-in caches do not call."""
    return getattr(mha.scaled_dot_product_attention, "__func__", None) is not _OWN_ATTENTION
