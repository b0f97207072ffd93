"""The self-check before a GPU's first step. Each kernel meets its reference on the same inputs, and fails alone."""

import functools
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from litcache import ops
from litcache.caches.dense import DenseKVCache
from litcache.caches.drivers import Driver
from litcache.caches.inputs import Inputs
from litcache.caches.layout import Layout
from litcache.caches.sharded import ShardedKVCache
from litcache.caches.span import Span
from litcache.caches.storage import Storage
from litcache.caches.store import MIN_SEGMENT_TOKENS
from litcache.caches.table import Logging, SequenceTable
from litcache.collectives import PeerGroup
from litcache.model.network import Network
from litcache.model.step import Step
from litcache.ops.checking import problem_with_kernel
from litcache.ops.convolution import split_like
from litcache.ops.gpu import STATELESS_KERNELS, GPUOperators
from litcache.runtime.runner import Runner, evaluating

Problems = dict[str, str]  # by the name of a stateless operator, of a kind of slot, or `_GRAPHS`

_GRAPHS = "graphs"
_STEPS = ((40, 1), (1, 1))  # the tokens of two sequences: a prompt beside a reply, and then two replies
_PASTS = (MIN_SEGMENT_TOKENS + 5, 70)  # what a slot holds of them before; the first becomes a segment
_ROOM = 512  # tokens, for each of those sequences
_NOISE_IDS = 2000  # the candidates on which the sampler's noise is checked

# Relative, for each row. Attention that misses one entry is off by 6% or more, and 16-bit rounding by about 1%.
_TOLERANCE = 0.025
_FLOAT32_TOLERANCE = 0.005


def run_self_check(network: Network, layout: Layout, runner: Runner) -> None:
    """Switches off, with a warning, whatever fails its check on any rank. The runner then uses the reference for it."""
    operators = runner.gpu
    assert operators is not None
    with evaluating(network), runner.operators():
        problems, log = _check_stateless_kernels(network, layout, runner, operators)
        problems |= _check_slots(layout, log, operators)
    for name, problem in _on_any_rank(network, problems).items():
        operators.switch_off(name)
        warnings.warn(
            f"A GPU kernel, {name}, failed its check ({problem}), so PyTorch's operators do its work.", stacklevel=2
        )
    for problem in _on_any_rank(network, _check_graphs(network, layout, runner)).values():
        runner.graphs = operators.graph_repeater = None
        runner.recordings.clear()
        warnings.warn(f"A CUDA graph failed its check ({problem}), so all steps run directly.", stacklevel=2)


def _on_any_rank(network: Network, problems: Problems) -> Problems:
    return {name: problem for ones in network.ranks.collect(problems) for name, problem in ones.items()}


def _problem(compute: Callable[[], Any], expected: Any, tolerance: float) -> str | None:
    """What is wrong, if anything, with a computation that should give this tensor or these tensors."""

    def measure_error() -> float:
        pairs = zip(_as_list(compute()), _as_list(expected), strict=True)
        return float(torch.stack([_largest_error(*pair) for pair in pairs]).max())

    return problem_with_kernel(measure_error, tolerance)


def _as_list(result: Tensor | Sequence[Tensor]) -> Sequence[Tensor]:
    return [result] if isinstance(result, Tensor) else result


def _largest_error(actual: Tensor, expected: Tensor) -> Tensor:
    """The largest error of any row, relative to its size. A row that happens to be small counts as average."""
    sizes = expected.float().norm(dim=-1)
    errors: Tensor = (actual.float() - expected.float()).norm(dim=-1)
    return (errors / torch.maximum(sizes, sizes.mean()).clamp(min=1e-30)).max()


def _tolerance(dtype: torch.dtype) -> float:
    return _FLOAT32_TOLERANCE if dtype.itemsize > 2 else _TOLERANCE


def _made_up_span(network: Network, layout: Layout, count: int, seed: int) -> Span:
    """The first tokens of a sequence outside the pool."""
    count = int(min(count, layout.max_length, layout.longest_span(0)))
    tokens = [(7 * position + 3 + seed) % network.config.vocab_size for position in range(count)]
    return Span(Storage(layout, count), tokens, past=0, logit_count=1)


# The stateless operators


class _Comparing(ops.Operators):
    """Computes with the reference, and gives each kernel the same inputs, once for each shape of them."""

    def __init__(self, kernels: GPUOperators, tolerance: float) -> None:
        super().__init__(constants={})
        self.fuses = kernels.fuses
        self.problems: Problems = {}
        self._kernels = kernels
        self._tolerance = tolerance
        self._seen: set[Hashable] = set()
        for name in STATELESS_KERNELS:
            setattr(self, name, functools.partial(self._compare, name))

    def _compare(self, name: str, *arguments: Any, **options: Any) -> Any:
        if name == "experts":
            arguments = (arguments[0], _without_ties(arguments[1]), *arguments[2:])
        expected = getattr(ops.REFERENCE, name)(*arguments, **options)
        call = (name, _shapes_in(arguments), _shapes_in(tuple(options.items())))
        if call not in self._seen and name not in self.problems:
            self._seen.add(call)
            kernel = functools.partial(getattr(self._kernels, name), *arguments, **options)
            if problem := _problem(kernel, expected, self._tolerance):
                self.problems[name] = problem
        return expected


