"""Compressing a sequence: observing what a method needs, asking it, and keeping what it chooses."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from litcache.caches.entries import Entries, Observation
from litcache.caches.history import SequenceKey
from litcache.caches.inputs import Inputs
from litcache.caches.store import Store
from litcache.compression.base import Compressor
from litcache.compression.choice import describe
from litcache.compression.probes import Probe, ProbeContext, in_span, repetitions
from litcache.compression.selection import ACROSS, Keep, checked_keep
from litcache.errors import CacheError, check_choice, check_integer, token_list
from litcache.runtime.executor import Executor

Observations = Mapping[int, Observation]  # by cache slot

_SCRATCH = "scratch"  # the key of the fork that is fed what a method observes


def compressible_slots(executor: Executor, compressor: Compressor) -> list[int]:
    """The slots of full attention. Recurrent state and sliding windows are bounded already, and stay as they are."""
    drivers = executor.pool.layout.drivers
    layers = [driver.layer for driver in drivers]
    slots = [slot for slot, layer in enumerate(layers) if layer.kind == "attention" and not layer.window]
    if not slots:
        raise CacheError("There is nothing to compress: no layer of this model has a cache that grows with the text.")
    if executor.ranks.count > 1:
        raise CacheError("Compressing needs the whole model, and this one is spread over devices. Use one device.")
    if executor.pool.fixed:
        raise CacheError("Compressing cannot free fixed storage. Set the caches without a fixed size.")
    for slot in slots:
        if not drivers[slot].shares_segments:
            raise CacheError(f"Compressing needs the dense cache, not {drivers[slot].name}. Leave kv_cache unset.")
        if layers[slot].values_are_keys and _rewrites(compressor):
            raise CacheError(
                "This method of compression refits the values that stay, as the default does, but with latent "
                "attention the values are the keys. Set compress to one with no refit, such as kvzip."
            )
    return slots


def _rewrites(compressor: Compressor) -> bool:
    """Whether the method may change the values that stay."""
    return compressor.refit or type(compressor).rewrite is not Compressor.rewrite


def compress(executor: Executor, key: SequenceKey, compressor: Compressor, keep: Keep) -> None:
    """Keeps that share of the sequence's entries. If anything fails, the sequence is as it was."""
    keep = checked_keep(keep, len(compressible_slots(executor, compressor)))
    ScoredSequence(executor, key, compressor).compress_into(key, keep)


def tokens_observed(compressor: Compressor, length: int) -> int:
    """How many of a sequence's latest tokens are computed again for a method that has no probes."""
    if compressor.uses_received:
        return length
    if compressor.uses_queries or compressor.uses_attention or compressor.uses_inputs:
        check_integer("observed_tokens", compressor.observed_tokens, error=CacheError)
        return min(length, compressor.observed_tokens)
    return 0


