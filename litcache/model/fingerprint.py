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
    from litcache.model.gpt import GPT

ReadRows = Callable[[str, int, int], Tensor]

_SAMPLES = 256
_READ_AT_ONCE = 2**22  # values


class Parts(NamedTuple):
    """What is hashed of each weight and of each adapter, by name."""

    weights: dict[str, bytes]
    adapters: dict[str, bytes]


class Origin(NamedTuple):
    """A model's parts before and after it was quantised or spread. One that has not changed since counts as before."""

    before: Parts
    after: Parts
    quantize: str | None


def parts_of(model: "GPT", read: ReadRows | None = None) -> Parts:
    """Weights on the meta device are `read`."""
    weights = {}
    for name, weight in model.named_parameters():
        sampled = _read_sample(name, weight, read) if read and weight.is_meta else sample_values(weight, _SAMPLES)
        weights[name] = f"{name}{list(weight.shape)}".encode() + sampled.cpu().numpy().astype("<f4").tobytes()
    adapters = {name: x.extra_repr().encode() for name, x in model.named_modules() if name.endswith(".adapter")}
    if (origin := model._origin) is None:
        return Parts(weights, adapters)
    return Parts._make(
        before | {name: part for name, part in now.items() if part != after.get(name)}
        for before, after, now in zip(origin.before, origin.after, (weights, adapters), strict=True)
    )


def set_origin(model: "GPT", before: Parts, quantize: str | None) -> None:
    model._origin = None
    model._origin = Origin(before, parts_of(model), quantize)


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
    quantize = model._origin and model._origin.quantize
    return f"1:{digest.hexdigest()}" + (f"+{quantize}" if quantize else "")


def _read_sample(name: str, weight: Tensor, read: ReadRows) -> Tensor:
    width, indices = math.prod(weight.shape[1:]), sample_indices(weight.numel(), _SAMPLES, torch.device("cpu"))
    rows, values, step = indices // width, torch.empty(len(indices)), max(1, _READ_AT_ONCE // width)
    for start in (rows // step * step).unique().tolist():
        inside = (start <= rows) & (rows < start + step)
        piece = read(name, start, min(start + step, len(weight)))
        values[inside] = piece[rows[inside] - start, indices[inside] % width].float()
    return values
