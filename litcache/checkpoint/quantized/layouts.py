"""How each method spreads a weight over several tensors, and how those become rows of one of our formats."""

import math
import warnings
from abc import ABC, abstractmethod
from typing import NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor

from litcache.checkpoint.quantized.scheme import ScaleBlock, Scheme
from litcache.checkpoint.sources import TensorSource
from litcache.checkpoint.table import Shape
from litcache.errors import LitCacheError
from litcache.ops.formats import FLOAT_FORMATS, FORMATS, Format

_FLOATS = tuple(FLOAT_FORMATS)
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # in a word, of each of its eight outputs


class StoredCodes(ABC):
    """One quantised weight in the files. A subclass checks its tensors when it is made.

    Attributes:
        name: What the weight is called in a checkpoint of floats.
        parts: The names of the tensors that hold it.
        order: If its columns are grouped in another order than theirs, the index of each.
    """

    shape: Shape
    format: Format
    order: Tensor | None = None

    def __init__(self, files: TensorSource, scheme: Scheme, name: str) -> None:
        self.name = name
        self.parts: list[str] = []
        self._files = files
        self._scheme = scheme

    @abstractmethod
    def read(self, start: int, stop: int) -> Tensor:
        """Reads part of the weight along its first dimension, with each row as the bytes of its format."""

    def _claim(self, name: str, types: tuple[torch.dtype | str, ...], *shape: int | None) -> Shape:
        """Makes a tensor one of `parts`, and returns its shape. In `shape`, None is any size; without it, any fits."""
        if name not in self._files.shapes:
            self._refuse(f"{name} is missing")
        found = self._files.shapes[name]
        if self._files.dtypes[name] not in types:
            self._refuse(f"{name} is of type {self._files.dtypes[name]}")
        fits = len(found) == len(shape) and all(want in (None, size) for want, size in zip(shape, found, strict=True))
        if 0 in found or (shape and not fits):
            self._refuse(f"{name} has the shape {list(found)}")
        self.parts.append(name)
        return found

    def _refuse(self, cause: str) -> NoReturn:
        raise LitCacheError(
            f"{self.name} in {self._files.path} cannot be read as {self._scheme.method}: {cause}. "
            "Download the model again, or use float weights or a GGUF file."
        )

    def _whole(self, name: str) -> Tensor:
        """Reads all of a tensor, which may have no dimensions."""
        return self._files.read(name, 0, (self._files.shapes[name] or (1,))[0])

    def _find_block(self, grid: Shape) -> ScaleBlock:
        """The rows and columns that share a scale. Shapes alone cannot tell, since the last block may be cut short."""
        rows, columns = self.shape[-2:]
        if grid in ((1, 1), (rows, 1)):
            return rows // grid[0], columns
        fitting = [
            (height, width)
            for height, width in self._scheme.blocks
            if grid == (math.ceil(rows / height), math.ceil(columns / width))
        ]
        if len(fitting) != 1:
            self._refuse(f"the config does not say how {list(grid)} scales cover {[rows, columns]} weights")
        return fitting[0]

    def _claim_scales(self, name: str) -> ScaleBlock:
        """Claims scales that lie as the weight does, and returns the block that each covers.

        A single scale, or one for each row, may lack dimensions.
        """
        found = self._claim(name, _FLOATS)
        padded = found + (1,) * (len(self.shape) - len(found))
        if len(padded) != len(self.shape) or padded[:-2] != self.shape[:-2]:
            self._refuse(f"{name} has the shape {list(found)}")
        return self._find_block(padded[-2:])

    def _for_rows(self, values: Tensor, block: ScaleBlock, start: int, stop: int) -> Tensor:
        """From one value for each of the file's blocks to [..., rows, blocks of the file], for part of the weight."""
        block_of_row = torch.arange(self.shape[-2]) // block[0]
        values = values.reshape(*self.shape[:-2], math.ceil(self.shape[-2] / block[0]), -1)
        if len(self.shape) == 2:
            return values[block_of_row[start:stop]]
        return values[start:stop][..., block_of_row, :]  # in a stack, `start` and `stop` count experts

    def _encode(self, codes: Tensor, group: int, **terms: Tensor) -> Tensor:
        """Packs codes as rows of our format.

        Each of `terms` has a value for every `group` columns, which is repeated for each of our blocks in them.
        """
        if self.order is not None:
            codes = codes[..., self.order]
        blocks = self.format.blocks(self.shape[-1])
        padded = F.pad(codes, (0, blocks * self.format.columns - self.shape[-1]))
        groups = torch.arange(blocks) * self.format.columns // group
        return self.format.encode(padded, **{name: term[..., groups] for name, term in terms.items()})


