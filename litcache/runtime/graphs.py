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
        self, key: Hashable, function: Callable[[], Captured], own_memory: bool = False
    ) -> Graph[Captured] | None:
        """Captures a function's kernels without running them. Returns None, with a warning, if that fails.

        The function must just have run directly, in the same `on_own_stream`. That has compiled its kernels and set up
        cuBLAS for this thread, neither of which a capture allows. With `own_memory` the graph shares none with the
        others, so that it can run while a step's logits are still in use.
        """
        try:
            graph = _captured(function, sibling=None if own_memory else next(iter(self._siblings), None))
        except Exception as error:  # a driver can raise anything
            self.failed.add(key)
            self._siblings.clear()  # their memory may still count as being captured into
            warnings.warn(
                f"A CUDA graph failed ({first_line(error)}), so steps of its shape run directly.", stacklevel=2
            )
            return None
        if not own_memory:
            self._siblings.add(graph)
        return graph

    def repeat(self, key: Hashable, function: Callable[..., None], inputs: Sequence[Tensor]) -> None:
        """Calls the function, or replays its first call under this key on the new inputs: see `Operators.repeat`."""
        if key in self._repeated:
            graph, own_inputs = self._repeated[key]
            for own, given in zip(own_inputs, inputs, strict=True):
                own.copy_(given)
            graph.run()
            return
        own_inputs = [x.clone() for x in inputs]
        with self.on_own_stream():
            function(*own_inputs)
            if key in self.failed:
                return
            if new := self.capture(key, lambda: function(*own_inputs), own_memory=True):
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
    """Captures a graph, and retries if memory runs out: in a capture, PyTorch cannot use or release its cache."""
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

    Padding must not change whether every token needs logits, since the network picks out rows only if some do not.
    """
    tokens = _round_up(shape.tokens)
    sequences = 1 << (shape.sequences - 1).bit_length()  # the next power of two
    if shape.logit_rows == shape.tokens:
        is_decoding = shape.tokens == shape.sequences  # the kernels are tuned for that, so it must stay so
        sequences = tokens if is_decoding else min(sequences, tokens)
        return StepShape(tokens=tokens, sequences=sequences, logit_rows=tokens)

    logit_rows = 0
    if shape.logit_rows:  # one graph serves however many of its sequences want their last token's logits
        one_for_each_sequence = min(sequences, _MOST_LOGIT_ROWS)
        logit_rows = _round_up(max(shape.logit_rows, one_for_each_sequence))
    if tokens <= logit_rows:
        tokens = _round_up(logit_rows + 1)
    return StepShape(tokens=tokens, sequences=sequences, logit_rows=logit_rows)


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
    """Pauses the collector, which could destroy some other graph, and so spoil a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
