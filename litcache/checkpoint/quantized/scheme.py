"""What a config.json says of how its weights are quantised. Whatever cannot be run is refused here, before a download.

The tensors' names and shapes tell most of it, so little is kept.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from litcache.errors import LitCacheError, is_integer

Settings = Mapping[str, Any]
ScaleBlock = tuple[int, int]  # the rows and the columns that share a scale

_KEYS = ("quantization_config", "compression_config", "quantization")
_COMPRESSED_FORMATS = (
    "dense",
    "float-quantized",
    "int-quantized",
    "naive-quantized",
    "pack-quantized",
    "mxfp4-pack-quantized",
    "mixed-precision",
)
_REGROUPING_ORDERS = ("group", "dynamic", True)  # compressed-tensors' names for one thing; "weight" moves no column


class Scheme(NamedTuple):
    """How a checkpoint is quantised.

    Attributes:
        blocks: The declared shapes of what shares a scale. A weight may also have one for each row, or one in all.
        zero_offset: How much lower than their values GPTQ's zero points are stored.
        needs_zero_points: Whether it declares every weight of integers asymmetric. Otherwise they may be left out.
        needs_order: Whether it declares act-order for every such weight, so that a tensor gives each column's group.
    """

    method: str
    blocks: frozenset[ScaleBlock] = frozenset()
    zero_offset: int = 0
    needs_zero_points: bool = False
    needs_order: bool = False


class _Unsupported(Exception):
    """Names a setting that cannot be run."""


def read_scheme(raw: Settings) -> Scheme:
    """Reads a whole config.json. One that says nothing may still have FP8 weights, as NVIDIA's files do."""
    for level in (raw, raw.get("text_config") or {}):
        for key in _KEYS:
            if settings := level.get(key):
                return _read(key, settings)
    return Scheme("fp8")


def _read(key: str, settings: object) -> Scheme:
    method = settings.get("quant_method") if isinstance(settings, dict) else None
    if not isinstance(settings, dict) or not isinstance(method, str) or method not in _READERS:
        what = f"{key} ({str(method)[:40]})" if method else key
        raise LitCacheError(
            f"it has a {what} that is not supported. Use float weights, a GGUF file, or one of: {', '.join(_READERS)}."
        )
    try:
        return _READERS[method](settings)
    except _Unsupported as setting:
        raise LitCacheError(
            f"its {key} ({method}) has {setting}, which is not supported. Use float weights or a GGUF file."
        ) from None


def _require(settings: Settings, key: str, *allowed: object) -> Any:
    """Reads a setting that must be one of `allowed`, the first of which is its default. Text may have any case."""
    value = settings.get(key)
    value = value.lower() if isinstance(value, str) else value
    if value is None:
        return allowed[0]
    if value not in allowed:
        raise _Unsupported(f"{key}={str(value)[:40]}")
    return value


def _blocks(settings: Settings, key: str, multiple: int) -> frozenset[ScaleBlock]:
    """Reads a group's size or a block's shape. Our formats need a scale to span a multiple of so many columns."""
    value = settings.get(key)
    if value in (None, -1):
        return frozenset()
    block = tuple(value) if isinstance(value, list) else (1, value)
    if len(block) != 2 or not all(is_integer(size) and 0 < size < 2**31 for size in block) or block[1] % multiple:
        raise _Unsupported(f"{key}={str(value)[:40]}")
    return frozenset([block])


def _fp8(settings: Settings) -> Scheme:
    _require(settings, "fmt", "e4m3")
    return Scheme("fp8", _blocks(settings, "weight_block_size", 128))


def _model_optimizer(settings: Settings) -> Scheme:
    _require(settings, "quant_algo", "fp8", "fp8_per_channel_per_token")
    return Scheme("fp8")


def _awq(settings: Settings) -> Scheme:
    _require(settings, "bits", 4)
    _require(settings, "zero_point", True)
    for key in ("version", "format"):
        _require(settings, key, "gemm")
    if settings.get("backend") == "llm-awq":  # it packs in another way under the same names
        raise _Unsupported("backend=llm-awq")
    return Scheme("awq", _blocks({"group_size": 128, **settings}, "group_size", 32))


def _gptq(settings: Settings) -> Scheme:
    _require(settings, "pack_dtype", "int32")
    _require(settings, "is_marlin_format", False)
    _require(settings, "rotation", None)
    versions = [_require(settings, key, "gptq", "gptq_v2") for key in ("checkpoint_format", "format")]
    blocks: frozenset[ScaleBlock] = frozenset()
    overrides = (settings.get("dynamic") or {}).values()  # for the modules that match a pattern
    parts = [{"group_size": 128, **settings}, *filter(None, overrides)]
    for part in parts:
        _require(part, "bits", 4, 8)
        blocks |= _blocks(part, "group_size", 32)
    needs_order = all(part.get("desc_act", settings.get("desc_act")) for part in parts)
    return Scheme("gptq", blocks, zero_offset=0 if "gptq_v2" in versions else 1, needs_order=needs_order)


def _compressed_tensors(settings: Settings) -> Scheme:
    _require(settings, "format", *_COMPRESSED_FORMATS)
    if (settings.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise _Unsupported("a sparsity_config that compresses the weights")
    for transform in (settings.get("transform_config") or {}).get("config_groups", {}).values():
        for application in transform.get("apply", ()):
            _require(application, "location", "weight_input", "weight_output")  # others rotate activations as it runs
    blocks: frozenset[ScaleBlock] = frozenset()
    integers = []  # the settings of each group of modules whose weights are integers
    for group in (settings.get("config_groups") or {}).values():
        _require(group, "format", *_COMPRESSED_FORMATS)
        weights = group.get("weights") or {}
        bits = _require(weights, "num_bits", 8, 4)
        kind = _require(weights, "type", "int", "float")
        is_fp8 = kind == "float" and bits == 8
        _require(weights, "strategy", "tensor", "channel", "group", "block")
        for key in ("group_size", "block_structure"):
            blocks |= _blocks(weights, key, 128 if is_fp8 else 32)
        if weights and kind == "int":
            integers.append(weights)
    if not integers:
        return Scheme("compressed-tensors", blocks)
    return Scheme(
        "compressed-tensors",
        blocks,
        needs_zero_points=all(weights.get("symmetric") is False for weights in integers),
        needs_order=all(weights.get("actorder") in _REGROUPING_ORDERS for weights in integers),
    )


_READERS: dict[str, Callable[[Settings], Scheme]] = {
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fbgemm_fp8": _fp8,
    "fp8": _fp8,
    "gptq": _gptq,
    "modelopt": _model_optimizer,
    "mxfp4": lambda settings: Scheme("mxfp4"),
}
