"""A compressor from outside the package. It keeps what the latest tokens attend to, weighed by its effect.

cd extensions && litcache generate --prompt_file report.txt --prompt "..." --compress attention_sum.AttentionSum
"""

import torch

from litcache.kvcache import Compressor


class AttentionSum(Compressor):
    across = "heads"
    uses_attention = True
    observed_tokens = 128

    def __init__(self, recent=16, **options):
        super().__init__(**options)
        self.recent = recent

    def score(self, entries):
        effect = entries.attention.sum(1) * entries.value_output_norms.mean(1)
        is_recent = entries.positions >= entries.length - self.recent
        return torch.where(is_recent, torch.inf, effect)
