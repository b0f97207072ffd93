"""RoPE as a file describes it: by keys, and for some kinds of scaling by tensors with a divisor for each frequency."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from litcache.checkpoint.families.latent import yarn_scores_scalar
from litcache.checkpoint.gguf.settings import Fields, FileFacts, Setting
from litcache.errors import LitCacheError, check_choice, check_integer, check_number
from litcache.model.config import Config
from litcache.model.rope import ORIGINAL_LENGTH, Rope, check_scaling

_BASE = "rope.freq_base"
_DIMENSIONS = "rope.dimension_count"
_TYPE = "rope.scaling.type"
_FACTOR = "rope.scaling.factor"
_ORIGINAL = "rope.scaling.original_context_length"
_AMPLITUDE = "rope.scaling.attn_factor"
_LOG_MULTIPLIER = "rope.scaling.yarn_log_multiplier"
_TRUNCATE = "rope.scaling.yarn_truncate"
_BETAS = {"rope.scaling.yarn_beta_fast": "beta_fast", "rope.scaling.yarn_beta_slow": "beta_slow"}
_FINETUNED = "rope.scaling.finetuned"
_DIVISORS = "rope_freqs.weight"
_LONGROPE = {"rope_factors_short.weight": "short_factor", "rope_factors_long.weight": "long_factor"}
_STILL = 1e30  # the divisor of a pair that does not turn
_MAX_DIMENSIONS = 2**14


@dataclass(frozen=True)
class Rotation(Setting):
    """The RoPE of the blocks with full attention, and of the others unless `LocalRotation` follows.

    Attributes:
        truncates: YaRN's `truncate`, for a file that does not say.
        optional: Whether `rope.scaling.finetuned` switches it on and off, as in Granite.
    """

    truncates: bool = True
    optional: bool = False

    def read(self, facts: FileFacts, fields: Fields) -> Fields:
        is_on = facts.get(_FINETUNED, bool, True)  # asked in any case, so that it is not reported as unknown
        if self.optional and not is_on:
            return NoRotation().read(facts, fields)
        size = fields.get("latent_rotary_size") or fields.get("global_head_size") or fields["head_size"]
        dimensions = facts.get(_DIMENSIONS, int, size)
        check_integer(facts.full(_DIMENSIONS), dimensions, minimum=2, maximum=min(size, _MAX_DIMENSIONS))
        base = facts.get(_BASE, float, 10000.0)
        check_number(facts.full(_BASE), base, minimum=1, above=True)
        share = dimensions / size
        if int(size * share) != dimensions:  # `Config` rounds down, so the share must not fall just short
            share = math.nextafter(share, 1)
        scaling = self._read_scaling(facts, fields, dimensions, base)
        read = {"rope_base": base, "rotary_percentage": share, "rope_scaling": scaling}
        if "latent_size" in fields and scaling:
            read["attention_scores_scalar"] = yarn_scores_scalar(scaling, fields["head_size"])
        return read

    def write(self, config: Config) -> dict[str, Any]:
        written: dict[str, Any] = {_FINETUNED: config.rope_base is not None} if self.optional else {}
        if config.rope_base is None:
            return written
        written |= {_BASE: float(config.rope_base), _DIMENSIONS: config.global_rope_n_elem}
        scaling = config.rope_scaling
        if scaling is None:
            return written
        kind = scaling["rope_type"]
        if kind == "linear":
            return written | {_TYPE: kind, _FACTOR: float(scaling["factor"])}
        if kind == "yarn":
            return written | self._write_yarn(config, scaling)
        rope = Rope(config.global_rope_n_elem, config.rope_base, scaling)
        if kind == "longrope" and (rope.amplitude != 1 or scaling["short_factor"] != scaling["long_factor"]):
            written |= {_TYPE: kind, _ORIGINAL: scaling[ORIGINAL_LENGTH], _AMPLITUDE: float(rope.amplitude)}
            return written | {name: torch.tensor(scaling[key], dtype=torch.float32) for name, key in _LONGROPE.items()}
        return written | {_DIVISORS: _divisors(config.global_rope_n_elem, config.rope_base, scaling)}

    def _read_scaling(self, facts: FileFacts, fields: Fields, dimensions: int, base: float) -> dict[str, Any] | None:
        kind = facts.get(_TYPE, str, "linear")[:60]
        check_choice(facts.full(_TYPE), kind, ("none", "linear", "yarn", "longrope"))
        factor = facts.get(_FACTOR, float, facts.get("rope.scale_linear", float, 0.0)) or 1.0
        original = facts.get(_ORIGINAL, int, 0) or fields["block_size"]
        amplitude = facts.get(_AMPLITUDE, float, 1.0)
        found: list[dict[str, Any]] = []
        if kind == "yarn":
            found.append(self._read_yarn(facts, fields, factor, original, amplitude))
        elif kind != "none" and factor != 1:
            found.append({"rope_type": "linear", "factor": factor})
        if facts.shapes.keys() & _LONGROPE.keys():
            lists = {key: facts.vector(name, dimensions // 2) for name, key in _LONGROPE.items()}
            stretch = {"factor": fields["block_size"] / max(original, 1), ORIGINAL_LENGTH: original}
            found.append({"rope_type": "longrope", **lists, **stretch, "attention_factor": amplitude})
        elif amplitude != 1 and kind != "yarn":
            raise LitCacheError(f"{facts.full(_AMPLITUDE)} is supported only with YaRN and LongRoPE.")
        if _DIVISORS in facts.shapes:
            found.append(_scaling_of(facts.vector(_DIVISORS, dimensions // 2), base, fields["block_size"]))
        if len(found) > 1:
            raise LitCacheError("it has two kinds of RoPE scaling at once, which is not supported.")
        return found[0] if found else None

    def _read_yarn(
        self, facts: FileFacts, fields: Fields, factor: float, original: int, multiplier: float
    ) -> dict[str, Any]:
        scaling: dict[str, Any] = {"rope_type": "yarn", "factor": factor, ORIGINAL_LENGTH: original}
        scaling |= {name: beta for key, name in _BETAS.items() if (beta := facts.get(key, float, 0.0))}
        if not facts.get(_TRUNCATE, bool, self.truncates):
            scaling["truncate"] = False
        if weight := facts.get(_LOG_MULTIPLIER, float, 0.0):
            if "latent_size" in fields:  # DeepSeek's files have a tenth of it, and their two weights are equal
                scaling["mscale"] = scaling["mscale_all_dim"] = round(10 * weight, 6)
            else:
                scaling |= {"mscale": 1.0, "mscale_all_dim": weight}
        check_scaling(scaling, 2)
        amplitude = _amplitude(scaling)
        if multiplier != 1:
            scaling["attention_factor"] = amplitude * multiplier
        # The converter puts two settings with different meanings under this key, and llama.cpp reads neither.
        stated = facts.get("rope.scaling.yarn_attn_factor", float, 1.0)
        if stated != 1 and not math.isclose(stated, amplitude * multiplier, rel_tol=1e-4):
            key = facts.full("rope.scaling.yarn_attn_factor")
            warnings.warn(f"{key}={stated} is ignored, as llama.cpp ignores it.", stacklevel=1)
        return scaling

    def _write_yarn(self, config: Config, scaling: Mapping[str, Any]) -> dict[str, Any]:
        written = {_TYPE: "yarn", _FACTOR: float(scaling["factor"]), _ORIGINAL: scaling[ORIGINAL_LENGTH]}
        written |= {key: float(scaling[name]) for key, name in _BETAS.items() if scaling.get(name)}
        written[_TRUNCATE] = scaling.get("truncate", True)
        plain = {key: scaling[key] for key in ("rope_type", "factor", ORIGINAL_LENGTH)}
        if config.latent_size and scaling.get("mscale_all_dim"):
            written[_LOG_MULTIPLIER] = 0.1 * scaling["mscale_all_dim"]
            return written
        multiplier = _amplitude(scaling) / _amplitude(plain)
        return written if math.isclose(multiplier, 1, rel_tol=1e-6) else written | {_AMPLITUDE: multiplier}


class NoRotation(Setting):
    """For a model without RoPE. Its files may still have such keys, which llama.cpp does not read either."""

    def read(self, facts: FileFacts, fields: Fields) -> Fields:
        facts.ignore(*(key for key in facts.unasked() if key.startswith("rope.")))
        return {"rope_base": None}

    def write(self, config: Config) -> dict[str, Any]:
        return {}


@dataclass(frozen=True)
class LocalRotation(Setting):
    """Sliding blocks have a base of their own, and no scaling. With no default, the base is that of the others."""

    default_base: float | None = None

    def read(self, facts: FileFacts, fields: Fields) -> Fields:
        base = facts.get(_BASE + "_swa", float, self.default_base or fields["rope_base"])
        expected = int(fields["head_size"] * fields["rotary_percentage"])
        check_choice(facts.full(_DIMENSIONS + "_swa"), facts.get(_DIMENSIONS + "_swa", int, expected), [expected])
        return {"rope_local_base": base} if "sliding_window_size" in fields else {}

    def write(self, config: Config) -> dict[str, Any]:
        base = config.rope_local_base or config.rope_base
        return {_BASE + "_swa": float(base), _DIMENSIONS + "_swa": config.rope_n_elem} if base else {}


class BlocksWithoutRotation(Setting):
    """SmolLM3 leaves RoPE out of every fourth block, unless the file lists them."""

    def read(self, facts: FileFacts, fields: Fields) -> Fields:
        if facts.raw("attention.rope_pattern") is None:
            return {"nope_layers": list(range(3, fields["n_layer"], 4))}
        rotates = facts.by_block("attention.rope_pattern", fields["n_layer"])
        return {"nope_layers": [index for index, flag in enumerate(rotates) if not flag]}

    def write(self, config: Config) -> dict[str, Any]:
        return {}  # llama.cpp would not read a list


class QueryGrowth(Setting):
    """Ministral's queries grow with their position, in steps of the original context."""

    def read(self, facts: FileFacts, fields: Fields) -> Fields:
        growth = facts.get("attention.temperature_scale", float, 0.0)
        interval = facts.get(_ORIGINAL, int, 0) or fields["block_size"]
        return {"query_growth": growth, "query_growth_interval": interval} if growth else {}

    def write(self, config: Config) -> dict[str, Any]:
        if not config.query_growth:
            return {}
        return {"attention.temperature_scale": float(config.query_growth), _ORIGINAL: config.query_growth_interval}


