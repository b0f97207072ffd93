"""Keeps the decode loop within the devices' memory.

A request starts only if its prompt fits in what is free, once warm sequences have made way. Replies may then grow
until an allocation fails all the same. Then what is warm goes first, next the youngest request goes back in line, and
only a request that fails while it runs alone ends with an error.
"""

import math
from collections.abc import Sequence

import torch

from litcache.errors import DeviceMemoryError
from litcache.generate.followers import on_every_rank
from litcache.generate.prefixes.keeper import PrefixKeeper
from litcache.generate.request import Request
from litcache.generate.scheduler import Scheduler
from litcache.runtime.executor import Executor
from litcache.runtime.free_memory import SequenceSizes, room_for_caches
from litcache.runtime.plan import Plan

_REPLY_TOKENS = 256  # are set aside for each reply; its limit may be the whole context, which few come near
_TOKENS_BETWEEN_CHECKS = 2048
_REMEDY = "Shorten the prompt or the reply, or take less memory with kv_dtype, kv_budget or quantize."


class _OutOfMemoryError(DeviceMemoryError, torch.OutOfMemoryError):
    """A request that does not fit in memory. It is PyTorch's error too, for the programs that catch that."""


class MemoryGuard:
    """Says how many requests may run, and makes room when memory runs out. Only the first rank uses it.

    Args:
        is_measurable: Whether the device can tell its free memory. If not, only a failure shows that there is none.
    """

    def __init__(
        self, executor: Executor, scheduler: Scheduler[Request], prefixes: PrefixKeeper, is_measurable: bool
    ) -> None:
        self._executor = executor
        self._scheduler = scheduler
        self._prefixes = prefixes
        self._is_measurable = is_measurable and not executor.pool.fixed
        self._sizes = SequenceSizes(executor.pool.layout)
        self._unchecked_tokens = 0
        self._stalled_with: list[Request] = []  # the running requests, and the next in line, which did not fit
        self._most_running = math.inf  # lowered when memory runs out, and raised by fractions as requests end
        self._has_run_out = False  # since a request last ended

    def capacity(self) -> int:
        """How many sequences the next step may have. Warm ones are evicted, as far as that lets a request in."""
        limit = int(min(self._executor.pool.room_beside_users(), self._most_running))
        if not self._is_measurable:
            return limit
        waiting = self._scheduler.next_in_line(limit)
        is_due = self._unchecked_tokens >= _TOKENS_BETWEEN_CHECKS
        if not waiting and not is_due:
            return limit
        running = list(self._scheduler.running().values())
        if not is_due and self._stalled_with == [*running, waiting[0]]:
            return len(running)
        self._unchecked_tokens = 0
        fitting = self._count_fitting(running, waiting)
        if fitting == len(waiting):
            return limit
        if running and not fitting and all(request.is_replying for request in running):
            self._stalled_with = [*running, waiting[0]]  # asking again is of no use until one of them has ended
        return len(running) + fitting

    def note_plan(self, plan: Plan) -> None:
        """Counts its tokens, after enough of which the free memory is measured again."""
        for append in plan.appends.values():
            self._unchecked_tokens += len(append.tokens)

    def note_ended(self, count: int) -> None:
        """After running out, it lets one more request run for each batch's worth that ends."""
        self._has_run_out = False
        self._most_running += count / self._most_running

    def relieve(self) -> None:
        """Frees memory after a step has run out of it, so that the step can be taken again."""
        running = list(self._scheduler.running().values())
        for request in self._scheduler.requests:
            if not request.has_reader:
                self._prefixes.cache.release(request, self._prefixes.view())
        self._prefixes.free_up(math.inf)
        if running and self._has_run_out:
            youngest = running[-1]
            self._prefixes.discard(youngest)
            if len(running) > 1:
                self._most_running = len(running) - 1
            else:
                length = len(youngest.tokens)
                youngest.error = _OutOfMemoryError(f"Out of memory, for a request of {length} tokens. {_REMEDY}")
        self._has_run_out = True
        on_every_rank(self._executor, _release_cached_memory)

    def _count_fitting(self, running: Sequence[Request], waiting: Sequence[Request]) -> int:
        """How many of the waiting requests can start, first come first served. One that would run alone always can."""
        promised = sum(map(self._still_to_allocate, running))
        room = self._room()
        if room < promised:
            room = self._room_after_evicting(room, promised)
        for count, request in enumerate(waiting):
            promised += self._needed_to_start(request)
            fits_after_evicting = room < promised <= room + self._prefixes.budget.evictable_bytes
            if fits_after_evicting:
                room = self._room_after_evicting(room, promised)
            if promised <= room:
                continue
            is_refused = self._refuse_if_hopeless(request)
            would_run_alone = not running and count == 0
            if is_refused or not would_run_alone:
                return count
            # Waiting could free nothing for it, so it starts with all that can be freed. Its reply may well be short.
            room = self._room_after_evicting(room, promised)
        return len(waiting)

    def _room(self, *, if_emptied: bool = False) -> float:
        return on_every_rank(self._executor, room_for_caches, if_emptied, has_collectives=True)

    def _room_after_evicting(self, room: float, wanted: float) -> float:
        """Evicts for the `wanted` room, and measures again, since a running sequence may share what has gone."""
        return self._room() if self._prefixes.free_up(wanted - room) else room

    def _still_to_allocate(self, request: Request) -> int:
        assert request.key is not None
        sequence = self._executor.pool.sequences.get(request.key)
        held = 0 if sequence is None else self._sizes.nbytes(sequence.storage.capacity)
        return max(0, self._sizes.nbytes(_expected_length(request)) - held)

    def _needed_to_start(self, request: Request) -> int:
        return self._sizes.nbytes(_expected_length(request), shared=self._reusable(request))

    def _refuse_if_hopeless(self, request: Request) -> bool:
        """Ends a request that could not fit even alone, so that those behind it need not wait for all to finish."""
        needed = self._sizes.nbytes(len(request.tokens), shared=self._reusable(request))
        most = self._room(if_emptied=True)
        if needed > most:
            request.error = _OutOfMemoryError(
                f"Out of memory: the caches for a request of {len(request.tokens)} tokens take "
                f"{needed / 2**20:,.0f} MiB, and {most / 2**20:,.0f} MiB are left beside the model. {_REMEDY}"
            )
        return needed > most

    def _reusable(self, request: Request) -> int:
        prefixes = self._prefixes
        return prefixes.cache.match(request.tokens_to_match, prefixes.view(), adapter=request.adapter).reusable


def _release_cached_memory(_: Executor) -> None:
    """Hands PyTorch's spare memory back to the driver, which is where Triton, cuBLAS and NCCL ask for theirs."""
    torch.cuda.empty_cache()


def _expected_length(request: Request) -> int:
    return min(request.max_length, len(request.tokens) + _REPLY_TOKENS)
