"""Qwen's head for multi-token prediction, which a GGUF file has as one more block. Elsewhere it has Qwen's names."""

import math
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from litcache.checkpoint.gguf.arrangement import GgufTensor, ValueChange
from litcache.checkpoint.gguf.files import GgufFiles
from litcache.checkpoint.gguf.source import GgufSource, TensorView
from litcache.checkpoint.mtp import StoredMtp
from litcache.checkpoint.table import Shape
from litcache.errors import LitCacheError
from litcache.model.config import Config

_BLOCK = "mtp.layers.0."
_EXPERTS = _BLOCK + "mlp.experts."
_PROJECTIONS = ("gate", "up", "down")
# From llama.cpp's modules to Qwen's.
_NAMES = {
    "nextn.eh_proj": "mtp.fc",
    "nextn.enorm": "mtp.pre_fc_norm_embedding",
    "nextn.hnorm": "mtp.pre_fc_norm_hidden",
    "nextn.shared_head_norm": "mtp.norm",
    "attn_norm": _BLOCK + "input_layernorm",
    "post_attention_norm": _BLOCK + "post_attention_layernorm",
    **{f"attn_{part}": f"{_BLOCK}self_attn.{part}_proj" for part in "qkv"},
    **{f"attn_{part}_norm": f"{_BLOCK}self_attn.{part}_norm" for part in "qk"},
    "attn_output": _BLOCK + "self_attn.o_proj",
    **{f"ffn_{part}": f"{_BLOCK}mlp.{part}_proj" for part in _PROJECTIONS},
    **{f"ffn_{part}_shexp": f"{_BLOCK}mlp.shared_expert.{part}_proj" for part in _PROJECTIONS},
    "ffn_gate_inp": _BLOCK + "mlp.gate",
    "ffn_gate_inp_shexp": _BLOCK + "mlp.shared_expert_gate",
}


def find_gguf_mtp(files: GgufFiles, config: Config) -> StoredMtp | None:
    """The head in these files, if they have one. Its tensors are checked only if it is used."""
    prefix = f"blk.{config.n_layer}."
    views: dict[str, TensorView] = {}
    for name, stored in files.tensors.items():
        if name.startswith(prefix):
            module, _, kind = name.removeprefix(prefix).rpartition(".")
            arrangement = GgufTensor((), stored.shape, _change(module))
            first_row = 0
            for part, shape in _parts(module, stored.shape, config):
                views[f"{part}.{kind}"] = TensorView(name, shape, arrangement, first_row)
                first_row += shape[0]
    if not views:
        return None
    return StoredMtp(GgufSource(files, views), {name: name for name in views}, {"mtp_num_hidden_layers": 1})


def mtp_tensors(mtp: StoredMtp, config: Config) -> dict[str, Tensor]:
    """A head's tensors as a GGUF file has them, by name."""
    tensors = mtp.tensors()
    prefix = f"blk.{config.n_layer}."
    written = {f"{prefix}ffn_{part}_exps.weight": stack for part, stack in _take_experts(tensors, config).items()}
    modules = {ours: theirs for theirs, ours in _NAMES.items()}
    for name, values in tensors.items():
        module, _, kind = name.rpartition(".")
        if module not in modules:
            raise LitCacheError(f"GGUF has no tensor for {name}.")
        written[f"{prefix}{modules[module]}.{kind}"] = _change(modules[module]).apply(values)
    return written


def _change(module: str) -> ValueChange:
    return ValueChange.PLUS_ONE if module.endswith("norm") else ValueChange.NONE


def _parts(module: str, shape: Shape, config: Config) -> Iterator[tuple[str, Shape]]:
    """Qwen's modules that lie one under the other in one of llama.cpp's, with their shapes."""
    stacked = {f"ffn_{part}_exps": [part] for part in _PROJECTIONS} | {"ffn_gate_up_exps": ["gate", "up"]}
    keys = config.n_query_groups * config.head_size
    if module in stacked and len(shape) == 3 and shape[0] == config.n_expert and shape[1] % len(stacked[module]) == 0:
        for expert in range(config.n_expert):
            for part in stacked[module]:
                yield f"{_EXPERTS}{expert}.{part}_proj", (shape[1] // len(stacked[module]), shape[2])
    elif module == "attn_qkv" and len(shape) <= 2 and shape[0] > 2 * keys:
        for part, rows in zip("qkv", (shape[0] - 2 * keys, keys, keys), strict=True):
            yield _NAMES[f"attn_{part}"], (rows, *shape[1:])
    elif module == "ffn_gate_inp_shexp":
        yield _NAMES[module], (1, math.prod(shape))
    else:
        yield _NAMES.get(module, "mtp." + module), shape


def _take_experts(tensors: dict[str, Tensor], config: Config) -> Mapping[str, Tensor]:
    """Removes the experts' tensors, and gives a stack for each projection. Qwen's files have them in two ways."""
    try:
        if _EXPERTS + "gate_up_proj" in tensors:
            gate, up = tensors.pop(_EXPERTS + "gate_up_proj").chunk(2, dim=1)
            return {"gate": gate.contiguous(), "up": up.contiguous(), "down": tensors.pop(_EXPERTS + "down_proj")}
        if _EXPERTS + "0.gate_proj.weight" not in tensors:
            return {}
        experts = range(config.n_expert)
        return {
            part: torch.stack([tensors.pop(f"{_EXPERTS}{expert}.{part}_proj.weight") for expert in experts])
            for part in _PROJECTIONS
        }
    except KeyError as error:
        raise LitCacheError(f"The MTP head lacks {error.args[0]}.") from error
