"""Mixtures and RoPE variants from config.json files as their makers spell them, with smaller sizes."""

import json

import oracles
import pytest
import tiny
import torch
import transformers
from tiny import assert_close

from litcache import LLM

IDS = tiny.tokens(40)
SMALL = {key: value for key, value in oracles.SIZES.items() if key != "max_position_embeddings"}
GROUPED = SMALL | {"num_key_value_heads": 2, "head_dim": 16}
LATENT = SMALL | {"num_key_value_heads": 4, "kv_lora_rank": 20, "moe_intermediate_size": 12}
LATENT |= {"qk_nope_head_dim": 10, "qk_rope_head_dim": 8, "v_head_dim": 6}
YARN = {"beta_fast": 32, "beta_slow": 1, "mscale": 1.0, "mscale_all_dim": 1.0, "type": "yarn"}

# DeepSeek-V3 and -R1 differ in nothing that counts here, and neither do Qwen3-30B-A3B and -235B-A22B.
PUBLISHED = {
    "deepseek_v3": LATENT
    | {"q_lora_rank": 18, "n_routed_experts": 32, "n_group": 8, "topk_group": 4, "num_experts_per_tok": 8}
    | {"first_k_dense_replace": 3, "moe_layer_freq": 1, "n_shared_experts": 1, "num_nextn_predict_layers": 1}
    | {"norm_topk_prob": True, "routed_scaling_factor": 2.5, "scoring_func": "sigmoid", "topk_method": "noaux_tc"}
    | {"max_position_embeddings": 163840, "rope_theta": 10000, "rms_norm_eps": 1e-6, "ep_size": 1}
    | {"rope_scaling": YARN | {"factor": 40, "original_max_position_embeddings": 4096}},
    "qwen3_moe": GROUPED
    | {"num_experts": 12, "num_experts_per_tok": 8, "moe_intermediate_size": 12, "norm_topk_prob": True}
    | {"decoder_sparse_step": 1, "mlp_only_layers": [], "max_position_embeddings": 40960, "max_window_layers": 4}
    | {"rope_scaling": None, "rope_theta": 1e6, "sliding_window": None, "use_sliding_window": False},
    "ministral3": GROUPED
    | {"max_position_embeddings": 256, "rms_norm_eps": 1e-5, "sliding_window": None, "tie_word_embeddings": True}
    | {
        "rope_parameters": YARN
        | {"factor": 16.0, "llama_4_scaling_beta": 0.1, "original_max_position_embeddings": 16}
        | {"rope_theta": 1e6, "rope_type": "yarn"}
    },
}
# The older spellings that transformers reads.
OLDER = {
    "olmo3": GROUPED
    | {"max_position_embeddings": 256, "sliding_window": 7, "rope_theta": 500000}
    | {"rope_scaling": {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 32}},
    "kimi_linear": LATENT
    | {"model_max_length": 256, "num_experts": 8, "num_experts_per_token": 2, "num_shared_experts": 2}
    | {"num_expert_group": 2, "moe_renormalize": False, "first_k_dense_replace": 2}
    | {
        "linear_attn_config": {"full_attn_layers": [2, 4], "kda_layers": [1, 3]}
        | {"head_dim": 6, "num_heads": 3, "short_conv_kernel_size": 3}
    },
}


@pytest.mark.parametrize(("model_type", "settings"), (PUBLISHED | OLDER).items(), ids=list(PUBLISHED | OLDER))
def test_it_equals_transformers(model_type, settings, tmp_path):
    text = json.dumps(settings | {"model_type": model_type})
    (tmp_path / "config.json").write_text(text)
    oracle = oracles.randomized(transformers.AutoConfig.from_pretrained(tmp_path))
    oracle.save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(text)
    expected = oracles.logits(oracle, IDS)
    for backend in tiny.BACKENDS:
        model = LLM.load(tmp_path, distribute=None, precision="32-true", backend=backend).model
        model.set_kv_caches()
        assert_close(torch.cat([model.step({0: part})[0] for part in (IDS[:30], IDS[30:31], IDS[31:])]), expected)
    assert_close(tiny.uncached(model, IDS), expected)
