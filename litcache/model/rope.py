"""The angles of rotary position embeddings. Scaling is described as in transformers' `rope_parameters`."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from litcache import ops
from litcache.errors import LitCacheError, check_choice, check_integer, check_number

ORIGINAL_LENGTH = "original_max_position_embeddings"

# For each type: the settings it needs, and those it may have.
_SETTINGS = {
    "linear": ({"factor"}, {ORIGINAL_LENGTH}),
    "llama3": ({"factor", "low_freq_factor", "high_freq_factor", ORIGINAL_LENGTH}, set()),
    "yarn": (
        {"factor", ORIGINAL_LENGTH},
        {"attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"},
    ),
    "proportional": (set(), {"factor", "partial_rotary_factor"}),
    "longrope": ({"factor", "short_factor", "long_factor", ORIGINAL_LENGTH}, {"attention_factor"}),
}


def check_scaling(scaling: Mapping[str, Any] | None, dimensions: int) -> None:
    """Refuses scaling settings that are missing, unknown or out of range. `dimensions` of each head are rotated."""
    if scaling is None:
        return
    if not isinstance(scaling, Mapping):
        raise LitCacheError(f"rope_scaling must be a mapping with a rope_type, not {scaling!r}.")
    kind = scaling.get("rope_type")
    check_choice("rope_type", kind, _SETTINGS)
    required, optional = _SETTINGS[str(kind)]
    if missing := required - scaling.keys():
        raise LitCacheError(f"RoPE scaling of type {kind} needs {', '.join(sorted(missing))}.")
    if unknown := scaling.keys() - required - optional - {"rope_type"}:
        raise LitCacheError(f"RoPE scaling of type {kind} does not support {', '.join(sorted(map(str, unknown)))}.")
    for name, value in scaling.items():
        if name in ("short_factor", "long_factor"):
            if not isinstance(value, list | tuple) or len(value) != dimensions // 2:
                raise LitCacheError(f"RoPE's {name} must be a list of {dimensions // 2} numbers.")
            for factor in value:
                check_number(f"Each of RoPE's {name}", factor, above=True)
        elif name == ORIGINAL_LENGTH:
            check_integer(name, value, minimum=2)
        elif name == "truncate":
            check_choice("RoPE's truncate", value, (True, False))
        elif name == "partial_rotary_factor":
            check_number(f"RoPE's {name}", value, maximum=1)
        elif name != "rope_type":
            check_number(f"RoPE's {name}", value, above=name in required or name == "factor")


class Rope:
    """The frequencies at which positions turn a head's pairs of dimensions.

    It is not a module, so that casting the model cannot round them.
    """

    def __init__(self, dimensions: int, base: float, scaling: Mapping[str, Any] | None) -> None:
        self.long_after: int | None = None  # LongRoPE has other frequencies for sequences longer than this
        self.amplitude = 1.0
        frequencies = 1.0 / base ** (torch.arange(0, dimensions, 2, dtype=torch.float32, device="cpu") / dimensions)
        long_frequencies = None
        scaling = scaling or {}
        match scaling.get("rope_type"):
            case "linear":
                frequencies = frequencies / scaling["factor"]
            case "proportional":  # the slowest pairs stand still, and the others turn as in a whole head
                frequencies = frequencies / scaling.get("factor", 1)
                frequencies[int(scaling.get("partial_rotary_factor", 1) * dimensions // 2) :] = 0
            case "llama3":
                turns = frequencies * scaling[ORIGINAL_LENGTH] / math.tau
                low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
                frequencies = torch.lerp(frequencies / scaling["factor"], frequencies, _ramp(turns, low, high))
            case "yarn":
                frequencies, self.amplitude = _yarn(frequencies, base, scaling)
            case "longrope":
                self.long_after = scaling[ORIGINAL_LENGTH]
                long_frequencies = frequencies / frequencies.new_tensor(scaling["long_factor"])
                frequencies = frequencies / frequencies.new_tensor(scaling["short_factor"])
                self.amplitude = math.sqrt(1 + math.log(max(scaling["factor"], 1), scaling[ORIGINAL_LENGTH]))
        self.amplitude = scaling.get("attention_factor", self.amplitude)
        if long_frequencies is None:
            long_frequencies = frequencies
        self.frequencies = torch.stack([frequencies, long_frequencies])
        self._copies: dict[torch.device, Tensor] = {}

    def rotation(self, positions: Tensor, long: Tensor) -> Tensor:
        """Gives [positions, cosines | sines]. `long` is 1 where the sequence is past `long_after`, and otherwise 0."""
        if positions.device not in self._copies:  # once, since a CUDA graph cannot hold a copy from the host
            with torch.inference_mode(False):
                self._copies[positions.device] = self.frequencies.to(positions.device)
        return ops.current().rotation(positions, long, self._copies[positions.device], self.amplitude)


def _ramp(x: Tensor, low: float, high: float) -> Tensor:
    """Rises in a straight line from 0 at `low` to 1 at `high`."""
    return ((x - low) / (high - low or 1e-3)).clamp(0, 1)


def _yarn(frequencies: Tensor, base: float, scaling: Mapping[str, Any]) -> tuple[Tensor, float]:
    """YaRN's frequencies and amplitude: fast pairs stay, slow ones are slowed by the factor, and a ramp joins them."""
    factor = scaling["factor"]
    pairs = len(frequencies)

    def pair_making(turns: float) -> float:
        """The index of the pair that turns this often over the original context."""
        return pairs * math.log(scaling[ORIGINAL_LENGTH] / (turns * math.tau), base)

    def amplitude(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    fast = pair_making(scaling.get("beta_fast") or 32)
    slow = pair_making(scaling.get("beta_slow") or 1)
    if scaling.get("truncate", True):
        fast, slow = math.floor(fast), math.ceil(slow)
    slowed = _ramp(torch.arange(pairs, dtype=torch.float32, device="cpu"), max(fast, 0), min(slow, 2 * pairs - 1))
    gain = amplitude(1)
    if scaling.get("mscale") and scaling.get("mscale_all_dim"):
        gain = amplitude(scaling["mscale"]) / amplitude(scaling["mscale_all_dim"])
    return torch.lerp(frequencies, frequencies / factor, slowed), gain
