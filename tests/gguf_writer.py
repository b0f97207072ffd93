"""Writes transformers' models as llama.cpp's converter does, with the `gguf` package's names and writer.

It shares nothing with litcache. benchmarks/gguf_files.py has the same check with the converter itself.
"""

import math
import re
from dataclasses import dataclass

import gguf
import gguf_cases
import numpy as np
import tiny
import torch
from tokenizers.pre_tokenizers import ByteLevel

ARCHITECTURES = {name: architecture for architecture, name in gguf.MODEL_ARCH_NAMES.items()}
PAIRED = ("llama", "mistral3", "smollm3", "granite", "granitemoe", "granitehybrid", "nemotron_h", "nemotron_h_moe")
QWEN_HYBRIDS = ("qwen35", "qwen35moe", "qwen3next")
# For the names that the package's map does not know.
RENAMES = [
    (r"\.(self_attn|linear_attn|mamba|mixer)\.(forget_gate\.)?dt_bias$", ".ssm_dt.bias"),
    (r"\.forget_gate\.", "."),
    (r"\.(\w+\.)+(e_score_correction_bias|expert_bias)$", ".exp_probs_b.bias"),
    (r"\.(\w+\.)?experts\.(gate|up|down)_proj$", r".ffn_\2_exps.weight"),
    (r"\.mlp\.experts\.(gate|up|down)_proj_bias$", r".ffn_\1_exps.bias"),
    (r"\.block_sparse_moe\.router\.weight$", ".ffn_gate_inp.weight"),
    (r"\.self_attn\.sinks$", ".attn_sinks.weight"),
    (r"\.layer_scalar$", ".layer_output_scale.weight"),
    (r"\.router\.scale$", ".ffn_gate_inp.scale"),
    (r"\.router\.per_expert_scale$", ".ffn_down_exps.scale"),
]
MTP_NAMES = {
    "fc": "eh_proj",
    "pre_fc_norm_embedding": "enorm",
    "pre_fc_norm_hidden": "hnorm",
    "norm": "shared_head_norm",
}


