"""LitGPT's folders: model_config.yaml and prompt_style.yaml. Its weights already have our names."""

import json
import math
from pathlib import Path
from typing import Any, NamedTuple

from litcache.checkpoint.family import ConfigJson, check_layer_count
from litcache.errors import LitCacheError, check_choice
from litcache.files import read_yaml_mapping
from litcache.model.config import Config
from litcache.model.rope import ORIGINAL_LENGTH

WEIGHTS_FILE = "lit_model.pth"
CONFIG_FILE = "model_config.yaml"

# Settings that `Config` has under the same name, with LitGPT's defaults.
_SAME_NAME = {
    "block_size": 4096,
    "n_layer": 16,
    "n_embd": 4096,
    "n_head": 32,
    "n_query_groups": 0,
    "head_size": 0,
    "intermediate_size": 0,
    "norm_class_name": "LayerNorm",
    "norm_eps": 1e-5,
    "parallel_residual": True,
    "attention_scores_scalar": None,
    "rope_base": 10000,
    "rotary_percentage": 0.25,
    "scale_embeddings": False,
}
# Settings that are read under other names.
_TRANSLATED = {
    *("name", "vocab_size", "padded_vocab_size", "padding_multiple", "bias", "attn_bias", "mlp_class_name"),
    *("gelu_approximate", "norm_qk", "norm_qk_type", "norm_1", "norm_2", "post_attention_norm", "post_mlp_norm"),
    *("sliding_window_size", "sliding_window_indices", "rope_indices", "rope_local_base_freq"),
    *("rope_adjustments", "rope_condense_ratio"),
}
# Settings without effect here. routed_scaling_factor matters only with experts, which are refused.
_IDLE = {"hf_config", "routed_scaling_factor", "rope_n_elem"}
# By whether a block has norm_1, norm_2, post_attention_norm and post_mlp_norm.
_NORM_PLACEMENTS = {
    (True, True, False, False): "pre",
    (False, False, True, True): "post",
    (True, True, True, True): "both",
}
_FLAGS = ("bias", "attn_bias", "norm_qk", "norm_1", "norm_2", "post_attention_norm", "post_mlp_norm")


class _Style(NamedTuple):
    """A prompt style. A turn is `user`, the reply, and `end`. In `system` and `user`, {} stands for the text."""

    user: str
    end: str = "\n\n"
    system: str = "{}"
    default_system: str = ""


_HELPFUL = "You are a helpful assistant."
_TASK = (
    "Below is an instruction that describes a task{}. Write a response that appropriately completes the request.\n\n"
)
_ALPACA = _Style("### Instruction:\n{}\n\n### Response:\n", default_system=_TASK.format(""))
_CHATML = _Style(
    "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n", "<|im_end|>\n", "<|im_start|>system\n{}<|im_end|>\n"
)
_HEADER = "<|start_header_id|>{}<|end_header_id|>\n\n"
# The exact prompts that LitGPT trains with, by the name of its class.
_STYLES = {
    "Alpaca": _ALPACA,
    "FLAN": _ALPACA,
    "Longform": _ALPACA._replace(default_system=_TASK.format(", paired with an input that provides further context")),
    "Platypus": _Style("### Instruction:\n\n{}\n\n### Response:\n"),
    "Gemma": _Style("<start_of_turn>user\n{}<end_of_turn>\n<start_of_turn>model\n", "<end_of_turn>\n", "{}\n\n"),
    "Llama3": _Style(
        _HEADER.format("user") + "{}<|eot_id|>" + _HEADER.format("assistant"),
        "<|eot_id|>",
        _HEADER.format("system") + "{}<|eot_id|>",
        _HELPFUL,
    ),
    "Phi3": _Style("<|user|>\n{}<|end|>\n<|assistant|>\n", "<|end|>\n", "<|system|>\n{}<|end|>\n", _HELPFUL),
    "Phi4Mini": _Style("<|user|>{}<|end|><|assistant|>", "<|end|>", "<|system|>{}<|end|>"),
    "ChatML": _CHATML,
    "Qwen3": _CHATML,
    "Qwen2_5": _CHATML._replace(default_system=f"You are Qwen, created by Alibaba Cloud. {_HELPFUL}"),
    "SmolLM2": _CHATML._replace(default_system="You are a helpful AI assistant named SmolLM, trained by Hugging Face"),
}


def refuse_unmerged(folder: Path) -> None:
    """Refuses a folder in which LitGPT left only an adapter's weights."""
    if not (folder / WEIGHTS_FILE).exists() and (found := sorted(folder.glob(f"{WEIGHTS_FILE}.*"))):
        raise LitCacheError(f"{found[0]} is only an adapter. For LoRA, run `litgpt merge_lora` on the folder first.")


def read_config(folder: Path) -> Config:
    """Translates a folder's model_config.yaml, and refuses by name what `Config` cannot express."""
    path = folder / CONFIG_FILE
    raw = {key: value for key, value in read_yaml_mapping(path).items() if value is not None}
    if not raw:
        raise LitCacheError(f"{path} has no settings. Restore the original file.")
    try:
        return _translate(raw)
    except LitCacheError as error:
        raise LitCacheError(f"{path}: {error}") from error
    except (TypeError, KeyError, ValueError, ZeroDivisionError) as error:
        raise LitCacheError(f"{path}: a setting is missing or has the wrong type ({error}).") from error


