"""One pass through the network on the best backend: recorded and replayed where it can be, and otherwise directly."""

from collections import OrderedDict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple

import torch
from torch import nn

from litcache import ops
from litcache.attention import MultiHeadSelfAttention
from litcache.caches.inputs import Inputs
from litcache.caches.layout import Layout
from litcache.caches.span import Span
from litcache.caches.table import NO_LOGGING, Logging, SequenceTable, StepShape, overflowing_slots, shape_of
from litcache.errors import check_choice, check_integer
from litcache.model.fusing import join_weights
from litcache.model.network import Activations, Network
from litcache.model.recordable import global_hook_tables, has_patched_method, needs_python
from litcache.model.step import Output, Step
from litcache.ops import gpu
from litcache.ops.library import best_library
from litcache.ops.lossless import is_lossless
from litcache.ops.low_rank import AdapterChoices
from litcache.ops.native import FLOAT_TYPES, NativeOperators
from litcache.ops.program import Blocks, Immediate, Program
from litcache.runtime.graphs import Graph, GraphMaker, graph_shape
from litcache.runtime.plan import MICRO_BATCH_TOKENS
from litcache.threads import MAX_THREADS, thread_count

_GPU_PASS_TOKENS = 2048
_KEPT_GRAPHS = 128
_KEPT_LOGIT_ROWS = 2048  # in all of them; the rest of their memory is shared

_KEPT_PROGRAMS = 32
_KEPT_TOKENS = 256  # in all of them
_KEPT_UP_TO_TOKENS = 64  # longer steps hide the cost of recording, and their buffers are large


class Recording(NamedTuple):
    """A step's kernel calls, with the table and the choices that they read, and the tensors that they write."""

    program: Program | Graph[Activations]
    table: SequenceTable
    activations: Activations
    choices: AdapterChoices | None


class RecordingKey(NamedTuple):
    """All that decides a step's kernel calls. A recording serves every step with the same key."""

    shape: StepShape
    is_padded: bool  # to a graph's shape; a step that has that shape by chance may not suit the graph
    overflowing_slots: frozenset[int]
    hidden_layers: tuple[int, ...]
    logging: Logging
    names_adapters: bool
    only_best: bool


class PassResult(NamedTuple):
    """What one pass gave, for all of its sequences."""

    output: Output
    log: dict[int, Inputs]  # see `SequenceTable.log`; it lasts until the next pass
    is_borrowed: bool  # whether a later pass may overwrite the logits


