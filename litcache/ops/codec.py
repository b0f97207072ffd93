"""How keys or values are stored: as floats, or as codes with a scale and an offset for each group of a head."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

# In the order of `Format` in csrc/formats.h.
FORMATS = ("float32", "bfloat16", "float16", "int8", "int4")

_LARGEST_GROUP = {8: 64, 4: 32}  # dimensions that share a scale, by the bits of a code


@dataclass(frozen=True)
class Codec:
    """Encodes and decodes the keys, or the values, of a layer in one of the `FORMATS`.

    Each token is encoded alone, so its codes do not depend on how the input was split.

    Of 4-bit codes, byte i has dimension i in its low half and dimension i + size / 2 in its high half.
    """

    format: str
    size: int  # of a head
    is_alias: bool = False  # these are values that are read from the keys, and have no storage of their own

    @cached_property
    def bits(self) -> int:
        """The bits of a code, or 0 for a format of floats."""
        return {"int8": 8, "int4": 4}.get(self.format, 0)

    @cached_property
    def dtype(self) -> torch.dtype:
        """The type of the stored elements."""
        dtype: torch.dtype = torch.uint8 if self.bits else getattr(torch, self.format)
        return dtype

    @property
    def width(self) -> int:
        """Stored elements for each token and head."""
        return self.size // 2 if self.bits == 4 else self.size

    @cached_property
    def groups(self) -> int:
        """The fewest equal groups, none too large, that a head divides into. Floats have none."""
        if not self.bits:
            return 0
        step = 8 // self.bits  # a group lies in low halves or in high halves, never in both
        divisors = (count for count in range(step, self.size + 1, step) if self.size % count == 0)
        return next(count for count in divisors if self.size // count <= _LARGEST_GROUP[self.bits])

    def encode(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """Turns [..., size] into the stored [..., width], and for codes also the float16 [..., scales | offsets]."""
        if not self.bits:
            return x.to(self.dtype), None
        largest_code = 2**self.bits - 1
        grouped = x.float().unflatten(-1, (self.groups, -1))
        low = grouped.amin(-1, keepdim=True)
        high = grouped.amax(-1, keepdim=True)
        scale = ((high - low) / largest_code).half()
        offset = low.half()
        steps = torch.where(scale > 0, (grouped - offset) / scale, 0)
        codes = steps.round().clamp(0, largest_code).flatten(-2).to(torch.uint8)
        if self.bits == 4:
            codes = codes[..., : self.width] | codes[..., self.width :] << 4
        return codes, torch.cat([scale, offset], dim=-2).squeeze(-1)

    def decode(self, stored: Tensor, scales: Tensor | None) -> Tensor:
        """Takes what `encode` returned. Codes become float32, and floats stay as they are stored."""
        if scales is None:
            return stored
        codes = torch.cat([stored & 15, stored >> 4], dim=-1) if self.bits == 4 else stored
        scale, offset = scales.float().unsqueeze(-1).chunk(2, dim=-2)
        decoded: Tensor = codes.unflatten(-1, (self.groups, -1)) * scale + offset
        return decoded.flatten(-2)
