"""The gated delta rule in PyTorch: one operator for GDN, KDA and GDN2, which differ in the shapes of their gates.

For each head and token, with q and k normalised and q scaled:

    S = diag(exp(log_decay)) S;   S += k (write * v - S'(erase * k))';   output = S'q
"""

from typing import NamedTuple

import torch
from torch import Tensor

CHUNK_SIZE = 64
_CHANNEL_CHUNK_SIZE = 16  # a decay for each channel needs a [chunk, chunk, channels] tensor


class Gates(NamedTuple):
    """What a delta-rule layer needs beside q, k and v. Each gate is float32 [..., tokens, heads, 1 or channels]."""

    log_decay: Tensor
    erase: Tensor
    write: Tensor
    conv_weight: Tensor  # [channels of q, k and v, taps]

    @property
    def per_token(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.log_decay, self.erase, self.write


class RawGates(NamedTuple):
    """`Gates` before their activations, for a kernel that applies those itself: see `Operators.activate_gates`."""

    decay: Tensor
    erase: Tensor
    write: Tensor | None  # without one, it writes at the rate at which it erases
    A_log: Tensor  # float32 [heads of the decay]
    dt_bias: Tensor  # float32 [channels of the decay]
    erase_limit: float
    conv_weight: Tensor

    @property
    def per_token(self) -> tuple[Tensor, ...]:
        return (self.decay, self.erase) if self.write is None else (self.decay, self.erase, self.write)


def delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    erase: Tensor,
    write: Tensor,
    state: Tensor | None = None,
    chunk_size: int = CHUNK_SIZE,
) -> tuple[Tensor, Tensor]:
    """The delta rule over whole sequences, a chunk at a time.

    Inputs are [batch, tokens, heads, size]; those with fewer heads than v are shared by adjacent value heads.
    Returns the float32 output and the new state, [batch, value heads, key size, value size].
    """
    batch, tokens, heads, value_size = v.shape
    q = _unit(q.float()) * q.size(-1) ** -0.5
    k = _unit(k.float())
    q, k, v, log_decay, erase, write = (
        x.float().repeat_interleave(heads // x.size(2), dim=2).transpose(1, 2)
        for x in (q, k, v, log_decay, erase, write)
    )
    if state is None:
        state = q.new_zeros(batch, heads, k.size(-1), value_size)
    if log_decay.size(-1) > 1:
        chunk_size = min(chunk_size, _CHANNEL_CHUNK_SIZE)
    advance = _token if tokens == 1 else _chunk
    outputs = []
    with torch.autocast("cuda" if q.is_cuda else "cpu", enabled=False):
        chunks = [x.split(chunk_size, dim=2) for x in (q, k, erase * k, write * v, log_decay)]
        for chunk in zip(*chunks, strict=True):
            output, state = advance(state, *chunk)
            outputs.append(output)
    return torch.cat(outputs, dim=2).transpose(1, 2), state


def _unit(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)


def _token(state: Tensor, q: Tensor, k: Tensor, probe: Tensor, v: Tensor, log_decay: Tensor) -> tuple[Tensor, Tensor]:
    """The rule as it is written above. `probe` is erase * k, and v has been gated."""
    state = state * log_decay.exp().mT
    state = state + k.mT * (v - probe @ state)
    return q @ state, state


def _chunk(state: Tensor, q: Tensor, k: Tensor, probe: Tensor, v: Tensor, log_decay: Tensor) -> tuple[Tensor, Tensor]:
    """The same for a chunk of tokens at once: their updates solve one triangular system."""
    kept = kept_between(log_decay)
    if log_decay.size(-1) == 1:
        overlap, scores = (x @ k.mT * kept.squeeze(-1) for x in (probe, q))
    else:
        overlap, scores = ((kept * k.unsqueeze(2)) @ torch.stack([probe, q], dim=-1)).unbind(-1)
    since_start = log_decay.cumsum(2).exp()
    system = overlap.tril(-1) + torch.eye(q.size(2), device=q.device)
    updates = _solve_lower(system, v - (probe * since_start) @ state)
    output = (q * since_start) @ state + scores @ updates
    decayed = state * since_start[:, :, -1:].mT
    written = (k * kept[:, :, -1]).mT @ updates
    return output, decayed + written


def kept_between(log_decay: Tensor) -> Tensor:
    """How much of what token j wrote is left at token i: [batch, heads, i, j, 1 or channels], and 0 if j is later."""
    order = torch.arange(log_decay.size(2), device=log_decay.device)
    later = (order[:, None] > order).unsqueeze(-1)
    # The log decay from token j to token i, summed over just those tokens: a difference of running sums
    # cancels badly after a strong decay, and a quotient of their exponentials overflows.
    between = torch.where(later, log_decay.unsqueeze(3), 0.0).cumsum(2)
    return between.exp() * ~later.transpose(0, 1)


def _solve_lower(system: Tensor, right: Tensor) -> Tensor:
    if system.device.type == "xla":  # it lowers only the older operator, and would cut its graph at every chunk
        return torch.triangular_solve(right, system, upper=False).solution
    solution: Tensor = torch.linalg.solve_triangular(system, right, upper=False)
    return solution
