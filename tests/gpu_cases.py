"""Whole steps on the GPU's path against the reference on the CPU.

Each check takes `on_gpu`, a function that gives a context and, in it, the name of the device: see test_gpu.py.
"""

import copy

import tiny
import torch
from tiny import assert_close

MAMBA = {"mamba_heads": 4, "mamba_head_size": 6, "mamba_groups": 2, "mamba_state_size": 10, "conv_bias": True}
LATENT = {"n_query_groups": 4, "latent_size": 16, "latent_rotary_size": 4, "latent_value_size": 6}
EXPERTS = {"n_expert": 4, "n_expert_per_token": 2, "moe_intermediate_size": 8}
GEMMA = {"layer_embedding_size": 6, "block_scales": True, "moe_beside_mlp": True, "norm_placement": "both", **EXPERTS}

# The kind of tiny model, how it differs, and its caches.
CASES = {
    "dense": ("dense", {"norm_class_name": "LayerNorm", "rotary_percentage": 0.5, "parallel_residual": True}, {}),
    "hybrid": ("hybrid", {"norm_unit_offset": True, "norm_qk": "head", "attn_bias": True}, {"kv_dtype": "float16"}),
    "recurrent": ("recurrent", {"delta_value_size": 20, "delta_negative_eigenvalues": True}, {}),
    "windowed": ("windowed_hybrid", {"attention_sinks": True}, {}),
    "shared": ("dense", {"kv_shared_layers": 1, "attention_logit_softcapping": 2.0, "norm_v": True, **GEMMA}, {}),
    "mamba": ("dense", {"layer_types": ["mamba2", "conv", "attention_and_mamba2"], **MAMBA}, {}),
    "latent": ("dense", {"layer_types": ["latent_attention"], **LATENT, **tiny.ROUTED}, {}),
    "h2o": ("dense", {}, {"kv_cache": "h2o", "kv_budget": 64}),
    "int8": ("dense", {}, {"kv_dtype": "int8"}),
}


def run_steps(model, cache, prompt_length):
    """A prompt, replies beside prompts in steps that need padding, a draft that is taken back, and decoding."""
    memory = model.set_kv_caches(batch_size=3, **cache)
    ids = iter(tiny.tokens(500))

    def step(*counts, **options):
        tokens = {sequence: [next(ids) for _ in range(count)] for sequence, count in enumerate(counts) if count}
        return list(model.step(tokens, **options).values())

    rows = step(prompt_length, logits="last")
    rows += step(1, 3, 1, logits="last") + step(2, 1, 3, logits="last")
    for kept in (1, 2):
        length = memory.length(0)
        rows += step(3, tentative=True)
        memory.truncate(0, length + kept)
    memory.free(1)
    rows += step(1, 1, 1) + step(1, 1, 1)
    return torch.cat(rows).cpu()


def check_case(name, on_gpu, dtype=torch.float32, layers=3, prompt_length=60, tolerance=5e-3):
    kind, shape, cache = CASES[name]
    model = tiny.model(kind, n_layer=layers, **shape).to(dtype)
    reference = copy.deepcopy(model)
    reference.backend = "torch"
    expected = run_steps(reference, cache, prompt_length)
    with on_gpu() as device:
        actual = run_steps(model.to(device), cache, prompt_length)
        assert model.executor.runner.backend == "cuda" and len(model.executor.runner.recordings) >= 3
    assert_close(actual, expected, tolerance)
