"""The descriptions of the weight formats, against the `gguf` package's decoding."""

import gguf
import pytest
import torch

from litcache.ops.formats import FORMATS, Floats

TERMS = ("codes", "scale", "group_scales", "minimum", "group_minimums", "offset", "zero_point")
GGUF_TYPES = [name for name in FORMATS if name.startswith(("Q", "IQ", "MX"))]


def terms_of(format):
    return {name: getattr(format, name) for name in TERMS if getattr(format, name)}


def random_rows(format, rows, columns):
    """Random bytes, except that the floats among them are of a usual size."""
    blocks = torch.randint(256, (rows, format.blocks(columns), format.block_bytes), dtype=torch.uint8)
    for name, term in terms_of(format).items():
        if isinstance(term, Floats):
            values = torch.randn(*blocks.shape[:2], term.count) * (1 if name == "codes" else 0.01)
            term.write(blocks, values.abs() if term.dtype == torch.float8_e8m0fnu else values)
    return blocks.flatten(1)


@pytest.mark.parametrize("name", GGUF_TYPES)
def test_decoding_equals_ggufs(name):
    rows = random_rows(FORMATS[name], 5, 512)
    expected = gguf.dequantize(rows.numpy(), gguf.GGMLQuantizationType[name])
    assert torch.equal(FORMATS[name].decode(rows), torch.from_numpy(expected))


@pytest.mark.parametrize("format", FORMATS.values(), ids=str)
def test_encoding_restores_every_bit(format):
    rows = random_rows(format, 3, 512)
    blocks = rows.unflatten(1, (-1, format.block_bytes))
    numbers = {name: term.read(blocks).flatten(1) for name, term in terms_of(format).items()}
    assert torch.equal(format.encode(**numbers), rows)


@pytest.mark.parametrize("name", [name for name in FORMATS if name.startswith("INT")])
def test_zero_points(name):
    format = FORMATS[name]
    low, high = (0, 16) if name.startswith("INT4") else (-128, 128)
    codes = torch.randint(low, high, (3, 2, format.columns))
    zeros = torch.randint(low, high, (3, 2, 1))
    scales = torch.rand(3, 2, 1).to(format.scale.dtype)
    rows = format.encode(codes.flatten(1), scale=scales, zero_point=zeros)
    assert torch.equal(format.decode(rows), (scales.float() * (codes - zeros)).flatten(1))
