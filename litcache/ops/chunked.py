"""The delta rule on flash-linear-attention's chunked kernels, for long inputs in 16 bits on a GPU.

They are optional. Each is compared with the reference before its first use, and left out if it differs or raises, as
the backward kernel does on Hopper with some versions of Triton.
"""

import functools
import importlib
import importlib.util
import itertools
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor

from litcache.ops.checking import problem_with_kernel
from litcache.ops.delta_rule import CHUNK_SIZE, Gates, delta_rule

_TRIAL_LENGTHS = (CHUNK_SIZE + 6, 3)
_TOLERANCE = 0.05


class Boundaries(NamedTuple):
    """Where each of several sequences in one row begins, and where the last ends. The names are fla's."""

    cu_seqlens: Tensor
    cu_seqlens_cpu: Tensor

    @classmethod
    def of(cls, lengths: Sequence[int], device: torch.device) -> "Boundaries":
        on_host = torch.tensor([*itertools.accumulate(lengths, initial=0)], device="cpu")
        return cls(on_host.to(device), on_host)


class ChunkedKernel(NamedTuple):
    """One of fla's operators, by its name, and the type that it is given its inputs in."""

    variant: str
    dtype: torch.dtype

    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        gates: Sequence[Tensor],
        state: Tensor | None,
        boundaries: Boundaries | None = None,
    ) -> tuple[Tensor, Tensor]:
        """As `delta_rule`. With `boundaries` there is one row, and a state for each sequence in it."""
        heads = v.size(2)
        q, k, log_decay, erase, write = (x.repeat_interleave(heads // x.size(2), dim=2) for x in (q, k, *gates))
        rates = [erase, write] if self.variant == "gdn2" else [erase.squeeze(-1)]  # the others write as they erase
        output, new_state = _fla_operator(self.variant)(
            *(x.to(self.dtype) for x in (q, k, v)),
            log_decay.squeeze(-1),
            *(rate.to(self.dtype) for rate in rates),
            initial_state=state,
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
            **(boundaries._asdict() if boundaries else {}),
        )
        return output.float(), new_state


def fastest_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gates: Gates,
    state: Tensor | None,
    dtype: torch.dtype,
    chunk_size: int = CHUNK_SIZE,
) -> tuple[Tensor, Tensor]:
    """`delta_rule`, on a chunked kernel if one suits. `dtype` is the type of q, k and v before their convolution."""
    kernel = kernel_for(q, v, gates, dtype) if q.size(1) >= CHUNK_SIZE else None
    if kernel is None:
        return delta_rule(q, k, v, *gates.per_token, state, chunk_size)
    return kernel(q, k, v, gates.per_token, state)


def kernel_for(q: Tensor, v: Tensor, gates: Gates, dtype: torch.dtype) -> ChunkedKernel | None:
    """The kernel for heads and gates of these shapes, if it can run here and has passed its check."""
    if dtype.itemsize > 2 or not _is_available(q.device):
        return None
    if all(gate.size(-1) == 1 for gate in gates.per_token):
        variant = "gated_delta_rule"
    else:
        variant = "kda" if gates.erase.size(-1) == 1 else "gdn2"
    kernel = ChunkedKernel(variant, dtype)
    shapes = tuple(x.shape[-2:] for x in (q, q, v, *gates.per_token))
    return kernel if _passes_check(kernel, shapes, q.device, torch.is_grad_enabled()) else None


def _is_available(device: torch.device) -> bool:
    return device.type == "cuda" and importlib.util.find_spec("fla") is not None


def _fla_operator(variant: str) -> Any:
    return getattr(importlib.import_module(f"fla.ops.{variant}"), f"chunk_{variant}")


@functools.cache
def _passes_check(kernel: ChunkedKernel, shapes: tuple[torch.Size, ...], device: torch.device, trains: bool) -> bool:
    """Compares the kernel with the reference, once for these shapes, and warns if it fails."""
    # In a new thread, which has none of the caller's autocast, and no hooks of activation checkpointing.
    with ThreadPoolExecutor(1) as thread:
        measured = thread.submit(_largest_error, kernel, shapes, device, trains)
        problem = problem_with_kernel(measured.result, _TOLERANCE)
    if problem is not None:
        warnings.warn(
            f"A GPU kernel, fla's {kernel.variant}, failed its check ({problem}), so is left out.", stacklevel=2
        )
    return problem is None


def _largest_error(kernel: ChunkedKernel, shapes: Sequence[torch.Size], device: torch.device, trains: bool) -> float:
    """The kernel's largest relative error on made-up sequences, in its output, its states and any gradients."""
    generator = torch.Generator().manual_seed(0)

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(device)

    leaves = [noise(1, sum(_TRIAL_LENGTHS), *shape).requires_grad_(trains) for shape in shapes]
    q, k, v, decay, erase, write = leaves
    gates = [-0.1 * decay.sigmoid(), erase.sigmoid(), (write if kernel.variant == "gdn2" else erase).sigmoid()]
    states = noise(len(_TRIAL_LENGTHS), v.size(2), k.size(3), v.size(3))

    actual = list(kernel(q, k, v, gates, states, Boundaries.of(_TRIAL_LENGTHS, device)))
    by_sequence = zip(*(x.split(_TRIAL_LENGTHS, dim=1) for x in (q, k, v, *gates)), states.split(1), strict=True)
    outputs, new_states = zip(*(delta_rule(*inputs) for inputs in by_sequence), strict=True)
    expected = [torch.cat(outputs, dim=1), torch.cat(new_states)]
    if trains:
        direction = noise(*v.shape)
        for results in (actual, expected):
            results += torch.autograd.grad(results[0], leaves[:5], direction, retain_graph=True)
    errors = [(a.float() - e).norm() / e.norm() for a, e in zip(actual, expected, strict=True)]
    return float(torch.stack(errors).detach().max())