class Runner:
    """The backend for a network as it is now, with its recordings. The executor makes a new one after any change.

    Attributes:
        gpu: The Triton operators, if it runs on them.
        graphs: What captures its steps on a GPU, unless Python has a part in them.
        pass_tokens: The most that one pass should be given.
        recordings: By shape of step, least recently used first.
        screens_head: Whether the head is screened when only the best logit is wanted: see ops/screening.py.
        unrecordable: The parts of the network that run as Python between recorded calls.
    """

    def __init__(self, network: Network) -> None:
        check_choice("backend", network.backend, ("auto", "torch"))
        if network.threads is not None:
            check_integer("threads", network.threads, maximum=MAX_THREADS)
        use_kernels = network.backend == "auto"
        self._device = network.weights_device
        self._threads = thread_count(network.threads)
        self.unrecordable = _unrecordable_parts(network)
        self.gpu = gpu.operators_for(self._device, fuses=not self.unrecordable) if use_kernels else None
        self.graphs: GraphMaker | None = None
        if self.gpu is not None and not self.unrecordable:
            join_weights(network)
            if network.ranks.allows_graphs:
                self.graphs = GraphMaker(self._device)
                self.gpu.graph_repeater = self.graphs.repeat
        self.pass_tokens = MICRO_BATCH_TOKENS if self.gpu is None else _GPU_PASS_TOKENS
        library = best_library() if use_kernels and self.gpu is None and _suits_cpu_kernels(network) else None
        self._cpu = None if library is None else Immediate(library, self._threads)
        self.screens_head = self._cpu is not None and is_lossless(network.lm_head)
        self._reference = ops.Operators(constants={})
        self.recordings: OrderedDict[Hashable, Recording] = OrderedDict()
        self._spare: Blocks | None = None  # the memory of the latest program that was too large to keep
        self._adapter_names = tuple(network.adapter_digests)
        self._adapter_numbers = {name: number for number, name in enumerate((None, *self._adapter_names))}

    @property
    def backend(self) -> str:
        if self._cpu is not None:
            return "native"
        return "torch" if self.gpu is None else "cuda"

    @contextmanager
    def operators(self, choices: AdapterChoices | None = None) -> Iterator[None]:
        """Makes its operators the current ones: for work outside a recording, and for the Python inside one."""
        if self._cpu is not None:
            with ops.using(NativeOperators(self._cpu).with_adapters(choices)):
                yield
            return
        operators = self.gpu or self._reference
        with _torch_threads(self._threads), ops.using(operators.with_adapters(choices)), self._on_device():
            yield

    def run(
        self,
        network: Network,
        layout: Layout,
        spans: Sequence[Span],
        hidden_layers: tuple[int, ...] = (),
        logging: Logging = NO_LOGGING,
        only_best: bool = False,
    ) -> PassResult:
        """Computes the spans' tokens into their storage. `only_best` is as in `Append`, for all of them."""
        only_best = only_best and self.screens_head
        shape = shape_of(spans)
        padded = graph_shape(spans, shape, layout, self.gpu) if self.gpu and self.graphs else None
        names_adapters = any(span.adapter is not None for span in spans)
        key = RecordingKey(
            shape=padded or shape,
            is_padded=padded is not None,
            overflowing_slots=overflowing_slots(spans, layout),
            hidden_layers=hidden_layers,
            logging=logging,
            names_adapters=names_adapters,
            only_best=only_best,
        )
        recording = self.recordings.pop(key, None)
        choices = self._adapter_choices(spans, key.shape, layout, recording) if names_adapters else None
        if recording is not None:
            self._replay(network, recording, spans)
            self.recordings[key] = recording
            return _result(recording.activations, recording.table, shape, is_borrowed=True)

        with self.operators(choices), evaluating(network):
            table = SequenceTable(spans, layout, logging, padded)
            step = Step.cached(table, hidden_layers, self.unrecordable, only_best)
            if self._cpu is None:
                return self._run_directly(network, step, shape, key if padded else None)
            program = Program(self._cpu, self._spare if table.size > _KEPT_UP_TO_TOKENS else None)
            with ops.using(NativeOperators(program).with_adapters(choices)):
                recording = Recording(program, table, network.run(step), choices)
            program.run()
        is_kept = self._keep(key, recording)
        return _result(recording.activations, recording.table, shape, is_borrowed=is_kept)

    def free_recordings(self) -> None:
        """Frees every program and graph, with those that take back a draft."""
        self.recordings.clear()
        self._spare = None
        if self.graphs is not None:
            self.graphs.free_repeated()

    def _replay(self, network: Network, recording: Recording, spans: Sequence[Span]) -> None:
        program, table, _, choices = recording
        if isinstance(program, Program) and not program.calls_python:  # as in most steps, which then need no context
            table.refill(spans)
            program.run()
        else:
            with self.operators(choices), evaluating(network):
                table.refill(spans)
                program.run()
        table.spans = []  # or freed sequences would stay allocated

    def free_constants(self) -> None:
        """Frees what `ops.constant` has kept and, if there was any, the recordings that read it."""
        constants = (self._cpu or self.gpu or self._reference).constants
        if constants:
            constants.clear()
            self.free_recordings()

    def _run_directly(self, network: Network, step: Step, shape: StepShape, graph_key: Hashable) -> PassResult:
        """Runs the network's Python. With a key, it then captures the step, for the next of its shape."""
        table = step.table
        assert table is not None
        if self.graphs is None or graph_key is None or graph_key in self.graphs.failed:
            return _result(network.run(step), table, shape, is_borrowed=False)
        with self.graphs.on_own_stream():
            result = _result(network.run(step), table, shape, is_borrowed=False)
            table.log = {}  # the result has the real one
            graph = self.graphs.capture(graph_key, lambda: network.run(step))
        if graph is not None:
            self._keep(graph_key, Recording(graph, table, graph.result, ops.current().adapter_choices))
        return result

    def _adapter_choices(
        self, spans: Sequence[Span], shape: StepShape, layout: Layout, recording: Recording | None
    ) -> AdapterChoices:
        """Each row's adapter, written where the recording reads it, if there is one. Padding takes the default."""
        of_tokens: list[int] = []
        of_logit_rows: list[int] = []
        for span in spans:
            number = self._adapter_numbers[span.adapter]
            of_tokens += [number] * len(span.tokens)
            of_logit_rows += [number] * span.logit_count
        of_tokens += [0] * (shape.tokens - len(of_tokens))
        of_logit_rows += [0] * (shape.logit_rows - len(of_logit_rows))
        choices = None if recording is None else recording.choices
        if choices is None:
            choices = AdapterChoices(self._adapter_names, shape.tokens, shape.logit_rows, layout.device)
        choices.fill(of_tokens, of_logit_rows)
        return choices

    def _keep(self, key: Hashable, recording: Recording) -> bool:
        """Keeps a graph, or a program that is small, in place of the least recently used. Returns whether it did."""
        recording.table.spans = []  # or freed sequences would stay allocated
        if isinstance(recording.program, Program) and recording.table.size > _KEPT_UP_TO_TOKENS:
            self._spare = recording.program.unused
            return False
        self.recordings[key] = recording
        while self._has_too_many():
            self.recordings.popitem(last=False)
        return True

    def _has_too_many(self) -> bool:
        shapes = [recording.table.shape for recording in self.recordings.values()]
        if self._cpu is None:
            return len(shapes) > _KEPT_GRAPHS or sum(shape.logit_rows for shape in shapes) > _KEPT_LOGIT_ROWS
        return len(shapes) > _KEPT_PROGRAMS or sum(shape.tokens for shape in shapes) > _KEPT_TOKENS

    def _on_device(self) -> AbstractContextManager[object]:
        """Triton and CUDA graphs use the current device."""
        return torch.cuda.device(self._device) if self._device.type == "cuda" else nullcontext()