class Fp8(StoredCodes):
    """E4M3 floats, of a matrix or a stack of them. `weight_scale_inv`, despite its name, multiplies them too."""

    format = FORMATS["FP8"]

    def __init__(self, files: TensorSource, scheme: Scheme, name: str, scales: str) -> None:
        super().__init__(files, scheme, name)
        self.shape = self._claim(name, ("F8_E4M3",))
        if len(self.shape) < 2:
            self._refuse("it is no matrix")
        self._scales = scales
        self._is_transposed = False
        self._block = self._claim_scales(scales)
        if self._block[1] % self.format.columns and self._block[1] != self.shape[-1]:
            self._refuse(f"its groups have {self._block[1]} columns, which is no multiple of {self.format.columns}")

    def transpose(self) -> None:
        """Says that the files have a stack as [experts, inputs, outputs], since our rows run along the inputs."""
        experts, inputs, outputs = self.shape
        if self._block[0] % self.format.columns and self._block[0] != inputs:
            self._refuse(f"a scale covers {self._block[0]} inputs, which is no multiple of {self.format.columns}")
        self.shape = (experts, outputs, inputs)
        self._block = (self._block[1], self._block[0])
        self._is_transposed = True

    def read(self, start: int, stop: int) -> Tensor:
        codes = self._files.read(self.name, start, stop)
        scales = self._whole(self._scales)
        if self._is_transposed:
            codes = codes.mT
            scales = scales.mT if scales.ndim == 3 else scales
        return self._encode(codes, self._block[1], scale=self._for_rows(scales, self._block, start, stop))


class Mxfp4(StoredCodes):
    """Two E2M1 floats in a byte, the first in its low half, and a power of two for each 32."""

    format = FORMATS["MXFP4"]

    def __init__(self, files: TensorSource, scheme: Scheme, name: str, codes: str, scales: str) -> None:
        super().__init__(files, scheme, name)
        grid = self._claim(scales, ("U8",))
        found = self._claim(codes, ("U8",))
        # gpt-oss has a dimension for the 16 bytes of a block, and compressed-tensors has flat rows.
        if len(grid) < 2 or found not in ((*grid, 16), (*grid[:-1], 16 * grid[-1])):
            self._refuse(f"{scales} has not one scale for each 32 weights")
        self.shape = (*grid[:-1], 32 * grid[-1])
        self._codes = codes
        self._scales = scales

    def read(self, start: int, stop: int) -> Tensor:
        codes = self._files.read(self._codes, start, stop)
        scales = self._files.read(self._scales, start, stop)
        indices = _unpack(codes.view(*scales.shape[:-1], -1), bits=4)
        return self.format.encode(indices, scale=scales.view(torch.float8_e8m0fnu))


