"""The same small models in other libraries."""

import copy
import importlib.util
from pathlib import Path

import tiny
import torch
import transformers

SIZES = {
    "vocab_size": tiny.VOCAB,
    "hidden_size": 40,
    "intermediate_size": 52,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "max_position_embeddings": 256,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
}
GROUPED = SIZES | {"num_key_value_heads": 2, "head_dim": 16}
HYBRID = GROUPED | {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 10,
    "linear_value_head_dim": 6,
}
EXPERTS = {
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 20,
    "shared_expert_intermediate_size": 12,
}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 10, "mamba_d_state": 6, "mamba_chunk_size": 16}
GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.6, "attention_multiplier": 0.13, "logits_scaling": 7.0}
GRANITE_HYBRID = (SIZES | GRANITE | MAMBA) | {
    "num_key_value_heads": 2,
    "shared_intermediate_size": 28,
    "layer_types": ["linear_attention", "linear_attention", "full_attention", "linear_attention"],
}
FALCON_MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "lm_head_multiplier": 0.3,
    "key_multiplier": 0.7,
    "attention_in_multiplier": 1.2,
    "attention_out_multiplier": 0.6,
    "ssm_in_multiplier": 1.4,
    "ssm_out_multiplier": 0.8,
    "ssm_multipliers": [0.5, 0.7, 1.1, 1.3, 0.9],
    "mlp_multipliers": [0.6, 0.4],
}
FALCON = GROUPED | MAMBA | FALCON_MULTIPLIERS | {"mamba_d_ssm": 48, "mamba_d_head": 6, "num_hidden_layers": 3}
MAMBA2 = SIZES | {"num_heads": 8, "head_dim": 10, "state_size": 6, "n_groups": 4, "chunk_size": 16}
NEMOTRON = GROUPED | {
    "mamba_num_heads": 8,
    "mamba_head_dim": 6,
    "ssm_state_size": 10,
    "n_groups": 4,
    "chunk_size": 16,
    "n_routed_experts": 6,
    "moe_intermediate_size": 20,
    "moe_shared_expert_intermediate_size": 12,
    "routed_scaling_factor": 2.5,
}
LFM2 = SIZES | {"num_key_value_heads": 2, "layer_types": ["conv", "conv", "full_attention", "conv"]}
LATENT = SIZES | {
    "num_key_value_heads": 4,
    "kv_lora_rank": 20,
    "q_lora_rank": 18,
    "qk_nope_head_dim": 10,
    "qk_rope_head_dim": 4,
    "v_head_dim": 6,
    "moe_intermediate_size": 12,
    "num_experts_per_tok": 3,
}
ORIGINAL = {"original_max_position_embeddings": 32}


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **settings}}


LONGROPE = rope(
    "longrope", partial_rotary_factor=0.5, short_factor=[1.0, 1.2, 1.3, 2.0], long_factor=[2.0, 3.0, 5.0, 8.0]
)
GEMMA_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 9000.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 70.0},
}
OLMO_ROPE = {
    "full_attention": {"rope_type": "yarn", "factor": 8.0, "rope_theta": 9000.0, "attention_factor": 1.2, **ORIGINAL},
    "sliding_attention": {"rope_type": "default", "rope_theta": 5e5},
}
GEMMA4 = GROUPED | {
    "num_hidden_layers": 5,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention", "sliding_attention", "full_attention"],
    "sliding_window": 7,
    "global_head_dim": 24,
    "vocab_size_per_layer_input": tiny.VOCAB,
    "final_logit_softcapping": 3.0,
}

