"""LoRA in the files of the PEFT library."""

import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor, nn

from litcache.adapters.base import Adapter
from litcache.adapters.lora import Pair, Target, linear_targets, matches, short_name
from litcache.checkpoint.filling import read_rows
from litcache.checkpoint.hub import ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS_FILE
from litcache.checkpoint.load import OpenedModel
from litcache.errors import LitCacheError, check_integer, check_number
from litcache.gpt import GPT

_KEY = re.compile(r"(?:base_model\.model\.)?(.+)\.(lora_A|lora_B|base_layer)(?:\.default)?\.weight")
_PATTERN = re.compile(r"[\w.^$|\\*+?()\[\]-]{1,300}")
# Variants whose arithmetic is not plain LoRA's. Any value that is true refuses the file.
_UNSUPPORTED = (
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "lora_bias",
    "modules_to_save",
    "target_parameters",
    "trainable_token_indices",
    "layer_replication",
    "alora_invocation_tokens",
    "arrow_config",
)
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")


class LoRA(Adapter):
    method = "lora"

    def __init__(self, model: GPT, pairs: Mapping[str, Pair], known: Mapping[str, Target], dropout: float) -> None:
        self.pairs, self._known, self._dropout = pairs, known, dropout
        for pair in pairs.values():
            pair.attach(model, dropout)

    def parameters(self) -> list[nn.Parameter]:
        return [weight for pair in self.pairs.values() for weight in (pair.down, *pair.ups.values())]

    def files(self, base_model: str) -> dict[str, bytes]:
        tensors = {}
        for name, pair in self.pairs.items():
            tensors[f"base_model.model.{name}.lora_A.weight"] = pair.down.detach().cpu()
            tensors[f"base_model.model.{name}.lora_B.weight"] = pair.read_up()
        ranks = {name: len(pair.down) for name, pair in self.pairs.items()}
        alphas = {name: _plain(pair.scale * ranks[name]) for name, pair in self.pairs.items()}
        rank, alpha = next(iter(ranks.values())), next(iter(alphas.values()))
        short = sorted(set(map(short_name, self.pairs)))
        exact = {name for name in self._known if any(matches(name, end) for end in short)} == self.pairs.keys()
        config = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": base_model,
            "r": rank,
            "lora_alpha": alpha,
            "lora_dropout": self._dropout,
            "target_modules": short if exact else list(self.pairs),
            "rank_pattern": {name: value for name, value in ranks.items() if value != rank},
            "alpha_pattern": {name: value for name, value in alphas.items() if value != alpha},
            "fan_in_fan_out": any(pair.target.transposed for pair in self.pairs.values()),
            "bias": "none",
            "inference_mode": True,
        }
        return {
            ADAPTER_WEIGHTS_FILE: save(tensors, {"format": "pt", "litcache_version": "1"}),
            ADAPTER_CONFIG_FILE: (json.dumps(config, indent=2) + "\n").encode(),
        }


def read_lora(loaded: OpenedModel, config: Mapping[str, Any], tensors: Mapping[str, Tensor], folder: Path) -> LoRA:
    """The tensors say which modules are adapted. Every one is used, or nothing is attached."""
    _check_variant(config, folder)
    model, family = loaded.model, loaded.family
    known = linear_targets(model, family)
    found: dict[str, dict[str, Tensor]] = {}
    for key, tensor in tensors.items():
        parts = _KEY.fullmatch(key)
        name = parts and (family.canonical_name(f"{parts[1]}.weight") if family else parts[1])
        name = name and name.removesuffix(".weight").replace("language_model.", "")
        if not parts or not name or name not in known or parts[2] in found.setdefault(name, {}):
            raise LitCacheError(
                f"{folder} has {key}, which is not the LoRA of one of this model's linear layers. "
                "Check that the adapter is for this model."
            )
        found[name][parts[2]] = tensor
    pairs = {}
    for name, own in found.items():
        target, (down, up) = known[name], (own.get(side, torch.empty(0, 0)) for side in ("lora_A", "lora_B"))
        rank, alpha = _setting(config, "r", "rank_pattern", name), _setting(config, "lora_alpha", "alpha_pattern", name)
        check_integer(f"In {folder / ADAPTER_CONFIG_FILE}, r", rank)
        check_number(f"In {folder / ADAPTER_CONFIG_FILE}, lora_alpha", alpha)
        if (down.shape, up.shape) != ((rank, target.inputs), (target.outputs, rank)):
            raise LitCacheError(
                f"{folder} has an A of {list(down.shape)} and a B of {list(up.shape)} for {name}, where this model "
                f"needs {[rank, target.inputs]} and {[target.outputs, rank]}. Check that the adapter is for this model."
            )
        if "base_layer" in own and not _is_unchanged(loaded, target, own["base_layer"]):
            raise LitCacheError(f"{folder} also replaces the weight of {name}, which is not supported. Merge it first.")
        pairs[name] = Pair.new(
            model, target, target.runs, down, alpha / rank ** (0.5 if config.get("use_rslora") else 1)
        )
        pairs[name].write_up(up)
    dropout = config.get("lora_dropout") or 0.0
    check_number(f"In {folder / ADAPTER_CONFIG_FILE}, lora_dropout", dropout, maximum=1)
    return LoRA(model, pairs, known, dropout)


def _plain(number: float) -> float:
    return round(number) if math.isclose(number, round(number)) else number


def _is_unchanged(loaded: OpenedModel, target: Target, weight: Tensor) -> bool:
    """PEFT stores a copy of a head that it adapts."""
    parameter = loaded.model.get_parameter(f"{target.runs[0].target}.weight")
    name = next(name for name, other in loaded.model.named_parameters() if other is parameter)  # it may be tied
    ours = read_rows(loaded.model, loaded.stored, name, 0, len(parameter)).cpu()
    return ours.shape == weight.shape and torch.allclose(ours.float(), weight.float(), rtol=2**-7, atol=1e-7)


def _check_variant(config: Mapping[str, Any], folder: Path) -> None:
    used = [name for name in _UNSUPPORTED if config.get(name)]
    used += ["bias"] * (config.get("bias") not in (None, "none"))
    used += ["init_lora_weights"] * str(config.get("init_lora_weights")).startswith(_CHANGES_THE_BASE)
    if used:
        raise LitCacheError(
            f"{folder} is a LoRA with {used[0]}={str(config[used[0]])[:60]}, which is not supported. "
            "Merge it with peft's merge_and_unload, and load the result."
        )


def _setting(config: Mapping[str, Any], default: str, patterns: str, name: str) -> Any:
    """The first pattern that matches the end of the name wins, as in PEFT."""
    given = config.get(patterns) or {}
    try:
        for pattern, value in given.items():
            # A repeated group could take for ever to fail, and the file is a stranger's.
            if not _PATTERN.fullmatch(pattern) or re.search(r"\)[*+]", pattern) or len(re.findall("[*+]", pattern)) > 3:
                raise re.error("it is too intricate")
            if re.fullmatch(rf"(.*\.)?({pattern})", name):
                return value
    except (re.error, AttributeError) as error:
        raise LitCacheError(f"The adapter's {patterns} cannot be used ({error}). List module names in it.") from error
    return config.get(default, 8)
