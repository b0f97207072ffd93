"""Each GPU kernel against the reference, on a GPU or in Triton's interpreter. Sizes are odd, and inputs are slices."""

import functools
from unittest import mock

import stores
import torch
from tiny import assert_close

from litcache import ops
from litcache.caches.inputs import Inputs
from litcache.caches.layout import Layout
from litcache.caches.policies import H2OKVCache
from litcache.caches.sharded import ShardedKVCache
from litcache.caches.span import Span
from litcache.caches.storage import Storage
from litcache.caches.table import SequenceTable, StepShape
from litcache.kvcache import DenseKVCache, LayerSpec, RecurrentKVCache
from litcache.ops.convolution import split_like
from litcache.ops.delta_rule import RawGates
from litcache.ops.experts import ClampedSwiGLU, Experts, Projection, Routing
from litcache.ops.formats import FORMATS, Floats
from litcache.ops.gpu import GPUOperators
from litcache.ops.packed import PANEL, Packed, Panels, interleave_in_torch
from litcache.ops.recurrence import ConvolutionGates
from litcache.ops.reference import ACTIVATIONS, Normalisation
from litcache.ops.state_space import StateSpaceGates
from litcache.runtime.self_check import Mirror

CASES = {}


def case(**variants):
    """Registers a function once for each variant, whose value is its further arguments."""

    def register(function):
        for name, options in (variants or {"": {}}).items():
            CASES[f"{function.__name__} {name}".strip()] = functools.partial(function, **options)
        return function

    return register


class Bench:
    """Makes inputs on a device, and compares the two kinds of operators on them."""

    def __init__(self, device):
        self.device = torch.empty(0, device=device).device
        self.kernels = GPUOperators()
        if device == "cpu":
            self.kernels.programs = 16  # the interpreter runs one after another

    def noise(self, *shape, dtype=torch.float32):
        """With few bits, so that no code is rounded another way. Its rows are cut from wider ones."""
        return stores.few_bits(*shape[:-1], shape[-1] + 3).to(self.device, dtype)[..., 3:]

    def weight(self, *shape):
        return self.noise(*shape).contiguous()

    def compare(self, name, *arguments, tolerance=1e-5):
        results = [getattr(operators, name)(*arguments) for operators in (self.kernels, ops.REFERENCE)]
        for actual, expected in zip(*(x if isinstance(x, tuple) else [x] for x in results), strict=True):
            assert actual.dtype == expected.dtype
            assert_close(actual, expected, tolerance)

    def compare_slot(self, layer, strategy, make_gates, steps, dtype=torch.float32, tolerance=1e-4):
        """Runs steps of two sequences through one slot. The kernels' steps are padded, as in a graph."""
        layout = Layout([layer], [strategy], 256, self.device)
        storages = {operators: [Storage(layout, 256) for _ in range(2)] for operators in (self.kernels, ops.REFERENCE)}
        for state in (storage.states[0] for storage in storages[self.kernels]):
            for name in {"keys", "values", "key_scales", "value_scales"} & set(state):
                state[name].fill_(torch.nan if state[name].is_floating_point() else 255)
        heads = [(layer.query_heads, layer.key_size), (layer.key_heads, layer.key_size)]
        parts = [torch.empty(shape) for shape in (*heads, (layer.value_heads, layer.value_size))]
        pasts = [0, 0]
        for counts in steps:
            tokens = sum(counts)
            q, k, v = split_like(self.noise(tokens + 1, sum(map(torch.numel, parts)), dtype=dtype), parts)
            inputs = Inputs(q, k, k if layer.values_are_keys else v, make_gates(tokens + 1))
            outputs = []
            for operators, own in storages.items():
                spans = [Span(storage, [0] * n, past) for storage, n, past in zip(own, counts, pasts, strict=True) if n]
                table = SequenceTable(spans, layout)
                if operators is self.kernels and not table.overflowing_slots:
                    table = SequenceTable(spans, layout, shape=StepShape(tokens + 1, len(spans) + 1, 0))
                with ops.using(operators):
                    outputs.append(table.attend(inputs.rows(0, table.size), layer)[:tokens])
            actual, expected = outputs
            sees_entries = expected.isfinite().flatten(1).all(1)  # a peer has none of the very first positions
            assert_close(actual[sees_entries], expected[sees_entries], tolerance)
            pasts = [past + count for past, count in zip(pasts, counts, strict=True)]
        return [own[0].states[0] for own in storages.values()]


@case()
def activations(bench):
    x, times = bench.noise(2, 1030) * 3, bench.noise(2, 1030)
    for function in ACTIVATIONS:
        bench.compare("activate", x, function, times, 1.5)
    bench.compare("activate", x[None].half(), "silu", tolerance=2e-3)
    bench.compare("activate", x[:, :1], "sigmoid", times)
    bench.compare("hadamard", bench.noise(3, 2, 24))


@case()
def gumbel_noise(bench):
    offsets = torch.tensor([[2**63 - 5, 7], [-(3**39), 7]], device=bench.device)[:, :1]
    every_id = torch.arange(1030, device=bench.device).expand(2, -1)
    for ids in (every_id, every_id.flip(1) * 241):
        bench.compare("add_gumbel_noise", bench.noise(2, 1030), offsets, ids)


