"""The settings that take more than one key, or that follow from which tensors a file has. RoPE has its own file."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from litcache.checkpoint.families.common import scores_scalar
from litcache.checkpoint.gguf.settings import MAX_HEADS, Fields, FileFacts, Setting
from litcache.errors import LitCacheError, check_choice, check_integer, check_number
from litcache.model.config import Config

HEADS = "attention.head_count"
KV_HEADS = "attention.head_count_kv"
KEY_LENGTH = "attention.key_length"
VALUE_LENGTH = "attention.value_length"
MLP_WIDTH = "feed_forward_length"
MTP_BLOCKS = "nextn_predict_layers"

# The values of expert_gating_func.
SOFTMAX = 1
SIGMOID = 2

_WINDOW = "attention.sliding_window"
_WINDOW_PATTERN = "attention.sliding_window_pattern"
_EXPERT_WIDTH = "expert_feed_forward_length"
_SHARED_WIDTH = "expert_shared_feed_forward_length"
_SHARED_COUNT = "expert_shared_count"
_DENSE_COUNT = "leading_dense_block_count"
_ROUTERS = {SOFTMAX: "softmax", SIGMOID: "sigmoid"}
# For each flag of `Config`, the tensors of a block that show it to be set.
_SHOWN_BY = {
    "attn_bias": ("attn_q.bias", "attn_qkv.bias", "attn_kv_a_mqa.bias"),
    "attn_proj_bias": ("attn_output.bias",),
    "mlp_bias": ("ffn_down.bias", "ffn_down_shexp.bias"),
    "mamba_bias": ("ssm_in.bias",),
    "mamba_proj_bias": ("ssm_out.bias",),
}


def _for_each_block(config: Config, value: Callable[[int, str], int], dtype: type = np.int32) -> np.ndarray:
    """An array with an entry for each block, which `value` makes from the block's index and its layer type."""
    return np.array([value(index, layer_type) for index, layer_type in enumerate(config.layer_types)], dtype)


def _head_count(facts: FileFacts, key: str) -> int:
    count: int = facts.get(key, int)
    check_integer(facts.full(key), count, maximum=MAX_HEADS)
    return count


def _head_size(facts: FileFacts, heads: int) -> int:
    """The size of a recurrent layer's heads. The file gives only the width of all of them together."""
    inner: int = facts.get("ssm.inner_size", int)
    if not inner or inner % heads:
        raise LitCacheError(f"{facts.full('ssm.inner_size')} must be a multiple of the {heads} heads, not {inner}.")
    return inner // heads


class Outline(Setting):
    """The sizes and flags that every model has. Blocks for multi-token prediction come last, and are no part of it."""

    def read(self, facts: FileFacts, fields: Fields) -> Fields:
        count = facts.get("block_count", int) - facts.get(MTP_BLOCKS, int, 0)
        check_integer(facts.full("block_count"), count)
        embedding = facts.shapes.get("token_embd.weight")
        if embedding is None:
            raise LitCacheError("it has no token_embd.weight, so it is no whole model.")
        if not any(name.startswith(f"blk.{count - 1}.") for name in facts.shapes) or count > len(facts.shapes):
            raise LitCacheError(f"it claims {count} blocks, and does not have the tensors for them.")
        shown = {flag: any(facts.in_blocks(name, count) for name in names) for flag, names in _SHOWN_BY.items()}
        facts.ignore("vocab_size")  # the embedding shows it
        return shown | {
            "n_layer": count,
            "n_embd": facts.get("embedding_length", int),
            "block_size": facts.get("context_length", int),
            "vocab_size": embedding[0],
            "tie_embeddings": "output.weight" not in facts.shapes,
        }

    def write(self, config: Config) -> dict[str, Any]:
        return {
            "block_count": config.n_layer,
            "embedding_length": config.n_embd,
            "context_length": config.block_size,
            "vocab_size": config.vocab_size,
        }