@dataclass
class Content:
    """What a file will hold. A tensor is floats, or a pair of its rows' bytes and their type."""

    architecture: str
    values: dict  # by keys without the architecture's name
    tensors: dict
    general: dict  # by whole keys

    def write(self, path, **splitting):
        writer = gguf.GGUFWriter(path, self.architecture, **splitting)
        for key, value in ({f"{self.architecture}.{k}": v for k, v in self.values.items()} | self.general).items():
            value = value.tolist() if isinstance(value, np.ndarray) else value
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        for name, tensor in self.tensors.items():
            data, kind = tensor if isinstance(tensor, tuple) else (tensor.contiguous().numpy(), None)
            writer.add_tensor(name, data, raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path

    def join(self, joined, *parts, dim=0):
        """Puts these tensors of each block one under the other."""
        for name in [name for name in self.tensors if f".{parts[0]}." in name]:
            names = [name.replace(parts[0], part) for part in parts]
            if all(each in self.tensors for each in names):
                self.tensors[name.replace(parts[0], joined)] = torch.cat([self.tensors.pop(n) for n in names], dim)
        return self

    def quantized(self, kind_of):
        """A copy with each matrix in the type that `kind_of` gives its name, and one with those types decoded."""
        codes, floats = dict(self.tensors), dict(self.tensors)
        for name, tensor in self.tensors.items():
            if tensor.ndim > 1 and tensor.shape[-1] % 32 == 0 and not re.search("norm|gate_inp|bias", name):
                kind = gguf.GGMLQuantizationType[kind_of(name)]
                codes[name] = (gguf.quantize(tensor.numpy(), kind), kind)
                floats[name] = torch.tensor(gguf.dequantize(*codes[name]))
        return [Content(self.architecture, self.values, tensors, self.general) for tensors in (codes, floats)]


def convert(case, model, mtp=None):
    architecture = gguf_cases.CASES[case][0]
    config = model.config.to_dict()
    state = {name: tensor.detach().float() for name, tensor in model.state_dict().items()}
    if config.get("tie_word_embeddings"):
        state.pop("lm_head.weight")
    values = metadata(architecture, config)
    count = values["block_count"]
    for name, tensor in (mtp or {}).items():
        part = name.split(".")[1]
        rest = name.removeprefix("mtp.layers.0.") if part == "layers" else f"nextn.{MTP_NAMES[part]}.weight"
        state[f"model.layers.{count}.{rest}"] = tensor
        values |= {"block_count": count + 1, "nextn_predict_layers": 1}
    names = gguf.get_tensor_name_map(ARCHITECTURES[architecture], count + 1)
    tensors = rope_tensors(config)
    for name, tensor in state.items():
        for part, piece in split(architecture, config, name, tensor):
            theirs = gguf_name(architecture, names, part)
            tensors[theirs] = changed(architecture, config, theirs.split(".", 2)[-1], piece)
    if architecture == "falcon-h1":
        fold_multipliers(config, tensors)
    return Content(architecture, values, tensors, vocabulary())


def vocabulary():
    """The metadata of `tiny.write_tokenizer`'s tokenizer, with one more token, since a list cannot be empty."""
    tokens = ["<s>", "<|im_start|>", "<|im_end|>", *sorted(ByteLevel.alphabet()), "~~"]
    values = {"model": "gpt2", "pre": "gpt-2", "tokens": tokens, "merges": ["~ ~"], "eos_token_id": 2}
    values["token_type"] = [3] * 3 + [1] * (len(tokens) - 3)
    return {f"tokenizer.ggml.{key}": value for key, value in values.items()} | {"tokenizer.chat_template": tiny.CHATML}


def gguf_name(architecture, names, name):
    if architecture.startswith("nemotron"):
        name = name.replace("model.", "backbone.")
    if architecture == "gptneox":
        name = name.replace("lm_head", "embed_out")
    if block := re.match(r"(.*\.layers\.(\d+))(\..*)", name):
        rest = block[3]
        for pattern, replacement in RENAMES:
            rest = re.sub(pattern, replacement, rest)
        if rest.startswith((".ssm_", ".ffn_", ".attn_", ".exp_", ".layer_out", ".nextn")):
            return f"blk.{block[2]}{rest}"
        name = block[1] + rest
    return names.get_name(name, try_suffixes=(".weight", ".bias")) or name


def split(architecture, config, name, tensor):
    """Yields the parts that the converter cuts a tensor into."""
    if architecture == "gpt-oss" and name.endswith("_proj"):
        tensor = tensor.mT
    if "experts.gate_up_proj" in name:
        halves = (tensor[:, 0::2], tensor[:, 1::2]) if architecture == "gpt-oss" else tensor.chunk(2, dim=1)
        yield from zip((name.replace("gate_up", part) for part in ("gate", "up")), halves, strict=True)
    elif "shared_mlp" in name:
        parts = ("gate", "up") if "input" in name else ("down",)
        ending = "_shexp" if config["num_local_experts"] else ""
        names = [f"{name.partition('shared_mlp')[0]}ffn_{part}{ending}.weight" for part in parts]
        yield from zip(names, tensor.chunk(len(parts)), strict=True)
    elif "in_proj_qkvz" in name:
        heads = config["linear_num_key_heads"]
        key = config["linear_key_head_dim"]
        value = config["linear_value_head_dim"] * config["linear_num_value_heads"] // heads
        q, k, v, z = (
            part.flatten(0, 1) for part in tensor.unflatten(0, (heads, -1)).split([key, key, value, value], 1)
        )
        yield name.replace("linear_attn.in_proj_qkvz", "attn_qkv"), torch.cat([q, k, v])
        yield name.replace("linear_attn.in_proj_qkvz", "attn_gate"), z
    elif "kv_b_proj" in name:
        sizes = [config["qk_nope_head_dim"], config["v_head_dim"]]
        keys, values = tensor.unflatten(0, (config["num_attention_heads"], -1)).split(sizes, dim=1)
        yield name.replace("kv_b", "k_b"), keys.mT
        yield name.replace("kv_b", "v_b"), values
    elif architecture == "kimi-linear" and ".conv1d." in name:
        yield from zip((name.replace("conv1d", f"{part}_conv1d") for part in "qkv"), tensor.chunk(3), strict=True)
    else:
        yield name, tensor


def changed(architecture, config, name, tensor):
    """`name` is llama.cpp's, within its block."""
    module = name.rpartition(".")[0] or name
    if architecture in PAIRED and module in ("attn_q", "attn_k"):
        heads = config["num_attention_heads" if module == "attn_q" else "num_key_value_heads"]
        return tensor.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)
    if architecture == "gptneox" and module == "attn_qkv":
        return tensor.unflatten(0, (config["num_attention_heads"], 3, -1)).transpose(0, 1).flatten(0, 2)
    if architecture == "gpt2" and module in ("attn_qkv", "attn_output", "ffn_up", "ffn_down"):
        return tensor.t()
    if module == "ssm_norm" and (groups := config.get("n_groups") or config.get("mamba_n_groups")):
        return tensor.view(groups, -1)
    if module == "ssm_a":
        tensor = -tensor.exp()
    if module in ("ssm_conv1d", "shortconv.conv") and tensor.ndim == 3:
        tensor = tensor[:, 0]
    if architecture in ("gemma2", "gemma3", *QWEN_HYBRIDS) and tensor.ndim == 1 and module != "ssm_norm":
        is_norm = "norm" in module or name == "weight"  # the last is output_norm
        tensor = tensor + 1 if is_norm else tensor
    if architecture.startswith("qwen35"):
        return with_tiled_heads(config, module, tensor)
    return tensor


