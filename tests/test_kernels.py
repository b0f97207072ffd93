"""Every build of the kernels that this machine can run, against the reference operators."""

import random
from dataclasses import replace

import pytest
import stores
import torch
from builds import libraries_under_test
from tiny import assert_close

from litcache import ops
from litcache.caches.inputs import Inputs
from litcache.caches.layout import Layout
from litcache.caches.span import Span
from litcache.caches.storage import Storage
from litcache.caches.table import SequenceTable
from litcache.kvcache import DenseKVCache, LayerSpec, RecurrentKVCache
from litcache.ops.codec import FORMATS
from litcache.ops.delta_rule import Gates
from litcache.ops.experts import ClampedSwiGLU, Experts, Projection, Routing, route
from litcache.ops.low_rank import AdapterBank, LowRankUpdate
from litcache.ops.native import FLOAT_TYPES, NativeOperators
from litcache.ops.program import Immediate
from litcache.ops.reference import ACTIVATIONS
from litcache.ops.state_space import StateSpaceGates

LIBRARIES = libraries_under_test()

each_type = pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)


@pytest.fixture(
    params=[(name, threads) for name in LIBRARIES for threads in (1, 3)], ids=lambda p: "{}-threads{}".format(*p)
)
def native(request):
    name, threads = request.param
    return NativeOperators(Immediate(LIBRARIES[name], threads))


def check(native, operator, *arguments, **options):
    actual, expected = (getattr(operators, operator)(*arguments, **options) for operators in (native, ops.REFERENCE))
    assert_close(actual, expected, 1e-5)


def test_the_kernels_are_built():
    assert LIBRARIES


@each_type
def test_linear(native, dtype):
    draw = random.Random(0)
    shapes = [(rows, draw.randint(1, 140), draw.randint(1, 70)) for rows in range(1, 26)]
    for rows, outputs, inputs in [*shapes, (1, 1, 1), (2, 96, 64), (40, 128, 1600), (19, 67, 1601), (3, 50, 1601)]:
        bias = torch.randn(outputs).to(dtype) if rows % 2 else None
        check(native, "linear", torch.randn(rows, inputs), torch.randn(outputs, inputs).to(dtype), bias)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_16_bit_value_widens_exactly(native, dtype):
    table = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).view(256, 256)
    torch.testing.assert_close(native.lookup(table, torch.arange(256)), table.float(), rtol=0, atol=0, equal_nan=True)


@each_type
@pytest.mark.parametrize("size", [1, 7, 16, 45])
def test_rowwise_operators(native, dtype, size):
    x, other = torch.randn(2, 300, 3 * size)
    weight, bias = torch.randn(2, size).to(dtype)
    check(native, "lookup", x.to(dtype), torch.tensor([[299, 0, 5]]))
    check(native, "add", x, other)
    for heads, width in ((3, size), (1, 4 * size), (5, 2 * size)):
        check(native, "hadamard", torch.randn(9, heads, width))
    for tokens in (1, 53):
        heads, matrices = torch.randn(tokens, 6, size), torch.randn(2, size, size)
        check(native, "transform_heads", heads, matrices)
        check(native, "transform_heads", heads, matrices, torch.randn(2, size))
    check(native, "norm", x, weight, None, 1e-5, offset=1.0)
    check(native, "norm", x, weight, bias, 1e-5, centered=True)
    check(native, "rope", x, torch.randn(300, max(2, size // 4 * 2)), 3 * size)
    check(native, "rotation", torch.tensor([0, 7, 99999]), torch.tensor([0, 1, 0]), torch.rand(2, size), 1.2)
    check(native, "log_decay", x * 10, torch.randn(3), other[0])
    check(native, "scale_by_position", x, torch.arange(300), 0.3, 7)
    check(native, "clamped_swiglu", x * 4, other * 4, ClampedSwiGLU(3.0, 1.7))
    assert (
        native.clamped_swiglu(*torch.tensor([[[torch.nan, 1]], [[1, torch.nan]]]), ClampedSwiGLU(3.0, 1.7))
        .isnan()
        .all()
    )
    for function in ACTIVATIONS:
        check(native, "activate", x * 4, function, other, 2.0)
        check(native, "activate", x[:, :1], function, other)
        check(native, "activate", torch.tensor([[-1e4, -100.0, -20, 0, 20, 100]]), function)
        assert native.activate(torch.tensor([[torch.nan]]), function).isnan().all()


@pytest.mark.parametrize(("rows", "size"), [(1, 3), (7, 16), (50, 45)])
def test_adapter_operators(native, rows, size):
    y = torch.randn(rows, 3 * size)
    products = [(start, torch.randn(rows, 5), torch.randn(5, size)) for start in (2 * size, 1)]
    assert_close(native.add_products(y.clone(), products), ops.REFERENCE.add_products(y, products), 1e-5)
    check(native, "affine", y, *torch.randn(2, 3 * size))
    check(native, "affine", y, torch.randn(3 * size))
    check(native, "attention", torch.randn(1, 4, rows, size), *torch.randn(2, 1, 2, 11, size), 0.3, None, False)


@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 5, 7), (8, 64, 96), (150, 37, 71)])
def test_rows_with_their_own_adapters(native, rows, inputs, outputs):
    def update(start, size, rank, is_dora=False):
        affine = torch.randn(2, size) if is_dora else ()
        return LowRankUpdate(start, torch.randn(rank, inputs), torch.randn(rank, size), 0.3 * rank, *affine)

    by_adapter = [[update(0, outputs, 9)], [], [update(1, 2, 4, True), update(4, outputs - 5, 1)]]
    bank = AdapterBank(by_adapter, inputs, outputs)
    choices = torch.randint(3, (rows,))
    for x in (torch.randn(rows, inputs), torch.randint(inputs, (rows,))):
        y = torch.randn(rows, outputs)
        assert_close(
            native.adapt_rows(y.clone(), x, bank, choices), ops.REFERENCE.adapt_rows(y, x, bank, choices), 1e-5
        )