def prompt_template(folder: Path) -> str | None:
    """The prompt style as a chat template: "" for none, None if the folder names no style. Nothing is imported."""
    path = folder / "prompt_style.yaml"
    if not path.exists():
        return None
    class_path = str(read_yaml_mapping(path).get("class_path"))
    name = class_path.removeprefix("litgpt.prompts.")
    if name == "Default":
        return ""
    if name not in _STYLES:
        raise LitCacheError(
            f"{path} names the prompt style {class_path}, which is not supported. "
            "Delete the file to use the tokenizer's chat template, or write the prompts yourself with raw."
        )
    style = _STYLES[name]

    def around(pattern: str, text: str = "message.content") -> str:
        """The Jinja that prints `pattern`, with the expression `text` in place of its braces."""
        before, after = pattern.split("{}")
        return f"{{{{ {json.dumps(before)} + {text} + {json.dumps(after)} }}}}"

    system = around(style.system)
    user = around(style.user)
    assistant = around("{}" + style.end)
    default_system = around(style.system, json.dumps(style.default_system)) if style.default_system else ""
    return (
        f"{{% if messages[0].role != 'system' %}}{default_system}{{% endif %}}{{% for message in messages %}}"
        f"{{% if message.role == 'system' %}}{system}"
        f"{{% elif message.role == 'assistant' %}}{assistant}"
        f"{{% else %}}{user}{{% endif %}}{{% endfor %}}"
    )


def _translate(raw: ConfigJson) -> Config:
    for key in raw.keys() - _SAME_NAME.keys() - _TRANSLATED - _IDLE:
        if raw[key]:
            raise LitCacheError(f"{key}={str(raw[key])[:60]} is not supported.")
    for key in _FLAGS:
        check_choice(key, raw.get(key, False), (True, False))
    values = {key: raw.get(key, default) for key, default in _SAME_NAME.items()}
    check_layer_count(values["n_layer"])
    bias = raw.get("bias", True)
    return Config(
        **values,
        **_mlp_settings(raw),
        **_norm_settings(raw),
        **_window_settings(raw, values["n_layer"]),
        name=str(raw.get("name", "")),
        vocab_size=_padded_vocab_size(raw),
        tie_embeddings=True,  # LitGPT always stores a head: loading ties it if it equals the embedding
        attn_bias=bias or raw.get("attn_bias", False),
        attn_proj_bias=bias,
        mlp_bias=bias,
        rope_scaling=_rope_scaling(raw),
    )


def _padded_vocab_size(raw: ConfigJson) -> int:
    multiple = raw.get("padding_multiple", 512)
    size: int = raw.get("padded_vocab_size") or math.ceil(raw.get("vocab_size", 50254) / multiple) * multiple
    return size


def _mlp_settings(raw: ConfigJson) -> dict[str, Any]:
    mlp_class = raw.get("mlp_class_name", "GptNeoxMLP")
    check_choice("mlp_class_name", mlp_class, ("GptNeoxMLP", "LLaMAMLP", "GemmaMLP"))
    approximation = raw.get("gelu_approximate", "none")
    check_choice("gelu_approximate", approximation, ("none", "tanh"))
    activation = "gelu_tanh" if approximation == "tanh" else "gelu"
    if mlp_class == "LLaMAMLP":
        activation = "silu"
    return {"mlp_gated": mlp_class != "GptNeoxMLP", "mlp_activation": activation}


def _norm_settings(raw: ConfigJson) -> dict[str, Any]:
    present = (
        raw.get("norm_1", True),
        raw.get("norm_2", True),
        raw.get("post_attention_norm", False),
        raw.get("post_mlp_norm", False),
    )
    if present not in _NORM_PLACEMENTS:
        raise LitCacheError("this mix of norm_1, norm_2, post_attention_norm and post_mlp_norm is not supported.")
    norm_qk = None
    if raw.get("norm_qk"):
        norm_qk = "all" if raw.get("norm_qk_type") == "olmo2" else "head"
    # LitGPT itself tells Gemma's norms from others only by the model's name.
    unit_offset = raw.get("norm_class_name") == "RMSNorm" and "Gemma" in str(raw.get("name"))
    return {"norm_placement": _NORM_PLACEMENTS[present], "norm_qk": norm_qk, "norm_unit_offset": unit_offset}


def _window_settings(raw: ConfigJson, layers: int) -> dict[str, Any]:
    """LitGPT's `_indices` are lists with a 1 for each layer that slides, or that has the local RoPE."""
    window = raw.get("sliding_window_size")
    sliding = [0] * layers
    if window:
        sliding = raw.get("sliding_window_indices", [1] * layers)[:layers]
    if "rope_local_base_freq" in raw and raw.get("rope_indices", [1] * layers)[:layers] != sliding:
        raise LitCacheError("rope_indices that differ from sliding_window_indices are not supported.")
    for flag in sliding:
        check_choice("Each of sliding_window_indices", flag, (0, 1))
    values: dict[str, Any] = {"layer_types": ["sliding_attention" if flag else "attention" for flag in sliding]}
    if any(sliding):
        values |= {"sliding_window_size": window, "rope_local_base": raw.get("rope_local_base_freq")}
    return values


def _rope_scaling(raw: ConfigJson) -> dict[str, Any] | None:
    scaling = dict(raw.get("rope_adjustments", {}))
    ratio = raw.get("rope_condense_ratio", 1)
    if scaling.keys() & {"beta_fast", "beta_slow"}:
        raise LitCacheError(
            "rope_adjustments for YaRN are not supported, as LitGPT's differ from the published method."
        )
    if ratio != 1 and (scaling or "rope_local_base_freq" in raw):
        raise LitCacheError("rope_condense_ratio together with other RoPE settings is not supported.")
    if "low_freq_factor" in scaling:
        original_length = scaling.pop("original_max_seq_len")
        return scaling | {"rope_type": "llama3", ORIGINAL_LENGTH: original_length}
    if "factor" in scaling or ratio != 1:
        return {"rope_type": "linear", "factor": scaling.get("factor", ratio)}
    return scaling or None
