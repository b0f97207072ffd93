"""Carries out plans on a network and its pool: in micro-batches, and leaving nothing half done after a failure."""

import threading
import warnings
import weakref
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Literal

import torch

from litcache.caches import saved
from litcache.caches.history import SequenceKey, is_users
from litcache.caches.inputs import Inputs
from litcache.caches.pool import Pool
from litcache.caches.table import NO_LOGGING, Logging
from litcache.compression.probes import Wording
from litcache.errors import CacheError, first_line, is_out_of_memory
from litcache.model.fingerprint import base_fingerprint, fingerprint
from litcache.model.network import Network
from litcache.model.step import Output, is_long
from litcache.runtime.changes import Change, ChangeDetector
from litcache.runtime.micro_batches import (
    Appends,
    join_outputs,
    split_into_micro_batches,
    split_off_tokens_without_logits,
)
from litcache.runtime.outputs import Outputs
from litcache.runtime.plan import MAX_TENTATIVE, Append, Plan, Reuse
from litcache.runtime.runner import Runner
from litcache.runtime.self_check import run_self_check
from litcache.runtime.setup import CacheSetup

WeightCheck = Literal["quickly", "thoroughly"] | None  # see `ChangeDetector`

_OBSERVED_AT_ONCE = 256  # tokens; every layer's inputs stay allocated until the pass ends

CLEARED = "These caches have been cleared or set again. Use the model's current Memory."


