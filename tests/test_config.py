"""What a `Config` takes and refuses, and what the model that it makes takes as input."""

import random

import numpy as np
import pytest
import tiny
import torch

from litcache import GPT, LLM, LitCacheError
from litcache.model.config import LAYER_TYPES
from litcache.model.fingerprint import fingerprint

EXPERTS = {"n_expert": 4, "n_expert_per_token": 2, "moe_intermediate_size": 8}
YARN = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 8}

# Settings that no published family has together.
FLAGS = """tie_embeddings scale_embeddings parallel_residual single_part_blocks norm_unit_offset attn_bias
    attn_proj_bias attn_output_gate learned_positions mamba_bias conv_bias mlp_bias attention_sinks
    global_values_from_keys norm_v block_scales"""
SETTINGS = [
    *({flag: True} for flag in FLAGS.split()),
    {"norm_class_name": "LayerNorm"},
    {"norm_placement": "both"},
    {"norm_qk": "all"},
    {"rotary_percentage": 0.5},
    {"rope_scaling": YARN},
    {"rope_local_base": 30.0},
    {"query_growth": 0.5},
    {"delta_conv_size": 1, "mamba_conv_size": 1, "conv_size": 1},
    {"attention_logit_softcapping": 2.0},
    {"global_head_size": 16},
    {"kv_shared_layers": 1},
    {"layer_embedding_size": 6},
    EXPERTS | {"moe_beside_mlp": True},
    tiny.ROUTED,
]
NEEDED_BY = {
    "sliding_attention": {"sliding_window_size": 4},
    "latent_attention": {"latent_size": 16, "latent_rotary_size": 4, "latent_value_size": 6},
}


@pytest.mark.parametrize("layer_type", LAYER_TYPES)
def test_any_mix_of_settings_is_refused_at_once_or_steps_as_it_runs_uncached(layer_type):
    generator = random.Random(layer_type)
    ids = tiny.tokens(9)
    accepted = 0
    for _ in range(100):
        layer_types = [layer_type, generator.choice(LAYER_TYPES)]
        parts = [*generator.sample(SETTINGS, 5), *(NEEDED_BY.get(name, {}) for name in layer_types)]
        settings = {name: value for part in parts for name, value in part.items()}
        try:
            model = tiny.model("dense", n_layer=3, block_size=16, layer_types=layer_types, **settings)
        except LitCacheError:
            continue
        model.set_kv_caches()
        stepped = torch.cat([model.step({0: part})[0] for part in (ids[:8], ids[8:])])
        tiny.assert_close(stepped, tiny.uncached(model, ids), 1e-3)
        accepted += 1
        if accepted == 5:
            break
    assert accepted == 5


def test_attention_beside_mamba_can_have_sinks():
    model = tiny.model("dense", n_layer=1, layer_types=["attention_and_mamba2"], attention_sinks=True)
    model.set_kv_caches()
    tiny.assert_close(model.step({0: [1, 2, 3]})[0], tiny.uncached(model, [1, 2, 3]))


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"rope_base": 1, "rope_scaling": YARN}, "base is 1"),
        ({"layer_types": ["attention_and_mamba2"], "global_head_size": 8}, "global_head_size is not supported"),
    ],
)
def test_rope_that_cannot_work_is_refused(settings, reason):
    with pytest.raises(LitCacheError, match=reason):
        tiny.config("dense", **settings)


def test_a_name_in_place_of_a_config_is_refused():
    with pytest.raises(LitCacheError, match=r"GPT\.from_name"):
        GPT("gdn-hybrid-0.8b")


def test_numpys_numbers_make_the_same_model(tmp_path):
    def settings(integer, real):
        scaling = {"rope_type": "linear", "factor": real(2)}
        return {"n_layer": integer(2), "norm_eps": real(0.25), "nope_layers": [integer(1)], "rope_scaling": scaling}

    llm = LLM.load(tiny.config("dense", **settings(np.int64, np.float32)), "random", precision="32-true")
    tiny.randomize(llm.model)
    llm.save(tmp_path)
    expected = fingerprint(tiny.model("dense", **settings(int, float)))
    assert fingerprint(llm.model) == fingerprint(LLM.load(tmp_path, precision="32-true").model) == expected


@pytest.mark.parametrize("index", ["0", -1, 0.5])
def test_a_dense_layer_that_names_no_block_is_refused(index):
    with pytest.raises(LitCacheError, match="Each of dense_mlp_layers"):
        tiny.config("dense", **EXPERTS, dense_mlp_layers=[index])


def test_with_a_parallel_residual_experts_beside_the_mlp_read_the_blocks_input():
    model = tiny.model("dense", **EXPERTS, moe_beside_mlp=True, parallel_residual=True)
    block = model.transformer.h[0]
    inputs = []
    for module in (block, block.experts):
        module.register_forward_pre_hook(lambda module, arguments: inputs.append(arguments[0]))
    tiny.uncached(model, [1, 2, 3])
    assert torch.equal(*inputs)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int16, torch.uint16])
def test_ids_of_a_type_that_cannot_index_are_refused(dtype):
    with pytest.raises(LitCacheError, match=r"Call \.long\(\)"):
        tiny.model("dense")(torch.ones(1, 3, dtype=dtype))


def test_litgpts_arguments_of_forward_say_what_to_use():
    model = tiny.model("dense")
    ids = torch.tensor([[1, 2, 3]])
    with pytest.raises(LitCacheError, match=r"set_kv_caches\(.*step\("):
        model(ids, torch.arange(3), input_pos_maxp1=3)
    with pytest.raises(LitCacheError, match="lm_head_chunk_size is LitGPT's"):
        model(ids, lm_head_chunk_size=128)
    assert torch.equal(model(ids, input_pos=None, lm_head_chunk_size=0), model(ids))
