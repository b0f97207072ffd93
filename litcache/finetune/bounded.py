"""Finetuning through a bounded cache: each token sees only what that cache would hold when it is generated."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from litcache.caches.base import LayerSpec
from litcache.caches.evicting import EvictingKVCache
from litcache.caches.inputs import Inputs
from litcache.caches.layout import Layout
from litcache.caches.naming import without_argument
from litcache.caches.remembered import RememberedCache
from litcache.caches.select import as_option
from litcache.errors import LitCacheError
from litcache.finetune.carried import CarriedSlot, SlotState, carried_slot
from litcache.finetune.examples import Example
from litcache.finetune.objective import NextToken, as_indices, summed_loss, up_to_last_trained
from litcache.finetune.options import CacheArgs
from litcache.finetune.recomputing import Carry, run_chain
from litcache.gpt import GPT
from litcache.model.step import Step, is_long
from litcache.runtime.setup import CacheOptions, CacheSetup

_CHUNK_TOKENS_ON_CPU = 256
_CHUNK_TOKENS_ELSEWHERE = 1024
_LOSS = "loss"  # the sum so far is carried from chunk to chunk too


class TrainingCache:
    """The cache that a run trains through. Making one refuses what gradients cannot flow through.

    Attributes:
        policies: The strategy of each slot that evicts. If there is none, the cache is exact.
    """

    def __init__(self, model: GPT, given: CacheArgs) -> None:
        self._options = CacheOptions(
            max_seq_length=model.config.block_size, kv_cache=given.kv_cache, kv_budget=given.kv_budget
        )
        drivers = [] if given.kv_cache is None else self.layout(model).drivers
        for driver in drivers:
            if not driver.has_kernels:
                raise LitCacheError(
                    f"Finetuning cannot go through kv_cache {driver.name}, which has its own allocate or attend. "
                    "Use window, h2o, snapkv, or an EvictingKVCache that writes only score."
                )
        self.policies = [driver.strategy for driver in drivers if isinstance(driver.strategy, EvictingKVCache)]

    @property
    def budget(self) -> int | None:
        """The smallest budget of any slot, up to which nothing is evicted. It is None for an exact cache."""
        return min((policy.budget for policy in self.policies), default=None)

    def describe(self) -> str:
        """Names each different policy with its options. A resumed run must have the same description."""
        described = []
        for policy in self.policies:
            options = ", ".join(f"{name}={value}" for name, value in sorted(policy.options().items()))
            described.append(f"{type(policy).__name__}({options})")
        return ", ".join(dict.fromkeys(described)) or "exact"

    def to_remember(self) -> RememberedCache | None:
        """The cache that the result runs with by default. An object is remembered by its name and its options."""
        if self.budget is None:
            return None
        choice = self._options.kv_cache
        if not isinstance(choice, str):
            return RememberedCache(as_option(self.policies[0]), self.budget)
        # With a budget in its brackets, no kv_budget could override it.
        return RememberedCache(without_argument("kv_cache", choice, "budget"), self.budget)

    def layout(self, model: GPT) -> Layout:
        """The cache slots of this model, on the device where it now is."""
        return CacheSetup(model, self._options).layout(model)


class NextTokenThroughCache(NextToken):
    """The usual objective under a bounded cache. A long example goes through it in chunks, one in memory at a time.

    The gradients are exact, also from chunk to chunk. Which entries the policy evicts is taken as given.
    """

    def __init__(self, model: GPT, cache: TrainingCache) -> None:
        super().__init__(model)
        self._cache = cache
        self._layout: Layout | None = None  # made once Fabric has moved the model

    def forward(self, examples: Sequence[Example]) -> Tensor:
        short = []
        losses = []
        for example in map(up_to_last_trained, examples):
            if evicts_from(example, self._cache):
                losses.append(self._loss_in_chunks(example))
            else:
                short.append(example)
        if short:
            losses.append(super().forward(short))
        return torch.stack(losses).sum()

    def _loss_in_chunks(self, example: Example) -> Tensor:
        if self._layout is None:
            self._layout = self._cache.layout(self.model)
        chunks = _Chunks(self.model, self._layout, example, self.activation_checkpointing)
        weights = [weight for weight in self.parameters() if weight.requires_grad]
        return run_chain(chunks.advance, range(len(chunks)), chunks.first_carry(), weights)[_LOSS]


def evicts_from(example: Example, cache: TrainingCache) -> bool:
    """Whether the example is longer than the budget. Its last token is predicted, but not fed."""
    return cache.budget is not None and len(example.ids) - 1 > cache.budget


@dataclass(frozen=True, kw_only=True)
class _ChunkStep(Step):
    """A step over one chunk of an example. Its mixers carry on from the states `before`, and fill in those `after`."""

    layout: Layout
    slots: Sequence[CarriedSlot]
    past: int
    before: Sequence[SlotState]
    after: dict[int, SlotState] = field(default_factory=dict)

    def mix(self, inputs: Inputs, layer: LayerSpec) -> Tensor:
        slot = self.layout.slot_of(layer)
        if not self.layout.drivers[slot].reads_mixer_input:
            inputs = inputs._replace(x=None)
        output, state = self.slots[slot].mix(inputs, self.before[slot], self.past)
        self.after.setdefault(slot, state)
        return output

    def take_states(self) -> list[SlotState]:
        """Takes the states after the chunk out of the step.

        Activation checkpointing keeps the step alive, and would keep them with it. Empty states stay in their place,
        so that `mix` stores no new ones when a block is computed again.
        """
        states = [self.after.get(slot, state) for slot, state in enumerate(self.before)]
        self.after.update({slot: {} for slot in self.after})
        return states


class _Chunks:
    """One example, as a chain of chunks for `run_chain`."""

    def __init__(self, model: GPT, layout: Layout, example: Example, recompute_blocks: bool) -> None:
        self._model = model
        self._layout = layout
        self._example = example
        self._recompute_blocks = recompute_blocks
        self._length = len(example.ids) - 1
        self._size = _CHUNK_TOKENS_ON_CPU if layout.device.type == "cpu" else _CHUNK_TOKENS_ELSEWHERE
        self._slots = [carried_slot(driver, self._length, model.mha) for driver in layout.drivers]
        self._empty = [slot.empty() for slot in self._slots]
        self._seeds = torch.randint(2**62, (len(self),), device="cpu").tolist()

    def __len__(self) -> int:
        return len(range(0, self._length, self._size))

    def first_carry(self) -> Carry:
        return _as_carry(torch.zeros((), device=self._layout.device), self._empty)

    def advance(self, number: int, carry: Carry) -> Carry:
        """Runs one chunk from the states in `carry`. Returns those after it, and the loss with its share added."""
        torch.manual_seed(self._seeds[number])  # so that dropout is the same when the chunk is computed again
        start = number * self._size
        stop = min(start + self._size, self._length)
        before = [{name: carry[slot, name] for name in state} for slot, state in enumerate(self._empty)]
        step = self._step(start, stop, before)
        x, _ = self._model.run_blocks(step)
        loss = carry[_LOSS]
        rows = np.flatnonzero(self._example.trained[start + 1 : stop + 1])
        if len(rows):
            hidden = self._model.transformer.ln_f(x[0, as_indices(rows, x.device)])
            labels = as_indices(self._example.ids[start + 1 + rows], x.device)
            loss = loss + summed_loss(self._model.logits_of, self._model.config.vocab_size, hidden, labels)
        return _as_carry(loss, step.take_states())

    def _step(self, start: int, stop: int, before: Sequence[SlotState]) -> _ChunkStep:
        device = self._layout.device
        positions = torch.arange(start, stop, device=device)
        return _ChunkStep(
            tokens=as_indices(self._example.ids[start:stop], device)[None],
            positions=positions,
            long_rope=torch.full_like(positions, is_long(self._length, self._model.long_rope_after)),
            recompute_blocks=self._recompute_blocks,
            layout=self._layout,
            slots=self._slots,
            past=start,
            before=before,
        )


def _as_carry(loss: Tensor, states: Sequence[SlotState]) -> Carry:
    carry: Carry = {_LOSS: loss}
    for slot, state in enumerate(states):
        carry |= {(slot, name): tensor for name, tensor in state.items()}
    return carry
