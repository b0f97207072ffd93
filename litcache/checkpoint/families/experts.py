"""The families that are ordinary attention with a mixture of experts."""

from dataclasses import replace

from litcache.checkpoint.families.common import BIASED, EXPERTS, WINDOW, context, list_dense_layers, without
from litcache.checkpoint.families.dense import MISTRAL
from litcache.checkpoint.family import ConfigJson


def _read_qwen3_moe(raw: ConfigJson) -> ConfigJson:
    """Either all layers slide or none does. transformers 5 writes the number of experts under a new name."""
    window = raw.get("sliding_window", 4096) if raw.get("use_sliding_window") else None
    settings = {"num_experts": raw.get("num_local_experts"), **without(raw, "layer_types"), "sliding_window": window}
    return list_dense_layers(settings)


QWEN3_MOE = replace(
    MISTRAL,
    model_type="qwen3_moe",
    architecture="Qwen3MoeForCausalLM",
    settings=BIASED
    | WINDOW
    | context(32768)
    | without(EXPERTS, "shared_expert_intermediate_size")
    | {
        "num_key_value_heads": ("n_query_groups", 4),
        "norm_topk_prob": ("moe_renormalize", False),
        "mlp_only_layers": ("dense_mlp_layers", ()),
    },
    fixed={"norm_qk": "head"},
    before_read=_read_qwen3_moe,
    before_write=lambda raw: {**without(raw, "layer_types"), "use_sliding_window": raw["sliding_window"] is not None},
)

FAMILIES = (QWEN3_MOE,)