def _without_ties(scores: Tensor) -> Tensor:
    """A router's scores in the same order, but all different. Between equal ones, either choice would be right."""
    ranks = scores.argsort().argsort()
    return ((ranks - scores.size(-1) // 2) / 128).to(scores.dtype)


def _shapes_in(value: object) -> Hashable:
    """The same arguments, with each tensor replaced by its shape and type."""
    if isinstance(value, Tensor):
        return value.shape, value.dtype
    return tuple(map(_shapes_in, value)) if isinstance(value, tuple) else value


def _check_stateless_kernels(
    network: Network, layout: Layout, runner: Runner, kernels: GPUOperators
) -> tuple[Problems, Mapping[int, Inputs]]:
    """Runs the network on made-up steps. It also returns what the last gave each of this rank's slots."""
    comparing = _Comparing(kernels, _tolerance(network.weights_dtype))
    every_slot = Logging(frozenset(range(len(layout.drivers))))
    with ops.using(comparing):
        for counts in _STEPS:
            spans = [_made_up_span(network, layout, count, seed) for seed, count in enumerate(counts)]
            table = SequenceTable(spans, layout, every_slot)
            network.run(Step.cached(table, (), runner.unrecordable))
    ids = torch.arange(_NOISE_IDS, device=layout.device).expand(2, -1)  # the sampler's one kernel
    offsets = ids[:, -1:] * -(3**30)  # any that fill all 64 bits
    comparing.add_gumbel_noise(torch.zeros_like(ids, dtype=torch.float32), offsets, ids)
    return comparing.problems, table.log


# The cache slots


class Mirror(PeerGroup):
    """Stands in for a rank's peers, as if all held what it does. So a kernel that raises keeps none of them waiting."""

    def __init__(self, count: int, index: int) -> None:
        self.count = count
        self.index = index

    def stacked(self, x: Tensor) -> Tensor:
        return x.expand(self.count, *x.shape)


def _check_slots(layout: Layout, log: Mapping[int, Inputs], kernels: GPUOperators) -> Problems:
    """Checks one slot of each shape on its own."""
    slots = [slot for slot in log if layout.drivers[slot].uses_kernels(kernels)]
    distinct = {replace(layout.drivers[slot].layer, index=0): slot for slot in slots}
    problems: Problems = {}
    for slot in distinct.values():
        driver = layout.drivers[slot]
        has_codes = driver.layer.kind == "attention" and any(codec.bits for codec in driver.layer.codecs)
        tolerance = _TOLERANCE if has_codes else _tolerance(log[slot].q.dtype)  # a code may be rounded the other way
        outputs_on = functools.partial(_slot_outputs, _alone(driver), log[slot])
        if problem := _problem(functools.partial(outputs_on, kernels), outputs_on(ops.Operators()), tolerance):
            problems[driver.kind] = problem
    return problems


def _alone(driver: Driver) -> Layout:
    """A layout of just this slot. A bounded cache's kernels are the dense one's, so it need not evict."""
    strategy = driver.strategy
    if isinstance(strategy, ShardedKVCache):
        strategy = ShardedKVCache(Mirror(strategy.peers.count, strategy.peers.index))
    elif driver.evicts:
        strategy = DenseKVCache()
    return Layout([replace(driver.layer, key_basis=None)], [strategy], _ROOM, driver.layer.device)


def _slot_outputs(layout: Layout, example: Inputs, operators: ops.Operators) -> list[Tensor]:
    """What these operators give for the `_STEPS`, after the reference has filled in the `_PASTS`."""
    layer = layout.drivers[0].layer
    generator = torch.Generator().manual_seed(0)
    storages = [Storage(layout, _ROOM) for _ in _PASTS]
    pasts = [0] * len(_PASTS)

    def step(counts: Sequence[int], operators: ops.Operators) -> Tensor:
        spans = [Span(storage, [0] * count, past) for storage, count, past in zip(storages, counts, pasts, strict=True)]
        pasts[:] = [span.past + len(span.tokens) for span in spans]
        inputs = _random_inputs(example, sum(counts), layer.scale, generator)
        with ops.using(operators):
            return SequenceTable(spans, layout).attend(inputs, layer)

    step(_PASTS, ops.Operators())
    storages[0].share(_PASTS[0], held=_PASTS[0])
    storages[0].reserve(_ROOM)
    unsplit = operators.unsplit() if isinstance(operators, GPUOperators) else operators
    return [step(counts, each) for each in (operators, unsplit) for counts in _STEPS]


def _random_inputs(example: Inputs, tokens: int, scale: float, generator: torch.Generator) -> Inputs:
    """The example's gates, with noise for q, k and v. Attention's scores are small, so that every entry counts."""
    parts = (example.q, example.k, example.v)
    device = example.q.device
    noise = torch.randn(tokens, sum(part[0].numel() for part in parts), generator=generator, device="cpu")
    q, k, v = split_like(noise.to(device, example.q.dtype), parts)
    if example.gates is None:
        q *= 0.5 / (scale * q.size(-1) ** 0.5)
    rows = torch.arange(tokens, device=device) % len(example.q)
    return example.map(lambda tensor: tensor[rows])._replace(q=q, k=k, v=v)


# The graphs


def _check_graphs(network: Network, layout: Layout, runner: Runner) -> Problems:
    """A graph that has been captured on one sequence must give what a direct run does on another."""
    if runner.graphs is None:
        return {}

    def logits(span: Span) -> Tensor:
        rows = runner.run(network, layout, [span]).output.logits
        assert rows is not None
        return rows.clone()

    # All three stay allocated, so that no address recurs.
    captured, replayed, direct = (_made_up_span(network, layout, 1, seed) for seed in (0, 1, 1))
    logits(captured)
    actual = logits(replayed)
    runner.recordings.clear()
    problem = _problem(lambda: actual, logits(direct), _tolerance(network.weights_dtype))
    return {} if problem is None else {_GRAPHS: problem}
