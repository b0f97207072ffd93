"""A step as a CUDA graph."""

from collections.abc import Callable
from typing import Any

import torch

from litcache.model.network import Activations


class Graph:
    """Captures a step, which must have run once directly to compile its kernels. Nothing is computed before `run`."""

    def __init__(self, forward: Callable[[], Activations], sibling: "Graph | None") -> None:
        """It shares its `sibling`'s memory, so the activations of either last only until one runs again."""
        self._graph = torch.cuda.CUDAGraph()
        memory = None if sibling is None else sibling.memory()
        with torch.cuda.graph(self._graph, memory, capture_error_mode="thread_local"):
            self.activations = forward()

    def memory(self) -> Any:
        return self._graph.pool()

    def run(self) -> None:
        self._graph.replay()
