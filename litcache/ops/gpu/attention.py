"""Attention through the caches on a GPU."""

import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from litcache.collectives import PeerGroup
from litcache.ops.attention import AttentionOptions, attention, causal_mask
from litcache.ops.codec import Codec
from litcache.ops.gpu import launch
from litcache.ops.gpu.launch import block, blocks, with_strides
from litcache.ops.reference import Operators

_MAX_SHARES = 64  # of one head's entries
_SMALLEST_SIDE = 16  # of a matrix in Triton's products
_PROMPT_TOKENS = 32  # a step with this many tokens beyond one for each sequence gets taller blocks
_MERGED_AT_ONCE = 2048  # numbers, by each program that merges shares

# Without cuDNN, which makes a plan for each new length.
_SDPA_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True)
class StoredSide:
    """A `Codec` as the kernels are compiled for it. A head of floats counts as one group."""

    element: Any
    is_alias: bool
    bits: int
    size: int
    width: int
    groups: int
    group_size: int
    groups_block: int
    group_block: int

    @property
    def lanes(self) -> int:
        """The size of a head once its groups are padded."""
        return self.groups_block * self.group_block


@functools.cache
def _stored_side(codec: Codec, is_alias: bool) -> StoredSide:
    groups = max(1, codec.groups)
    group_size = codec.size // groups
    return StoredSide(
        element=launch.element_type(codec.dtype),
        is_alias=is_alias,
        bits=codec.bits,
        size=codec.size,
        width=codec.width,
        groups=groups,
        group_size=group_size,
        groups_block=block(groups),
        group_block=block(group_size, least=blocks(_SMALLEST_SIDE, block(groups))),
    )


def _stored_sides(codecs: Sequence[Codec]) -> dict[str, StoredSide]:
    keys, values = codecs
    return {
        "KEYS": _stored_side(keys, is_alias=False),
        "VALUES": _stored_side(keys if values.is_alias else values, is_alias=values.is_alias),
    }


