"""Softmax attention in PyTorch, and the tiled layout that keys are stored in."""

import torch
import torch.nn.functional as F
from torch import Tensor

KEY_TILE = 16  # as in csrc/attention.h


def attention(
    q: Tensor, k: Tensor, v: Tensor, scale: float, mask: Tensor | None = None, causal: bool = False
) -> Tensor:
    """[batch, heads, tokens, size], with fewer heads in k and v for grouped queries."""
    grouped = q.size(1) != k.size(1)
    k, v = k.to(q.dtype), v.to(q.dtype)
    return F.scaled_dot_product_attention(q, k, v, attn_mask=mask, is_causal=causal, scale=scale, enable_gqa=grouped)


def causal_mask(queries: int, keys: int, window: int | None, device: torch.device) -> Tensor:
    """Which keys each query sees, when the queries belong to the last of the keys."""
    distance = torch.arange(keys - queries, keys, device=device)[:, None] - torch.arange(keys, device=device)
    return distance >= 0 if window is None else (distance >= 0) & (distance < window)


def untile(tiles: Tensor, start: int, stop: int) -> Tensor:
    """Slots [start, stop) of keys stored as [heads, tiles, size, KEY_TILE], as [heads, slots, size]."""
    first = start // KEY_TILE
    covering = tiles[:, first : -(-stop // KEY_TILE)].transpose(2, 3).flatten(1, 2)
    return covering[:, start - first * KEY_TILE : stop - first * KEY_TILE]


def write_tiled(tiles: Tensor, start: int, keys: Tensor) -> None:
    """The inverse of `untile`: a part tile, whole tiles, and a part tile."""
    by_slot = tiles.transpose(2, 3)
    while count := keys.size(1):
        tile, lane = divmod(start, KEY_TILE)
        if lane or count < KEY_TILE:
            count = min(count, KEY_TILE - lane)
            by_slot[:, tile, lane : lane + count] = keys[:, :count]
        else:
            count -= count % KEY_TILE
            by_slot[:, tile : tile + count // KEY_TILE] = keys[:, :count].unflatten(1, (-1, KEY_TILE))
        start, keys = start + count, keys[:, count:]