class _ScaledIntegers(StoredCodes):
    """Weights that are scale * (code - zero point), with codes of 4 or 8 bits."""

    def _choose_format(self, bits: float, group: int, scales: str) -> None:
        """Sets `format`. A group that is larger than its blocks repeats its scale in each."""
        if bits not in (4, 8):
            self._refuse(f"it has codes of {bits:g} bits, not 4 or 8")
        self._bits = int(bits)
        self._group = group
        scale_type = self._files.dtypes[scales] if bits == 4 else torch.float32
        assert isinstance(scale_type, torch.dtype)
        block_columns = 128 if group % 128 == 0 else 32
        self.format = FORMATS[f"INT{self._bits}_G{block_columns}_{FLOAT_FORMATS[scale_type].name}"]

    def _claim_order(self, name: str) -> None:
        """Sets `order` from act-order's tensor of each column's group, so that a group's columns are adjacent."""
        is_needed = self._scheme.needs_order and self._group < self.shape[-1]
        if name not in self._files.shapes and not is_needed:
            return
        self._claim(name, ("I32", "I64"), self.shape[-1])
        groups = self._whole(name).long()
        in_order = torch.arange(len(groups)) // self._group
        if torch.equal(groups, in_order) or (groups == -1).all():  # compressed-tensors leaves -1 in one that is unused
            return
        ascending, self.order = groups.sort(stable=True)
        if not torch.equal(ascending, in_order):
            self._refuse(f"{name} does not put {self._group} columns in each group")

    def _encode_unsigned(self, codes: Tensor, scales: Tensor, zero_points: Tensor) -> Tensor:
        """Packs codes and zero points that count from 0. At 8 bits ours are signed, which lowers both alike."""
        if self._bits == 8:
            codes = (codes - 128).view(torch.int8)
            zero_points = (zero_points - 128).view(torch.int8)
        return self._encode(codes, self._group, scale=scales, zero_point=zero_points)


class Gptq(_ScaledIntegers):
    """GPTQ's transposed tensors. A word of `qweight` has several inputs, and one of `qzeros` several outputs."""

    def __init__(self, files: TensorSource, scheme: Scheme, module: str) -> None:
        super().__init__(files, scheme, module + "weight")
        self._module = module
        groups, rows = self._claim(module + "scales", _FLOATS, None, None)
        words, _ = self._claim(module + "qweight", ("I32",), None, rows)
        _, zero_words = self._claim(module + "qzeros", ("I32",), groups, None)
        bits = 32 * zero_words / rows  # from the shapes, since the config may give some modules another width
        self.shape = (rows, int(32 * words / bits))
        _, group = self._find_block((rows, groups))
        self._choose_format(bits, group, module + "scales")
        self._claim_order(module + "g_idx")

    def read(self, start: int, stop: int) -> Tensor:
        scales, codes, stored_zeros = (self._whole(self._module + part) for part in ("scales", "qweight", "qzeros"))
        zero_points = _unpack(stored_zeros, self._bits).T[start:stop] + self._scheme.zero_offset
        zero_points &= 2**self._bits - 1
        if self._scheme.zero_offset and not zero_points.all():
            warnings.warn(
                "Some zero points are 0, which GPTQ's first format cannot store, and libraries read in different ways. "
                "They are taken to have wrapped around, as in GPTQModel. A gptq_v2 file has no such doubt.",
                stacklevel=1,
            )
        return self._encode_unsigned(_unpack(codes.T[start:stop], self._bits), scales.T[start:stop], zero_points)


