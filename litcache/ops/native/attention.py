"""Softmax attention on a CPU."""

import math
from collections.abc import Sequence

from torch import Tensor

from litcache.ops.attention import AttentionOptions
from litcache.ops.codec import FORMATS, Codec
from litcache.ops.native.base import KernelCaller, is_weight, require

_SPLIT_UP_TO_TOKENS = 16  # beyond, blocks of tokens keep the threads busy


def _codec_fields(codecs: Sequence[Codec]) -> list[int]:
    """The codecs as a kernel takes them: the fields of the C++ `Codec` for each, one after another."""
    return [field for codec in codecs for field in (FORMATS.index(codec.format), codec.size, codec.groups)]


class NativeAttentionOperators(KernelCaller):
    """The operators that store keys and values, and attend to them."""

    def attention(self, q: Tensor, k: Tensor, v: Tensor, scale: float, mask: Tensor | None, causal: bool) -> Tensor:
        """The kernel serves only unmasked attention for one batch row, as to an adapter's prefix.

        Any other call comes from a user's code, which is never recorded, so PyTorch can serve it.
        """
        if mask is not None or causal or q.ndim != 4 or len(q) != 1 or k.shape != v.shape:
            return super().attention(q, k, v, scale, mask, causal)
        _, heads, tokens, size = q.shape
        require(k.shape == (1, k.size(1), k.size(2), size) and heads % k.size(1) == 0, "attention", q, k, v)
        out = self.new(tokens, heads * size)
        rows = (self.activation(x[0].transpose(0, 1)).view(x.size(2), -1) for x in (q, k, v))
        self.emit("prefix_attention", out, *rows, size, float(scale))
        return out.view(1, tokens, heads, size).transpose(1, 2)

    def cached_attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        table: Tensor,
        slot: int,
        options: AttentionOptions,
        codecs: Sequence[Codec],
    ) -> Tensor:
        tokens, heads, size = q.shape
        kv_heads = k.size(1)
        fits = k.shape == v.shape == (tokens, kv_heads, size) and heads % kv_heads == 0
        require(fits and [codec.size for codec in codecs] == [size, size], "attention", q, k, v)
        rows = map(self.heads_side_by_side, (q, k))
        values = None if codecs[1].is_alias else self.heads_side_by_side(v)
        self.emit("store_keys_and_values", *rows, values, table, slot, *_codec_fields(codecs))
        return self.stored_attention(q, kv_heads, table, slot, options, codecs)

    def stored_attention(
        self, q: Tensor, kv_heads: int, table: Tensor, slot: int, options: AttentionOptions, codecs: Sequence[Codec]
    ) -> Tensor:
        tokens, heads, size = q.shape
        fits = heads % kv_heads == 0 and codecs[0].size == size and is_weight(options.sinks, heads)
        require(fits, "attention", q, options.sinks)
        q = self.heads_side_by_side(q)
        splits = self._attention_splits(tokens, tasks=table.size(0) * kv_heads)
        parts = self.new(splits * tokens, heads * size)
        log_sums = self.new(splits * tokens, heads)
        softcap = float(options.softcap or 0)
        values_are_keys = codecs[1].is_alias
        if values_are_keys:
            codecs = (codecs[0], Codec("float32", size))  # as the kernel decodes them
        settings = (*_codec_fields(codecs), float(options.scale), options.window or 0, softcap, options.sinks)
        self.emit("attention", parts, log_sums, q, table, slot, kv_heads, size, splits, *settings, values_are_keys)
        if splits == 1:
            return parts.view(tokens, heads, size)
        out = self.new(tokens, heads * size)
        self.emit("merge_attention", out, parts, log_sums)
        return out.view(tokens, heads, size)

    def _attention_splits(self, tokens: int, tasks: int) -> int:
        """Into how many shares each head's entries are split, so that every thread has as much to do."""
        if tokens > _SPLIT_UP_TO_TOKENS:
            return 1
        threads = self.target.threads
        return threads // math.gcd(threads, tasks)