@case()
def norms(bench):
    x, other = bench.noise(1, 2, 24), bench.noise(1, 2, 24)
    for norm in (Normalisation(bench.weight(12), None, 0.1, offset=1), Normalisation(*bench.weight(2, 24), 0.1, True)):
        bench.compare("norm", x, *norm)
        bench.compare("add_and_norm", x, other, norm)
        bench.compare("gated_norm", x, norm, other.half(), "silu", tolerance=2e-3)


@case()
def rope(bench):
    positions, long = torch.tensor([[0, 100_003], [0, 1]], device=bench.device)
    frequencies = bench.weight(2, 3).abs()
    bench.compare("rotation", positions, long, frequencies, 1.2)
    rotation = ops.REFERENCE.rotation(positions, long, frequencies, 1.2)
    q, k = bench.noise(1, 2, 30), bench.noise(1, 2, 10)
    both = (Normalisation(bench.weight(10), None, 0.1, offset=1), Normalisation(bench.weight(10), None, 0.2))
    bench.compare("rope", q, rotation, 10)
    bench.compare("norm_and_rope", q, k, None, rotation, 10)
    bench.compare("norm_and_rope", q, k, both, rotation, 10)


@case(
    floats={"formats": ("float32", "float16")},
    codes={"formats": ("int8", "int4")},
    capped={"formats": ("int4", "int8"), "capped": True},
)
def ragged_segments(bench, **options):
    stores.check_ragged_store(bench.kernels, [(37, 0), (1, 20)], [(2, 1)], device=bench.device, **options)


def attention_layer(bench, size=12, kv_heads=1, **options):
    sizes = {"key_heads": kv_heads, "value_heads": kv_heads, "key_size": size, "value_size": size}
    return LayerSpec(
        index=0, kind="attention", query_heads=3 * kv_heads, scale=0.3, device=bench.device, **sizes, **options
    )


@case(
    ring={"window": 13, "steps": [(19, 1), (20, 0), (1, 1)]},
    latent={"values_are_keys": True, "size": 20},
    latent_codes={"values_are_keys": True, "size": 80, "formats": ("int8", "int8"), "steps": [(2, 1)]},
    odd_groups={"size": 72, "formats": ("int4", "int4"), "steps": [(2, 1)]},
)
def attention(bench, steps=((7, 1), (1, 1)), **options):
    bench.compare_slot(attention_layer(bench, **options), DenseKVCache(), lambda tokens: None, steps)


@case()
def attention_of_a_prompt_in_16_bits(bench):
    bench.kernels.programs = 1
    layer = attention_layer(bench, kv_heads=2, dtype=torch.float16, sinks=bench.weight(6))
    bench.compare_slot(layer, DenseKVCache(), lambda tokens: None, [(2, 33)], torch.float16, tolerance=3e-3)


@case(first={"index": 0}, last={"index": 2})
def sharded_attention(bench, index):
    layer = attention_layer(bench, sinks=bench.weight(3))
    bench.compare_slot(layer, ShardedKVCache(Mirror(3, index)), lambda tokens: None, [(7, 3), (1, 1)])


@case()
def queries_for_a_policy(bench):
    actual, expected = bench.compare_slot(attention_layer(bench), H2OKVCache(16), lambda tokens: None, [(3, 1), (1, 0)])
    assert_close(actual["queries"], expected["queries"])


def compare_recurrent(bench, rule, make_gates, key_heads=1, key_size=10, value_heads=2, value_size=12):
    sizes = {"key_heads": key_heads, "value_heads": value_heads, "key_size": key_size, "value_size": value_size}
    layer = LayerSpec(
        index=0, kind="recurrent", rule=rule, query_heads=key_heads, conv_size=3, device=bench.device, **sizes
    )
    actual, expected = bench.compare_slot(layer, RecurrentKVCache(), make_gates, [(3, 1), (0, 1)])
    for name in expected:
        assert_close(actual[name], expected[name])


@case(
    gdn={"decay": (2, 1), "erase": (2, 1)},
    kda={"decay": (2, 10), "erase": (2, 1), "is_raw": False},
    gdn2={"decay": (1, 10), "erase": (1, 10), "write": (2, 12)},
)
def delta_rule(bench, decay, erase, write=None, is_raw=True):
    weights = (bench.weight(decay[0]) - 2, bench.weight(decay[0] * decay[1]), 2.0, bench.weight(44, 3))

    def make_gates(tokens):
        raw = RawGates(*(shape and bench.noise(tokens, *shape) for shape in (decay, erase, write)), *weights)
        return raw if is_raw else ops.REFERENCE.activate_gates(raw)

    compare_recurrent(bench, "delta", make_gates)


@case()
def state_space(bench):
    weights = (*bench.weight(3, 2), bench.weight(44, 3), bench.weight(44))
    compare_recurrent(bench, "state_space", lambda tokens: StateSpaceGates(bench.noise(tokens, 2, 1), *weights))


