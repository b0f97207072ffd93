"""The kernels for quantised weights, in every format and build, against products with the decoded weights."""

import random

import pytest
import torch
import torch.nn.functional as F
from test_formats import random_rows
from test_kernels import native  # noqa: F401
from tiny import assert_close

from litcache import ops
from litcache.ops import packed, rounding
from litcache.ops.experts import Experts, Projection, Routing
from litcache.ops.formats import FORMATS, Floats
from litcache.ops.native import FLOAT_TYPES

# ruff: noqa: F811

each_format = pytest.mark.parametrize("format", FORMATS.values(), ids=str)


@pytest.fixture(autouse=True)
def packing_with_the_same_build(native, monkeypatch):
    for module in (packed, rounding):
        monkeypatch.setattr(module, "cpu_kernels", lambda: native.target)


def panels_of(format, row_bytes, stack=1, order=None):
    matrices = row_bytes.unflatten(0, (stack, -1))
    rows = matrices.size(1)
    codes = torch.empty(stack, -(-rows // 16), 16 * row_bytes.size(1), dtype=torch.uint8)
    for matrix, out in zip(matrices, codes, strict=True):
        packed.interleave(format, matrix, out)
    return packed.Panels(format, rows, codes, order)


def random_weight(format, rows, columns, stack=1):
    """A quantised weight, and its values."""
    row_bytes = random_rows(format, stack * rows, columns)
    return packed.Packed((panels_of(format, row_bytes, stack),), columns), format.decode(row_bytes)[:, :columns]


def largest_activation(format):
    return 32767 if isinstance(format.codes, Floats) or format.codes.signed else 127


def exact_inputs(format, rows, columns):
    """Activations that rounding leaves as they are."""
    top = largest_activation(format)
    x = torch.randint(-top, top, (rows, columns)).float()
    x[:, ::32] = top
    return x


@each_format
def test_products(native, format):
    draw = random.Random(0)
    shapes = [(rows, draw.randint(1, 140), draw.randint(1, 600)) for rows in range(1, 12)]
    for rows, outputs, inputs in [*shapes, (515, 70, 290)]:
        weight, values = random_weight(format, outputs, inputs)
        x = exact_inputs(format, rows, inputs)
        bias = torch.randn(outputs) if rows % 2 else None
        assert_close(native.linear(x, weight, bias), F.linear(x, values, bias), 1e-5)

    x = torch.randn(9, inputs)
    assert torch.equal(native.linear(x, weight)[:1], native.linear(x[:1], weight))
    x[1, 77] = torch.nan
    assert native.linear(x, weight).isnan().all(1).tolist() == [row == 1 for row in range(9)]


@each_format
def test_the_largest_sums_do_not_overflow(native, format):
    if isinstance(format.codes, Floats):
        pytest.skip("floats have no integer sums")
    blocks = random_rows(format, 16, 256).unflatten(1, (-1, format.block_bytes))
    for run in format.codes.runs:
        blocks[..., run.offset : run.offset + format.columns * run.width // 8] = 0x80 if format.codes.signed else 0xFF
    if format.name == "MXFP4":
        blocks[..., 1:] = 0x77
    weight = packed.Packed((panels_of(format, blocks.flatten(1)),), 256)
    for x in (torch.full((1, 256), 3.0), torch.full((7, 256), -3.0)):
        assert_close(native.linear(x, weight), F.linear(x, format.decode(blocks.flatten(1))), 1e-4)


@each_format
def test_panels_keep_every_value(native, format):
    row_bytes = random_rows(format, 48, 300)
    panels = panels_of(format, row_bytes)
    assert torch.equal(panels.codes[0], packed.interleave_in_torch(format, row_bytes))
    assert torch.equal(packed.deinterleave(format, panels.codes[0]).flatten(0, 1), row_bytes)

    weight, values = packed.Packed((panels,), 300), format.decode(row_bytes)[:, :300]
    indices = torch.tensor([[47, 0, 21]])
    assert_close(weight.widen(5, 40), values[5:40], 1e-6)
    assert_close(native.lookup(weight, indices), values[indices], 1e-6)
    assert torch.equal(weight.lookup(indices), values[indices])


def test_every_fp8_value(native):
    codes = torch.arange(256).to(torch.uint8).view(torch.float8_e4m3fn).float().nan_to_num().view(2, 128)
    format = FORMATS["FP8"]
    weight = packed.Packed((panels_of(format, format.encode(codes, scale=torch.ones(2))),), 128)
    assert torch.equal(weight.widen(0, 2), codes)


def test_parts_with_their_own_formats_and_orders(native):
    formats = [FORMATS[name] for name in ("Q8_0", "BF16", "INT8_G128_F32")]
    row_bytes = [random_rows(format, rows, 128) for format, rows in zip(formats, (20, 3, 33), strict=True)]
    order = torch.randperm(128) - 28
    order[order < 0] = -1
    parts = [panels_of(format, rows, order=order) for format, rows in zip(formats, row_bytes, strict=True)]
    weight = packed.Packed(tuple(parts), 100)
    values = torch.zeros(56, 100)
    stored = torch.cat([format.decode(rows) for format, rows in zip(formats, row_bytes, strict=True)])
    values[:, order[order >= 0]] = stored[:, order >= 0]

    assert_close(weight.widen(7, 30), values[7:30], 1e-6)
    assert torch.equal(weight.lookup(torch.tensor([55, 21, 0])), values[[55, 21, 0]])
    x, bias = torch.randn(2, 3, 100), torch.randn(56)
    assert_close(native.linear(x, weight, bias), F.linear(x, values, bias), 1e-4)


@pytest.mark.parametrize("name", ["Q8_0", "Q4_K", "MXFP4"])
def test_experts(native, name):
    format = FORMATS[name]
    weights = [random_weight(format, *shape, stack=5)[0] for shape in [(70, 21), (70, 21), (21, 70)]]
    layers = [Projection(weight, torch.randn(5 * weight.rows)) for weight in weights]
    for tokens in (1, 30):
        arguments = torch.randn(tokens, 21), torch.randn(tokens, 5), Experts(*layers, "silu"), Routing(2)
        assert_close(native.experts(*arguments), ops.REFERENCE.experts(*arguments), 4 / largest_activation(format))


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
def test_rounding(native, bits, dtype):
    weight = torch.randn(37, 70).to(dtype)
    panels = packed.Panels(rounding.FORMAT_OF_BITS[bits], 37, rounding.quantize(weight, bits)[None])
    assert_close(panels.widen(0, 37, 70), weight, 2 ** (1.2 - bits))
