"""Runs a model's cached steps: recorded and replayed on the CPU kernels, or directly on the reference operators."""

import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from litcache import ops
from litcache.attention import MultiHeadSelfAttention
from litcache.caches.batch import Feed
from litcache.caches.pool import Result
from litcache.caches.storage import Layout
from litcache.errors import CacheError, check_choice, check_integer, first_line
from litcache.kvcache import Batch
from litcache.model.accelerated import Graph, disagreement, trial_logits
from litcache.model.fingerprint import fingerprint
from litcache.model.recordable import needs_python
from litcache.model.watch import Watch
from litcache.ops import gpu
from litcache.ops.library import best_library
from litcache.ops.native import FLOAT_TYPES, NativeOperators
from litcache.ops.program import Immediate, Program
from litcache.ops.reference import GATHERED_EXPERTS, Operators

if TYPE_CHECKING:
    from litcache.gpt import GPT

MAX_THREADS = 1024

_KEPT_RECORDINGS = 32
_KEPT_TOKENS = 256  # in all of them
_KEPT_UP_TO_TOKENS = 64  # longer steps hide the cost of recording, and their buffers are large


class Recording(NamedTuple):
    program: Program | Graph[Any]
    batch: Batch
    logits: Tensor | None
    hidden: list[Tensor]