@each_type
@pytest.mark.parametrize(("tokens", "experts", "top_k"), [(1, 9, 3), (20, 9, 3), (7, 3, 3), (90, 5, 2)])
def test_experts(native, dtype, tokens, experts, top_k):
    weights = [torch.randn(shape).to(dtype) for shape in [(experts * 70, 21)] * 2 + [(experts * 21, 70)]]
    gate, up, down = (Projection(weight, torch.randn(len(weight)).to(dtype)) for weight in weights)
    bias, scales = torch.randn(2, experts).to(dtype)
    mlps = [Experts(*map(Projection, weights), "silu"), Experts(None, up, down, "relu2")]
    mlps.append(Experts(gate, up, down, ClampedSwiGLU(2.0, 1.7)))
    routings = [Routing(top_k), Routing(top_k, renormalize=False, expert_scales=scales)]
    routings.append(Routing(top_k, eps=0.1, sigmoid=True, scale=2.5, selection_bias=bias))
    if experts == 9:
        routings.append(Routing(top_k, sigmoid=True, groups=3, top_groups=2, selection_bias=bias))
    for mlp in mlps:
        for routing in routings:
            check(native, "experts", torch.randn(tokens, 21), torch.randn(tokens, experts), mlp, routing)


def test_the_gathered_experts_of_an_accelerator_equal_the_loop():
    shapes = [(5 * 70, 21)] * 2 + [(5 * 21, 70)]
    gate, up, down = (Projection(torch.randn(shape), torch.randn(shape[0])) for shape in shapes)
    x, scores = torch.randn(3, 21), torch.randn(3, 5)
    for mlp in (Experts(gate, up, down, "silu"), Experts(None, up, down, "relu2")):
        gathered = ops.REFERENCE._gathered_experts(x, *route(scores, Routing(2)), 5, mlp)
        assert_close(gathered, ops.REFERENCE.experts(x, scores, mlp, Routing(2)), 1e-5)


def run_cache(operators, strategy, layer, steps, make_inputs):
    """Ragged steps through one layer, whose unused storage is full of NaN."""
    torch.manual_seed(1)
    layout = Layout([layer], [strategy], 1024, torch.device("cpu"))
    storages = [Storage(layout, 600) for _ in steps[0]]
    for storage in storages if layer.kind == "attention" else ():
        for tensor in storage.states[0].values():
            tensor.fill_(torch.nan if tensor.is_floating_point() else 255)
    outputs, pasts = [], [0] * len(storages)
    for counts in steps:
        spans = [Span(s, [0] * n, past) for n, past, s in zip(counts, pasts, storages, strict=True) if n]
        with ops.using(operators):
            outputs.append(SequenceTable(spans, layout).attend(make_inputs(sum(counts)), layer))
        pasts = [past + n for past, n in zip(pasts, counts, strict=True)]
    return torch.cat(outputs)


