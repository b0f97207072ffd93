"""The scheduler and the prefix cache, with no model: a pool of token lists carries out their plans."""

import json
import random
import subprocess
import sys
from dataclasses import asdict

import pytest

from litcache.caches.history import History
from litcache.generate.prefixes.cache import PrefixCache
from litcache.generate.scheduled_request import ScheduledRequest
from litcache.generate.scheduler import Scheduler


class Simulation:
    """A dense pool goes back to any length. A recurrent one goes back only to its checkpoints."""

    def __init__(self, recurrent=False, capacity=4, budget=48, reuse=True, fixed=False):
        self.scheduler = Scheduler(PrefixCache(reuse, 0 if recurrent else float("inf"), fixed))
        self.fixed = fixed
        self.recurrent, self.capacity, self.budget = recurrent, capacity, budget
        self.tokens, self.checkpoints, self.adapters = {}, {}, {}
        self.computed = 0

    def submit(self, prompt, new_tokens=3, adapter=None):
        length = len(prompt) + new_tokens
        request = ScheduledRequest(tokens=list(prompt), max_length=length, has_reader=True, adapter=adapter)
        self.scheduler.submit([request])
        return request

    def history(self, key):
        tokens = self.tokens[key]
        return History(
            tokens, len(tokens) if self.recurrent else 0, tuple(self.checkpoints[key]), None, self.adapters[key]
        )

    def plan(self):
        histories = {key: self.history(key) for key in self.tokens}
        self.scheduler.retire(histories)
        return self.scheduler.schedule(histories, self.capacity, self.budget)

    def step(self, interrupt_after=None):
        """Returns the requests that advanced. It may be interrupted after the plan, the reuses or the appends."""
        plan = self.plan()
        requests = self.scheduler.requests_in(plan)
        if interrupt_after == "plan":
            return []
        for reuse in plan.reuses:
            self.reuse(reuse)
        if interrupt_after == "reuses":
            return []
        for key, append in plan.appends.items():
            if key not in self.tokens:
                self.adapters[key] = append.adapter
            assert self.adapters[key] == append.adapter == requests[key].adapter
            self.tokens[key] = [*self.tokens.get(key, []), *append.tokens]
            self.checkpoints.setdefault(key, set())
            self.computed += len(append.tokens)
            assert self.tokens[key] == requests[key].tokens[: len(self.tokens[key])]
            assert append.logit_count == (self.tokens[key] == requests[key].tokens)
        for key in plan.checkpoints:
            self.checkpoints[key].add(len(self.tokens[key]))
        assert len(self.tokens if self.fixed else plan.appends) <= self.capacity
        assert sum(len(x.tokens) for x in plan.appends.values()) <= self.budget + self.capacity
        if interrupt_after == "appends":
            return []
        for key, append in plan.appends.items():
            requests[key].tokens += [sum(requests[key].tokens) % 7] * append.logit_count
        self.scheduler.complete()
        return list(requests.values())

    def reuse(self, reuse):
        if reuse.length == 0:
            self.tokens.pop(reuse.target, None)
            return
        assert self.history(reuse.source).reachable(reuse.length) == reuse.length
        self.adapters[reuse.target] = self.adapters[reuse.source]
        self.tokens[reuse.target] = self.tokens[reuse.source][: reuse.length]
        self.checkpoints[reuse.target] = {n for n in self.checkpoints[reuse.source] if n <= reuse.length}

    def unfinished(self):
        return [request for request in self.scheduler.requests if not request.done]

    def finish(self, limit=10_000):
        for _ in range(limit):
            if not self.unfinished():
                return
            self.step()
        raise AssertionError("The requests never finish.")


def random_simulation(draw):
    capacity, budget = draw.choice([1, 2, 4, 8]), draw.choice([1, 7, 48, 512])
    return Simulation(draw.random() < 0.5, capacity, budget, reuse=draw.random() < 0.8, fixed=draw.random() < 0.5)


def random_prompt(draw):
    """Many share a beginning, or are the same."""
    beginning = [draw.randrange(3)] * draw.choice([0, 5, 40, 200])
    return beginning + [draw.randrange(2) for _ in range(draw.choice([1, 1, 2, 30, 150]))]


def most_steps_alone(request, budget):
    """With no more than the oldest prompt's share of each step, and a stop at every checkpoint."""
    reading = request.prompt_length // max(1, budget // 4) + len(request.checkpoint_at) + 1
    return reading + request.max_length - request.prompt_length


