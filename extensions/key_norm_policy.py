"""An eviction policy from outside the package. Keys with a small norm tend to draw the most attention, so keep those.

PYTHONPATH=extensions litcache generate --kv_cache key_norm_policy.KeyNormPolicy --kv_budget 256 --prompt "..."
"""

import torch

from litcache.kvcache import EvictingKVCache


class KeyNormPolicy(EvictingKVCache):
    def score(self, entries):
        recent = entries.length - entries.positions <= self.budget // 2
        return torch.where(recent, torch.inf, -entries.keys.norm(dim=-1))
