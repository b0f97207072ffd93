"""A trial of the GPU kernels against the reference operators, before the first real step."""

import math
import warnings

import torch
from torch import Tensor

from litcache.caches.layout import Layout
from litcache.caches.sequence import SequenceState
from litcache.caches.storage import Storage
from litcache.errors import first_line
from litcache.model.network import Network
from litcache.runtime.runner import Runner

# A prefill; a step of one shape three times, which is run, captured and replayed; and a verification.
_TRIAL_STEPS = (70, 1, 1, 1, 3)


def tried_runner(network: Network, layout: Layout, runner: Runner) -> Runner:
    """The same runner if its GPU kernels pass. Otherwise a warning, and a runner of the reference operators."""
    assert runner.gpu is not None
    reference = Runner(network, use_kernels=False)
    expected = _trial_logits(network, layout, reference)
    failures = runner.gpu.failures = []
    try:
        problem = _disagreement(_trial_logits(network, layout, runner), expected, network.weights_dtype)
    except Exception as error:  # a compiler or a driver can raise anything
        problem = first_line(error)
    finally:
        runner.gpu.failures = None
    problems = network.ranks.collect(failures[0] if failures else problem)
    if not any(problems):
        return runner
    first = next(filter(None, problems))
    warnings.warn(f"The GPU kernels failed their check ({first}), so PyTorch's operators run.", stacklevel=2)
    return reference


def _trial_logits(network: Network, layout: Layout, runner: Runner) -> Tensor:
    """The logits of a made-up sequence, outside the pool."""
    sequence = SequenceState(Storage(layout, sum(_TRIAL_STEPS)))
    rows = []
    for wanted in _TRIAL_STEPS:
        past = len(sequence)
        count = min(wanted, math.ceil((layout.max_length - past) * 0.9))  # leaves room for the later steps
        count = int(min(count, layout.longest_span(past)))
        if count == 0:
            break
        tokens = [(7 * position + 3) % network.config.vocab_size for position in range(past, past + count)]
        logits = runner.run(network, layout, [sequence.begin_step(tokens, past, logit_count=1)]).output.logits
        sequence.end_step(tokens)
        assert logits is not None
        rows.append(logits.to(torch.float32, copy=True))
    return torch.cat(rows)


def _disagreement(actual: Tensor, expected: Tensor, dtype: torch.dtype) -> str | None:
    error = float(((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).max())
    tolerance = 0.02 if dtype.itemsize > 2 else 0.15
    return None if error <= tolerance else f"its logits are off by {error:.1%}"
