"""What a model's GGUF file must hold, as plain data. No weight is read, and `litcache/export/` writes the file."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from litcache.checkpoint.family import Family
from litcache.checkpoint.gguf.architectures import ARCHITECTURES, Architecture
from litcache.checkpoint.gguf.arrangement import GgufTensor
from litcache.checkpoint.gguf.limits import NEEDS_OWN_HEAD, unmet_needs, warn_of_ignored
from litcache.checkpoint.gguf.parts import MTP_BLOCKS
from litcache.checkpoint.gguf.settings import FileFacts
from litcache.checkpoint.gguf.tensors import tensor_table
from litcache.checkpoint.save import choose_family
from litcache.checkpoint.table import Shape
from litcache.checkpoint.weights import EMBEDDING, HEAD, parameter_shapes
from litcache.errors import LitCacheError
from litcache.gpt import GPT
from litcache.model.config import DELTA_TYPES, MAMBA_TYPES, Config
from litcache.model.rope import Rope

# Fields that change only which parameters there are, or their shapes. Those are compared instead.
_SHOWN_BY_SHAPES = {
    *("intermediate_size", "moe_intermediate_size", "shared_expert_size", "shared_expert_gate", "dense_mlp_layers"),
    *("kv_shared_double_mlp", "global_query_groups", "global_head_size", "moe_selection_bias"),
    *("attn_bias", "attn_proj_bias", "mlp_bias", "mamba_bias", "mamba_proj_bias", "mamba_conv_bias"),
}
_ROPE_FIELDS = {"rope_base", "rotary_percentage", "rope_scaling", "rope_local_base", "rope_local_scaling"}


@dataclass(frozen=True)
class GgufPlan:
    """The part of a file that depends on the model.

    Attributes:
        values: Its metadata, by keys without the architecture's name.
        tensors: Its weights by name, each with the rows of our parameters that it holds.
        constants: Tensors of float32 that hold settings, such as RoPE's divisors.
    """

    architecture: str
    values: Mapping[str, Any]
    tensors: Mapping[str, GgufTensor]
    constants: Mapping[str, Tensor]

    def metadata(self, *, with_mtp: bool = False) -> dict[str, Any]:
        """The values under the keys that the file has. `with_mtp` is for a file that also gets `mtp_tensors`.

        An int is to be written as a uint32, and a float as a float32. Lists are NumPy's arrays.
        """
        values = dict(self.values)
        if with_mtp:
            values |= {"block_count": values["block_count"] + 1, MTP_BLOCKS: 1}
            values["attention.recurrent_layers"] = np.append(values["attention.recurrent_layers"], False)
        return {f"{self.architecture}.{key}": value for key, value in values.items()}


def plan_file(config: Config, preferred: Family | None) -> GgufPlan:
    """Finds an architecture that loses nothing of `config`, by writing it and reading it back."""
    family = choose_family(config, preferred)[0] or preferred
    model_type = family.model_type if family else None
    own = [each for each in ARCHITECTURES.values() if model_type in each.model_types]
    if family and not own:
        raise LitCacheError(f"llama.cpp has no architecture for {model_type} models. Export it as safetensors.")
    ours = _parameter_shapes(config)
    faults = []
    for architecture in own or ARCHITECTURES.values():
        try:
            return _plan_as(architecture, config, ours)
        except LitCacheError as error:
            faults.append(f"as {architecture.name}, {error}")
    cause = "; ".join(faults) if own else "it fits none of llama.cpp's architectures"
    raise LitCacheError(f"The model cannot be written as GGUF: {cause.rstrip('.')}. Export it as safetensors.")


def _plan_as(architecture: Architecture, config: Config, ours: Mapping[str, Shape]) -> GgufPlan:
    """The plan for one architecture. If that cannot hold the model, the error says why."""
    tensors = dict(tensor_table(config, ours, architecture.style, found={}))
    folds = architecture.style.folds_multipliers
    ends_differ = folds and config.multiplier("embedding") != config.multiplier("logits")
    if config.tie_embeddings and (architecture.name in NEEDS_OWN_HEAD or ends_differ):
        tensors["output.weight"] = tensors["token_embd.weight"]
        ours = {**ours, HEAD: ours[EMBEDDING]}
        config = replace(config, tie_embeddings=False)
    if folds:
        tensors = _with_multipliers(tensors, config)
        config = replace(config, multipliers={"residual": config.multiplier("residual")}, attention_scores_scalar=None)
    written = architecture.write(config)
    constants = {name: value for name, value in written.items() if isinstance(value, Tensor)}
    values = {key: value for key, value in written.items() if key not in constants}
    plan = GgufPlan(architecture.name, values, tensors, constants)
    _check_nothing_is_lost(architecture, plan, config, ours)
    if need := next(unmet_needs(architecture.name, config), None):
        raise LitCacheError(f"llama.cpp needs {need}")
    warn_of_ignored(architecture.name, config)
    return plan


def _check_nothing_is_lost(
    architecture: Architecture, plan: GgufPlan, config: Config, ours: Mapping[str, Shape]
) -> None:
    shapes = {name: tensor.shape for name, tensor in plan.tensors.items()}
    shapes |= {name: tuple(values.shape) for name, values in plan.constants.items()}
    read_back = architecture.read(FileFacts(plan.architecture, plan.metadata(), shapes, plan.constants.__getitem__))
    before, after = _arithmetic(config), _arithmetic(read_back)
    if lost := [name for name in before if not _is_same(before[name], after.get(name))]:
        raise LitCacheError(f"it would lose its {', '.join(lost)}")
    if differing := ours.items() ^ _parameter_shapes(read_back).items():
        raise LitCacheError(f"it would differ in {min(differing)[0]}")


def _parameter_shapes(config: Config) -> dict[str, Shape]:
    with torch.device("meta"):
        return parameter_shapes(GPT(config))


def _arithmetic(config: Config) -> dict[str, Any]:
    """What a config computes beyond its parameters' shapes, in a form in which equal models agree."""
    skipped = {"name", *_SHOWN_BY_SHAPES, *_ROPE_FIELDS}
    kinds = set(config.layer_types)
    has_part = {"moe": config.n_expert, "mamba": kinds & set(MAMBA_TYPES), "delta": kinds & set(DELTA_TYPES)}
    names = [field.name for field in fields(config) if field.name not in skipped]
    found = {name: getattr(config, name) for name in names if has_part.get(name.partition("_")[0], True)}
    found["attention_scores_scalar"] = config.attention_scores_scalar or config.head_size
    found["multipliers"] = sorted((config.multipliers or {}).items())
    found["query_growth_interval"] = config.query_growth_interval if config.query_growth else 1
    found["RoPE"] = None
    if config.rope_base is not None:
        ropes = [Rope(config.global_rope_n_elem, config.rope_base, config.rope_scaling)]
        if "sliding_attention" in config.layer_types:
            local_scaling = config.rope_local_scaling if config.rope_local_base else config.rope_scaling
            ropes.append(Rope(config.rope_n_elem, config.rope_local_base or config.rope_base, local_scaling))
        found["RoPE"] = [(rope.frequencies.tolist(), rope.amplitude, _switch_point(rope)) for rope in ropes]
    return found


