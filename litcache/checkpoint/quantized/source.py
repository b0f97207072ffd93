"""A quantised checkpoint's tensors under the names and shapes that they would have as floats."""

import re
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from litcache.checkpoint.family import ConfigJson, Family
from litcache.checkpoint.quantized.layouts import Awq, CompressedIntegers, Fp8, Gptq, Mxfp4, StoredCodes
from litcache.checkpoint.quantized.scheme import Scheme, read_scheme
from litcache.checkpoint.sources import TensorSource, open_safetensors_folder
from litcache.checkpoint.weights import listed, weight_table
from litcache.errors import LitCacheError
from litcache.gpt import GPT
from litcache.model.config import Config

# These say how to round activations, keys and values, which we leave as floats.
_UNUSED = re.compile(r"[._](input|output|activation|kv|[qkv]|prob)_(scale|zero_point)(_ub)?$")


class QuantizedSource(TensorSource):
    """Wraps a folder's files. Each quantised weight takes the place of the several tensors that hold it.

    Args:
        is_needed: Whether the model takes a tensor of this name. Others, such as a vision tower's, are never refused.
    """

    def __init__(self, files: TensorSource, scheme: Scheme, is_needed: Callable[[str], object]) -> None:
        super().__init__(files.path)
        self._files = files
        self._weights: dict[str, StoredCodes] = {}
        self.metadata = files.metadata
        for name in files.shapes:
            try:
                if weight := _weight_marked_by(name, files, scheme):
                    self._weights[weight.name] = weight
            except LitCacheError:
                if is_needed(name):
                    raise
        files.close()

        unused = [name for name in files.shapes if _UNUSED.search(name)]
        if unused:
            warnings.warn(
                f"Activations, keys and values are not rounded, so their scales are ignored: {listed(unused)}.",
                stacklevel=1,
            )
        hidden = {*unused, *(part for weight in self._weights.values() for part in weight.parts)}
        self.shapes = {name: shape for name, shape in files.shapes.items() if name not in hidden}
        self.dtypes = {name: files.dtypes[name] for name in self.shapes}
        for name, weight in self._weights.items():
            if name in self.shapes:
                raise LitCacheError(f"{self.path} has both {name} and {weight.parts[0]}. Download the model again.")
            self.shapes[name] = weight.shape
            self.dtypes[name] = torch.float32  # no narrower type holds the product of a code and a scale
            self.formats[name] = weight.format
            if weight.order is not None:
                self.column_orders[name] = weight.order

    def read(self, name: str, start: int, stop: int) -> Tensor:
        if name in self._weights:
            return self.decode(name, self.read_codes(name, start, stop))
        return self._files.read(name, start, stop)

    def read_codes(self, name: str, start: int, stop: int) -> Tensor:
        return self._weights[name].read(start, stop)

    def close(self) -> None:
        self._files.close()

    def fit_layout(self, family: Family, config: Config) -> None:
        """Evens out two habits of quantising tools, which show only against the layout."""
        names = {key: name for name in self.shapes if (key := family.canonical_name(name))}
        with torch.device("meta"):
            table = weight_table(GPT(config), config, family.layout, {key: self.shapes[names[key]] for key in names})
        for key, name in names.items():
            weight = self._weights.get(name)
            if isinstance(weight, Fp8) and len(weight.shape) == 3 and key in table and table[key].transposed:
                weight.transpose()  # as in Qwen3-VL's own files
                self.shapes[name] = weight.shape
            if key not in table and self._is_zero_bias(name):  # AutoGPTQ gave every layer a bias
                del self.shapes[name], self.dtypes[name]
        self.close()

    def _is_zero_bias(self, name: str) -> bool:
        if not isinstance(self._weights.get(name.removesuffix("bias") + "weight"), Gptq) or not self.shapes[name]:
            return False
        return not self.read(name, 0, self.shapes[name][0]).any()


def open_checkpoint(folder: Path, raw: ConfigJson, family: Family, config: Config) -> TensorSource:
    """The tensors of a folder with this config.json, whether they are floats or quantised."""
    source = QuantizedSource(open_safetensors_folder(folder), read_scheme(raw), family.canonical_name)
    if source.formats:
        source.fit_layout(family, config)
    return source


def _weight_marked_by(name: str, files: TensorSource, scheme: Scheme) -> StoredCodes | None:
    """The quantised weight that this tensor marks, if any. Each has one such tensor, of scales or of codes."""
    if name.endswith(".qweight"):
        if scheme.method not in ("awq", "gptq"):
            raise LitCacheError(
                f"{files.path} has {name}, but its config.json does not say that it is of AWQ or of GPTQ. "
                "Give it a quantization_config with quant_method, bits and group_size."
            )
        return (Awq if scheme.method == "awq" else Gptq)(files, scheme, name.removesuffix("qweight"))
    if name.endswith("_blocks") and scheme.method == "mxfp4":
        # It keeps this name, by which the layout knows that, unlike the floats, its matrices are not transposed.
        return Mxfp4(files, scheme, name, name, name.removesuffix("blocks") + "scales")

    weight = re.sub(r"_scale(_inv)?$", "", name)
    if weight == name:
        return None
    if files.dtypes.get(weight + "_packed") == "U8":
        return Mxfp4(files, scheme, weight, weight + "_packed", name)
    if scheme.method == "compressed-tensors" and (
        weight + "_packed" in files.shapes or files.dtypes.get(weight) == "I8"
    ):
        return CompressedIntegers(files, scheme, weight)
    return Fp8(files, scheme, weight, name) if weight in files.shapes else None
