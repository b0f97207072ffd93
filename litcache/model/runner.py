"""Runs a model's cached steps: recorded and replayed on the CPU kernels, or directly on the reference operators."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Literal, NamedTuple

import torch
from torch import Tensor, nn

from litcache import ops
from litcache.attention import MultiHeadSelfAttention
from litcache.errors import CacheError, check_choice, check_integer
from litcache.kvcache import Batch
from litcache.kvcache.batch import Feed
from litcache.kvcache.pool import Result
from litcache.kvcache.storage import Layout
from litcache.model.fingerprint import fingerprint
from litcache.model.recordable import needs_python
from litcache.model.watch import Watch
from litcache.ops.library import best_library
from litcache.ops.native import FLOAT_TYPES, NativeOperators
from litcache.ops.program import Immediate, Program
from litcache.ops.reference import Operators

if TYPE_CHECKING:
    from litcache.model.gpt import GPT

MAX_THREADS = 1024

_KEPT_RECORDINGS = 32
_KEPT_TOKENS = 256  # in all of them
_KEPT_UP_TO_TOKENS = 64  # longer steps hide the cost of recording, and their buffers are large


class Recording(NamedTuple):
    program: Program
    batch: Batch
    logits: Tensor | None
    hidden: list[Tensor]


class Runner:
    def __init__(self, model: "GPT") -> None:
        self._model = model
        self.vocab_size = model.config.vocab_size
        self.long_rope_after = model._long_rope_after
        self.ranks = model._ranks
        self._refresh()

    @property
    def backend(self) -> str:
        return "torch" if self._immediate is None else "native"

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
            with ops.using(self._reference):
                yield
        finally:
            if torch.get_num_threads() != threads:
                torch.set_num_threads(threads)

    def run(self, feeds: list[Feed], layout: Layout, log: bool, hidden_layers: tuple[int, ...]) -> Result:
        if [mixer.kv_cache for mixer in self._mixers] != layout.strategies:
            raise CacheError(
                "A block's kv_cache has been replaced since the caches were set. Call set_kv_caches again."
            )

        def new_batch() -> Batch:
            return Batch(feeds, layout.layers, layout.logged_layers if log else (), layout.layers[0].device)

        if self._immediate is None:
            with self.operators(), _evaluating(self._model):
                batch = new_batch()
                logits, hidden = self._forward(batch, hidden_layers)
            return _result(logits, hidden, batch)

        key = (Batch.shape_of(feeds), log, hidden_layers)
        recording = self._recordings.pop(key, None)
        if recording is None:
            program, batch = Program(self._immediate), new_batch()
            with ops.using(NativeOperators(program)):
                recording = Recording(program, batch, *self._forward(batch, hidden_layers))
        else:
            recording.batch.load(feeds)
        with self.operators(), _evaluating(self._model):
            recording.program.run()
        recording.batch.feeds = []  # or freed sequences would stay allocated
        logits = recording.logits
        if recording.batch.size <= _KEPT_UP_TO_TOKENS:
            self._recordings[key] = recording
            while self._keeps_too_many():
                self._recordings.popitem(last=False)
            logits = None if logits is None else torch.from_numpy(logits.numpy().copy())
        return _result(logits, recording.hidden, recording.batch)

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
        plain = all(
            w.is_cpu and w.dtype in (*FLOAT_TYPES, torch.uint8) and w.is_contiguous() for w in model.parameters()
        )
        library = best_library() if model.backend == "auto" and plain else None
        self._immediate = None if library is None else Immediate(library, self._threads())
        self._reference = Operators(constants={})
        self._recordings: OrderedDict[object, Recording] = OrderedDict()
        self._mixers = model._mixers()
        hooks = nn.modules.module
        everything = (
            type(model.mha) is not MultiHeadSelfAttention
            or hooks._global_forward_hooks
            or hooks._global_forward_pre_hooks
        )
        parts = [*model.transformer.children(), *model.transformer.h, model.lm_head]
        self._in_python = {part for part in parts if everything or needs_python(part)}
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
