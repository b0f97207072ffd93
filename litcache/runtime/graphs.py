"""Steps as CUDA graphs: which can be one, the few shapes that they are padded to, and capturing them."""

import bisect
import gc
import threading
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from litcache.caches.layout import Layout
from litcache.caches.span import Span
from litcache.caches.table import StepShape
from litcache.errors import first_line, is_out_of_memory
from litcache.ops.gpu import GPUOperators
from litcache.ops.gpu.recurrent import LONGEST_GRAPH

Captured = TypeVar("Captured")

# Padding is nearly free while a step only streams the weights. Longer ones compute, so their sizes lie closer.
_SIZES = (1, 2, 4, 8, 16, 32, 48, 64, 96, *range(128, 512, 64), *range(512, LONGEST_GRAPH + 1, 128))
_MOST_LOGIT_ROWS = 512  # a graph keeps its logits allocated

_capture_lock = threading.Lock()  # PyTorch allows one capture at a time in a process


class Graph(Generic[Captured]):
    """A captured function. It shares its siblings' memory, so its result lasts only until any of them runs."""

    def __init__(self, function: Callable[[], Captured], sibling: "Graph[Any] | None") -> None:
        self._graph = torch.cuda.CUDAGraph()
        memory = None if sibling is None else sibling.memory()
        with _own_cublas_workspace():
            self._graph.capture_begin(memory, capture_error_mode="thread_local")
            try:
                self.result = function()
            finally:
                self._graph.capture_end()

    def memory(self) -> Any:
        return self._graph.pool()

    def run(self) -> None:
        self._graph.replay()


class GraphMaker:
    """Makes the graphs of one model. It does not hold those of steps, which are freed with their recordings.

    Attributes:
        failed: The keys of the steps whose capture has failed. They run directly from then on.
    """

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)  # its own, since cuBLAS keeps a workspace for each stream
        self._siblings: weakref.WeakSet[Graph[Any]] = weakref.WeakSet()
        self._repeated: dict[Hashable, tuple[Graph[None], Sequence[Tensor]]] = {}  # each with the inputs that it reads
        self.failed: set[Hashable] = set()

    def capture(
        self, key: Hashable, function: Callable[[], Captured], is_alone: bool = False
    ) -> Graph[Captured] | None:
        """Captures a function, which computes nothing. It must just have run directly, in the same `on_own_stream`.

        That has compiled its kernels and set up cuBLAS for this thread, neither of which a capture allows. If it
        `is_alone`, it has memory of its own, so that it can run while a step's logits are still in use.
        """
        try:
            graph = _captured(function, sibling=None if is_alone else next(iter(self._siblings), None))
        except Exception as error:  # a driver can raise anything
            self.failed.add(key)
            self._siblings.clear()  # their memory may still count as being captured into
            warnings.warn(
                f"A CUDA graph failed ({first_line(error)}), so steps of its shape run directly.", stacklevel=2
            )
            return None
        if not is_alone:
            self._siblings.add(graph)
        return graph

    def repeat(self, key: Hashable, function: Callable[..., None], inputs: Sequence[Tensor]) -> None:
        """See `Operators.repeat`."""
        if key in self._repeated:
            graph, own_inputs = self._repeated[key]
            for own, given in zip(own_inputs, inputs, strict=True):
                own.copy_(given)
            graph.run()
            return
        own_inputs = [x.clone() for x in inputs]
        with self.on_own_stream():
            function(*own_inputs)
            if key not in self.failed and (new := self.capture(key, lambda: function(*own_inputs), is_alone=True)):
                self._repeated[key] = (new, own_inputs)

    def free_repeated(self) -> None:
        self._repeated.clear()

    @contextmanager
    def on_own_stream(self) -> Iterator[None]:
        """The work inside comes after all that the caller has started, and before all that it starts later."""
        callers = torch.cuda.current_stream()
        self._stream.wait_stream(callers)
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            callers.wait_stream(self._stream)


def _captured(function: Callable[[], Captured], sibling: Graph[Any] | None) -> Graph[Captured]:
    """Tries again if memory runs out: in a capture, PyTorch's allocator can neither use nor release what it caches."""
    with _capture_lock, _without_garbage_collection():
        try:
            return Graph(function, sibling)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
        torch.cuda.empty_cache()
        return Graph(function, sibling)


def graph_shape(spans: Sequence[Span], shape: StepShape, layout: Layout, operators: GPUOperators) -> StepShape | None:
    """The shape of the graph that would hold this step, or None if Python has a part in it.

    The answer is the same on every rank, as the sizes of their collectives must be.
    """
    if shape.tokens > LONGEST_GRAPH or shape.logit_rows > _MOST_LOGIT_ROWS:
        return None
    if "experts" in operators.switched_off:  # the reference reads back which were chosen
        return None
    if not all(driver.uses_kernels(operators) for driver in layout.drivers):
        return None
    if shape.tokens > shape.sequences:
        limited = [driver for driver in layout.drivers if driver.evicts or driver.ring]
        if any(len(span.tokens) > driver.room(span.past) for driver in limited for span in spans):
            return None
    return _padded(shape)


def _padded(shape: StepShape) -> StepShape:
    """Rounds a shape up, so that few graphs serve all steps.

    Decoding keeps as many sequences as tokens, for which the kernels are tuned. It also keeps whether each token
    needs logits, since the network picks out rows only if some do not.
    """
    has_all_logits = shape.logit_rows == shape.tokens
    if has_all_logits and shape.tokens == shape.sequences:
        return StepShape(*[_round_up(shape.tokens)] * 3)
    sequences = 1 << (shape.sequences - 1).bit_length()
    if has_all_logits:
        tokens = _round_up(shape.tokens)
        return StepShape(tokens, min(sequences, tokens), tokens)
    logit_rows = _round_up(max(shape.logit_rows, min(sequences, _MOST_LOGIT_ROWS))) if shape.logit_rows else 0
    return StepShape(_round_up(max(shape.tokens, logit_rows + 1)), sequences, logit_rows)


def _round_up(size: int) -> int:
    return _SIZES[bisect.bisect_left(_SIZES, size)]


@contextmanager
def _own_cublas_workspace() -> Iterator[None]:
    """Makes a capture allocate cuBLAS's workspace in the graph's memory, as torch.compile's graphs do.

    It would otherwise take the stream's, which PyTorch frees when any one of that stream's graphs is destroyed. The
    others would then write to freed memory: https://github.com/pytorch/pytorch/issues/193402.
    """
    clear_workspaces = torch._C._cuda_clearCublasWorkspaces  # noqa: SLF001  (it has no public name)
    clear_workspaces()
    try:
        yield
    finally:
        clear_workspaces()


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """A collection could destroy some other graph, which would spoil a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