@pytest.mark.parametrize(
    "formats", [(name, name) for name in FORMATS] + [("int8", "int4"), ("float32", "int8")], ids="-".join
)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "window"),
    [(1, 1, 2, None), (9, 3, 64, None), (14, 2, 22, None), (4, 1, 80, 150), (2, 2, 8, 3)],
)
def test_attention(native, formats, heads, kv_heads, size, window):
    sizes = {"query_heads": heads, "key_heads": kv_heads, "value_heads": kv_heads, "key_size": size, "value_size": size}
    layer = LayerSpec(index=0, kind="attention", scale=0.3, window=window, formats=formats, **sizes)
    steps = [(1, 0), (3, 17)] + [(17, 2)] * 22 + [(1, 1), (1, 0), (5, 0)] + [(150, 40)] * (window is None)

    def inputs(count):
        # Few bits, so that both sides' sums are exact and no code can be rounded the other way.
        return Inputs(torch.randn(count, heads, size), *(torch.randn(2, count, kv_heads, size) * 64).round() / 64)

    assert_close(
        *(run_cache(operators, DenseKVCache(), layer, steps, inputs) for operators in (native, ops.REFERENCE)), 1e-5
    )


@pytest.mark.parametrize("stored", FORMATS)
@pytest.mark.parametrize(("heads", "size"), [(2, 22), (7, 96)])
def test_a_latent_stored_once_equals_one_stored_twice(native, stored, heads, size):
    sizes = {"query_heads": heads, "key_heads": 1, "value_heads": 1, "key_size": size, "value_size": size}
    twice = LayerSpec(index=0, kind="attention", scale=0.3, formats=(stored, stored), **sizes)
    once = replace(twice, values_are_keys=True)
    steps = [(1, 0), (3, 17), (150, 40), (1, 1), (5, 0)]

    def inputs(count):
        latent = (torch.randn(count, 1, size) * 64).round() / 64
        return Inputs(torch.randn(count, heads, size), latent, latent)

    expected = run_cache(ops.REFERENCE, DenseKVCache(), twice, steps, inputs)
    for operators in (native, ops.REFERENCE):
        assert_close(run_cache(operators, DenseKVCache(), once, steps, inputs), expected, 1e-5)


@each_type
@pytest.mark.parametrize("tokens", [1, 5, 30])
def test_the_operators_around_a_latent(native, dtype, tokens):
    x = torch.randn(tokens, 3, 21)
    check(native, "linear_per_head", x, torch.randn(3, 70, 21).to(dtype), torch.randn(3, 70))
    check(native, "linear_per_head", x, torch.randn(3, 5, 21).to(dtype))
    for interleaved in (False, True):
        check(native, "join_rotary", x[..., 15:], x[..., :15], interleaved)


@pytest.mark.parametrize("formats", [("float32", "float32"), ("float16", "bfloat16"), ("int8", "int4")], ids="-".join)
def test_attention_over_segments_with_a_count_for_each_head(native, formats):
    stores.check_ragged_store(native, [(37, 0, 16), (1, 420, 5)], [(1, 0), (20, 3), (1, 1), (0, 1)], formats)


@pytest.mark.parametrize("formats", [("float16", "float16"), ("int8", "int4")], ids="-".join)
def test_attention_with_a_soft_cap_and_sinks(native, formats):
    for operators in (native, ops.REFERENCE):
        stores.check_ragged_store(operators, [(37, 0, 16), (1, 420, 5)], [(1, 0), (20, 3)], formats, capped=True)
    stores.check_ragged_store(native, [(700,)], [(1, 0)], formats, capped=True)  # threads split this one head


