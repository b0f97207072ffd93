"""Keys and values as 8-bit and 4-bit codes."""

import pytest
import tiny
import torch

from litcache import CacheError, ops
from litcache.ops.codec import Codec


@pytest.mark.parametrize("name", ["int8", "int4"])
@pytest.mark.parametrize("size", [2, 12, 64, 80, 96, 256])
def test_a_code_is_within_half_a_step(name, size):
    codec = Codec(name, size)
    x = torch.cat(
        [torch.randn(50, size) * 10 ** (torch.rand(50, 1) * 4 - 2), torch.zeros(1, size), torch.ones(1, size)]
    )
    grouped = x.unflatten(-1, (codec.groups, -1))
    step = (grouped.amax(-1, keepdim=True) - grouped.amin(-1, keepdim=True)) / (2**codec.bits - 1)
    error = (codec.decode(*codec.encode(x)) - x).abs().view_as(grouped)
    assert (error <= step / 2 + grouped.abs().amax(-1, keepdim=True) * 2**-9).all()


def test_the_rotation_is_sylvesters_matrix():
    matrix = torch.ones(1, 1)
    for _ in range(3):
        matrix = torch.kron(torch.tensor([[1.0, 1], [1, -1]]), matrix) / 2**0.5
    tiny.assert_close(ops.REFERENCE.hadamard(torch.eye(24)), torch.block_diag(*[matrix] * 3))


def test_more_bits_cost_more_bytes_and_lose_less(backend):
    model, ids = tiny.model("dense", backend, head_size=64), tiny.tokens(128)
    expected, sizes, errors = tiny.uncached(model, ids), [], []
    for kv_dtype in ("float16", "int8", ("int8", "int4"), "int4"):
        memory = model.set_kv_caches(kv_dtype=kv_dtype)
        errors.append((model.step({0: ids})[0] - expected).abs().mean() / expected.abs().mean())
        sizes.append(memory.nbytes)
    assert errors[0] < errors[1] < 0.02 < min(errors[2:]) and max(errors) < 0.2
    assert [size / sizes[0] for size in sizes] == [1, 68 / 128, 54 / 128, 40 / 128]


def test_quantised_keys_are_never_rounded_twice():
    memory = tiny.model("dense").set_kv_caches(kv_dtype="int8")
    with pytest.raises(CacheError, match="rounded again"):
        memory.shift(0, 0, 0)
