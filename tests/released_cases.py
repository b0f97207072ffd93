"""The models and the steps behind fixtures/released-0.1.0, which release 0.1.0 made by running this file.

The fixtures depend on every value here, so change none. It uses only public names, and shares nothing with tiny.py.
"""

import random
import sys
import zlib
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import save_file

from litcache import LLM, Config
from litcache.kvcache import AppendOnly, KVCache, Mutable

VOCAB = 16
SHAPE = {
    "vocab_size": VOCAB,
    "n_embd": 32,
    "n_layer": 3,
    "n_head": 4,
    "n_query_groups": 2,
    "head_size": 12,
    "intermediate_size": 24,
}
DELTA = {"delta_key_heads": 1, "delta_value_heads": 2, "delta_key_size": 6, "delta_value_size": 4}
MODELS = {
    "dense": {},
    "recurrent": {"layer_types": ["gdn", "kda", "gdn2"], **DELTA},
    "hybrid": {"layer_types": ["gdn", "attention"], "attn_output_gate": True, "norm_qk": "head", **DELTA},
    "windowed": {"layer_types": ["sliding_attention", "attention"], "sliding_window_size": 7},
    "windowed_hybrid": {"layer_types": ["gdn2", "sliding_attention", "attention"], "sliding_window_size": 5, **DELTA},
    "experts": {"n_expert": 4, "n_expert_per_token": 2, "moe_intermediate_size": 8, "shared_expert_size": 8},
    "learned_positions": {
        "learned_positions": True,
        "block_size": 256,
        "rope_base": None,
        "norm_class_name": "LayerNorm",
        "parallel_residual": True,
        "tie_embeddings": True,
        "attn_bias": True,
        "mlp_gated": False,
        "mlp_activation": "gelu",
    },
    "two_ropes": {
        "layer_types": ["sliding_attention", "attention"],
        "sliding_window_size": 40,
        "rope_local_base": 100.0,
        "rotary_percentage": 0.5,
        "norm_placement": "both",
        "scale_embeddings": True,
        "attention_scores_scalar": 20.0,
    },
}


class OwnCache(KVCache):
    """A user's whole cache, with a tensor of each kind. It attends to the first token and the last `span`."""

    def __init__(self, span=9):
        self.span = span

    def allocate(self, layer, capacity):
        return {
            "k": AppendOnly(torch.zeros(capacity, layer.key_heads, layer.key_size)),
            "v": AppendOnly(torch.zeros(layer.value_heads, capacity, layer.value_size), dim=1),
            "seen": Mutable(torch.zeros(1)),
        }

    def attend(self, q, k, v, state, positions):
        assert state["seen"] == state.length
        length = state.length + len(q)
        state["seen"] = state["seen"] + len(q)
        state["k"][state.length : length] = k
        state["v"][:, state.length : length] = v.transpose(0, 1)
        stored = torch.arange(length)
        distance = positions[:, None] - stored
        visible = (distance >= 0) & (distance < (state.layer.window or length))
        visible &= (distance < self.span) | (stored == 0)
        keys, values = state["k"][:length].transpose(0, 1), state["v"][:, :length]
        scale = state.layer.scale
        y = F.scaled_dot_product_attention(q.transpose(0, 1), keys, values, visible, scale=scale, enable_gqa=True)
        return y.transpose(0, 1)


# Options of LLM.load. A budget of 32 evicts every 8 tokens.
CACHES = {
    "exact": {},
    "float16": {"kv_dtype": "float16"},
    "bfloat16": {"kv_dtype": "bfloat16"},
    "int8": {"kv_dtype": "int8"},
    "int4": {"kv_dtype": "int4"},
    "int8_int4": {"kv_dtype": ("int8", "int4")},
    "window": {"kv_cache": "window", "kv_budget": 32},
    "h2o": {"kv_cache": "h2o", "kv_budget": 32},
    "snapkv": {"kv_cache": "snapkv", "kv_budget": 32},
    "window_int8": {"kv_cache": "window", "kv_budget": 32, "kv_dtype": "int8"},
    "own": {"kv_cache": OwnCache},
    "int8_weights": {"quantize": "int8"},
    "int4_weights": {"quantize": "int4"},
}
MAIN_CACHES = ("int8", "int4", "window", "h2o", "snapkv")