def with_tiled_heads(config, module, tensor):
    def tile(rows):
        by_head = rows.unflatten(0, (config["linear_num_value_heads"], -1))
        return by_head.unflatten(0, (config["linear_num_key_heads"], -1)).transpose(0, 1).flatten(0, 2)

    keys = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"]
    if module in ("attn_qkv", "ssm_conv1d"):
        return torch.cat([tensor[:keys], tile(tensor[keys:])])
    if module == "ssm_out":
        return tile(tensor.T).T
    return tile(tensor) if module in ("attn_gate", "ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt") else tensor


def fold_multipliers(config, tensors):
    inner, state = config["mamba_d_ssm"], config["mamba_n_groups"] * config["mamba_d_state"]
    sizes = torch.tensor([inner, inner, state, state, config["mamba_n_heads"]])
    factors = dict.fromkeys(("attn_q", "attn_v"), config["attention_in_multiplier"]) | {
        "token_embd": config["embedding_multiplier"],
        "output": config["lm_head_multiplier"],
        "attn_k": config["attention_in_multiplier"] * config["key_multiplier"],
        "attn_output": config["attention_out_multiplier"],
        "ssm_in": config["ssm_in_multiplier"]
        * torch.tensor(config["ssm_multipliers"]).repeat_interleave(sizes)[:, None],
        "ssm_out": config["ssm_out_multiplier"],
        "ffn_gate": config["mlp_multipliers"][0],
        "ffn_down": config["mlp_multipliers"][1],
    }
    for name in list(tensors):
        tensors[name.replace("ffn_norm.weight", "ffn_norm")] = tensors.pop(name) * factors.get(name.split(".")[-2], 1)


def full_rope(config):
    given = config.get("rope_parameters") or {}
    return given.get("full_attention", given)


def head_size(config):
    return config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]


def gemma4_global(config):
    return next(iter(config["per_layer_config"].values()))


