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


class Origin(NamedTuple):
    """What a model was before it was quantised or spread over devices. It holds while the weights stay as they are."""

    before: str
    after: str

    @classmethod
    def of(cls, model: "GPT", before: str, quantize: str | None) -> "Origin":
        model._origin = None
        return cls(f"{before}+{quantize}" if quantize else before, fingerprint(model))


def fingerprint(model: "GPT", only: Collection[str] | None = None, read: ReadRows | None = None) -> str:
    """Of all weights, or `only` some. Those on the meta device are `read`. Without defaults, `Config` can grow."""
    settings = {
        field.name: float(value) if isinstance(value, int) else value
        for field in dataclasses.fields(model.config)
        if (value := getattr(model.config, field.name)) != field.default and field.name not in ("name", "block_size")
    }
    digest = hashlib.sha256(json.dumps([settings, f"{model.mha.scale:.6g}"], sort_keys=True).encode())
    for name, weight in sorted(model.named_parameters()):
        if only is None or name in only:
            sampled = _read_sample(name, weight, read) if read and weight.is_meta else sample_values(weight, _SAMPLES)
            digest.update(f"{name}{list(weight.shape)}".encode() + sampled.cpu().numpy().astype("<f4").tobytes())
    for name, module in model.named_modules():
        if name.endswith(".adapter"):
            digest.update(module.extra_repr().encode())
    result = f"1:{digest.hexdigest()}"
    return model._origin.before if model._origin and model._origin.after == result else result


def _read_sample(name: str, weight: Tensor, read: ReadRows) -> Tensor:
    width, indices = math.prod(weight.shape[1:]), sample_indices(weight.numel(), _SAMPLES, torch.device("cpu"))
    rows, values, step = indices // width, torch.empty(len(indices)), max(1, _READ_AT_ONCE // width)
    for start in (rows // step * step).unique().tolist():
        inside = (start <= rows) & (rows < start + step)
        piece = read(name, start, min(start + step, len(weight)))
        values[inside] = piece[rows[inside] - start, indices[inside] % width].float()
    return values