@dataclass(frozen=True)
class Heads(Setting):
    """The heads of ordinary attention. A block with no KV heads is of the type `otherwise`."""

    otherwise: str | None = None

    def read(self, facts: FileFacts, fields: Fields) -> Fields:
        heads = _head_count(facts, HEADS)
        size = facts.get(KEY_LENGTH, int, fields["n_embd"] // heads)
        check_integer(facts.full(KEY_LENGTH), size)
        if facts.get(VALUE_LENGTH, int, size) != size:
            raise LitCacheError(f"a {facts.full(VALUE_LENGTH)} other than that of the keys is not supported.")
        kv_heads = facts.by_block(KV_HEADS, fields["n_layer"], heads)
        read: Fields = {"n_head": heads, "n_query_groups": facts.only(KV_HEADS, kv_heads), "head_size": size}
        if self.otherwise:
            read["layer_types"] = ["attention" if count else self.otherwise for count in kv_heads]
        return read

    def write(self, config: Config) -> dict[str, Any]:
        kv_heads: Any = config.n_query_groups
        if self.otherwise:
            kv_heads = _for_each_block(config, lambda _, kind: config.n_query_groups if kind == "attention" else 0)
        return {HEADS: config.n_head, KV_HEADS: kv_heads, KEY_LENGTH: config.head_size, VALUE_LENGTH: config.head_size}


@dataclass(frozen=True)
class Windows(Setting):
    """Sliding attention. Unless the file has a pattern, every `period`th block has full attention; with 0, none."""

    period: int
    default_size: int = 0

    def read(self, facts: FileFacts, fields: Fields) -> Fields:
        size = facts.get(_WINDOW, int, self.default_size)
        if isinstance(facts.raw(_WINDOW_PATTERN), np.ndarray):
            slides = [bool(flag) for flag in facts.by_block(_WINDOW_PATTERN, fields["n_layer"])]
        else:
            period = facts.get(_WINDOW_PATTERN, int, self.period)
            slides = [period == 0 or number % period != 0 for number in range(1, fields["n_layer"] + 1)]
        if not size or not any(slides):
            return {}
        layer_types = ["sliding_attention" if flag else "attention" for flag in slides]
        return {"sliding_window_size": size, "layer_types": layer_types}

    def write(self, config: Config) -> dict[str, Any]:
        pattern = _for_each_block(config, lambda _, kind: kind == "sliding_attention", np.bool_)
        return {_WINDOW: config.sliding_window_size or 0, _WINDOW_PATTERN: pattern}


@dataclass(frozen=True)
class ImpliedScale(Setting):
    """The scale of the scores, where no key has it. It is the usual but in Gemma's 27B models, known by depth."""

    blocks_of_27b: int | None = None

    def read(self, facts: FileFacts, fields: Fields) -> Fields:
        is_27b = fields["n_layer"] == self.blocks_of_27b
        return {"attention_scores_scalar": fields["n_embd"] // fields["n_head"] if is_27b else fields["head_size"]}

    def write(self, config: Config) -> dict[str, Any]:
        return {}


class Gemma4Sizes(Setting):
    """The sizes that differ between Gemma 4's blocks. It comes after `Windows`."""

    def read(self, facts: FileFacts, fields: Fields) -> Fields:
        count = fields["n_layer"]
        layer_types = fields.get("layer_types", ["attention"] * count)
        full = [index for index in range(count) if layer_types[index] == "attention"]
        heads = _head_count(facts, HEADS)
        kv_heads = facts.by_block(KV_HEADS, count, heads)
        local_kv_heads = facts.only(KV_HEADS, [kv_heads[index] for index in range(count) if index not in full])
        global_kv_heads = facts.only(KV_HEADS, [kv_heads[index] for index in full])
        widths = facts.by_block(MLP_WIDTH, count)
        with_values = facts.in_blocks("attn_v.weight", count) | facts.in_blocks("attn_qkv.weight", count)
        facts.ignore(VALUE_LENGTH, VALUE_LENGTH + "_swa")  # if they were not the keys', the tensors would not fit
        return {
            "n_head": heads,
            "n_query_groups": local_kv_heads or global_kv_heads,
            "global_query_groups": 0 if global_kv_heads == local_kv_heads else global_kv_heads,
            "head_size": facts.get(KEY_LENGTH + "_swa", int),
            "global_head_size": facts.get(KEY_LENGTH, int),
            "global_values_from_keys": bool(full) and full[0] not in with_values,
            "intermediate_size": widths[0],
            "kv_shared_double_mlp": widths[-1] != widths[0],
        }

    def write(self, config: Config) -> dict[str, Any]:
        def width(index: int, _: str) -> int:
            is_double = config.kv_shared_double_mlp and index in config.kv_sources
            return 2 * config.intermediate_size if is_double else config.intermediate_size

        written: dict[str, Any] = {HEADS: config.n_head, MLP_WIDTH: _for_each_block(config, width)}
        written[KV_HEADS] = _for_each_block(config, lambda index, _: config.attention_sizes(index)[0])
        for key in (KEY_LENGTH, VALUE_LENGTH):
            written |= {key: config.global_head_size or config.head_size, key + "_swa": config.head_size}
        return written


class MlpWidth(Setting):
    """The width of the dense MLPs. In a model that has none, llama.cpp may take the key for that of the experts."""

    def read(self, facts: FileFacts, fields: Fields) -> Fields:
        facts.ignore(MLP_WIDTH)
        dense = facts.in_blocks("ffn_down.weight", fields["n_layer"])
        return {"intermediate_size": dense[min(dense)][-1]} if dense else {}

    def write(self, config: Config) -> dict[str, Any]:
        has_dense = not config.n_expert or config.dense_mlp_layers
        return {MLP_WIDTH: config.intermediate_size if has_dense else config.moe_intermediate_size}


class ExpertSizes(Setting):
    """A mixture of experts, if the file has one. Which blocks have it, and its widths, are taken from the tensors."""

    def read(self, facts: FileFacts, fields: Fields) -> Fields:
        facts.ignore(_EXPERT_WIDTH, _SHARED_WIDTH, _SHARED_COUNT, _DENSE_COUNT)
        count = fields["n_layer"]
        stacks = facts.in_blocks("ffn_down_exps.weight", count)
        if not stacks:
            return {}
        shared = facts.in_blocks("ffn_down_shexp.weight", count)
        return {
            "n_expert": facts.get("expert_count", int),
            "n_expert_per_token": facts.get("expert_used_count", int),
            "moe_intermediate_size": stacks[min(stacks)][-1],
            "shared_expert_size": shared[min(shared)][-1] if shared else 0,
            "moe_selection_bias": bool(facts.in_blocks("exp_probs_b.bias", count)),
            "dense_mlp_layers": sorted(facts.in_blocks("ffn_down.weight", count).keys() - stacks.keys()),
        }

    def write(self, config: Config) -> dict[str, Any]:
        if not config.n_expert:
            return {}
        written = {
            "expert_count": config.n_expert,
            "expert_used_count": config.n_expert_per_token,
            _EXPERT_WIDTH: config.moe_intermediate_size,
            _DENSE_COUNT: len(config.dense_mlp_layers),
        }
        if config.shared_expert_size:
            written[_SHARED_WIDTH] = config.shared_expert_size
            written[_SHARED_COUNT] = max(1, config.shared_expert_size // config.moe_intermediate_size)
        return written


@dataclass(frozen=True)
class RouterRule(Setting):
    """How DeepSeek's kind of router chooses experts. Kimi's shares always sum to 1, whatever the file says."""

    always_renormalizes: bool = False

    def read(self, facts: FileFacts, fields: Fields) -> Fields:
        # Files made from a config.json that does not name the function have no key, but only a sigmoid has a bias.
        router = facts.get("expert_gating_func", int, 0) or (SIGMOID if fields.get("moe_selection_bias") else SOFTMAX)
        check_choice(facts.full("expert_gating_func"), router, _ROUTERS)
        read = {
            "moe_router": _ROUTERS[router],
            "moe_renormalize": facts.get("expert_weights_norm", bool, False) or self.always_renormalizes,
            "moe_scale": facts.get("expert_weights_scale", float, 0.0) or 1.0,
            "moe_groups": facts.get("expert_group_count", int, 0) or 1,
            "moe_groups_per_token": facts.get("expert_group_used_count", int, 0) or 1,
        }
        return read if "n_expert" in fields else {}

    def write(self, config: Config) -> dict[str, Any]:
        if not config.n_expert:
            return {}
        written: dict[str, Any] = {
            "expert_gating_func": next(code for code, name in _ROUTERS.items() if name == config.moe_router),
            "expert_weights_norm": config.moe_renormalize,
            "expert_weights_scale": float(config.moe_scale),
        }
        if config.moe_groups > 1:
            written |= {"expert_group_count": config.moe_groups, "expert_group_used_count": config.moe_groups_per_token}
        return written


class DeltaSizes(Setting):
    """Qwen's recurrent layers, whose sizes llama.cpp keeps under the keys that it made for Mamba."""

    def read(self, facts: FileFacts, fields: Fields) -> Fields:
        count = fields["n_layer"]
        interval = facts.get("full_attention_interval", int, 4)
        check_integer(facts.full("full_attention_interval"), interval)
        if facts.raw("attention.recurrent_layers") is None:
            recurrent = [number % interval != 0 for number in range(1, count + 1)]
        else:
            recurrent = [bool(flag) for flag in facts.by_block("attention.recurrent_layers", count)]
        value_heads = _head_count(facts, "ssm.time_step_rank")
        return {
            "layer_types": ["gdn" if flag else "attention" for flag in recurrent],
            "delta_key_heads": _head_count(facts, "ssm.group_count"),
            "delta_value_heads": value_heads,
            "delta_key_size": facts.get("ssm.state_size", int),
            "delta_value_size": _head_size(facts, value_heads),
            "delta_conv_size": facts.get("ssm.conv_kernel", int),
        }

    def write(self, config: Config) -> dict[str, Any]:
        recurrent = _for_each_block(config, lambda _, kind: kind == "gdn", np.bool_)
        first_attention = next((index for index, flag in enumerate(recurrent) if not flag), config.n_layer)
        return {
            "attention.recurrent_layers": recurrent,
            "full_attention_interval": first_attention + 1,  # for versions that read no list
            "ssm.group_count": config.delta_key_heads,
            "ssm.time_step_rank": config.delta_value_heads,
            "ssm.state_size": config.delta_key_size,
            "ssm.inner_size": config.delta_value_heads * config.delta_value_size,
            "ssm.conv_kernel": config.delta_conv_size,
        }


class Mamba2Sizes(Setting):
    """The sizes of Mamba-2 layers. llama.cpp always has their norm after the gate."""

    def read(self, facts: FileFacts, fields: Fields) -> Fields:
        heads = _head_count(facts, "ssm.time_step_rank")
        return {
            "mamba_heads": heads,
            "mamba_head_size": _head_size(facts, heads),
            "mamba_groups": facts.get("ssm.group_count", int),
            "mamba_state_size": facts.get("ssm.state_size", int),
            "mamba_conv_size": facts.get("ssm.conv_kernel", int),
            "mamba_conv_bias": bool(facts.in_blocks("ssm_conv1d.bias", fields["n_layer"])),
            "mamba_norm": "after_gate" if facts.in_blocks("ssm_norm.weight", fields["n_layer"]) else None,
        }

    def write(self, config: Config) -> dict[str, Any]:
        return {
            "ssm.time_step_rank": config.mamba_heads,
            "ssm.inner_size": config.mamba_heads * config.mamba_head_size,
            "ssm.group_count": config.mamba_groups,
            "ssm.state_size": config.mamba_state_size,
            "ssm.conv_kernel": config.mamba_conv_size,
        }


class NemotronBlocks(Setting):
    """Nemotron's layer types: a block with an MLP width is only an MLP or experts. It comes after `Heads`."""

    def read(self, facts: FileFacts, fields: Fields) -> Fields:
        widths = facts.by_block(MLP_WIDTH, fields["n_layer"])
        dense = facts.in_blocks("ffn_down.weight", fields["n_layer"])
        return {
            "layer_types": [
                "mlp" if width else kind for width, kind in zip(widths, fields["layer_types"], strict=True)
            ],
            "intermediate_size": facts.only(MLP_WIDTH, [widths[index] for index in dense]),
        }

    def write(self, config: Config) -> dict[str, Any]:
        width = config.moe_intermediate_size if config.n_expert else config.intermediate_size
        return {MLP_WIDTH: _for_each_block(config, lambda _, kind: width if kind == "mlp" else 0)}


class GraniteMultipliers(Setting):
    """Granite's constant factors. For each, 0 stands for none."""

    def read(self, facts: FileFacts, fields: Fields) -> Fields:
        scale = facts.get("attention.scale", float, 0.0) or fields["head_size"] ** -0.5
        check_number(facts.full("attention.scale"), scale, minimum=1e-30)
        multipliers = {
            "embedding": facts.get("embedding_scale", float, 0.0) or 1.0,
            "residual": facts.get("residual_scale", float, 0.0) or 1.0,
            "logits": 1 / (facts.get("logit_scale", float, 0.0) or 1.0),
        }
        return {"multipliers": multipliers, "attention_scores_scalar": scores_scalar(scale)}

    def write(self, config: Config) -> dict[str, Any]:
        return {
            "embedding_scale": float(config.multiplier("embedding")),
            "residual_scale": float(config.multiplier("residual")),
            "logit_scale": 1 / config.multiplier("logits"),
            "attention.scale": config.attention_scale,
        }


@dataclass(frozen=True)
class LatentHeads(Setting):
    """Latent attention. A block with no KV heads is of the type `otherwise`.

    llama.cpp sees one KV head, the latent, and has the true heads' sizes under keys that end in _mla. Older files have
    those under the plain keys.
    """

    otherwise: str | None = None

    def read(self, facts: FileFacts, fields: Fields) -> Fields:
        heads = _head_count(facts, HEADS)
        kv_heads = facts.by_block(KV_HEADS, fields["n_layer"], heads)
        sizes = [facts.get(key + "_mla", int, facts.get(key, int, 0)) for key in (KEY_LENGTH, VALUE_LENGTH)]
        return {
            "layer_types": [
                self.otherwise if self.otherwise and not count else "latent_attention" for count in kv_heads
            ],
            "n_head": heads,
            "head_size": sizes[0],
            "latent_value_size": sizes[1],
            "latent_size": facts.get("attention.kv_lora_rank", int),
            "latent_rotary_size": facts.get("rope.dimension_count", int),
            "latent_query_rank": facts.get("attention.q_lora_rank", int, 0),
            "delta_key_heads": heads if self.otherwise else 0,
        }

    def write(self, config: Config) -> dict[str, Any]:
        return {
            HEADS: config.n_head,
            KV_HEADS: _for_each_block(config, lambda _, kind: kind == "latent_attention") if self.otherwise else 1,
            KEY_LENGTH: config.latent_size + config.latent_rotary_size,
            VALUE_LENGTH: config.latent_size,
            KEY_LENGTH + "_mla": config.head_size,
            VALUE_LENGTH + "_mla": config.latent_value_size,
            "attention.kv_lora_rank": config.latent_size,
            "attention.q_lora_rank": config.latent_query_rank,
            "rope.dimension_count": config.latent_rotary_size,
        }
