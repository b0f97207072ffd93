"""One step of the decode loop: schedule, execute, sample."""

import math
import time
from collections.abc import Mapping, Sequence
from functools import partial

from torch import Tensor

from litcache.caches.history import SequenceKey
from litcache.errors import LitCacheError, is_out_of_memory
from litcache.generate.followers import carry_out, lead, on_every_rank
from litcache.generate.memory_guard import MemoryGuard
from litcache.generate.next_tokens import Turn, choose_on_device, choose_on_host
from litcache.generate.prefixes.keeper import PrefixKeeper
from litcache.generate.prefixes.options import PrefixOptions
from litcache.generate.request import Request
from litcache.generate.request_update import RequestUpdate
from litcache.generate.scheduler import Scheduler
from litcache.generate.scoring import ScoringRequest
from litcache.generate.speculation import Speculation
from litcache.runtime.executor import Executor
from litcache.runtime.free_memory import room_for_caches
from litcache.runtime.plan import MICRO_BATCH_TOKENS, Plan


class Engine:
    """Schedules, runs and samples steps on one executor. Call its methods inside the executor's `access`.

    Of several ranks, only the first schedules and samples. The others carry out its plans.
    """

    def __init__(self, executor: Executor, options: PrefixOptions, speculation: Speculation | None) -> None:
        self.executor = executor
        self._speculation = speculation
        room = on_every_rank(executor, room_for_caches, has_collectives=True)
        self.prefixes = PrefixKeeper(executor, options, room)
        self.scheduler = Scheduler[Request](self.prefixes.cache)
        self._memory = MemoryGuard(executor, self.scheduler, self.prefixes, is_measurable=room < math.inf)

    def submit(self, requests: Sequence[Request]) -> None:
        if self._is_on_every_rank:
            terms = [(request.terms, request.logits_from) for request in requests]
            if any(other != terms for other in self.executor.ranks.collect(terms)):
                raise LitCacheError("The ranks were given different prompts, lengths or stops. Give each the same.")
        self.scheduler.submit(requests)

    def step(self, budget: int = MICRO_BATCH_TOKENS) -> None:
        """One step for the requests that have a reader, in which prompts take up to `budget` tokens on a CPU."""
        if not self._is_on_every_rank:
            self._step_within_memory(budget)
            return
        updates = lead(self.executor, partial(self._step_for_all_ranks, budget))
        if self.executor.ranks.index > 0:
            for request in self.scheduler.requests:
                if request.number in updates:
                    updates[request.number].apply_to(request)
            self.scheduler.retire(self.executor.pool.histories)

    @property
    def _is_on_every_rank(self) -> bool:
        """Whether other ranks make the same calls with requests of their own, rather than only follow this one."""
        ranks = self.executor.ranks
        return ranks.count > 1 and not ranks.is_leading

    def _step_for_all_ranks(self, budget: int) -> dict[int, RequestUpdate]:
        """Takes a step, and returns what it has changed in the requests, by their numbers."""
        lengths = {request: len(request.tokens) for request in self.scheduler.requests if not request.done}
        self._step_within_memory(budget)
        changed = [request for request, length in lengths.items() if len(request.tokens) > length or request.done]
        return {request.number: RequestUpdate.of(request, lengths[request]) for request in changed}

    def _step_within_memory(self, budget: int) -> None:
        """Takes a step. If memory runs out, it makes room instead, and the next call takes the step again."""
        try:
            self._step(budget)
            return
        except Exception as error:
            if not is_out_of_memory(error) or self.executor.ranks.is_out_of_step or not self.scheduler.running():
                raise
        self._memory.relieve()  # only here, where the error no longer keeps the step's tensors alive

    def _step(self, budget: int) -> None:
        start = time.perf_counter()
        self._retire()
        capacity = self._memory.capacity()
        self.prefixes.before_admitting(self.scheduler.next_in_line(capacity))
        plan = self.scheduler.schedule(self.executor.pool.histories, capacity, self._on_this_device(budget))
        self.prefixes.before_running(plan)
        requests = self.scheduler.requests_in(plan)
        lengths = {key: len(request.tokens) for key, request in requests.items()}
        if self._speculation:
            plan = self._speculation.with_drafts(self.executor, plan, requests)

        outputs = carry_out(self.executor, plan, borrow_logits=True)
        if outputs.logits is not None:
            self._sample(outputs.logits, _turns(plan, requests, outputs.logits))

        if self._speculation:
            self._speculation.settle(self.executor, plan, requests, outputs, lengths)
        self.scheduler.complete()
        seconds = time.perf_counter() - start
        backend = self.executor.runner.backend
        for key, request in requests.items():
            request.count_step(seconds, backend, was_replying=lengths[key] > request.prompt_length)
        self._memory.note_plan(plan)
        self._retire()

    def _sample(self, logits: Tensor, turns: list[Turn]) -> None:
        if logits.is_cuda or self.executor.runner.gpu is not None:
            with self.executor.operators():
                choose_on_device(logits, turns)
        else:
            choose_on_host(logits, turns)

    def _on_this_device(self, budget: int) -> int:
        """The budget for this device. A GPU's passes are longer, and so is its budget, less room for the replies."""
        pass_tokens = self.executor.runner.pass_tokens
        if pass_tokens == MICRO_BATCH_TOKENS:
            return budget
        room = pass_tokens - self.executor.pool.batch_size
        return max(budget, min(budget * pass_tokens // MICRO_BATCH_TOKENS, room))

    def _retire(self) -> None:
        if ended := self.scheduler.retire(self.executor.pool.histories):
            self._memory.note_ended(ended)
        self.prefixes.tidy_up()


def _turns(plan: Plan, requests: Mapping[SequenceKey, Request], logits: Tensor) -> list[Turn]:
    """Scores what is to be scored, and returns the requests that get a token. Theirs are their appends' last rows."""
    turns = []
    end = 0  # of the rows so far
    for key, append in plan.appends.items():
        if append.logit_count == 0:
            continue
        request = requests[key]
        end += append.logit_count
        if isinstance(request, ScoringRequest) and not request.score(logits[end - append.logit_count : end]):
            continue
        draft = append.tokens[1:] if append.tentative else ()
        turns.append(Turn(request, end - 1 - len(draft), draft))
    return turns