def _switch_point(rope: Rope) -> int | None:
    """The length beyond which LongRoPE takes its other frequencies, if they differ."""
    return None if torch.equal(*rope.frequencies) else rope.long_after


def _is_same(first: Any, second: Any) -> bool:
    """Whether two settings are equal to the precision of float32, in which a file has its numbers."""
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(_is_same, first, second))
    if isinstance(first, float) and isinstance(second, int | float):
        return math.isclose(first, second, rel_tol=1e-5, abs_tol=1e-25)
    if isinstance(first, int) and isinstance(second, float):
        return _is_same(second, first)
    return bool(first == second)


def _with_multipliers(tensors: Mapping[str, GgufTensor], config: Config) -> dict[str, GgufTensor]:
    """Puts the model's constant factors into its weights, since Falcon-H1's files have no keys for them."""
    times = config.multiplier
    key = math.sqrt(config.head_size / (config.attention_scores_scalar or config.head_size))
    # For each module: the multiplier of its input, which leaves its bias alone, and that of each run of its output.
    modules = {
        "token_embd": (1.0, [times("embedding")]),
        "output": (1.0, [times("logits")]),
        "attn_q": (times("attention_in"), [1.0]),
        "attn_k": (times("attention_in"), [key]),
        "attn_v": (times("attention_in"), [1.0]),
        "attn_output": (1.0, [times("attention_out")]),
        "ssm_in": (times("mamba_in"), [times(f"mamba_{part}") for part in ("gate", "x", "b", "c", "dt")]),
        "ssm_out": (1.0, [times("mamba_out")]),
        "ffn_gate": (1.0, [times("mlp_gate")]),
        "ffn_down": (1.0, [times("mlp_out")]),
    }
    multiplied = dict(tensors)
    for name, tensor in tensors.items():
        module, kind = name.split(".")[-2:]
        if module in modules:
            of_input, of_runs = modules[module]
            factors = [factor * of_input if kind == "weight" else factor for factor in of_runs]
            multiplied[name] = replace(tensor, factors=factors)
    return multiplied