# One line for each family, and for each variant of one: transformers' config class, and its settings.
FAMILIES = {
    "llama": ("Llama", GROUPED | {"attention_bias": True, "mlp_bias": True}),
    "llama-linear": ("Llama", GROUPED | rope("linear", factor=4.0) | {"tie_word_embeddings": True}),
    "llama-llama3": (
        "Llama",
        GROUPED | rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **ORIGINAL),
    ),
    "mistral": ("Mistral", GROUPED | {"sliding_window": 7}),
    "mistral-full": ("Mistral", GROUPED | {"sliding_window": None}),
    "qwen2": ("Qwen2", GROUPED | {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 2}),
    "qwen2-yarn": ("Qwen2", GROUPED | rope("yarn", factor=8.0, **ORIGINAL)),
    "qwen3": ("Qwen3", GROUPED),
    "qwen3-yarn": (
        "Qwen3",
        GROUPED | rope("yarn", factor=8.0, mscale=1.0, mscale_all_dim=0.5, beta_fast=3.0, truncate=False, **ORIGINAL),
    ),
    "gemma3_text": (
        "Gemma3Text",
        GROUPED
        | {"sliding_window": 7, "sliding_window_pattern": 3, "query_pre_attn_scalar": 9, "rope_parameters": GEMMA_ROPE},
    ),
    "gemma2": (
        "Gemma2",
        GROUPED
        | {
            "sliding_window": 7,
            "query_pre_attn_scalar": 9,
            "attn_logit_softcapping": 2.0,
            "final_logit_softcapping": 3.0,
        },
    ),
    "gemma4_text": (
        "Gemma4Text",
        GEMMA4
        | {
            "num_key_value_heads": 1,
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 6,
        },
    ),
    "gemma4_text-moe": (
        "Gemma4Text",
        GEMMA4
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0}
        | {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 20},
    ),
    "gpt_oss": (
        "GptOss",
        GROUPED | {"sliding_window": 7, "num_local_experts": 5, "num_experts_per_tok": 2, "swiglu_limit": 1.0},
    ),
    "phi3": ("Phi3", SIZES | {"num_key_value_heads": 2, "sliding_window": 7}),
    "phi3-longrope": ("Phi3", SIZES | {"hidden_size": 64} | LONGROPE | ORIGINAL),
    "gpt_neox": ("GPTNeoX", SIZES | {"hidden_size": 64}),
    "gpt_neox-serial": (
        "GPTNeoX",
        SIZES | {"hidden_size": 64, "use_parallel_residual": False, "attention_bias": False},
    ),
    "gpt2": (
        "GPT2",
        {"vocab_size": tiny.VOCAB, "n_embd": 40, "n_layer": 4, "n_head": 4, "bos_token_id": None, "eos_token_id": None},
    ),
    "qwen3_5": ("Qwen3_5Text", HYBRID),
    "qwen3_5-biased": ("Qwen3_5Text", HYBRID | {"attention_bias": True, "tie_word_embeddings": True}),
    "qwen3_5_moe": ("Qwen3_5MoeText", HYBRID | EXPERTS),
    "qwen3_next": (
        "Qwen3Next",
        HYBRID | EXPERTS | {"norm_topk_prob": False, "decoder_sparse_step": 2, "mlp_only_layers": [3]},
    ),
    "olmo_hybrid": ("OlmoHybrid", {key: value for key, value in HYBRID.items() if key != "head_dim"}),
    "olmo_hybrid-nope": (
        "OlmoHybrid",
        HYBRID | {"rope_parameters": {"rope_theta": None}, "linear_allow_neg_eigval": False},
    ),
    "mamba2": ("Mamba2", MAMBA2 | {"use_bias": True}),
    "granite": ("Granite", GROUPED | GRANITE | {"tie_word_embeddings": True}),
    "granitemoehybrid": (
        "GraniteMoeHybrid",
        GRANITE_HYBRID | {"num_local_experts": 5, "position_embedding_type": "rope", "intermediate_size": 20},
    ),
    "nemotron_h": ("NemotronH", NEMOTRON | {"hybrid_override_pattern": "ME*-M", "n_group": 2, "mlp_bias": True}),
    "lfm2_moe": ("Lfm2Moe", LFM2 | EXPERTS | {"num_dense_layers": 1, "routed_scaling_factor": 1.5}),
    "granitemoehybrid-dense": ("GraniteMoeHybrid", GRANITE_HYBRID | {"num_local_experts": 0}),
    "falcon_h1": (
        "FalconH1",
        FALCON | {"mamba_rms_norm": True, "mamba_norm_before_gate": False, "mamba_n_groups": 2, "mlp_bias": True},
    ),
    "lfm2": ("Lfm2", LFM2 | {"block_multiple_of": 8, "conv_bias": True}),
    "deepseek_v3": (
        "DeepseekV3",
        LATENT
        | {"n_routed_experts": 12, "n_group": 4, "topk_group": 2, "first_k_dense_replace": 2, "n_shared_experts": 2}
        | rope("yarn", factor=8.0, mscale=0.7, mscale_all_dim=1.2, **ORIGINAL),
    ),
    "glm4_moe_lite": (
        "Glm4MoeLite",
        LATENT
        | {"n_routed_experts": 5, "mlp_layer_types": ["sparse", "dense", "sparse", "sparse"], "norm_topk_prob": False}
        | {"q_lora_rank": None, "attention_bias": True, "rope_interleave": False},
    ),
    "kimi_linear": (
        "KimiLinear",
        LATENT
        | {"num_local_experts": 5, "linear_num_heads": 2, "linear_head_dim": 12, "q_lora_rank": None}
        | {"layer_types": ["linear_attention", "full_attention", "linear_attention", "linear_attention"]},
    ),
    "qwen3_moe": ("Qwen3Moe", GROUPED | EXPERTS | {"mlp_only_layers": [1]}),
    "qwen3_moe-sliding": (
        "Qwen3Moe",
        GROUPED | EXPERTS | {"use_sliding_window": True, "sliding_window": 7, "norm_topk_prob": True},
    ),
    "smollm3": ("SmolLM3", GROUPED | {"no_rope_layer_interval": 2}),
    "smollm3-sliding": (
        "SmolLM3",
        GROUPED | {"no_rope_layers": [0, 1, 1, 0], "use_sliding_window": True, "sliding_window": 7},
    ),
    "ministral3": ("Ministral3", GROUPED | rope("yarn", factor=8.0, llama_4_scaling_beta=0.4, **ORIGINAL)),
    "olmo3": ("Olmo3", GROUPED | {"sliding_window": 7, "rope_parameters": OLMO_ROPE}),
}


