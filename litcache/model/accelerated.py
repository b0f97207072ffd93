"""What the GPU path adds to a `Runner`: steps as CUDA graphs, and a trial against the reference operators."""

from collections.abc import Callable
from typing import Generic, TypeVar

import torch
from torch import Tensor

from litcache.caches.pool import Append, Model, Pool
from litcache.caches.storage import Layout

Value = TypeVar("Value")

# A prefill; a step of one shape three times, which is run, captured and replayed; and a verification.
_TRIAL_STEPS = (70, 1, 1, 1, 3)


class Graph(Generic[Value]):
    """Nothing is computed before `run`. The same step must have been run once directly, to compile its kernels."""

    def __init__(self, forward: Callable[[], Value], sibling: "Graph[Value] | None") -> None:
        """It shares its `sibling`'s memory, so the outputs of either last only until one runs again."""
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(
            self._graph, sibling._graph.pool() if sibling else None, capture_error_mode="thread_local"
        ):
            self.outputs = forward()

    def run(self) -> None:
        self._graph.replay()


def trial_logits(runner: Model, layout: Layout) -> Tensor:
    """Of a made-up sequence, in a pool of its own."""
    pool, rows = Pool(runner, lambda: layout, batch_size=1, fixed=False, checkpoint_bytes=0), []
    for count in _TRIAL_STEPS:
        past = len(pool.tokens(0))
        if count := min(count, -(-(layout.max_length - past) * 9 // 10)):
            append = Append([(7 * position + 3) % runner.vocab_size for position in range(past, past + count)], 1)
            pool.step({0: append})
            assert append.logits is not None
            rows.append(append.logits.float())
    return torch.cat(rows)


def disagreement(actual: Tensor, expected: Tensor, dtype: torch.dtype) -> str | None:
    error = float(((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).max())
    return None if error <= (0.02 if dtype.itemsize > 2 else 0.15) else f"its logits are off by {error:.1%}"
