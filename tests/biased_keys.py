"""A tiny model with Pythia's trouble: keys with a large constant part, and long queries that mostly cancel out.

Fixtures depend on every value here, so change none. `python biased_keys.py CACHE FILE` saved each of them: those in
fixtures/released-0.1.0 under that release, and fixtures/cache-basis-v2.safetensors with version 2 of the format.
"""

import sys

import torch
from released_cases import CACHES, IDS, SHAPE, draw, save_sequence

from litcache import LLM, Config

__all__ = ["IDS", "load"]

SIZE = 16
SETTINGS = {
    "head_size": SIZE,
    "rotary_percentage": 0.5,
    "norm_class_name": "LayerNorm",
    "attn_bias": True,
    "layer_types": ["sliding_attention", "attention"],
    "sliding_window_size": 9,
    "block_size": 256,
}
SAVED = {"int8": CACHES["int8"], "h2o_int4": CACHES["h2o"] | CACHES["int4"]}


@torch.no_grad()
def load(layers=2, **options):
    config = Config(**SHAPE | SETTINGS | {"n_layer": layers})
    llm = LLM.load(config, "random", distribute=None, precision="32-true", batch_size=2, **options)
    for name, weight in llm.model.named_parameters():
        noise = draw(name, weight.numel()).view(weight.shape) - 0.5
        weight.copy_(noise + 1 if weight.ndim == 1 and name.endswith("weight") else noise * 0.5)
    for block in llm.model.transformer.h:
        _, key_weight, _ = block.attn.qkv.weight.view(-1, SIZE, config.n_embd).split([4, 2, 2])
        query_bias, key_bias, _ = block.attn.qkv.bias.view(-1, SIZE).split([4, 2, 2])
        key_bias[:, SIZE // 2 :] *= 128
        key_weight[:, -1] = key_weight[:, -2]
        query_bias[:, -1] += 64
        query_bias[:, -2] -= 64
    return llm


if __name__ == "__main__":
    save_sequence(load(**SAVED[sys.argv[1]]), sys.argv[2])
