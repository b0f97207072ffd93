"""Telling models apart. Stored files hold the result, so it must not change."""

import dataclasses
import hashlib
import json
from collections.abc import Collection
from typing import TYPE_CHECKING

from litcache.model.watch import sample_values

if TYPE_CHECKING:
    from litcache.model.gpt import GPT

_SAMPLES = 256


def fingerprint(model: "GPT", only: Collection[str] | None = None) -> str:
    """Of all weights, or `only` some. Leaving defaults out lets `Config` gain fields."""
    settings = {
        field.name: float(value) if isinstance(value, int) else value
        for field in dataclasses.fields(model.config)
        if (value := getattr(model.config, field.name)) != field.default and field.name not in ("name", "block_size")
    }
    digest = hashlib.sha256(json.dumps([settings, f"{model.mha.scale:.6g}"], sort_keys=True).encode())
    for name, weight in sorted(model.named_parameters()):
        if only is None or name in only:
            sampled = sample_values(weight, _SAMPLES).cpu().numpy().astype("<f4")
            digest.update(f"{name}{list(weight.shape)}".encode() + sampled.tobytes())
    for name, module in model.named_modules():
        if name.endswith(".adapter"):
            digest.update(module.extra_repr().encode())
    return f"1:{digest.hexdigest()}"