class ScoredSequence:
    """A sequence whose entries a compressor has scored. While it stays as it is, the scores serve any share."""

    def __init__(self, executor: Executor, key: SequenceKey, compressor: Compressor) -> None:
        slots = compressible_slots(executor, compressor)
        check_choice("across", compressor.across, ACROSS, CacheError)
        if key not in executor.pool.sequences:
            raise CacheError("There is nothing to compress: the sequence is empty. Feed it some tokens first.")
        self._executor = executor
        self._key = key
        self._compressor = compressor
        self._slots = slots
        self._name = type(compressor).__name__
        self._sequence = executor.pool.sequences[key]
        self._length = len(self._sequence)
        self._rewrites = _rewrites(compressor)
        self._reference_queries: list[Observations] = []
        self._scores = self._observe_and_score()

    def _observe_and_score(self) -> dict[int, Tensor]:
        probes = list(self._compressor.probes(self._probe_context()))
        if probes:
            return self._score(map(self._observe_probe, probes))
        scores = self._score([self._observe_latest()])
        if self._compressor.refit:  # repeating the text gives the reference queries
            observations = map(self._observe_probe, repetitions(self._probe_context()))
            self._reference_queries = list(map(_only_queries, observations))
        return scores

    def compress_into(self, target: SequenceKey, keep: Keep) -> None:
        """Makes the target, which may be the sequence itself, the sequence with only that share of its entries."""
        kept = self._select(self._scores, keep)
        segments = {}
        for slot in self._slots:
            store = Store(self._sequence.storage.states[slot])
            segments[slot] = store.compressed(self._length, kept[slot], self._rewrite(slot, kept[slot]))
        if target != self._key:
            self._executor.pool.fork(self._key, target, self._length)
        self._executor.pool.replace_with_compressed(target, segments, describe(self._compressor, keep))

    # Asking the method

    def _score(self, observed: Iterable[Observations]) -> dict[int, Tensor]:
        """Each entry's highest score among the observations whose span it is in. Padding gets minus infinity."""
        lowest = torch.finfo(torch.float32).min
        scores: dict[int, Tensor] = {}
        for observations in observed:
            for slot in self._slots:
                entries = self._entries(slot, observations)
                given = self._checked("score", self._compressor.score(entries), entries.positions.shape, entries.held)
                own = given.clamp(min=lowest).masked_fill(~in_span(entries), lowest)
                own = own.masked_fill(~entries.held, -math.inf)
                scores[slot] = torch.maximum(scores[slot], own) if slot in scores else own
            if self._rewrites:
                self._reference_queries.append(_only_queries(observations))
        return scores

    def _select(self, scores: Mapping[int, Tensor], keep: Keep) -> dict[int, Tensor]:
        """For each slot, a mask of the entries that stay. Padding never does."""
        masks = self._compressor.select([layer.clone() for layer in scores.values()], keep)
        expected = [(layer.shape, torch.bool) for layer in scores.values()]
        is_list = isinstance(masks, Sequence) and all(isinstance(mask, Tensor) for mask in masks)
        if not is_list or [(mask.shape, mask.dtype) for mask in masks] != expected:
            raise CacheError(f"{self._name}.select must return a boolean mask for each layer, shaped as its scores.")
        return {slot: mask & (scores[slot] > -math.inf) for slot, mask in zip(scores, masks, strict=True)}

    def _rewrite(self, slot: int, kept: Tensor) -> tuple[Tensor, Tensor] | None:
        """All of a slot's values and biases, with each observation's span as the method rewrote it; or None."""
        rewritten = None
        for observations in self._reference_queries:
            entries = self._entries(slot, observations)
            given = self._compressor.rewrite(entries, kept)
            if given is None:
                continue
            if not isinstance(given, tuple) or len(given) != 2:
                raise CacheError(f"{self._name}.rewrite must return None, or values and biases.")
            used = kept & in_span(entries)
            values = self._checked("rewrite", given[0], entries.values.shape, used, finite=True)
            biases = self._checked("rewrite", given[1], entries.biases.shape, used, finite=True)
            old_values, old_biases = rewritten or (entries.values, entries.biases)
            rewritten = torch.where(used[..., None], values, old_values), torch.where(used, biases, old_biases)
        return rewritten

    def _checked(self, method: str, given: object, shape: torch.Size, used: Tensor, finite: bool = False) -> Tensor:
        """What the compressor's `method` gave, as float32. It must have this shape, and numbers where `used`."""
        if not isinstance(given, Tensor) or given.shape != shape:
            found = list(given.shape) if isinstance(given, Tensor) else type(given).__name__
            raise CacheError(
                f"{self._name}.{method} must return a tensor of {list(shape)}, by KV head and entry, not {found}."
            )
        result = given.to(used.device, torch.float32)
        if result[used].isnan().any() or (finite and result[used].isinf().any()):
            raise CacheError(f"{self._name}.{method} gave values that are not numbers, so nothing was compressed.")
        return result

    def _entries(self, slot: int, observations: Observations) -> Entries:
        return Entries(self._sequence.storage.states[slot], self._length, observations[slot])

    # Observing

    def _probe_context(self) -> ProbeContext:
        longest = self._executor.pool.layout.max_length
        switch = self._executor.long_rope_after
        if switch is not None and self._length <= switch:  # beyond, LongRoPE would turn the probe by other angles
            longest = min(longest, switch)
        wording = self._executor.wording.under(self._sequence.adapter)
        return ProbeContext(
            tuple(self._sequence.tokens), longest - self._length, wording.encode, wording.reply_opening()
        )

    def _observe_latest(self) -> Observations:
        """Computes the latest tokens again, if the method reads anything of theirs."""
        count = tokens_observed(self._compressor, self._length)
        if count == 0:
            return dict.fromkeys(self._slots, Observation(self._length))
        start = self._length - count
        seen = self._feed_a_fork(start, self._sequence.tokens[start:])
        return {slot: Observation(start, inputs.q, inputs.x) for slot, inputs in seen.items()}

    def _observe_probe(self, probe: Probe) -> Observations:
        """Checks a probe, and feeds it after the sequence's last token."""
        if not isinstance(probe, Probe):
            raise CacheError(f"{self._name}.probes must give Probe objects, not {str(probe)[:60]}.")
        if probe.span is not None and not isinstance(probe.span, range):
            raise CacheError(f"A probe's span must be a range of positions, such as range(10), not {probe.span!r}.")
        tokens = token_list(probe.tokens, self._executor.vocab_size, f"A probe of {self._name}")
        if len(tokens) > (room := self._probe_context().room):
            raise CacheError(f"A probe of {self._name} has {len(tokens)} tokens, but there is room for only {room}.")
        seen = self._feed_a_fork(self._length, tokens)
        return {slot: Observation(self._length, x.q, x.x, x.k, probe.span) for slot, x in seen.items()}

    def _feed_a_fork(self, start: int, tokens: Sequence[int]) -> dict[int, Inputs]:
        """What these tokens give each slot when they follow the sequence's first `start`."""
        pool = self._executor.pool
        reached = self._sequence.history().reachable(start)
        parts: defaultdict[int, list[Inputs]] = defaultdict(list)
        tentative = self._sequence.tentative
        try:
            pool.fork(self._key, _SCRATCH, reached)
            earlier = self._sequence.tokens[reached:start]
            with_input = self._compressor.uses_inputs
            adapter = self._sequence.adapter
            for log in self._executor.observe(_SCRATCH, earlier, tokens, self._slots, with_input, adapter):
                for slot, inputs in log.items():
                    parts[slot].append(inputs.map(torch.clone))
        finally:
            pool.free(_SCRATCH)
            self._sequence.tentative = tentative  # which a fork settles
        return {slot: Inputs.joined(parts.pop(slot)) for slot in self._slots}


def _only_queries(observations: Observations) -> Observations:
    """Keeps only what `rewrite` sees of the observed tokens. Every probe's queries wait for that, so in 16 bits."""
    return {
        slot: Observation(x.start, None if x.queries is None else x.queries.half(), span=x.span)
        for slot, x in observations.items()
    }
