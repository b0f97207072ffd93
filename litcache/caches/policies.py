"""The built-in eviction policies."""

import torch
import torch.nn.functional as F
from torch import Tensor

from litcache import ops
from litcache.caches import dense
from litcache.caches.base import LayerSpec, State
from litcache.caches.evicting import Entries, EvictingKVCache

SINKS = 4


class WindowKVCache(EvictingKVCache):
    """The first few tokens, which soak up attention that has nowhere else to go, and the latest (StreamingLLM)."""

    def score(self, entries: Entries) -> Tensor:
        return torch.where(entries.positions < SINKS, entries.length, entries.positions)

    def _notes(self, layer: LayerSpec) -> dict[str, Tensor]:
        sinks = torch.zeros(layer.key_heads, SINKS, layer.key_size, dtype=torch.float32, device=layer.device)
        return super()._notes(layer) | {"sinks": sinks}

    def _keep(self, state: State, entries: Entries, kept: Tensor) -> None:
        """The sinks move up to just before the window, so no distance outgrows the budget and nothing else turns."""
        layer = state.layer
        if entries.positions.size(1) == entries.length:  # the first time: later turns start from here, unrounded
            state["sinks"] = entries.keys[:, :SINKS]
        super()._keep(state, entries, kept)
        rotation = layer._rotation(entries.length - self.budget) if layer._rotation else None
        if rotation is not None:
            moved = ops.REFERENCE.rope(state["sinks"], rotation, layer.key_size)
            dense.write_encoded(state, 0, 0, dense.change_basis(ops.REFERENCE, layer, 0, moved))


class H2OKVCache(EvictingKVCache):
    """Half the budget for the latest tokens, and half for those that have drawn the most attention (H2O)."""

    uses_received = True

    def score(self, entries: Entries) -> Tensor:
        age = entries.length - entries.positions
        # For each query that could see it, or old entries would win by seniority.
        return torch.where(age <= self.budget // 2, torch.inf, entries.received / age)


class SnapKVCache(EvictingKVCache):
    """The latest interval of tokens, and the neighbourhoods that they attend to (SnapKV)."""

    uses_attention = True

    def score(self, entries: Entries) -> Tensor:
        earlier = entries.attention.mean(1)[:, : -self.interval]
        return F.pad(F.avg_pool1d(earlier, kernel_size=5, stride=1, padding=2), (0, self.interval), value=torch.inf)