def test_soft_cap(native):
    check(native, "soft_cap", torch.tensor([[-1e30, -90, -3, -0.01, 0, 0.5, 29, 400, 1e30] * 3]), 30)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_values_are_rounded_as_pytorch_rounds(native, dtype):
    edges = torch.tensor(
        [0, -0.0, 65504, 65519.9, 65520, 1e9, 2**-14, 2**-24, 2**-25, 3 * 2**-25, 1 + 2**-11, 1 + 2**-8]
    )
    values = torch.cat([edges, -edges, torch.randn(1000) * 10 ** (torch.rand(1000) * 12 - 8)]).view(1, 1, -1)
    sizes = {"query_heads": 1, "key_heads": 1, "value_heads": 1, "key_size": 1024, "value_size": 1024}
    layer = LayerSpec(index=0, kind="attention", dtype=dtype, **sizes)
    output = run_cache(native, DenseKVCache(), layer, [(1,)], lambda _: Inputs(values * 0, values * 0, values))
    assert torch.equal(output, values.to(dtype).float())


@pytest.mark.parametrize("variant", ["gdn", "kda", "gdn2"])
@pytest.mark.parametrize(("key_size", "value_size", "taps"), [(3, 5, 1), (24, 70, 4), (128, 136, 3)])
def test_delta_rule(native, variant, key_size, value_size, taps):
    sizes = {"query_heads": 2, "key_heads": 2, "value_heads": 4, "key_size": key_size, "value_size": value_size}
    layer = LayerSpec(index=0, kind="recurrent", conv_size=taps, **sizes)
    weight = torch.randn(4 * key_size + 4 * value_size, taps).bfloat16()
    shapes = {
        "gdn": [(4, 1)] * 3,
        "kda": [(4, key_size), (4, 1), (4, 1)],
        "gdn2": [(2, key_size), (2, key_size), (4, value_size)],
    }

    def inputs(count):
        decay, erase, write = (torch.rand(count, *shape) for shape in shapes[variant])
        q, k = torch.randn(2, count, 2, key_size)
        return Inputs(q, k, torch.randn(count, 4, value_size), Gates(-decay / 10, erase, write, weight))

    steps = [(1, 2), (2, 0), (70, 1), (1, 1)]
    assert_close(
        *(run_cache(operators, RecurrentKVCache(), layer, steps, inputs) for operators in (native, ops.REFERENCE)), 2e-5
    )


@pytest.mark.parametrize(("key_size", "value_size", "taps"), [(3, 5, 1), (24, 119, 4), (128, 64, 3)])
def test_state_space(native, key_size, value_size, taps):
    sizes = {"query_heads": 2, "key_heads": 2, "value_heads": 4, "key_size": key_size, "value_size": value_size}
    layer = LayerSpec(index=0, kind="recurrent", rule="state_space", conv_size=taps, **sizes)
    channels = 4 * key_size + 4 * value_size
    convolution = torch.randn(channels, taps).bfloat16(), torch.randn(channels).bfloat16()
    dt_bias, A_log, D = torch.randn(3, 4)

    def inputs(count):
        q, k = torch.randn(2, count, 2, key_size)
        gates = StateSpaceGates(10 * torch.randn(count, 4, 1), dt_bias, A_log - 4, D, *convolution)
        return Inputs(q, k, torch.randn(count, 4, value_size), gates)

    steps = [(1, 2), (2, 0), (71, 1), (1, 4)]
    assert_close(
        *(run_cache(operators, RecurrentKVCache(), layer, steps, inputs) for operators in (native, ops.REFERENCE)), 2e-5
    )


def test_operands_are_checked_before_a_pointer_crosses(native):
    x = torch.randn(2, 8)
    for operator, *arguments in [
        ("linear", x, torch.randn(4, 9)),
        ("linear", x, torch.randn(8, 4).T),
        ("linear", x, torch.randn(4, 8), torch.randn(3)),
        ("linear", x, torch.randn(4, 8, device="meta")),
        ("add", x, x[:1]),
        ("norm", x, torch.randn(3), None, 1e-5),
        ("rope", x, torch.randn(1, 4), 8),
        ("activate", x, "silu", x[:, :4]),
    ]:
        with pytest.raises(ValueError, match=r"do not fit|cannot take"):
            getattr(native, operator)(*arguments)
    assert native.lookup(x, torch.tensor([2, -1])).isnan().all()
