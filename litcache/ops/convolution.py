"""The short convolution in front of a recurrent layer, in PyTorch."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor


def convolution(
    parts: Sequence[Tensor],
    weight: Tensor,
    state: Tensor | None = None,
    bias: Tensor | None = None,
    activated: bool = True,
) -> tuple[list[Tensor], Tensor]:
    """A causal depthwise convolution and then, if `activated`, SiLU, in float32. Returns the parts and the new state.

    Args:
        parts: Each [batch, tokens, heads, size]. Side by side, they are the channels.
        weight: [channels, taps]. The last tap meets the current token.
        state: The taps - 1 inputs before these, [batch, taps - 1, channels]. None stands for zeros.
    """
    x = torch.cat([part.flatten(2) for part in parts], dim=-1).float()
    tokens = x.size(1)
    taps = weight.size(1)
    padded = F.pad(x, (0, 0, taps - 1, 0)) if state is None else torch.cat([state, x], dim=1)
    by_tap = weight.float().T.contiguous()
    y = padded[:, :tokens] * by_tap[0]
    for tap in range(1, taps):
        y = torch.addcmul(y, padded[:, tap : tap + tokens], by_tap[tap])
    if bias is not None:
        y = y + bias
    return split_like(F.silu(y) if activated else y, parts), padded[:, tokens:]


def split_like(joined: Tensor, parts: Sequence[Tensor]) -> list[Tensor]:
    """Views of [..., channels] with the heads and sizes of the parts, whose channels it has side by side."""
    shapes = [part.shape[-2:] for part in parts]
    pieces = joined.split([shape.numel() for shape in shapes], dim=-1)
    return [piece.unflatten(-1, shape) for piece, shape in zip(pieces, shapes, strict=True)]