@case()
def wide_strips_of_states(bench):
    with mock.patch("litcache.ops.gpu.recurrent._MANY_STATES", 1):
        delta_rule(bench, decay=(2, 1), erase=(2, 1))
        state_space(bench)


@case()
def gated_convolution(bench):
    gates = ConvolutionGates(bench.weight(130, 3), bench.weight(130))
    sizes = {"key_heads": 130, "value_heads": 130, "key_size": 1, "value_size": 1}
    layer = LayerSpec(
        index=0, kind="recurrent", rule="convolution", query_heads=130, conv_size=3, device=bench.device, **sizes
    )
    bench.compare_slot(layer, RecurrentKVCache(), lambda tokens: gates, [(18, 1), (1, 1)])


@case()
def copies_of_states(bench):
    sizes = {"query_heads": 1, "key_heads": 1, "value_heads": 2, "key_size": 5, "value_size": 3}
    layer = LayerSpec(index=0, kind="recurrent", conv_size=2, device=bench.device, **sizes)
    layout = Layout([layer], [RecurrentKVCache()], 8, bench.device)
    spans = [Span(Storage(layout, 1), [0], 0) for _ in range(2)]
    table, batch = SequenceTable(spans, layout).rows, bench.weight(2, 2, 5, 3)
    bench.kernels.copy_states(batch, table, 0, into_batch=False)
    assert torch.equal(spans[1].storage.states[0]["state"], batch[1])
    assert torch.equal(bench.kernels.copy_states(torch.empty_like(batch), table, 0, into_batch=True), batch)


def random_panels(bench, format, rows, columns, stack=1, order=None):
    """Any bytes are codes, but a format's floats must be finite."""
    shape = (stack * -(-rows // PANEL) * PANEL, format.blocks(columns))
    blocks = torch.randint(256, (*shape, format.block_bytes), dtype=torch.uint8)
    for term in vars(format).values():
        if isinstance(term, Floats):
            numbers = torch.randn(*shape, term.count) / (1 if term is format.codes else 50)
            term.write(blocks, numbers.abs() if term.dtype == torch.float8_e8m0fnu else numbers)
    codes = interleave_in_torch(format, blocks.flatten(1)).unflatten(0, (stack, -1))
    return Panels(format, rows, codes.to(bench.device), order)


@case(**{name: {"format": format} for name, format in FORMATS.items()})
def weights(bench, format):
    columns = format.columns + 7
    weight = Packed((random_panels(bench, format, 19, columns),), columns)
    bench.compare("linear", bench.noise(1, 2, columns), weight, bench.weight(19))
    if format.name in ("Q8_0", "Q6_K"):
        bench.compare("lookup", weight, torch.tensor([[18, 3]], device=bench.device))


@case()
def weights_in_parts(bench):
    order = torch.cat([torch.randperm(40), torch.full((24,), -1)])[torch.randperm(64)].to(bench.device)
    parts = (random_panels(bench, FORMATS["Q8_0"], 5, 40), random_panels(bench, FORMATS["Q4_1"], 35, 64, order=order))
    bench.compare(
        "linear", bench.noise(17, 40, dtype=torch.float16), Packed(parts, 40), bench.weight(40), tolerance=3e-3
    )


@case(
    few_tokens={"tokens": 2, "routing": Routing(2, renormalize=False)},
    many_tokens={"tokens": 18, "count": 3, "routing": Routing(3)},
    in_groups={
        "tokens": 3,
        "routing": Routing(3, eps=0.1, sigmoid=True, scale=2, groups=3, top_groups=2),
        "extras": True,
    },
    codes={"tokens": 1, "routing": Routing(2), "format": FORMATS["Q4_0"], "extras": True},
)
def experts(bench, tokens, routing, count=9, format=None, extras=False):
    def projection(outputs, inputs):
        weight = bench.weight(count * outputs, inputs)
        if format is not None:
            weight = Packed((random_panels(bench, format, outputs, inputs, count),), inputs)
        return Projection(weight, bench.weight(count * outputs) if extras else None)

    if extras:
        routing = routing._replace(selection_bias=bench.weight(count) / 4, expert_scales=bench.weight(count))
    layers = Experts(
        projection(6, 10), projection(6, 10), projection(10, 6), ClampedSwiGLU(2, 1.7) if extras else "silu"
    )
    scores = torch.randn(1, tokens, count).to(bench.device)
    bench.compare("experts", bench.noise(1, tokens, 10), scores, layers, routing)


@case()
def experts_beside_padding(bench):
    """A graph's rows of padding may hold anything, and must not lead a kernel astray."""
    layers = Experts(None, Projection(bench.weight(16, 3)), Projection(bench.weight(12, 4)), "relu2")
    x, scores, routing = bench.noise(2, 3), bench.noise(2, 4), Routing(2, groups=2, top_groups=1)
    x[1] = scores[1] = torch.nan
    assert_close(
        bench.kernels.experts(x, scores, layers, routing)[:1], ops.REFERENCE.experts(x[:1], scores[:1], layers, routing)
    )


def check(name, device):
    torch.manual_seed(0)
    with torch.no_grad():
        CASES[name](Bench(device))