class Awq(_ScaledIntegers):
    """AWQ's transposed tensors. A word of `qweight` or of `qzeros` has eight outputs, the even ones first."""

    def __init__(self, files: TensorSource, scheme: Scheme, module: str) -> None:
        super().__init__(files, scheme, module + "weight")
        self._module = module
        groups, rows = self._claim(module + "scales", _FLOATS, None, None)
        columns, words = self._claim(module + "qweight", ("I32",), None, None)
        self._claim(module + "qzeros", ("I32",), groups, words)
        if 8 * words != rows:
            self._refuse(f"{module}qweight has not eight outputs in a word")
        self.shape = (rows, columns)
        _, group = self._find_block((rows, groups))
        self._choose_format(4, group, module + "scales")

    def read(self, start: int, stop: int) -> Tensor:
        def rows_of(words: Tensor) -> Tensor:
            """From [inputs or groups, words] to outputs [start, stop) as rows."""
            eights = words.T[start // 8 : math.ceil(stop / 8)].contiguous()
            rows = torch.stack([(eights >> 4 * place).byte() & 15 for place in _AWQ_PLACES], dim=1).flatten(0, 1)
            return rows[start % 8 :][: stop - start]

        scales, codes, zero_points = (self._whole(self._module + part) for part in ("scales", "qweight", "qzeros"))
        return self._encode_unsigned(rows_of(codes), scales.T[start:stop], rows_of(zero_points))


class CompressedIntegers(_ScaledIntegers):
    """compressed-tensors' integers: one in each signed byte of `weight`, or unsigned in the words of `weight_packed`.

    Beside packed codes, zero points for each row are packed too, with several rows in a word.
    """

    def __init__(self, files: TensorSource, scheme: Scheme, name: str) -> None:
        super().__init__(files, scheme, name)
        self._is_packed = name + "_packed" in files.shapes
        if self._is_packed:
            rows, words = self._claim(name + "_packed", ("I32",), None, None)
            self._claim(name + "_shape", ("I32", "I64"), 2)
            self.shape = tuple(self._whole(name + "_shape").tolist())
            widths = [bits for bits in (4, 8) if -(-self.shape[1] * bits // 32) == words]
            if self.shape[0] != rows or len(widths) != 1:
                self._refuse(f"{name}_packed does not hold {list(self.shape)} codes of 4 or 8 bits")
            bits = widths[0]
        else:
            self.shape = self._claim(name, ("I8",), None, None)
            bits = 8
        self._block = self._claim_scales(name + "_scale")
        self._choose_format(bits, self._block[1], name + "_scale")
        self._claim_order(name + "_g_idx")
        if scheme.needs_zero_points or name + "_zero_point" in files.shapes:
            self._claim_zero_points(name + "_zero_point", grid=files.shapes[name + "_scale"])

    def _claim_zero_points(self, name: str, grid: Shape) -> None:
        """Claims the zero points, of which there is one for each scale. `grid` is the shape of the scales."""
        if self._files.dtypes.get(name) == "I32" and self._block[0] == 1:
            words = math.ceil(self.shape[0] * self._bits / 32)
            self._claim(name, ("I32",), words, grid[-1] if len(grid) == 2 else 1)
        elif self._claim(name, ("I8",)) != grid:
            self._refuse(f"{name} has not the shape of the scales")

    def read(self, start: int, stop: int) -> Tensor:
        if self._is_packed:
            words = self._files.read(self.name + "_packed", start, stop)
            codes = _unpack(words, self._bits)[:, : self.shape[1]]
        else:
            codes = self._unsigned(self._files.read(self.name, start, stop))
        all_scales = self._whole(self.name + "_scale")
        scales = self._for_rows(all_scales, self._block, start, stop)
        zero_points = self._for_rows(self._zero_points(all_scales.shape), self._block, start, stop)
        return self._encode_unsigned(codes, scales, zero_points)

    def _zero_points(self, grid: Shape) -> Tensor:
        name = self.name + "_zero_point"
        stored = self._whole(name) if name in self.parts else torch.zeros(grid, dtype=torch.int8)
        if stored.dtype == torch.int8:
            return self._unsigned(stored)
        return _unpack(stored.T, self._bits).T[: self.shape[0]]

    def _unsigned(self, signed: Tensor) -> Tensor:
        shifted: Tensor = signed.view(torch.uint8) + 2 ** (self._bits - 1)
        return shifted


def _unpack(words: Tensor, bits: int) -> Tensor:
    """The unsigned numbers in words or bytes, along the last dimension, and from the low bits up."""
    stored = words.flatten().contiguous().view(torch.uint8).view(*words.shape[:-1], -1)
    return stored if bits == 8 else torch.stack([stored & 15, stored >> 4], dim=-1).flatten(-2)
