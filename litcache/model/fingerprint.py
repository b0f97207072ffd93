"""Telling models apart. Stored files hold the result, so it must not change."""

import dataclasses
import hashlib
import json
import math
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from litcache.model.watch import sample_indices, sample_values

if TYPE_CHECKING:
    from litcache.gpt import GPT

Pick = Callable[[str, Tensor, Tensor], Tensor]  # from a weight's name, rows and columns

_SAMPLES = 256


class Parts(NamedTuple):
    """What is hashed of each weight and of each adapter, by name."""

    weights: dict[str, bytes]
    adapters: dict[str, bytes]


class Origin(NamedTuple):
    """A model's parts before and after it was quantised or spread. One that has not changed since counts as before."""

    before: Parts
    after: Parts
    quantize: str | None


def parts_of(model: "GPT", pick: Pick | None = None) -> Parts:
    """The values of weights on the meta device come from `pick`."""
    weights = {}
    for name, weight in model.named_parameters():
        sampled = _picked(name, weight, pick) if pick and weight.is_meta else sample_values(weight, _SAMPLES)
        weights[name] = f"{name}{list(weight.shape)}".encode() + sampled.cpu().numpy().astype("<f4").tobytes()
    adapters = {name: x.extra_repr().encode() for name, x in model.named_modules() if name.endswith(".adapter")}
    if (origin := model.origin) is None:
        return Parts(weights, adapters)
    return Parts._make(
        before | {name: part for name, part in now.items() if part != after.get(name)}
        for before, after, now in zip(origin.before, origin.after, (weights, adapters), strict=True)
    )


def set_origin(model: "GPT", before: Parts, quantize: str | None) -> None:
    model.origin = None
    model.origin = Origin(before, parts_of(model), quantize)


def fingerprint(model: "GPT", only: Collection[str] | None = None) -> str:
    """Of all weights, or `only` some. Leaving defaults out lets `Config` gain fields."""
    settings = {
        field.name: float(value) if isinstance(value, int) else value
        for field in dataclasses.fields(model.config)
        if (value := getattr(model.config, field.name)) != field.default and field.name not in ("name", "block_size")
    }
    digest = hashlib.sha256(json.dumps([settings, f"{model.mha.scale:.6g}"], sort_keys=True).encode())
    weights, adapters = parts_of(model)
    digest.update(b"".join(part for name, part in sorted(weights.items()) if only is None or name in only))
    digest.update(b"".join(adapters.values()))
    quantize = model.origin and model.origin.quantize
    return f"1:{digest.hexdigest()}" + (f"+{quantize}" if quantize else "")


def _picked(name: str, weight: Tensor, pick: Pick) -> Tensor:
    width, indices = math.prod(weight.shape[1:]), sample_indices(weight.numel(), _SAMPLES, torch.device("cpu"))
    return pick(name, indices // width, indices % width).to(weight.dtype).float()
