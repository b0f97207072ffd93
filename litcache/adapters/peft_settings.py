"""A LoRA's adapter_config.json, as PEFT writes it. A setting is accepted only if it is known to be honoured here."""

import functools
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from litcache.adapters.base import SCALE_SETTING
from litcache.errors import LitCacheError, check_choice, check_integer, check_number

_HONOURED = {
    *("peft_type", "base_model_name_or_path", "revision", SCALE_SETTING),
    *("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "lora_dropout", "use_dora"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("modules_to_save", "ensure_weight_tying", "bias", "init_lora_weights"),
}
# Notes, settings that the weights' shapes already tell, and those that matter only beside one that is refused.
_WITHOUT_EFFECT = {
    *("peft_version", "auto_mapping", "task_type", "inference_mode", "runtime_config"),
    *("fan_in_fan_out", "merge_weights", "megatron_core", "qalora_group_size"),
    *("eva_config", "loftq_config", "corda_config", "astra_config", "lora_ga_config"),
}
# Variants whose arithmetic or tensors are not those of LoRA or DoRA.
_UNSUPPORTED = {
    *("lora_bias", "use_qalora", "use_bdlora", "target_parameters", "trainable_token_indices", "layer_replication"),
    *("alora_invocation_tokens", "arrow_config", "kasa_config", "velora_config", "monteclora_config"),
    *("megatron_config", "enable_lora"),
}
# The ways to start A and B that leave the base's weights alone. Others, such as PiSSA, rewrite them.
_SAFE_STARTS = (None, True, False, "gaussian", "eva", "orthogonal", "mica", "nora")

MERGE_IT = "Merge it with peft's merge_and_unload, and load the result."


class LoRASettings:
    """The checked settings of a LoRA. Its methods take the name that a module has in the adapter's own file."""

    def __init__(self, raw: Mapping[str, Any], path: Path) -> None:
        self._raw = raw
        self._path = path
        self._refuse_unknown()
        self.use_dora = self._flag("use_dora")
        self.ensure_weight_tying = self._flag("ensure_weight_tying")
        self._use_rslora = self._flag("use_rslora")
        self.dropout: float = raw.get("lora_dropout") or 0.0
        check_number(f"In {path}, lora_dropout", self.dropout, maximum=1)
        self.bias: str = raw.get("bias") or "none"
        check_choice(f"In {path}, bias", self.bias, ("none", "all", "lora_only"))
        self.task_type = raw.get("task_type") or "CAUSAL_LM"
        self._modules_to_save = self._names("modules_to_save")

    def rank_and_scale(self, module: str) -> tuple[int, float]:
        """The module's rank, and the factor on its B @ A."""
        rank = self._by_pattern("r", "rank_pattern", module)
        alpha = self._by_pattern("lora_alpha", "alpha_pattern", module)
        check_integer(f"In {self._path}, r", rank)
        check_number(f"In {self._path}, lora_alpha", alpha)
        return rank, alpha / (rank**0.5 if self._use_rslora else rank)

    def is_targeted(self, module: str) -> bool:
        """Whether PEFT would give the module a LoRA. A pattern that is too intricate to try is taken to say so."""
        excluded = self._raw.get("exclude_modules")
        if isinstance(excluded, str):
            if _is_safe_regex(excluded) and re.fullmatch(excluded, module):
                return False
        elif any(matches(module, ending) for ending in self._names("exclude_modules")):
            return False

        targeted = self._raw.get("target_modules")
        if targeted is None or targeted == "all-linear":
            return True
        if isinstance(targeted, str):
            return not _is_safe_regex(targeted) or re.fullmatch(targeted, module) is not None
        endings = self._names("target_modules")
        if module in endings:
            return True
        return any(matches(module, ending) for ending in endings) and self._is_in_chosen_layer(module)

    def saved_module(self, tensor: str) -> str | None:
        """The outermost module that holds this tensor and is one of `modules_to_save`, if there is one."""
        parts = tensor.split(".")
        for length in range(1, len(parts)):
            module = ".".join(parts[:length])
            if any(matches(module, ending) for ending in self._modules_to_save):
                return module
        return None

    def _refuse_unknown(self) -> None:
        folder = self._path.parent
        start = self._raw.get("init_lora_weights")
        if (start.lower() if isinstance(start, str) else start) not in _SAFE_STARTS:
            raise LitCacheError(
                f"{folder} is a LoRA with init_lora_weights={str(start)[:60]}, which is not known to leave the base "
                f"model's weights as they are. {MERGE_IT}"
            )
        for name, value in self._raw.items():
            if not value or name in _HONOURED or name in _WITHOUT_EFFECT:
                continue
            found = f"{folder} is a LoRA with {name[:60]}={str(value)[:60]}"
            if name in _UNSUPPORTED:
                raise LitCacheError(f"{found}, which is not supported. {MERGE_IT}")
            raise LitCacheError(
                f"{found}, a setting that litcache does not know. {MERGE_IT} "
                f"If it is only a note, delete it from {self._path.name}."
            )

    def _flag(self, name: str) -> bool:
        value = self._raw.get(name)
        check_choice(f"In {self._path}, {name}", value, (True, False, None))
        return bool(value)

    def _names(self, setting: str) -> list[str]:
        names = self._raw.get(setting) or []
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise LitCacheError(f"In {self._path}, {setting} must be a list of module names, not {str(names)[:60]!r}.")
        return names

    def _is_in_chosen_layer(self, module: str) -> bool:
        chosen = self._raw.get("layers_to_transform")
        if chosen is None or chosen == []:
            return True
        layers = chosen if isinstance(chosen, list) else [chosen]
        for layer in layers:
            check_integer(f"In {self._path}, each of layers_to_transform", layer, minimum=0)
        index = re.search(r"\.(\d{1,9})\.", module)
        return index is not None and int(index[1]) in layers

    def _by_pattern(self, default: str, setting: str, module: str) -> Any:
        """The value of the first pattern that matches the end of the module's name, as in PEFT."""
        patterns = self._raw.get(setting) or {}
        if not isinstance(patterns, dict) or not all(map(_is_safe_regex, patterns)):
            raise LitCacheError(
                f"In {self._path}, {setting} is malformed or too intricate. Make it map module names to numbers."
            )
        for pattern, value in patterns.items():
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                return value
        return self._raw.get(default, 8)


def matches(module: str, ending: str) -> bool:
    """Whether a module's name ends in these whole parts, which is how PEFT chooses modules."""
    return module == ending or module.endswith(f".{ending}")


@functools.lru_cache(maxsize=4096)
def _is_safe_regex(pattern: str) -> bool:
    """Whether a regular expression is valid and sure to end soon. The file is a stranger's, and `re` has no timeout."""
    repeats_a_group = re.search(r"\)[*+{]", pattern)
    repeats = len(re.findall(r"[*+{]", pattern))
    forks = pattern.count("(") + pattern.count("?")
    if repeats_a_group or repeats > 3 or forks > 12 or len(pattern) > 500:
        return False
    try:
        re.compile(f"({pattern})")
        re.compile(pattern)
    except (re.error, OverflowError):
        return False
    return True
