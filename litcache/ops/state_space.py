"""Mamba-2's recurrence in PyTorch. It is the delta rule with no erasing, where q is C, k is B and v is x.

For each head and token, with dt = softplus(raw_dt + dt_bias), and q and k as they come:

    S = exp(-exp(A_log) * dt) S + k (dt * v)';   output = S'q + D * v
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from litcache.ops.delta_rule import CHUNK_SIZE, kept_between


class StateSpaceGates(NamedTuple):
    """What a Mamba-2 layer needs beside q, k and v."""

    raw_dt: Tensor  # float32 [..., tokens, heads, 1], before the bias and the softplus
    dt_bias: Tensor  # this and the next two are float32 [heads]
    A_log: Tensor
    D: Tensor
    conv_weight: Tensor  # [channels of q, k and v, taps]
    conv_bias: Tensor | None

    @property
    def per_token(self) -> tuple[Tensor]:
        return (self.raw_dt,)


def state_space(
    q: Tensor, k: Tensor, v: Tensor, gates: StateSpaceGates, state: Tensor | None = None, chunk_size: int = CHUNK_SIZE
) -> tuple[Tensor, Tensor]:
    """The recurrence over whole sequences, a chunk at a time.

    Inputs are [batch, tokens, heads, size]. Adjacent heads of v share one of q and k.
    Returns the float32 output and the new state, [batch, value heads, key size, value size].
    """
    batch, _, heads, value_size = v.shape
    if state is None:
        state = v.new_zeros(batch, heads, k.size(-1), value_size, dtype=torch.float32)
    outputs = []
    with torch.autocast("cuda" if q.is_cuda else "cpu", enabled=False):
        dt = F.softplus(gates.raw_dt.float() + gates.dt_bias[:, None])
        log_decay = -gates.A_log.exp()[:, None] * dt
        by_head = (x.float().repeat_interleave(heads // x.size(2), dim=2) for x in (q, k, dt * v, log_decay))
        chunks = [x.transpose(1, 2).split(chunk_size, dim=2) for x in by_head]
        for chunk in zip(*chunks, strict=True):
            output, state = _chunk(state, *chunk)
            outputs.append(output)
    return torch.cat(outputs, dim=2).transpose(1, 2) + gates.D[:, None] * v, state


def _chunk(state: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor) -> tuple[Tensor, Tensor]:
    """Within a chunk it is attention with no softmax, and with a decay in place of the mask."""
    kept = kept_between(log_decay)
    since_start = log_decay.cumsum(2).exp()
    output = (q * since_start) @ state + (q @ k.mT * kept.squeeze(-1)) @ v
    return output, state * since_start[:, :, -1:] + (k * kept[:, :, -1]).mT @ v