def rope_tensors(config):
    rope = full_rope(config)
    if rope.get("rope_type") == "longrope":
        return {f"rope_factors_{span}.weight": torch.tensor(rope[f"{span}_factor"]) for span in ("long", "short")}
    if rope.get("rope_type") == "proportional":
        pairs = gemma4_global(config)["head_dim"] // 2
        return {"rope_freqs.weight": torch.where(torch.arange(pairs) < pairs * rope["partial_rotary_factor"], 1, 1e30)}
    if rope.get("rope_type") == "llama3":
        wavelengths = math.tau * rope["rope_theta"] ** (torch.arange(0, head_size(config), 2) / head_size(config))
        turns = rope["original_max_position_embeddings"] / wavelengths
        kept = ((turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"])).clamp(0, 1)
        return {"rope_freqs.weight": 1 / ((1 - kept) / rope["factor"] + kept)}
    return {}


# From llama.cpp's keys to those of config.json, of which the first that is set counts.
KEYS = {
    "block_count": "num_hidden_layers n_layer",
    "context_length": "max_position_embeddings n_positions model_max_length",
    "embedding_length": "hidden_size n_embd",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads n_head",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps norm_eps",
    "attention.layer_norm_epsilon": "layer_norm_eps layer_norm_epsilon",
    "attention.sliding_window": "sliding_window",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "attention.q_lora_rank": "q_lora_rank",
    "attention.kv_lora_rank": "kv_lora_rank",
    "attention.scale": "attention_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "use_parallel_residual": "use_parallel_residual",
    "expert_count": "num_local_experts num_experts n_routed_experts",
    "expert_used_count": "num_experts_per_tok top_k_experts num_experts_per_token",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
    "ssm.conv_kernel": "linear_conv_kernel_dim conv_kernel mamba_d_conv",
    "ssm.state_size": "linear_key_head_dim ssm_state_size state_size mamba_d_state",
    "ssm.group_count": "linear_num_key_heads n_groups mamba_n_groups",
    "ssm.time_step_rank": "linear_num_value_heads mamba_num_heads num_heads mamba_n_heads",
    "kda.head_dim": "linear_head_dim",
    "shortconv.l_cache": "conv_L_cache",
}


def metadata(architecture, config):
    values = {}
    for key, names in KEYS.items():
        if given := [config[name] for name in names.split() if config.get(name) is not None]:
            values[key] = given[0]
    kinds = config.get("layers_block_type") or config.get("layer_types") or []
    values.setdefault("block_count", len(kinds))
    values |= rope_metadata(architecture, config)
    if heads := values.get("ssm.time_step_rank"):
        sizes = ("linear_value_head_dim", "mamba_head_dim", "mamba_d_head", "head_dim")
        values["ssm.inner_size"] = heads * next(config[name] for name in sizes if name in config)
    if "kv_lora_rank" in config:
        values |= {"attention.head_count_kv": 1, "attention.value_length_mla": config["v_head_dim"]}
        values["attention.key_length_mla"] = config["qk_nope_head_dim"] + config["qk_rope_head_dim"]
        values["attention.key_length"] = config["kv_lora_rank"] + config["qk_rope_head_dim"]
        values["rope.dimension_count"] = config["qk_rope_head_dim"]
    if architecture.startswith(("granitehybrid", "nemotron", "lfm2", "kimi")):
        values["attention.head_count_kv"] = [values["attention.head_count_kv"] * ("full" in kind) for kind in kinds]
    if architecture in ("deepseek2", "kimi-linear", "nemotron_h_moe"):
        values["expert_weights_scale"] = config["routed_scaling_factor"]
        values["expert_weights_norm"] = config.get("norm_topk_prob", True)
    if architecture.startswith("granite"):
        values["embedding_scale"] = config["embedding_multiplier"]
        values["rope.scaling.finetuned"] = architecture != "granitehybrid"
    if architecture.startswith("nemotron"):
        values["feed_forward_length"] = [config["intermediate_size"] * (kind in ("mlp", "moe")) for kind in kinds]
    if architecture == "nemotron_h_moe":
        values["moe_latent_size"] = config["moe_latent_size"]
    if architecture == "mamba2":
        values = {key: value for key, value in values.items() if not key.startswith("attention.")}
        values |= {"attention.head_count": 0, "attention.layer_norm_rms_epsilon": config["layer_norm_epsilon"]}
    if architecture in ("olmo2", "gemma4"):
        values["attention.sliding_window_pattern"] = [kind == "sliding_attention" for kind in kinds]
    if architecture == "gemma4":
        values |= gemma4_metadata(config, kinds)
    return values


def gemma4_metadata(config, kinds):
    full = config | gemma4_global(config)
    first_doubled = len(kinds) - config["num_kv_shared_layers"] * config["use_double_wide_mlp"]
    return {
        **dict.fromkeys(("attention.key_length", "attention.value_length", "rope.dimension_count"), full["head_dim"]),
        **dict.fromkeys(("attention.key_length_swa", "attention.value_length_swa"), config["head_dim"]),
        "attention.head_count_kv": [(full if "full" in kind else config)["num_key_value_heads"] for kind in kinds],
        "feed_forward_length": [config["intermediate_size"] * (1 + (i >= first_doubled)) for i in range(len(kinds))],
    }


def rope_metadata(architecture, config):
    rope = full_rope(config)
    if not rope.get("rope_theta"):
        return {}
    values = {"rope.freq_base": float(rope["rope_theta"])}
    if "partial_rotary_factor" in rope:
        values["rope.dimension_count"] = int(head_size(config) * rope["partial_rotary_factor"])
    if local := config["rope_parameters"].get("sliding_attention"):
        values["rope.freq_base_swa"] = local["rope_theta"]
    original = rope.get("original_max_position_embeddings")
    if rope["rope_type"] in ("linear", "yarn"):
        values |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
    if rope["rope_type"] in ("yarn", "longrope"):
        values["rope.scaling.original_context_length"] = original
    if rope["rope_type"] == "longrope":
        values["rope.scaling.attn_factor"] = math.sqrt(math.log(config["max_position_embeddings"], original))
    if weight := rope.get("mscale_all_dim"):
        values["rope.scaling.yarn_log_multiplier"] = weight * (0.1 if architecture == "deepseek2" else 1)
    if growth := rope.get("llama_4_scaling_beta"):
        values["attention.temperature_scale"] = growth
    return values
