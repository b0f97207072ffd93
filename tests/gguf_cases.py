"""For each of llama.cpp's architectures, a small model of transformers that a GGUF file can express."""

import copy

import oracles
import torch
import transformers
from oracles import ORIGINAL, rope

_YARN = rope("yarn", factor=8.0, **ORIGINAL)
_GEMMA = {"query_pre_attn_scalar": 16}  # the head's size, since no key has it
_OLMO_ROPE = {
    "full_attention": _YARN["rope_parameters"],
    "sliding_attention": {"rope_type": "default", "rope_theta": 500.0},
}
_LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
_SQUARE_STATE = {"linear_key_head_dim": 6}  # as the values'
_ALL_ATTENTION = {"layer_types": ["full_attention"] * 4}

# The architecture, the name in `oracles.FAMILIES`, and the settings that differ from there.
CASES = {
    "llama": ("llama", "llama", {}),
    "llama-linear": ("llama", "llama-linear", {}),
    "llama-llama3": ("llama", "llama-llama3", rope("llama3", **_LLAMA3, rope_theta=5e5)),
    "llama-other_divisors": ("llama", "llama-llama3", {}),
    "llama-mistral": ("llama", "mistral-full", {}),
    "mistral3": (
        "mistral3",
        "ministral3",
        rope("yarn", factor=8.0, llama_4_scaling_beta=0.4, mscale=1.0, mscale_all_dim=0.5, **ORIGINAL),
    ),
    "smollm3": ("smollm3", "smollm3", {"no_rope_layer_interval": 4}),
    "qwen2": ("qwen2", "qwen2-yarn", {"head_dim": 10}),
    "qwen3": ("qwen3", "qwen3", {}),
    "qwen3moe": ("qwen3moe", "qwen3_moe", {"mlp_only_layers": [], "norm_topk_prob": True}),
    "qwen35": ("qwen35", "qwen3_5", _SQUARE_STATE),
    "qwen35moe": ("qwen35moe", "qwen3_5_moe", _SQUARE_STATE),
    "qwen3next": (
        "qwen3next",
        "qwen3_next",
        _SQUARE_STATE | {"norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": []},
    ),
    "gemma2": ("gemma2", "gemma2", _GEMMA),
    "gemma3": ("gemma3", "gemma3_text", _GEMMA | {"sliding_window_pattern": 6, "num_hidden_layers": 6}),
    "gemma4": (
        "gemma4",
        "gemma4_text",
        {"layer_types": ["sliding_attention", *["sliding_attention", "full_attention"] * 2]},
    ),
    "gemma4-moe": ("gemma4", "gemma4_text-moe", {}),
    "olmo2": ("olmo2", "olmo3", {"rope_parameters": _OLMO_ROPE, "head_dim": 10}),
    "phi3": ("phi3", "phi3", {}),
    "phi3-longrope": ("phi3", "phi3-longrope", {}),
    "gptneox": ("gptneox", "gpt_neox", {}),
    "gpt2": ("gpt2", "gpt2", {}),
    "gpt-oss": ("gpt-oss", "gpt_oss", {"swiglu_limit": 7.0, "max_position_embeddings": 131072}),
    "granite": ("granite", "granite", {}),
    "granitemoe": ("granitemoe", "granitemoehybrid", _ALL_ATTENTION),
    "granitehybrid": ("granitehybrid", "granitemoehybrid", {"position_embedding_type": "nope"}),
    "granitehybrid-dense": ("granitehybrid", "granitemoehybrid-dense", {"num_experts_per_tok": 0}),
    "mamba2": ("mamba2", "mamba2", {"use_bias": False}),
    "falcon-h1": ("falcon-h1", "falcon_h1", {"mlp_bias": False}),
    "nemotron_h": ("nemotron_h", "nemotron_h", {"hybrid_override_pattern": "M-*-M"}),
    "nemotron_h_moe": (
        "nemotron_h_moe",
        "nemotron_h",
        {"hybrid_override_pattern": "ME*EM", "mlp_bias": False, "moe_latent_size": 32},
    ),
    "lfm2": ("lfm2", "lfm2", {"conv_bias": False}),
    "lfm2moe": ("lfm2moe", "lfm2_moe", {"routed_scaling_factor": 1.0}),
    "deepseek2": ("deepseek2", "deepseek_v3", rope("yarn", factor=8.0, mscale=0.7, mscale_all_dim=0.7, **ORIGINAL)),
    "deepseek2-glm": (
        "deepseek2",
        "glm4_moe_lite",
        {"mlp_layer_types": ["dense", "sparse", "sparse", "sparse"], "attention_bias": False, "rope_interleave": True}
        | {"q_lora_rank": 18},
    ),
    "kimi-linear": ("kimi-linear", "kimi_linear", {"linear_num_heads": 4}),
}


def settings(name):
    _, family, changes = CASES[name]
    return copy.deepcopy(oracles.FAMILIES[family][1] | changes)


def make(name, given=None):
    """The model of a case, or one of its class with other settings."""
    config_class = getattr(transformers, f"{oracles.FAMILIES[CASES[name][1]][0]}Config")
    return oracles.randomized(config_class(**given or settings(name)))


def mtp_head(tensors, width):
    """The tensors of an MTP head for one of Qwen's hybrids, whose block 3 has attention."""
    block = {key.replace("model.layers.3.", "mtp.layers.0."): value for key, value in tensors.items()}
    shapes = {key: value.shape for key, value in block.items() if key.startswith("mtp.")}
    shapes |= {f"mtp.{name}.weight": (width,) for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
    shapes["mtp.fc.weight"] = (width, 2 * width)
    generator = torch.Generator().manual_seed(1)
    return {key: torch.randn(shape, generator=generator) * 0.1 for key, shape in shapes.items()}
