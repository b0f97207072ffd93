"""Whole steps on the GPU operators against the reference: on a GPU, or on the CPU in Triton's interpreter."""

import tiny
import torch
from tiny import assert_close

CASES = {
    "dense": ("dense", {"norm_class_name": "LayerNorm", "rotary_percentage": 0.5, "norm_qk": "head"}, {}),
    "hybrid": ("hybrid", {"norm_unit_offset": True}, {"kv_dtype": "float16"}),
    "recurrent": ("recurrent", {"delta_value_size": 20, "delta_conv_size": 3}, {}),
    "windowed": ("windowed_hybrid", {}, {}),
    "shared": ("dense", {"kv_shared_layers": 1, "attention_logit_softcapping": 2.0, "norm_v": True}, {}),
    "h2o": ("dense", {}, {"kv_cache": "h2o", "kv_budget": 64}),
    "int8": ("dense", {}, {"kv_dtype": "int8"}),
    "experts": ("hybrid", {"n_expert": 4, "n_expert_per_token": 2, "moe_intermediate_size": 8}, {}),
}


def check_case(name, device, dtype=torch.float32, layers=3, tolerance=2e-3):
    kind, shape, cache = CASES[name]
    results = {}
    for backend in tiny.BACKENDS:
        model = tiny.model(kind, backend, n_layer=layers, **shape).to(device, dtype)
        memory, ids = model.set_kv_caches(batch_size=2, **cache), tiny.tokens(90)
        rows = [model.step({0: ids[:78]}, logits="last")[0], *model.step({1: ids[:1], 0: ids[78:81]}).values()]
        model.step({0: [7, 8, 9]}, tentative=True)
        memory.truncate(0, 82)
        rows += [model.step({0: [token]})[0] for token in ids[82 : 83 if device == "cpu" else None]]
        results[model.executor.runner.backend] = torch.cat(rows)
    assert_close(results["cuda"], results["torch"], tolerance)