def text_sections(config: Config) -> np.ndarray:
    """How a multimodal RoPE shares its pairs among time, height and width. For text, the three are equal."""
    pairs = config.rope_n_elem // 2
    return np.array([(pairs + 2) // 3, (pairs + 1) // 3, pairs // 3, 0], np.int32)


def _amplitude(scaling: Mapping[str, Any]) -> float:
    """What YaRN multiplies cosines and sines by. Neither the size nor the base matters, so it takes any."""
    return Rope(2, 2.0, scaling).amplitude


def _divisors(dimensions: int, base: float, scaling: Mapping[str, Any]) -> Tensor:
    """What the scaling divides each of RoPE's frequencies by."""
    plain = Rope(dimensions, base, None).frequencies[0]
    return (plain / Rope(dimensions, base, scaling).frequencies[0]).clamp(max=_STILL)


def _scaling_of(divisors: list[float], base: float, context: int) -> dict[str, Any]:
    """A scaling that gives these divisors: Gemma 4's or Llama 3's if one does, else LongRoPE with two equal lists."""
    general = {"rope_type": "longrope", "short_factor": divisors, "long_factor": divisors, "factor": 1.0}
    general[ORIGINAL_LENGTH] = context
    check_scaling(general, 2 * len(divisors))
    proportional = {"rope_type": "proportional", "partial_rotary_factor": divisors.count(1) / len(divisors)}
    llama3 = {"rope_type": "llama3", "factor": max(divisors), "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    llama3[ORIGINAL_LENGTH] = 8192
    for scaling in (proportional, llama3):
        if np.allclose(_divisors(2 * len(divisors), base, scaling).numpy(), divisors, rtol=1e-5):
            return scaling
    return general
