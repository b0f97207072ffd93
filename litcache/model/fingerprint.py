"""Telling models apart. Stored files hold the result, so it must not change."""

import dataclasses
import hashlib
import json
import math
from collections.abc import Callable, Collection

import torch
from torch import Tensor

from litcache.model.network import Network
from litcache.model.origin import Origin, WeightSamples, sample_indices, sample_values

PickValues = Callable[[str, Tensor, Tensor], Tensor]  # reads a weight's values, given its name, rows and columns

_SAMPLES = 256


def fingerprint(model: Network, only: Collection[str] | None = None) -> str:
    """A hash of the config and of all weights, or `only` some. Leaving defaults out lets `Config` gain fields."""
    return _hash(model, samples_of(model), only)


def base_fingerprint(model: Network) -> str:
    """The fingerprint that the model would have without its default LoRA, in whose place a named one runs."""
    weights = {name: sample for name, sample in samples_of(model).weights.items() if ".adapter." not in name}
    return _hash(model, WeightSamples(weights, {}), only=None)


def _hash(model: Network, samples: WeightSamples, only: Collection[str] | None) -> str:
    """The format's version, a hash of the settings and the samples, and any quantisation that has changed values."""
    settings = {}
    for field in dataclasses.fields(model.config):
        value = getattr(model.config, field.name)
        if value != field.default and field.name not in ("name", "block_size"):
            settings[field.name] = float(value) if isinstance(value, int) else value
    digest = hashlib.sha256(json.dumps([settings, f"{model.mha.scale:.6g}"], sort_keys=True).encode())
    for name, sample in sorted(samples.weights.items()):
        if only is None or name in only:
            digest.update(sample)
    digest.update(b"".join(samples.adapters.values()))
    quantize = model.origin and model.origin.quantize
    keeps_values = quantize in (None, "lossless")
    return f"1:{digest.hexdigest()}" + ("" if keeps_values else f"+{quantize}")


def samples_of(model: Network, pick: PickValues | None = None) -> WeightSamples:
    """Samples of the model as it would be whole and as floats. Weights on the meta device are sampled by `pick`."""
    weights = {}
    for name, weight in model.named_parameters():
        values = _picked(name, weight, pick) if pick and weight.is_meta else sample_values(weight, _SAMPLES)
        weights[name] = f"{name}{list(weight.shape)}".encode() + values.cpu().numpy().astype("<f4").tobytes()
    adapters = {name: x.extra_repr().encode() for name, x in model.named_modules() if name.endswith(".adapter")}
    origin = model.origin
    if origin is None:
        return WeightSamples(weights, adapters)
    return WeightSamples(
        origin.before.weights | _changed(weights, origin.after.weights),
        origin.before.adapters | _changed(adapters, origin.after.adapters),
    )


def set_origin(model: Network, before: WeightSamples, quantize: str | None) -> None:
    """Notes that the model as it is now was made from the one that had these samples."""
    model.origin = None  # so that the new samples are of the weights as they are
    model.origin = Origin(before, samples_of(model), quantize)


def _changed(now: dict[str, bytes], earlier: dict[str, bytes]) -> dict[str, bytes]:
    return {name: sample for name, sample in now.items() if sample != earlier.get(name)}


def _picked(name: str, weight: Tensor, pick: PickValues) -> Tensor:
    """What `sample_values` will give for a weight that has not been read yet."""
    width = math.prod(weight.shape[1:])
    indices = sample_indices(weight.numel(), _SAMPLES, torch.device("cpu"))
    return pick(name, indices // width, indices % width).to(weight.dtype).float()