# What a family refuses at set-up, with words of the error. The features are those of test_every_family.py, and
# "tensor_parallel". docs/models.md must say the same.
REFUSED = {
    "mistral": {"compression": "nothing to compress"},  # since all the layers of these two test models slide
    "phi3": {"compression": "nothing to compress"},
    "mamba2": {"compression": "nothing to compress"},
}


def make(name):
    config_class, settings = FAMILIES[name]
    return randomized(getattr(transformers, f"{config_class}Config")(**copy.deepcopy(settings)))


def randomized(config):
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    generator = torch.Generator().manual_seed(0)
    for name, buffer in model.named_buffers():
        if name.endswith(("e_score_correction_bias", "expert_bias")):
            buffer.normal_(0, 0.2, generator=generator)
        elif name.endswith("layer_scalar"):
            buffer.uniform_(0.6, 1.2, generator=generator)
    return tiny.randomize(model)


def one_of_each_family():
    """A name with a hyphen is a variant of another."""
    return [name for name in FAMILIES if "-" not in name]


def load(folder):
    options = {"dtype": torch.float32, "attn_implementation": "eager", "output_loading_info": True}
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
    assert not report["missing_keys"] and not report["mismatched_keys"]
    return model


@torch.no_grad()
def logits(model, ids):
    return model(torch.tensor([ids]), use_cache=False).logits[0]


def fla_recurrence(package, function):
    """By file path, because importing fla.ops needs Triton."""
    root = Path(next(iter(importlib.util.find_spec("fla").submodule_search_locations)))
    spec = importlib.util.spec_from_file_location(f"fla_{package}", root / "ops" / package / "naive.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return getattr(module, function)
