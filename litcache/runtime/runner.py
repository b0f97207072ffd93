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
from litcache.caches.table import NO_LOGGING, Logging, SequenceTable, overflowing_slots, shape_of
from litcache.errors import check_choice, check_integer
from litcache.model.network import Activations, Network
from litcache.model.recordable import global_hook_tables, has_patched_method, needs_python
from litcache.model.step import Output, Step
from litcache.ops import gpu
from litcache.ops.library import best_library
from litcache.ops.low_rank import AdapterChoices
from litcache.ops.native import FLOAT_TYPES, NativeOperators
from litcache.ops.program import Immediate, Program
from litcache.ops.reference import GATHERED_EXPERTS
from litcache.runtime.graphs import Graph
from litcache.threads import MAX_THREADS, thread_count

_KEPT_RECORDINGS = 32
_KEPT_TOKENS = 256  # in all of them
_KEPT_UP_TO_TOKENS = 64  # longer steps hide the cost of recording, and their buffers are large


class Recording(NamedTuple):
    """A step's kernel calls, with the table and the choices that they read, and the tensors that they write."""

    program: Program | Graph
    table: SequenceTable
    activations: Activations
    choices: AdapterChoices | None


class PassResult(NamedTuple):
    """What one pass gave, for all of its sequences."""

    output: Output
    log: dict[int, Inputs]  # see `SequenceTable.log`; it lasts until the next pass
    is_borrowed: bool  # whether a later pass may overwrite the logits


class Runner:
    """The backend for a network as it is now, with its recordings. The executor makes a new one after any change.

    Attributes:
        gpu: The Triton operators, if it runs on them.
        recordings: By shape of step, least recently used first.
        unrecordable: The parts of the network that run as Python between recorded calls.
    """

    def __init__(self, network: Network, use_kernels: bool = True) -> None:
        check_choice("backend", network.backend, ("auto", "torch"))
        if network.threads is not None:
            check_integer("threads", network.threads, maximum=MAX_THREADS)
        use_kernels = use_kernels and network.backend == "auto"
        self._device = network.weights_device
        self._threads = thread_count(network.threads)
        self.gpu = gpu.operators_for(self._device) if use_kernels else None
        library = best_library() if use_kernels and self.gpu is None and _suits_cpu_kernels(network) else None
        self._cpu = None if library is None else Immediate(library, self._threads)
        self._reference = ops.Operators(constants={})
        self.recordings: OrderedDict[Hashable, Recording] = OrderedDict()
        self._shapes_run: set[Hashable] = set()
        self.unrecordable = _unrecordable_parts(network)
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
    ) -> PassResult:
        """Computes the spans' tokens into their storage."""
        names_adapters = any(span.adapter is not None for span in spans)
        key = (shape_of(spans), overflowing_slots(spans, layout), hidden_layers, logging, names_adapters)
        recording = self.recordings.pop(key, None)
        choices = self._adapter_choices(spans, layout, recording) if names_adapters else None
        with self.operators(choices), _evaluating(network):
            if recording is not None:
                recording.table.refill(spans)
            else:
                table = SequenceTable(spans, layout, logging)
                step = Step.cached(table, hidden_layers, self.unrecordable)
                recording = self._record(network, layout, step, key)
                if recording is None:
                    return PassResult(_output(network.run(step)), table.log, is_borrowed=False)
            recording.program.run()
        recording.table.spans = []  # or freed sequences would stay allocated
        is_kept = self._keep(key, recording)
        return PassResult(_output(recording.activations), recording.table.log, is_borrowed=is_kept)

    def _adapter_choices(self, spans: Sequence[Span], layout: Layout, recording: Recording | None) -> AdapterChoices:
        """Each row's adapter, written where the recording reads it, if there is one."""
        of_tokens: list[int] = []
        of_logit_rows: list[int] = []
        for span in spans:
            number = self._adapter_numbers[span.adapter]
            of_tokens += [number] * len(span.tokens)
            of_logit_rows += [number] * span.logit_count
        choices = None if recording is None else recording.choices
        if choices is None:
            choices = AdapterChoices(self._adapter_names, len(of_tokens), len(of_logit_rows), layout.device)
        choices.fill(of_tokens, of_logit_rows)
        return choices

    def _record(self, network: Network, layout: Layout, step: Step, key: Hashable) -> Recording | None:
        """Runs the network's Python without computing anything. Returns None if the step has to run directly."""
        assert step.table is not None
        choices = ops.current().adapter_choices
        if self._cpu is not None:
            program = Program(self._cpu)
            with ops.using(NativeOperators(program).with_adapters(choices)):
                return Recording(program, step.table, network.run(step), choices)
        if not self._can_capture(network, layout, step.table):
            return None
        if key not in self._shapes_run:  # its kernels are compiled by a first, direct run
            self._shapes_run.add(key)
            return None
        graphs = (other.program for other in self.recordings.values() if isinstance(other.program, Graph))
        graph = Graph(lambda: network.run(step), sibling=next(graphs, None))
        return Recording(graph, step.table, graph.activations, choices)

    def _can_capture(self, network: Network, layout: Layout, table: SequenceTable) -> bool:
        """A graph cannot hold Python, nor a routing that is read back. Collectives are left out, as untried."""
        if self.gpu is None or layout.device.type != "cuda" or network.ranks.count > 1:
            return False
        if self.unrecordable or table.overflowing_slots:
            return False
        is_quantised = not network.lm_head.weight.is_floating_point()
        expert_choices = table.size * network.config.n_expert_per_token
        if expert_choices > (0 if is_quantised else GATHERED_EXPERTS):
            return False
        return all(driver.uses_kernels(self.gpu, table.size) for driver in layout.drivers)

    def _keep(self, key: Hashable, recording: Recording) -> bool:
        """Keeps the recording if it is small, in place of the least recently used. Returns whether it did."""
        if recording.table.size > _KEPT_UP_TO_TOKENS:
            return False
        self.recordings[key] = recording
        while len(self.recordings) > _KEPT_RECORDINGS or self._recorded_tokens() > _KEPT_TOKENS:
            self.recordings.popitem(last=False)
        return True

    def _recorded_tokens(self) -> int:
        return sum(recording.table.size for recording in self.recordings.values())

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


def _output(activations: Activations) -> Output:
    """A cached step has one row."""
    logits, hidden = activations
    return Output(
        logits=None if logits is None else logits[0],
        hidden=torch.stack([x[0] for x in hidden], dim=1) if hidden else None,
    )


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
def _evaluating(network: nn.Module) -> Iterator[None]:
    """Puts a network that is being trained in eval mode for a while."""
    training = [module for module in network.modules() if module.training] if network.training else []
    try:
        for module in training:
            module.training = False
        yield
    finally:
        for module in training:
            module.training = True
