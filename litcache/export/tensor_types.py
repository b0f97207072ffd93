"""Which type each tensor of a GGUF file gets. These are the rules of llama.cpp's converter and of llama-quantize."""

import re
from collections.abc import Mapping

from litcache.checkpoint.table import Shape
from litcache.model.config import Config
from litcache.ops.formats import FORMATS

# From the values of --quantize to the type of most matrices.
MAIN_TYPES = {"f16": "F16", "q8_0": "Q8_0", "q4_0": "Q4_0", "q4_k_m": "Q4_K"}

_ALWAYS_F32 = re.compile(r"(_norm|ffn_gate_inp(_shexp)?|position_embd|ssm_conv1d(_[qkv])?|shortconv\.conv)\.weight$")
_NEVER_QUANTIZED = ("per_layer_model_proj.weight",)
_EMBEDDINGS = ("token_embd.weight", "per_layer_token_embd.weight")
_HEAD = "output.weight"
_VALUES = ("attn_v.weight", "attn_qkv.weight", "attn_qkv_gate.weight", "attn_kv_b.weight")
# For rows that are no multiple of 256. In place of Q5_K, which is rare, llama-quantize takes Q5_1.
_FALLBACKS = {"Q4_K": "Q5_0", "Q5_K": "Q5_0", "Q6_K": "Q8_0"}


def choose_types(shapes: Mapping[str, Shape], quantize: str, config: Config, architecture: str) -> dict[str, str]:
    """From each tensor's name in the file to the name of its type."""
    rules = _Rules(shapes, MAIN_TYPES[quantize], config, architecture)
    return {name: rules.type_of(name) for name in shapes}


class _Rules:
    """Gives more bits to the tensors that lose most by rounding."""

    def __init__(self, shapes: Mapping[str, Shape], main: str, config: Config, architecture: str) -> None:
        self._shapes = shapes
        self._main = main
        self._experts = config.n_expert
        self._values = sorted((name for name in shapes if name.endswith(_VALUES)), key=block_of)
        self._downs = sorted((name for name in shapes if re.search(r"ffn_down.*weight$", name)), key=block_of)
        self._blocks = 1 + max(map(block_of, shapes))
        is_grouped_llama = architecture == "llama" and config.n_head != config.n_query_groups
        self._is_70b = config.n_layer == 80 and (is_grouped_llama or architecture == "qwen2")

    def type_of(self, name: str) -> str:
        shape = self._shapes[name]
        if len(shape) < 2 or not name.endswith(".weight") or _ALWAYS_F32.search(name):
            return "F32"
        is_vector = all(size == 1 for size in shape[:-1])
        if self._main == "F16" or is_vector or name in _NEVER_QUANTIZED:
            return "F16"
        wanted = self._wanted(name)
        for candidate in (wanted, _FALLBACKS.get(wanted, wanted)):
            if shape[-1] % FORMATS[candidate].columns == 0:
                return candidate
        return "F16"

    def _wanted(self, name: str) -> str:
        is_k = self._main == "Q4_K"
        if name == _HEAD or (name in _EMBEDDINGS and _HEAD not in self._shapes):
            return "Q8_0" if self._main == "Q8_0" else "Q6_K"
        if self._experts == 8:  # as in Mixtral, whose attention is a small part of it
            if name in self._values or name.endswith("attn_k.weight"):
                return "Q8_0"
            if is_k and name.endswith("attn_output.weight"):
                return "Q5_K"
        if is_k and name in self._values:
            if _gets_more_bits(self._values.index(name), len(self._values)):
                return "Q6_K"
            return "Q5_K" if self._is_70b else "Q4_K"
        if is_k and name in self._downs:
            index = block_of(name) if self._experts > 1 else self._downs.index(name)
            return "Q6_K" if _gets_more_bits(index, self._blocks) else "Q4_K"
        return self._main


def _gets_more_bits(index: int, count: int) -> bool:
    """Whether a layer gets the wider type. The first and the last eighth do, and every third between them."""
    return index < count // 8 or index >= 7 * count // 8 or (index - count // 8) % 3 == 2


def block_of(name: str) -> int:
    """The index of a tensor's block, or -1 if it is in none."""
    return int(name.split(".")[1]) if name.startswith("blk.") else -1
