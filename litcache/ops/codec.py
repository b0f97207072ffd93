"""How keys or values are stored: as floats, or as codes with a scale and an offset for each group of a head."""

from dataclasses import dataclass

import torch
from torch import Tensor

# In the order of `Format` in csrc/formats.h.
FORMATS = ("float32", "bfloat16", "float16", "int8", "int4")

_LARGEST_GROUP = {8: 64, 4: 32}


@dataclass(frozen=True)
class Codec:
    """Each token is encoded alone, so its codes do not depend on how the input was split.

    Of 4-bit codes, byte i has dimension i in its low half and dimension i + size / 2 in its high half.
    """

    format: str
    size: int  # of a head

    @property
    def bits(self) -> int:
        """Of a code; 0 for floats."""
        return {"int8": 8, "int4": 4}.get(self.format, 0)

    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = torch.uint8 if self.bits else getattr(torch, self.format)
        return dtype

    @property
    def width(self) -> int:
        """Stored elements for each token and head."""
        return self.size // 2 if self.bits == 4 else self.size

    @property
    def groups(self) -> int:
        if not self.bits:
            return 0
        step = 8 // self.bits  # a group lies in low halves or in high halves, never in both
        counts = range(step, self.size + 1, step)
        return next(n for n in counts if self.size % n == 0 and self.size // n <= _LARGEST_GROUP[self.bits])

    def encode(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """[..., size] -> [..., width], and for codes the float16 [..., scales | offsets]."""
        if not self.bits:
            return x.to(self.dtype), None
        grouped, top = x.float().unflatten(-1, (self.groups, -1)), 2**self.bits - 1
        low, high = grouped.amin(-1, keepdim=True), grouped.amax(-1, keepdim=True)
        scale, offset = ((high - low) / top).half(), low.half()
        steps = torch.where(scale > 0, (grouped - offset) / scale, 0)
        codes = steps.round().clamp(0, top).flatten(-2).to(torch.uint8)
        if self.bits == 4:
            codes = codes[..., : self.width] | codes[..., self.width :] << 4
        return codes, torch.cat([scale, offset], dim=-2).squeeze(-1)

    def decode(self, stored: Tensor, scales: Tensor | None) -> Tensor:
        if scales is None:
            return stored
        codes = torch.cat([stored & 15, stored >> 4], dim=-1) if self.bits == 4 else stored
        scale, offset = scales.float().unsqueeze(-1).chunk(2, dim=-2)
        decoded: Tensor = codes.unflatten(-1, (self.groups, -1)) * scale + offset
        return decoded.flatten(-2)