def _suits_cpu_kernels(network: Network) -> bool:
    types = (*FLOAT_TYPES, torch.uint8)
    return all(weight.is_cpu and weight.dtype in types and weight.is_contiguous() for weight in network.parameters())


def _unrecordable_parts(network: Network) -> set[nn.Module]:
    transformer = network.transformer
    parts = {*transformer.children(), *transformer.h, network.lm_head} - {transformer.h}
    has_own_mha = type(network.mha) is not MultiHeadSelfAttention or has_patched_method(network.mha)
    if has_own_mha or any(global_hook_tables()):
        return parts
    return set(filter(needs_python, parts))


def _result(activations: Activations, table: SequenceTable, shape: StepShape, is_borrowed: bool) -> PassResult:
    """Leaves out any padding beyond the step's own `shape`. A cached step has one row."""
    logits, hidden = activations
    output = Output(
        logits=None if logits is None or not shape.logit_rows else logits[0, : shape.logit_rows],
        hidden=torch.stack([x[0, : shape.tokens] for x in hidden], dim=1) if hidden else None,
    )
    log = table.log
    if table.size > shape.tokens:
        log = {slot: inputs.rows(0, shape.tokens) for slot, inputs in log.items()}
    return PassResult(output, log, is_borrowed)


@contextmanager
def _torch_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    try:
        if count != before:
            torch.set_num_threads(count)
        yield
    finally:
        if count != before:
            torch.set_num_threads(before)


@contextmanager
def evaluating(network: nn.Module) -> Iterator[None]:
    """Puts a network that is being trained in eval mode for a while."""
    training = [module for module in network.modules() if module.training] if network.training else []
    try:
        for module in training:
            module.training = False
        yield
    finally:
        for module in training:
            module.training = True
