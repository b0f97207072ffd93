"""A LoRA that is attached to a model, and how it is written in the files of the PEFT library."""

import json
import math
from collections.abc import Collection, Mapping
from typing import Any

from safetensors.torch import save
from torch import Tensor, nn

from litcache.adapters.base import Adapter, BaseReference
from litcache.adapters.lora import Pair, Target, low_ranks_by_layer, short_name
from litcache.adapters.peft_settings import matches
from litcache.adapters.replaced import Replaced, is_tied
from litcache.checkpoint.hub import ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS_FILE
from litcache.checkpoint.weights import EMBEDDING
from litcache.gpt import GPT

KEY_PREFIX = "base_model.model."
VERSION_ENTRY = "litcache_version"  # in the metadata of the weights' file
VERSION = 1


class LoRA(Adapter):
    """Attaches `pairs` to a model, and is then the handle on them.

    Args:
        model: The model to adapt.
        pairs: By the checkpoint's name of each adapted module.
        known: All modules that could have been adapted.
        dropout: On the input of each A, in training.
        replaced: The tensors of the base that have already been replaced by this adapter's own.
    """

    method = "lora"

    def __init__(
        self,
        model: GPT,
        pairs: Mapping[str, Pair],
        known: Mapping[str, Target],
        dropout: float,
        replaced: Replaced | None = None,
    ) -> None:
        self.pairs = pairs
        self._model = model
        self._known = known
        self._dropout = dropout
        self._replaced = replaced or Replaced()
        self.low_ranks = low_ranks_by_layer(pairs, dropout)
        for name, low_rank in self.low_ranks.items():
            layer = model.get_submodule(name)
            layer.adapter = low_rank.train(layer.training)

    def parameters(self) -> list[nn.Parameter]:
        parameters = []
        for pair in self.pairs.values():
            parameters += [pair.down, *pair.ups.values(), *pair.magnitudes.values()]
        return parameters + self._replaced.trained_parameters(self._model)

    def replaced_matrices(self) -> Collection[str]:
        return self._replaced.targets()

    def files(self, base: BaseReference) -> dict[str, bytes]:
        tensors = {KEY_PREFIX + _name_in_base(name, base): tensor for name, tensor in self._tensors().items()}
        metadata = {"format": "pt", VERSION_ENTRY: str(VERSION), **base.metadata()}
        return {
            ADAPTER_WEIGHTS_FILE: save(tensors, metadata),
            ADAPTER_CONFIG_FILE: (json.dumps(self._settings(base), indent=2) + "\n").encode(),
        }

    def _tensors(self) -> dict[str, Tensor]:
        tensors = {}
        for name, pair in self.pairs.items():
            down_key, up_key = pair.target.keys
            tensors[f"{name}.{down_key}"] = pair.down.detach().cpu()
            tensors[f"{name}.{up_key}"] = pair.read_up()
            if pair.magnitudes:
                tensors[f"{name}.lora_magnitude_vector"] = pair.read_magnitude()
        for name, tensor in self._replaced.tensors(self._model).items():
            module, _, leaf = name.rpartition(".")
            tensors[f"{module}.base_layer.{leaf}" if module in self.pairs else name] = tensor
        return tensors

    def _settings(self, base: BaseReference) -> dict[str, Any]:
        ranks = {}
        alphas = {}
        for name, pair in self.pairs.items():
            name_in_base = _name_in_base(name, base)
            ranks[name_in_base] = len(pair.down)
            alphas[name_in_base] = _whole_if_close(pair.scale * len(pair.down))
        rank = next(iter(ranks.values()))
        alpha = next(iter(alphas.values()))
        short_names = [] if base.multimodal_class else self._short_names()  # a vision tower has a q_proj too
        settings = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            **base.settings(),
            "r": rank,
            "lora_alpha": alpha,
            "lora_dropout": self._dropout,
            "target_modules": short_names or list(ranks),
            "rank_pattern": {name: value for name, value in ranks.items() if value != rank},
            "alpha_pattern": {name: value for name, value in alphas.items() if value != alpha},
            "fan_in_fan_out": any(pair.target.transposed for pair in self.pairs.values()),
            "bias": self._replaced.bias,
            "inference_mode": True,
        }
        if base.multimodal_class:  # with a task_type, PEFT would build the text-only class, which has other names
            settings["task_type"] = None
            settings["auto_mapping"] = {"base_model_class": base.multimodal_class, "parent_library": "transformers"}
        if any(pair.magnitudes for pair in self.pairs.values()):
            settings["use_dora"] = True
        if self._replaced.saved_modules:
            settings["modules_to_save"] = sorted(_name_in_base(name, base) for name in self._replaced.saved_modules)
        if self._saves_tied_embedding():
            settings["ensure_weight_tying"] = True
        return settings

    def _short_names(self) -> list[str]:
        """Names such as q_proj, if they choose exactly the adapted modules; otherwise an empty list."""
        if self._model.config.n_expert:  # PEFT would take a bare down_proj to mean the experts' too
            return []
        endings = sorted(set(map(short_name, self.pairs)))
        chosen = {name for name in self._known if any(matches(name, ending) for ending in endings)}
        return endings if chosen == self.pairs.keys() else []

    def _saves_tied_embedding(self) -> bool:
        saved = [entry for name, entry in self._replaced.entries.items() if self._replaced.is_in_saved_module(name)]
        return is_tied(self._model) and any(entry.runs[0].target == EMBEDDING for entry in saved)


def _name_in_base(name: str, base: BaseReference) -> str:
    """Translates a name in the layout to the one that PEFT uses for this base."""
    if base.multimodal_class and name.startswith("model."):
        return name.replace("model.", "model.language_model.", 1)
    if base.peft_prefixes and name.startswith(base.peft_prefixes[0]):
        return name.replace(*base.peft_prefixes, 1)
    return name


def _whole_if_close(number: float) -> float:
    return round(number) if math.isclose(number, round(number)) else number