class AttentionOperators(Operators):
    """One kernel serves replies and prompts together, so a step's launches do not depend on its sequences.

    Attributes:
        programs: How many of a kernel's programs fill the device. If a step has fewer, each head's entries are
            split among several, as in flash decoding.
    """

    programs = 256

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
        self.store_entries(q, k, v, table, slot, codecs, peers=None)
        return self.stored_attention(q, k.size(1), table, slot, options, codecs)

    def store_entries(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        table: Tensor,
        slot: int,
        codecs: Sequence[Codec],
        peers: PeerGroup | None,
    ) -> None:
        tokens, kv_heads, _ = k.shape
        launch.launch(
            ".store:store_entries",
            (tokens + len(table), kv_heads),
            **with_strides(q=q.flatten(1), k=k.flatten(1), v=v.flatten(1)),
            table=table,
            sequences=len(table),
            slot=slot,
            peer=peers.index if peers else 0,
            **_stored_sides(codecs),
            GROUP=q.size(1) // kv_heads,
            PEERS=peers.count if peers else 1,
        )

    def stored_attention(
        self, q: Tensor, kv_heads: int, table: Tensor, slot: int, options: AttentionOptions, codecs: Sequence[Codec]
    ) -> Tensor:
        return _attend(q, kv_heads, table, slot, options, codecs, peers=None, wanted_programs=self.programs)

    def share_of_attention(
        self, q: Tensor, table: Tensor, slot: int, options: AttentionOptions, codecs: Sequence[Codec], peers: PeerGroup
    ) -> Tensor:
        return _attend(q, 1, table, slot, options, codecs, peers, wanted_programs=self.programs)

    def merge_shares(self, shares: Tensor, sinks: Tensor | None, dtype: torch.dtype) -> Tensor:
        _, tokens, heads, width = shares.shape
        return _merge(shares.new_empty(tokens, heads, width - 1, dtype=dtype), shares.contiguous(), sinks)

    def causal_attention(self, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
        """Attention for a cache that has no kernels.

        It repeats the KV heads first: with a mask and grouped heads, PyTorch would fall back to holding every score.
        """
        if not options.is_plain:
            return super().causal_attention(q, k, v, options)
        if v is k and k.size(1) == 1:  # a latent, of which a copy for each head would be enormous
            k = v = k.to(q.dtype).expand(-1, q.size(1), -1, -1)
        else:
            k, v = (x.to(q.dtype).repeat_interleave(q.size(1) // x.size(1), dim=1) for x in (k, v))
        mask = None if q.size(2) == 1 else causal_mask(q.size(2), k.size(2), options.window, q.device)
        with sdpa_kernel(_SDPA_BACKENDS):
            return attention(q, k, v, options.scale, mask)


def _tiling(sides: Collection[StoredSide], has_prompts: bool, dtype: torch.dtype) -> dict[str, int]:
    """The rows and entries that a program takes at once: the most that stay in its registers."""
    if dtype.itemsize > 2:  # no tensor cores, and twice the registers
        return {"ROWS": _SMALLEST_SIDE, "ENTRIES": _SMALLEST_SIDE, "num_warps": 8}
    lanes = max(side.lanes for side in sides)
    has_codes = any(side.bits for side in sides)
    entries = 64 if lanes <= 128 else 32 if lanes <= 512 else 16
    rows = _SMALLEST_SIDE
    if has_prompts and lanes <= 128:
        rows, entries = (32 if has_codes else 64), 32
    elif has_prompts and lanes <= 256 and not has_codes:
        rows, entries = 32, 16
    return {"ROWS": rows, "ENTRIES": entries, "num_warps": 8 if lanes > 256 or has_codes else 4}


def _product_type(codec: Codec, dtype: torch.dtype) -> Any:
    """Codes are decoded in the float16 of their scales, which is faster and more exact than bfloat16."""
    return launch.element_type(torch.float16 if codec.bits and dtype.itemsize == 2 else dtype)


def _attend(
    q: Tensor,
    kv_heads: int,
    table: Tensor,
    slot: int,
    options: AttentionOptions,
    codecs: Sequence[Codec],
    peers: PeerGroup | None,
    wanted_programs: int,
) -> Tensor:
    """Returns attention's output or, with `peers`, this rank's share of it."""
    tokens, heads, size = q.shape
    group = heads // kv_heads
    sides = _stored_sides(codecs)
    tiling = _tiling(sides.values(), has_prompts=tokens >= len(table) + _PROMPT_TOKENS, dtype=q.dtype)
    programs = tokens * group // tiling["ROWS"] + len(table)
    share_count = min(_MAX_SHARES, block(blocks(wanted_programs, programs * kv_heads)))

    out = q.new_empty(tokens, heads, size + 1, dtype=torch.float32) if peers else q.new_empty(q.shape)
    shares = q.new_empty(share_count, tokens, heads, size + 1, dtype=torch.float32) if share_count > 1 else None
    launch.launch(
        ".attention:attend",
        (programs, kv_heads, share_count),
        out=out if shares is None else shares,
        **with_strides(q=q.flatten(1)),
        sinks=options.sinks,
        table=table,
        tokens=tokens,
        sequences=len(table),
        slot=slot,
        window=options.window or 0,
        scale=float(options.scale),
        peer=peers.index if peers else 0,
        **sides,
        **tiling,
        maxnreg=launch.ALL_REGISTERS,
        KEY_TYPE=_product_type(codecs[0], q.dtype),
        VALUE_TYPE=_product_type(codecs[1], q.dtype),
        GROUP=group,
        PEERS=peers.count if peers else 1,
        SOFTCAP=float(options.softcap or 0),
        IS_SHARE=shares is not None or peers is not None,
    )
    return out if shares is None else _merge(out, shares, options.sinks)


def _merge(out: Tensor, shares: Tensor, sinks: Tensor | None) -> Tensor:
    """Merges shares into `out`. If that is as wide as they are, it is a share again, and the sinks are left out."""
    count, tokens, heads, width = shares.shape
    size = width - 1
    columns = min(block(size), max(1, _MERGED_AT_ONCE // block(count)))
    launch.launch(
        ".attention:merge_shares",
        (tokens * heads, blocks(size, columns)),
        out=out,
        shares=shares,
        sinks=sinks,
        count=count,
        heads=heads,
        COUNT_BLOCK=block(count),
        SIZE=size,
        COLUMNS=columns,
        IS_SHARE=out.size(2) == width,
    )
    return out
