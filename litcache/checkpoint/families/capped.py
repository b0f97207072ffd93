"""The families whose attention has a soft cap or sinks."""

from dataclasses import replace

from litcache.checkpoint import layouts
from litcache.checkpoint.families.common import BIASED, FULL, SLIDING, WINDOWED_LAYERS, context, without
from litcache.checkpoint.families.dense import GEMMA3
from litcache.checkpoint.family import NEEDED, ConfigJson, Family, unchanged
from litcache.checkpoint.table import WeightTable
from litcache.errors import check_number
from litcache.model.config import Config
from litcache.model.rope import ORIGINAL_LENGTH

_GPT_OSS_ROPE = {"rope_type": "yarn", "factor": 32.0, "truncate": False, ORIGINAL_LENGTH: 4096}


def _read_gpt_oss(raw: ConfigJson) -> ConfigJson:
    check_number("swiglu_limit", raw.get("swiglu_limit", 7.0), above=True)  # null would give another activation
    rope = raw.get("rope_parameters") or _GPT_OSS_ROPE
    return {"num_local_experts": raw.get("num_experts"), **raw, "rope_parameters": rope}


def _gpt_oss_attention(table: WeightTable, config: Config, source: str, target: str) -> None:
    layouts.llama_attention(table, config, source, target)
    table.tensor(source + "self_attn.sinks", target + "attn.sinks")


def _gpt_oss_experts(table: WeightTable, config: Config, source: str, target: str) -> None:
    table.module(source + "mlp.router", target + "mlp.gate")
    source += "mlp.experts."
    target += "mlp.experts_"
    is_mxfp4 = source + "down_proj_blocks" in table.found
    layouts.stacked_experts(table, config, source, target, transposed=not is_mxfp4, alternating=True)
    if is_mxfp4:
        for name in ("gate_up_proj", "down_proj"):
            table.entries[f"{source}{name}_blocks"] = table.entries.pop(source + name)


GEMMA2 = replace(
    GEMMA3,
    model_type="gemma2",
    architecture="Gemma2ForCausalLM",
    settings={
        **GEMMA3.settings,
        **context(8192),
        "attn_logit_softcapping": ("attention_logit_softcapping", 50.0),
        "final_logit_softcapping": ("final_logit_softcapping", 30.0),
    },
    fixed=without(GEMMA3.fixed, "norm_qk"),
    default_layers=lambda raw, count: [SLIDING, FULL],
    before_read=unchanged,
)
GPT_OSS = Family(
    model_type="gpt_oss",
    architecture="GptOssForCausalLM",
    layout=layouts.llama_like(attention=_gpt_oss_attention, mlp=_gpt_oss_experts),
    settings=without(BIASED, "hidden_act")
    | context(131072)
    | {
        "num_key_value_heads": ("n_query_groups", 8),
        "head_dim": ("head_size", 64),
        "attention_bias": ("attn_bias", True),
        "sliding_window": ("sliding_window_size", 128),
        "rms_norm_eps": ("norm_eps", 1e-5),
        "intermediate_size": ("moe_intermediate_size", NEEDED),
        "num_local_experts": ("n_expert", NEEDED),
        "num_experts_per_tok": ("n_expert_per_token", 4),
        "swiglu_limit": ("moe_swiglu_limit", 7.0),
        "swiglu_alpha": ("moe_swiglu_alpha", 1.702),
    },
    fixed={"attention_sinks": True, "moe_router_bias": True, "moe_bias": True},
    layer_types=WINDOWED_LAYERS,
    default_layers=lambda raw, count: [SLIDING, FULL],
    rope_defaults={"rope_theta": 150000.0},
    before_read=_read_gpt_oss,
)

FAMILIES = (GEMMA2, GPT_OSS)