@pytest.mark.parametrize("seed", range(60))
def test_under_any_arrivals_every_request_advances_within_a_bound(seed):
    """The bound is the work of the requests that came before it, whatever comes later."""
    draw = random.Random(seed)
    simulation, rate = random_simulation(draw), draw.choice([0.05, 0.3, 1])
    ahead_of, last_advance, longest_wait = {}, {}, {}
    for now in range(250):
        while draw.random() < rate and len(simulation.unfinished()) < 20:
            ahead = simulation.unfinished()
            request = simulation.submit(random_prompt(draw), draw.choice([1, 2, 9]))
            ahead_of[request], last_advance[request] = ahead, now
        unfinished = simulation.unfinished()
        replying = [request for request in unfinished if request.is_replying]
        advanced = simulation.step()
        assert set(replying) <= set(advanced) and set(unfinished[:1]) <= set(advanced)
        for request in unfinished:
            longest_wait[request] = max(longest_wait.get(request, 0), now - last_advance[request])
            if request in advanced:
                last_advance[request] = now + 1
    assert longest_wait
    for request, wait in longest_wait.items():
        assert wait <= sum(most_steps_alone(other, simulation.budget) for other in ahead_of[request])


def test_a_long_prompt_is_not_starved_by_shorter_ones():
    simulation, draw = Simulation(capacity=8, budget=256), random.Random(0)
    long = simulation.submit([9] * 4000)
    for _ in range(4000 // 64 + 5):
        while len(simulation.unfinished()) < 4:
            simulation.submit([draw.randrange(100) for _ in range(400)], 1)
        simulation.step()
    assert long.done


def test_a_short_prompt_overtakes_a_long_one():
    simulation = Simulation()
    long, short = simulation.submit([1] * 900), simulation.submit([2] * 20)
    simulation.step()
    assert short.is_replying and not long.is_replying


@pytest.mark.parametrize("seed", range(40))
def test_interruptions_resets_and_idle_readers_change_no_reply(seed):
    draw = random.Random(seed)
    simulation, requests = random_simulation(draw), []
    for _ in range(120):
        if draw.random() < 0.2:
            requests.append(simulation.submit(random_prompt(draw), 6, draw.choice([None, None, "sql"])))
        if draw.random() < 0.03:
            simulation.tokens.clear()
        for request in requests:
            request.has_reader = draw.random() < 0.8
        simulation.step(draw.choice([None, None, None, "plan", "reuses", "appends"]))
    for request in requests:
        request.has_reader = True
    simulation.finish()
    for request in requests:
        expected = request.tokens[: request.prompt_length]
        for _ in range(6):
            expected.append(sum(expected) % 7)
        assert request.tokens == expected


@pytest.mark.parametrize("recurrent", [False, True])
def test_a_shared_beginning_is_computed_once(recurrent):
    simulation = Simulation(recurrent)
    requests = [simulation.submit([5] * 100 + [ending] * 10, 1) for ending in range(4)]
    simulation.finish()
    assert [request.cached_tokens for request in requests] == [0, 100, 100, 100]
    assert simulation.computed == 100 + 4 * 10


@pytest.mark.parametrize("recurrent", [False, True])
def test_a_beginning_is_shared_only_under_one_adapter(recurrent):
    simulation = Simulation(recurrent, budget=512)
    adapters = [None, "sql", "sql", None]
    requests = [simulation.submit([5] * 100 + [n] * 10, 1, adapter) for n, adapter in enumerate(adapters)]
    assert simulation.step() == requests[:2]
    simulation.finish()
    assert [request.cached_tokens for request in requests] == [0, 0, 100, 100]


def test_a_plan_is_plain_data():
    simulation = Simulation(recurrent=True)
    simulation.submit([1, 2, 3])
    assert json.loads(json.dumps(asdict(simulation.plan()))) == {
        "reuses": [{"source": "prefix 0", "target": "prefix 0", "length": 0}],
        "appends": {
            "prefix 0": {"tokens": [1, 2], "logit_count": 0, "tentative": False, "adapter": None, "only_best": False}
        },
        "checkpoints": ["prefix 0"],
        "hidden_layers": [],
    }
    program = "import sys, litcache.generate.scheduler; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
