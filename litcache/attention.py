"""The one object through which every block mixes tokens."""

from torch import Tensor

from litcache import ops
from litcache.caches.base import Inputs, KVCache, LayerSpec
from litcache.caches.batch import Batch
from litcache.caches.packing import Packing
from litcache.errors import CacheError, check_integer
from litcache.ops.attention import causal_mask
from litcache.ops.delta_rule import CHUNK_SIZE, Gates, convolve_and_recur

__all__ = ["MultiHeadSelfAttention"]


class MultiHeadSelfAttention:
    """Softmax attention or the delta rule, over whole sequences or through a block's cache. It keeps no state.

    Args:
        scale: Multiplies attention scores.
        chunk_size: The tokens that the delta rule takes at once when there is no cache.
    """

    def __init__(self, scale: float, chunk_size: int = CHUNK_SIZE) -> None:
        check_integer("chunk_size", chunk_size)
        self.scale = scale
        self.chunk_size = chunk_size

    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        layer: LayerSpec,
        kv_cache: KVCache | None = None,
        batch: Batch | Packing | None = None,
        gates: Gates | None = None,
    ) -> Tensor:
        """Inputs and output are [batch, tokens, heads, size]. A `batch` packs its sequences into one row."""
        if isinstance(batch, Packing):
            inputs = Inputs(q, k, v, gates)
            q, k, v, gates = inputs.with_tensors([batch.pad(x) for x in inputs.per_token()])
            return batch.unpad(self(q, k, v, layer, gates=gates))
        if batch is not None:
            if kv_cache is None:
                raise CacheError(f"Block {layer.index} has no cache. Call set_kv_caches first.")
            inputs = Inputs(q, k, v, gates)
            packed = inputs.with_tensors([x[0] for x in inputs.per_token()])
            return kv_cache._attend_batch(packed, batch, layer.index)[None]
        if gates is not None:
            return convolve_and_recur(q, k, v, gates, chunk_size=self.chunk_size)[0]
        tokens = q.size(1)
        mask = causal_mask(tokens, tokens, layer.window, q.device) if layer.window and layer.window < tokens else None
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        return self.scaled_dot_product_attention(q, (k, v), mask, is_causal=mask is None).transpose(1, 2)

    def scaled_dot_product_attention(
        self, query: Tensor, k_and_v: tuple[Tensor, Tensor], mask: Tensor | None = None, *, is_causal: bool = False
    ) -> Tensor:
        """[batch, heads, tokens, size], with fewer heads in k and v for grouped queries. In a mask, True is visible."""
        return ops.current().attention(query, *k_and_v, self.scale, mask, is_causal)