class Runner:
    def __init__(self, model: "GPT") -> None:
        self._model = model
        self.vocab_size = model.config.vocab_size
        self.long_rope_after = model.long_rope_after
        self.ranks = model.ranks
        self._gpu: gpu.GPUOperators | None
        self._refresh()

    @property
    def backend(self) -> str:
        return "native" if self._immediate else "cuda" if self._gpu else "torch"

    def changes(self, thorough: bool) -> Literal["weights", "code"] | None:
        change = self._watch.changes(thorough)
        if change or self._settings != self._current_settings():
            old, (*_, old_mha, old_scale) = self._watch, self._settings
            self._refresh()
            if old_scale != self._model.mha.scale or not old.same_weights(self._watch):  # a new module has its own
                return "weights"
            return change or ("code" if old_mha is not self._model.mha else None)
        return None

    @contextmanager
    def operators(self) -> Iterator[None]:
        """For work outside a recording, and for the Python inside one."""
        if self._immediate is not None:
            with ops.using(NativeOperators(self._immediate)):
                yield
            return
        threads = torch.get_num_threads()
        try:
            if self._model.threads not in (None, threads):
                torch.set_num_threads(self._threads())
            with ops.using(self._gpu or self._reference), self._on_device():
                yield
        finally:
            if torch.get_num_threads() != threads:
                torch.set_num_threads(threads)

    def run(self, feeds: list[Feed], layout: Layout, log: bool, hidden_layers: tuple[int, ...]) -> Result:
        if [mixer.kv_cache for mixer in self._mixers] != layout.strategies:
            raise CacheError(
                "A block's kv_cache has been replaced since the caches were set. Call set_kv_caches again."
            )

        if self._gpu and not self._tried:
            self._try_gpu(layout)
        key = (Batch.shape_of(feeds), log, hidden_layers)
        if (recording := self._recordings.pop(key, None)) is not None:
            recording.batch.load(feeds)
        else:
            batch = Batch(feeds, layout.layers, layout.logged_layers if log else (), layout.device)
            if (recording := self._record(key, batch, layout, hidden_layers)) is None:
                with self.operators(), _evaluating(self._model):
                    return _result(*self._forward(batch, hidden_layers), batch)
        with self.operators(), _evaluating(self._model):
            recording.program.run()
        recording.batch.feeds = []  # or freed sequences would stay allocated
        if kept := recording.batch.size <= _KEPT_UP_TO_TOKENS:
            self._recordings[key] = recording
            while self._keeps_too_many():
                self._recordings.popitem(last=False)
        return _result(recording.logits, recording.hidden, recording.batch)._replace(reused=kept)

    def _record(self, key: object, batch: Batch, layout: Layout, hidden_layers: tuple[int, ...]) -> Recording | None:
        if self._immediate is not None:
            program = Program(self._immediate)
            with ops.using(NativeOperators(program)):
                return Recording(program, batch, *self._forward(batch, hidden_layers))
        if not self._can_capture(batch, layout):
            return None
        if key not in self._shapes_run:
            self._shapes_run.add(key)
            return None
        with self.operators(), _evaluating(self._model):
            sibling: Any = next((other.program for other in self._recordings.values()), None)
            graph = Graph(lambda: self._forward(batch, hidden_layers), sibling)
        return Recording(graph, batch, *graph.outputs)

    def _can_capture(self, batch: Batch, layout: Layout) -> bool:
        """A graph cannot hold Python, nor a routing that is read back. Collectives are left out, as untried."""
        model = self._model
        if not self._gpu or layout.device.type != "cuda" or self._in_python or self.ranks.count > 1:
            return False
        choices, coded = batch.size * model.config.n_expert_per_token, not model.lm_head.weight.is_floating_point()
        codecs = [codec for layer in layout.layers if layer.kind == "attention" for codec in layer._codecs]
        served = self._gpu.reads_storage(batch.size, codecs) and all(s._has_kernels() for s in layout.strategies)
        return served and choices <= (0 if coded else GATHERED_EXPERTS)

    def _try_gpu(self, layout: Layout) -> None:
        fast, self._tried = self._gpu, True
        assert fast is not None
        try:
            self._gpu = None
            expected = trial_logits(self, layout)
            self._gpu, fast.failures = fast, []
            try:
                problem = disagreement(trial_logits(self, layout), expected, self._model.weights_dtype)
            except Exception as error:  # a compiler or a driver can raise anything
                problem = first_line(error)
            problem = next(filter(None, self.ranks.collect(fast.failures[0] if fast.failures else problem)), None)
        except BaseException:
            self._gpu, self._tried = fast, False
            raise
        finally:
            fast.failures = None
        if problem:
            self._gpu = None
            self._recordings.clear()
            warnings.warn(f"The GPU kernels failed their check ({problem}), so PyTorch's operators run.", stacklevel=2)

    def _on_device(self) -> AbstractContextManager[object]:
        """Triton and CUDA graphs use the current device."""
        return torch.cuda.device(self._device) if self._device.type == "cuda" else nullcontext()

    def fingerprint(self) -> str:
        return fingerprint(self._model)

    def _keeps_too_many(self) -> bool:
        tokens = sum(recording.batch.size for recording in self._recordings.values())
        return len(self._recordings) > _KEPT_RECORDINGS or tokens > _KEPT_TOKENS

    def _threads(self) -> int:
        return self._model.threads or torch.get_num_threads()

    def _current_settings(self) -> tuple[object, ...]:
        return self._model.backend, self._threads(), self._model.mha, self._model.mha.scale

    def _refresh(self) -> None:
        model = self._model
        check_choice("backend", model.backend, ("auto", "torch"))
        if model.threads is not None:
            check_integer("threads", model.threads, maximum=MAX_THREADS)
        self._gpu, self._tried = gpu.operators_for(model.weights_device) if model.backend == "auto" else None, False
        self._shapes_run: set[object] = set()
        self._device = model.weights_device
        plain = all(
            w.is_cpu and w.dtype in (*FLOAT_TYPES, torch.uint8) and w.is_contiguous() for w in model.parameters()
        )
        library = best_library() if model.backend == "auto" and plain and not self._gpu else None
        self._immediate = None if library is None else Immediate(library, self._threads())
        self._reference = Operators(constants={})
        self._recordings: OrderedDict[object, Recording] = OrderedDict()
        self._mixers = model.mixers()
        hooks = nn.modules.module
        everything = (
            type(model.mha) is not MultiHeadSelfAttention
            or hooks._global_forward_hooks
            or hooks._global_forward_pre_hooks
        )
        parts = [*model.transformer.children(), *model.transformer.h, model.lm_head]
        self._in_python = {part for part in parts if everything or needs_python(part)} - {model.transformer.h}
        self._watch, self._settings = Watch(model), self._current_settings()

    def _call(self, module: Callable[..., Tensor], shape: Sequence[int], x: Tensor, *arguments: object) -> Tensor:
        if module in self._in_python:
            return ops.current().call(lambda x: module(x, *arguments), [x], shape)
        return module(x, *arguments)

    def _forward(self, batch: Batch, hidden_layers: tuple[int, ...]) -> tuple[Tensor | None, list[Tensor]]:
        x, hidden = self._model._blocks(
            batch.tokens[None], batch.positions, batch.long_rope, batch, hidden_layers, self._call
        )
        if not len(batch.logit_rows):
            return None, hidden
        if len(batch.logit_rows) < batch.size:
            x = ops.current().lookup(x[0], batch.logit_rows[None])
        return self._model._head(x, self._call)[0], hidden


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    training = [module for module in model.modules() if module.training] if model.training else []
    try:
        for module in training:
            module.training = False
        yield
    finally:
        for module in training:
            module.training = True


def _result(logits: Tensor | None, hidden: list[Tensor], batch: Batch) -> Result:
    return Result(logits, torch.stack([x[0] for x in hidden], dim=1) if hidden else None, batch.inputs)