class Executor:
    """A network's caches at work. Call its methods, and those of its `pool`, inside `access`.

    The network owns its executor, so the executor holds the network weakly, and both are freed as soon as the user
    drops the model.
    """

    def __init__(self, network: Network, setup: CacheSetup, lock: "threading.RLock", wording: Wording) -> None:
        self._network = weakref.ref(network)
        self.setup = setup
        self.lock = lock
        self.wording = wording
        self.ranks = network.ranks
        self.vocab_size = network.config.vocab_size
        self.long_rope_after = network.long_rope_after
        self.generation = 0  # rises whenever the network may have changed
        self._is_closed = False
        self._checkpoint_bytes = setup.checkpoint_bytes(network)
        self._start_pool()
        self._start_runner()

    @property
    def network(self) -> Network:
        network = self._network()
        assert network is not None
        return network

    @contextmanager
    def access(self, check: WeightCheck = "quickly") -> Iterator[None]:
        """Takes the model's lock, checks whether the network has changed, and drops whatever that has made stale."""
        with self.lock, without_autograd():
            if self._is_closed:
                raise CacheError(CLEARED)
            if check and (change := self._detector.change(self.network, thorough=check == "thoroughly")):
                self._drop_stale(change)
            yield

    def close(self) -> None:
        """Frees the sequences and the recordings, although handles on it may remain."""
        with self.lock:
            self._is_closed = True
            self.pool.release()
            self.runner.free_recordings()

    def forget_weights(self) -> None:
        """Drops what steps have derived from the weights, for an edit that the `ChangeDetector` may have missed."""
        self.generation += 1
        self.runner.free_constants()

    def operators(self) -> AbstractContextManager[None]:
        """Makes the backend's operators the current ones, for work beside the steps."""
        return self.runner.operators()

    def run(self, plan: Plan, borrow_logits: bool = False) -> Outputs:
        """Carries out a plan, and returns what each append gave. Borrowed logits last only until the next plan."""
        self._reuse_all(plan)
        joined = self._append(plan.appends, plan.hidden_layers, borrow_logits) if plan.appends else Output(None, None)
        for key in plan.checkpoints:
            self.pool.checkpoint(key)
        return Outputs(plan.appends, joined)

    def outgrowing(self, appends: Appends) -> list[SequenceKey]:
        """The sequences whose storage has no room for their appends."""
        keys = []
        for key, append in appends.items():
            sequence = self.pool.sequences.get(key)
            if sequence is None or len(sequence.tokens) + len(append.tokens) > sequence.storage.capacity:
                keys.append(key)
        return keys

    def allocate(self, plan: Plan) -> None:
        """Carries out only a plan's reuses, and makes room for its appends."""
        self._reuse_all(plan)
        for key, append in plan.appends.items():
            self.pool.reserve(key, len(self.pool.tokens(key)) + len(append.tokens), in_use=plan.appends)

    def observe(
        self,
        key: SequenceKey,
        earlier: Sequence[int],
        tokens: Sequence[int],
        slots: Sequence[int],
        with_input: bool,
        adapter: str | None,
    ) -> Iterator[Mapping[int, Inputs]]:
        """Feeds a sequence the `earlier` tokens and then these, and yields what each pass of these gave the slots.

        If it fails, the caller must free the sequence.
        """
        length = len(self.pool.tokens(key)) + len(earlier) + len(tokens)
        self._prepare({key: Append([*earlier, *tokens], adapter=adapter)})
        sequence = self.pool.reserve(key, length, in_use=())
        sequence.long_rope = is_long(length, self.long_rope_after)
        sequence.adapter = adapter
        self._feed(key, Append(earlier))
        logging = Logging(frozenset(slots), with_input)
        for start in range(0, len(tokens), _OBSERVED_AT_ONCE):
            some = tokens[start : start + _OBSERVED_AT_ONCE]
            span = sequence.begin_step(some, len(sequence))
            yield self.runner.run(self.network, self.pool.layout, [span], (), logging).log
            sequence.end_step(some)

    def truncate(self, key: SequenceKey, length: int) -> None:
        """Goes back to a reachable length. Taking back tentative tokens may replay the others through the kernels."""
        with self.operators():
            self.pool.truncate(key, length)

    def save(self, key: SequenceKey, path: Path, note: bytes = b"") -> None:
        adapter = self.pool.sequences[key].adapter if key in self.pool.sequences else None
        saved.save(self.pool, key, path, self.identity(adapter), self.ranks, note)

    def load(self, key: SequenceKey, path: Path) -> saved.LoadedCache:
        """Reads a saved sequence. If a named adapter computed it, it belongs to the one here with those weights."""
        digest = saved.adapter_digest_in(path)
        adapter = next((name for name, own in self.network.adapter_digests.items() if own == digest), None)
        if digest is not None and adapter is None:
            raise CacheError(f"{path} was saved under a named adapter that is not loaded. Add that to adapters.")
        return saved.load(self.pool, key, path, self.identity(adapter), self.ranks)

    def identity(self, adapter: str | None) -> saved.ModelIdentity:
        """The fingerprint for a saved sequence under this adapter. It reads from every weight: ask rarely."""
        if adapter is None:
            return saved.ModelIdentity(fingerprint(self.network), self.vocab_size)
        with_adapter = base_fingerprint(self.network) + saved.ADAPTER_MARK + self.network.adapter_digests[adapter]
        return saved.ModelIdentity(with_adapter, self.vocab_size, adapter)

    # Following the network

    def _start_pool(self) -> None:
        options = self.setup.options
        try:
            with torch.inference_mode(False):
                layout = self.setup.layout(self.network)
                bounds_all = options.checkpoint_bytes is not None
                self.pool = Pool(layout, options.batch_size, options.fixed, self._checkpoint_bytes, bounds_all)
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            raise CacheError(
                f"{options.batch_size} caches of {self.setup.max_length} tokens do not fit in memory "
                f"({first_line(error)}). Ask for less."
            ) from error

    def _start_runner(self) -> None:
        self.generation += 1
        self.runner = Runner(self.network)
        self._needs_self_check = self.runner.gpu is not None
        self._mixers = self.network.mixers()
        self._detector = ChangeDetector(self.network)  # last, so that a change is noticed again if any of this fails

    def _drop_stale(self, change: Change) -> None:
        """Drops the sequences that a change has made stale, and all recordings."""
        lost = []
        if change == "weights":
            lost = list(filter(is_users, self.pool.sequences))
            self.pool.release()
            self._start_pool()
        elif change == "code":  # users keep theirs, since they may have added a hook on purpose
            for key in [key for key in self.pool.sequences if not is_users(key)]:
                self.pool.free(key)
        if lost:
            warnings.warn(f"The weights have changed, so sequences {lost} are empty again.", stacklevel=5)
        self._start_runner()

    # Steps

    def _reuse_all(self, plan: Plan) -> None:
        if plan.reuses:
            in_use = {*plan.appends, *(reuse.source for reuse in plan.reuses)}
            for reuse in plan.reuses:
                self._reuse(reuse, in_use)

    def _reuse(self, reuse: Reuse, in_use: Collection[SequenceKey]) -> None:
        if reuse.source == reuse.target:
            self.truncate(reuse.target, reuse.length)
        else:
            self.pool.free(reuse.target)  # first, so that the two are never allocated together
            self.pool.fork(reuse.source, reuse.target, reuse.length, in_use)

    def _append(self, appends: Appends, hidden_layers: tuple[int, ...], borrow_logits: bool) -> Output:
        """Checks everything, then runs micro-batches. If one fails, each sequence goes back or is dropped."""
        self._prepare(appends)
        before = {key: len(self.pool.tokens(key)) for key in appends}
        after = {key: before[key] + len(append.tokens) for key, append in appends.items()}
        started: set[SequenceKey] = set()
        try:
            for key, append in appends.items():
                sequence = self.pool.reserve(key, after[key], in_use=appends)
                sequence.long_rope = is_long(after[key], self.long_rope_after)
                sequence.adapter = append.adapter
                if append.tentative:
                    sequence.begin_tentative()
            rest = appends
            if self.network.config.kv_shared_layers and not hidden_layers:  # a pass with no logits skips those blocks
                beginnings, rest = split_off_tokens_without_logits(appends)
                self._run_micro_batches(beginnings, (), started)
            return self._run_micro_batches(rest, hidden_layers, started, borrow_logits)
        except BaseException:
            for key in appends:
                if key in started or before[key] == 0:
                    self.pool.recover(key, before[key], after[key])
            raise

    def _prepare(self, appends: Appends) -> None:
        """Checks the appends, tries the GPU kernels if they are new, and recomputes what LongRoPE makes stale."""
        self.setup.check_network(self.network)
        self.setup.check_strategies(self._mixers)
        for key, append in appends.items():
            self._check_room(key, append)
            self._check_adapter(key, append)
        if self._needs_self_check:
            run_self_check(self.network, self.pool.layout, self.runner)
            self._needs_self_check = False
        if self.long_rope_after is None:
            return
        for key, append in appends.items():
            self._match_long_rope(key, len(self.pool.tokens(key)) + len(append.tokens), in_use=appends)

    def _feed(self, key: SequenceKey, append: Append) -> None:
        """Runs tokens into a reserved sequence, for a caller that wants no output and frees it if this fails."""
        self._run_micro_batches({key: append}, hidden_layers=(), started=set())

    def _run_micro_batches(
        self, appends: Appends, hidden_layers: tuple[int, ...], started: set[SequenceKey], borrow_logits: bool = False
    ) -> Output:
        """Runs the appends. Each key is added to `started` before its sequence changes, in case a pass fails."""

        def longest_span(key: SequenceKey, done: int) -> float:
            return self.pool.layout.longest_span(len(self.pool.sequences[key]) + done)

        micro_batches = split_into_micro_batches(appends, longest_span, self.runner.pass_tokens)
        parts = []
        for micro_batch in micro_batches:
            started.update(micro_batch)
            parts.append(self._run_pass(micro_batch, hidden_layers, borrow_logits and len(micro_batches) == 1))
        return join_outputs(parts)

    def _run_pass(self, appends: Appends, hidden_layers: tuple[int, ...], borrow_logits: bool) -> Output:
        """One micro-batch through the network."""
        spans = []
        any_tentative = False
        only_best = True
        for key, append in appends.items():
            sequence = self.pool.sequences[key]
            spans.append(sequence.begin_step(append.tokens, len(sequence.tokens), append.logit_count))
            any_tentative |= append.tentative
            only_best &= append.only_best or not append.logit_count
        logging = Logging(self.pool.layout.replayed_slots) if any_tentative else NO_LOGGING
        result = self.runner.run(self.network, self.pool.layout, spans, hidden_layers, logging, only_best)
        self.ranks.progress += 1  # the collectives of a replay are not counted one by one

        row = 0
        for key, append in appends.items():
            end = row + len(append.tokens)
            log = {slot: inputs.rows(row, end) for slot, inputs in result.log.items()} if append.tentative else None
            self.pool.sequences[key].end_step(append.tokens, log)
            row = end

        logits, hidden = result.output
        if logits is not None and result.is_borrowed and not borrow_logits:
            return Output(logits.clone(), hidden)
        return result.output

    def _check_room(self, key: SequenceKey, append: Append) -> None:
        length = len(self.pool.tokens(key)) + len(append.tokens)
        if length > self.pool.layout.max_length:
            raise CacheError(
                f"Sequence {key} would have {length} tokens, but max_seq_length is {self.pool.layout.max_length}. "
                "Truncate it, or set the caches with a larger max_seq_length."
            )
        settled = self.pool.sequences[key].settled_length if key in self.pool.sequences else 0
        if append.tentative and length - settled > MAX_TENTATIVE:
            raise CacheError(
                f"Sequence {key} would have {length - settled} tentative tokens, but max_tentative is {MAX_TENTATIVE}. "
                "Settle some first, with truncate or an ordinary step."
            )

    def _check_adapter(self, key: SequenceKey, append: Append) -> None:
        if self.pool.tokens(key) and (own := self.pool.sequences[key].adapter) != append.adapter:
            raise CacheError(
                f"Sequence {key} was made with adapter={own!r}, so it cannot go on with adapter={append.adapter!r}. "
                "Free it first."
            )

    def _match_long_rope(self, key: SequenceKey, length: int, in_use: Collection[SequenceKey]) -> None:
        """LongRoPE turns every position by other angles once a sequence passes a length, so it is computed again."""
        old = self.pool.sequences.get(key)
        if old is None or old.long_rope == is_long(length, self.long_rope_after):
            return
        if old.compression is not None:
            warnings.warn("Past LongRoPE's length, a compressed sequence is computed again, whole.", stacklevel=2)
        self.pool.free(key)
        try:
            sequence = self.pool.reserve(key, length, in_use)
            sequence.long_rope = not old.long_rope
            sequence.adapter = old.adapter
            self._feed(key, Append(old.tokens[: old.settled_length]))
            if old.tentative:
                sequence.begin_tentative()
                self._feed(key, Append(old.tokens[old.settled_length :], tentative=True))
        except BaseException:
            self.pool.free(key)
            raise


@contextmanager
def without_autograd() -> Iterator[None]:
    """Switches off gradients, and also inference mode, whose tensors could not be changed outside it."""
    if not torch.is_grad_enabled() and not torch.is_inference_mode_enabled():  # asking is far cheaper than switching
        yield
        return
    with torch.inference_mode(False), torch.no_grad():
        yield