# Each is a model and a cache.
LONG_RUNS = [
    *((model, "exact") for model in MODELS),
    *((model, cache) for model in ("dense", "hybrid", "windowed") for cache in MAIN_CACHES),
    *(("windowed_hybrid", cache) for cache in CACHES if cache != "exact"),
    ("experts", "int8_weights"),
]
SAVED = [("windowed", "exact"), ("recurrent", "exact"), *(("windowed_hybrid", cache) for cache in CACHES)]

CHECKPOINT, SAVED_LENGTH = 43, 61  # each is after an eviction, and between two


def draw(name, count):
    """Numbers from 0 to 1 that depend only on the name. Python promises never to change this sequence."""
    generator = random.Random(zlib.crc32(name.encode()))
    return torch.tensor([generator.random() for _ in range(count)])


IDS = (draw("tokens", 200) * VOCAB).long().tolist()


def load(model, cache="exact", backend="auto"):
    """The weights follow from their names, in whatever order the modules hold them."""
    options = dict(CACHES[cache])
    quantize = options.pop("quantize", None)
    config = Config(**SHAPE | MODELS[model])
    llm = LLM.load(config, "random", distribute=None, precision="32-true", backend=backend, batch_size=2, **options)
    with torch.no_grad():
        for name, weight in llm.model.named_parameters():
            noise = draw(name, weight.numel()).view(weight.shape) - 0.5
            if name.endswith("A_log"):
                weight.copy_(noise - 3)
            elif weight.ndim == 1 and name.endswith("weight"):
                weight.copy_(noise + 1)
            elif "conv" in name:
                weight.copy_(noise * 2)
            else:
                weight.copy_(noise * 0.75)
    llm.distribute("cpu", quantize=quantize)
    return llm


def long_run(llm):
    """Some logits of a prompt that wraps every window, and of single tokens beside a shorter sequence."""
    llm.memory.reset()
    prompt = llm.model.step({0: IDS[:170], 1: IDS[100:130]})
    rows = [prompt[0][9::16], prompt[1][-1:]]
    for token in IDS[170:180]:
        logits = llm.model.step({0: [token], 1: [token]})
        rows.append(logits[0])
    return torch.cat([*rows, logits[1]])


def save_sequence(llm, path):
    memory = llm.memory
    llm.model.step({0: IDS[:CHECKPOINT]})
    memory.checkpoint(0)
    llm.model.step({0: IDS[CHECKPOINT:SAVED_LENGTH]})
    memory.save(0, path)


def carry_on(llm, path):
    """The logits after a saved sequence, past the next eviction, and then after its checkpoint."""
    memory = llm.memory
    memory.load(1, path)
    rows = [llm.model.step({1: [token]})[1] for token in IDS[SAVED_LENGTH : SAVED_LENGTH + 5]]
    memory.load(1, path)
    memory.truncate(1, CHECKPOINT)
    rows.append(llm.model.step({1: IDS[100:107]})[1])
    return torch.cat(rows)


def logits_key(run, model, cache, backend):
    """The kernels also round the input of a quantised weight, so there each backend has logits of its own."""
    if "quantize" in CACHES[cache]:
        return f"{run}.{model}.{cache}.{backend}"
    return f"{run}.{model}.{cache}"


def make_fixtures(folder):
    folder.mkdir()
    logits = {}
    for backend in ("auto", "torch"):
        for model, cache in LONG_RUNS:
            logits[logits_key("long", model, cache, backend)] = long_run(load(model, cache, backend))
        for model, cache in SAVED:
            path = folder / f"{model}.{cache}.cache"
            if not path.exists():
                save_sequence(load(model, cache, backend), path)
            logits[logits_key("saved", model, cache, backend)] = carry_on(load(model, cache, backend), path)
    save_file(logits, folder / "logits.safetensors")


if __name__ == "__main__":
    make_fixtures(Path(sys.argv[1]))
