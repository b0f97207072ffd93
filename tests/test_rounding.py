"""Rounding floats to GGUF's types, as decoded by the `gguf` package."""

import gguf
import pytest
import torch

from litcache.checkpoint.rounding import CODE_RANGES, find_grid, round_rows
from litcache.ops.formats import FORMATS

# The mean squared error that ggml_quantize_chunk leaves on `heavy_tailed()`. `gguf` cannot encode these types.
LLAMA_CPP_ERRORS = {"Q4_K": 0.009358, "Q5_K": 0.002399, "Q6_K": 0.0006087}


def heavy_tailed():
    generator = torch.Generator().manual_seed(0)
    normal, spread = torch.randn(2, 96, 1024, generator=generator)
    return normal * (0.4 * spread).exp()


def rounded(rows, name):
    encoded = round_rows(rows, FORMATS[name])
    return torch.from_numpy(gguf.dequantize(encoded.numpy(), gguf.GGMLQuantizationType[name]))


@pytest.mark.parametrize("name", CODE_RANGES)
def test_the_error_is_no_more_than_llama_cpps(name):
    rows = heavy_tailed()
    theirs = LLAMA_CPP_ERRORS.get(name)
    if theirs is None:
        kind = gguf.GGMLQuantizationType[name]
        theirs = (torch.from_numpy(gguf.dequantize(gguf.quantize(rows.numpy(), kind), kind)) - rows).square().mean()
    assert (rounded(rows, name) - rows).square().mean() <= theirs


@pytest.mark.parametrize("name", CODE_RANGES)
def test_zeros_constants_and_extremes_stay_near(name):
    noise = heavy_tailed()[0, :256]
    lone = torch.zeros(256).index_fill(0, torch.tensor([7]), 3.0)
    rows = torch.stack([torch.full((256,), 0.5), torch.full((256,), -2.0), noise.abs() + 1, lone, noise * 1e3])
    errors = (rounded(rows, name) - rows).abs().amax(1)
    assert (errors <= 0.13 * rows.abs().amax(1)).all()
    assert not rounded(torch.stack([torch.zeros(256), noise * 1e-40]), name).any()
    assert rounded(noise[None] * 1e12, name).isfinite().all()


def test_a_stack_is_rounded_as_its_rows_are():
    stack = heavy_tailed().repeat(3, 1, 1).bfloat16()  # more than is searched at once
    assert (round_rows(stack, FORMATS["Q5_K"]) == round_rows(stack[0].float(), FORMATS["Q5_K"])).float().mean() > 0.999


@pytest.mark.parametrize("name", ["Q4_0", "Q4_K", "Q6_K"])
def test_important_columns_get_less_error(name):
    rows = heavy_tailed()
    importance = torch.ones(1024)
    importance[::16] = 1000

    def error_there(importance):
        scales, minimums = (term.unsqueeze(-1) for term in find_grid(rows, FORMATS[name], importance).per_group())
        groups = rows.unflatten(1, (-1, CODE_RANGES[name].group))
        values = CODE_RANGES[name].nearest(groups, scales, minimums) * scales - minimums
        return (values - groups).flatten(1)[:, ::16].square().mean()

    assert error_there(importance) < 0.7 * error_there(None)
