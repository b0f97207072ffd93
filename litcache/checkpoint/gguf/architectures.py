"""Each of llama.cpp's architectures that is a family of ours, described once for reading and for writing."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from litcache.checkpoint.families import FAMILIES
from litcache.checkpoint.family import Family
from litcache.checkpoint.gguf import parts
from litcache.checkpoint.gguf.parts import ExpertSizes, Heads, LatentHeads, Mamba2Sizes, Outline, RouterRule, Windows
from litcache.checkpoint.gguf.positions import (
    BlocksWithoutRotation,
    LocalRotation,
    NoRotation,
    QueryGrowth,
    Rotation,
    text_sections,
)
from litcache.checkpoint.gguf.settings import FileFacts, Implied, Key, Setting
from litcache.checkpoint.gguf.tensors import TensorStyle
from litcache.checkpoint.weights import listed
from litcache.errors import LitCacheError
from litcache.model.config import ATTENTION_TYPES, Config

_MOST_NAMED = 20
# Keys that would change the arithmetic, with the value at which they do not.
_NEUTRAL: dict[str, tuple[type, Any]] = {
    "attention.causal": (bool, True),
    "attention.max_alibi_bias": (float, 0.0),
    "attention.clamp_kqv": (float, 0.0),
    "attention.sliding_window": (int, 0),
    "rope.scaling.alpha": (float, 0.0),
    "rope.scaling.yarn_ext_factor": (float, 1.0),
    "expert_group_count": (int, 1),
    "expert_group_used_count": (int, 1),
}
# Keys that concern only images, or the use of a model for embeddings.
_IDLE = ("n_deepstack_layers", "deepstack_mapping", "rope.dimension_sections", "rope.section_order", "pooling_type")


@dataclass(frozen=True)
class Architecture:
    """One value of `general.architecture`.

    Attributes:
        model_types: The families that are written as it. A file that is read counts as being of the first.
        settings: What its metadata says, in the order in which that is read.
        fixed: Values of further fields, which hold unless a setting gives another.
    """

    name: str
    model_types: Sequence[str]
    settings: Sequence[Setting]
    style: TensorStyle = field(default_factory=TensorStyle)
    fixed: Mapping[str, Any] = field(default_factory=dict)

    @property
    def family(self) -> Family:
        return FAMILIES[self.model_types[0]]

    def read(self, facts: FileFacts) -> Config:
        """The config of a file. A key that would change the arithmetic is refused, and an unknown one is named."""
        fields = {**self.family.fixed, **self.fixed}
        for setting in (Outline(), *self.settings):
            fields |= setting.read(facts, fields)
        config = Config(**fields)
        others = [key for key in facts.unasked() if not _is_idle(key, config)]
        for key in others:
            if key in _NEUTRAL and (value := facts.get(key, _NEUTRAL[key][0])) != _NEUTRAL[key][1]:
                raise LitCacheError(f"{facts.full(key)}={value} is not supported.")
        if unknown := [facts.full(key) for key in others if key not in _NEUTRAL]:
            named = ", ".join(unknown) if len(unknown) <= _MOST_NAMED else listed(unknown)
            warnings.warn(
                f"The GGUF file has settings that litcache does not know, and leaves out: {named}. "
                "If the model needs them, its replies will differ from llama.cpp's.",
                stacklevel=1,
            )
        return config

    def write(self, config: Config) -> dict[str, Any]:
        """What `Setting.write` gives, for all settings. Read the result back to find out what it loses."""
        written: dict[str, Any] = {}
        for setting in (Outline(), *self.settings):
            written |= setting.write(config)
        return written


def _is_idle(key: str, config: Config) -> bool:
    """Whether a key has no effect on this model. Converters also write keys for parts that it does not have."""
    if key.startswith("expert_"):
        return not config.n_expert
    if key.startswith("ssm."):
        return set(config.layer_types) <= set(ATTENTION_TYPES)
    return key in _IDLE


_RMS_EPS = Key("attention.layer_norm_rms_epsilon", "norm_eps", float)
_LAYER_NORM_EPS = Key("attention.layer_norm_epsilon", "norm_eps", float)
_MLP = parts.MlpWidth()
_FINAL_CAP = Key("final_logit_softcapping", "final_logit_softcapping", float, None)
_SECTIONS = Implied("rope.dimension_sections", text_sections)
_USUAL = (Heads(), _RMS_EPS, _MLP, Rotation())
_PAIRED = TensorStyle(pairs_rows=True)
_JOINED = TensorStyle(joins_qkv=True)
_SECOND_NORM = {"ffn_norm.weight": "post_attention_norm.weight"}

_QWEN3 = Architecture("qwen3", ["qwen3"], _USUAL)
_QWEN3_MOE = Architecture("qwen3moe", ["qwen3_moe"], (*_USUAL, ExpertSizes()))
_QWEN3_5 = Architecture(
    "qwen35",
    ["qwen3_5_text"],
    (*_USUAL, parts.DeltaSizes(), _SECTIONS),
    TensorStyle(_SECOND_NORM, tiles_value_heads=True),
)
_GEMMA = {"mlp_activation": "gelu_tanh"}
_GRANITE = (_RMS_EPS, _MLP, parts.GraniteMultipliers(), Rotation(optional=True))
_NEMOTRON = Architecture(
    "nemotron_h",
    ["nemotron_h"],
    (
        Heads(otherwise="mamba2"),
        _LAYER_NORM_EPS,
        replace(_RMS_EPS, default=None),
        Mamba2Sizes(),
        parts.NemotronBlocks(),
        NoRotation(),
    ),
    TensorStyle({"ffn_norm.weight": "attn_norm.weight"}, pairs_rows=True),  # although it has no RoPE
    fixed={"mlp_activation": "relu2"},
)
_LFM2 = Architecture(
    "lfm2",
    ["lfm2"],
    (Heads(otherwise="conv"), _RMS_EPS, _MLP, Rotation(), Key("shortconv.l_cache", "conv_size")),
    TensorStyle({"output_norm.weight": "token_embd_norm.weight"}),
)

_ALL = (
    Architecture("llama", ["llama", "mistral"], (*_USUAL, ExpertSizes()), _PAIRED),
    Architecture("mistral3", ["ministral3"], (*_USUAL, QueryGrowth()), _PAIRED),
    Architecture("smollm3", ["smollm3"], (*_USUAL, BlocksWithoutRotation()), _PAIRED),
    Architecture("qwen2", ["qwen2"], _USUAL),
    _QWEN3,
    replace(_QWEN3, name="qwen3vl", settings=(*_USUAL, _SECTIONS)),
    _QWEN3_MOE,
    replace(_QWEN3_MOE, name="qwen3vlmoe", settings=(*_QWEN3_MOE.settings, _SECTIONS)),
    _QWEN3_5,
    replace(_QWEN3_5, name="qwen35moe", model_types=["qwen3_5_moe_text"], settings=(*_QWEN3_5.settings, ExpertSizes())),
    Architecture("qwen3next", ["qwen3_next"], (*_USUAL, parts.DeltaSizes(), ExpertSizes()), TensorStyle(_SECOND_NORM)),
    Architecture(
        "gemma2",
        ["gemma2"],
        (
            *_USUAL,
            Windows(period=2, default_size=4096),
            parts.ImpliedScale(blocks_of_27b=46),
            Key("attn_logit_softcapping", "attention_logit_softcapping", float, 50.0),
            replace(_FINAL_CAP, default=30.0),
        ),
        fixed=_GEMMA,
    ),
    Architecture(
        "gemma3",
        ["gemma3_text"],
        (*_USUAL, Windows(period=6), LocalRotation(10000.0), parts.ImpliedScale(blocks_of_27b=62), _FINAL_CAP),
        fixed=_GEMMA,
    ),
    Architecture(
        "gemma4",
        ["gemma4_text"],
        (
            Windows(period=6),
            parts.Gemma4Sizes(),
            _RMS_EPS,
            Rotation(),
            LocalRotation(10000.0),
            ExpertSizes(),
            _FINAL_CAP,
            Key("attention.shared_kv_layers", "kv_shared_layers", default=0),
            Key("embedding_length_per_layer_input", "layer_embedding_size"),
        ),
        fixed=_GEMMA,
    ),
    Architecture("olmo2", ["olmo3"], (*_USUAL, Windows(period=4), LocalRotation())),
    Architecture("phi3", ["phi3"], (*_USUAL, Windows(period=0)), replace(_JOINED, joins_mlp=True)),
    Architecture(
        "gptneox",
        ["gpt_neox"],
        (Heads(), _LAYER_NORM_EPS, _MLP, Rotation(), Key("use_parallel_residual", "parallel_residual", bool)),
        _JOINED,
        fixed={"mlp_activation": "gelu"},
    ),
    Architecture("gpt2", ["gpt2"], (Heads(), _LAYER_NORM_EPS, _MLP), _JOINED, fixed={"mlp_activation": "gelu_tanh"}),
    Architecture(
        "gpt-oss",
        ["gpt_oss"],
        (Heads(), _RMS_EPS, _MLP, Rotation(truncates=False), Windows(period=2), ExpertSizes()),
        TensorStyle(_SECOND_NORM),
        fixed={"moe_swiglu_limit": 7.0},
    ),
    Architecture("granite", ["granite", "granitemoehybrid"], (Heads(), *_GRANITE), _PAIRED),
    Architecture("granitemoe", ["granitemoehybrid"], (Heads(), *_GRANITE, ExpertSizes()), _PAIRED),
    Architecture(
        "granitehybrid",
        ["granitemoehybrid"],
        (Heads(otherwise="mamba2"), Mamba2Sizes(), *_GRANITE, ExpertSizes()),
        _PAIRED,
    ),
    Architecture(
        "mamba2",
        ["mamba2"],
        (_RMS_EPS, Mamba2Sizes(), Implied(parts.HEADS, lambda _: 0), Implied(parts.MLP_WIDTH, lambda _: 0)),
        fixed={"layer_types": ["mamba2"]},
    ),
    Architecture(
        "falcon-h1",
        ["falcon_h1"],
        (*_USUAL, Mamba2Sizes(), parts.ImpliedScale()),
        TensorStyle({"ffn_norm.weight": "ffn_norm"}, folds_multipliers=True),
        fixed={"layer_types": ["attention_and_mamba2"]},
    ),
    _NEMOTRON,
    replace(
        _NEMOTRON,
        name="nemotron_h_moe",
        settings=(
            *_NEMOTRON.settings,
            ExpertSizes(),
            RouterRule(),
            Key("moe_latent_size", "moe_latent_size", default=0),
        ),
    ),
    _LFM2,
    replace(
        _LFM2,
        name="lfm2moe",
        model_types=["lfm2_moe"],
        settings=(*_LFM2.settings, ExpertSizes(), Implied("expert_gating_func", lambda _: parts.SIGMOID)),
    ),
    Architecture(
        "deepseek2",
        ["deepseek_v3", "glm4_moe_lite"],
        (LatentHeads(), _RMS_EPS, _MLP, Rotation(), ExpertSizes(), RouterRule()),
        fixed={"latent_rope_interleaved": True},
    ),
    Architecture(
        "kimi-linear",
        ["kimi_linear"],
        (
            LatentHeads(otherwise="kda"),
            _RMS_EPS,
            _MLP,
            NoRotation(),
            ExpertSizes(),
            RouterRule(always_renormalizes=True),
            Key("kda.head_dim", "delta_key_size"),
            Key("ssm.conv_kernel", "delta_conv_size"),
        ),
    ),
)
ARCHITECTURES = {architecture.name: architecture for architecture in _ALL}
