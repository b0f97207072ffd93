"""`quantize="lossless"`: every value comes back bit for bit, and the model is the one that it was."""

import random

import oracles
import pytest
import tiny
import torch
import torch.nn.functional as F
from test_adapters import adapt
from test_kernels import native  # noqa: F401
from tiny import assert_close

from litcache import LLM, LitCacheError, ops
from litcache.ops import lossless
from litcache.ops.experts import Experts, Projection, Routing

# ruff: noqa: F811

IDS = tiny.tokens(30)
pytestmark = pytest.mark.filterwarnings("error:.*changed nothing")


@pytest.fixture
def kernels(native, monkeypatch):
    monkeypatch.setattr(lossless, "cpu_kernels", lambda: native.target)
    return native


def pack(weight, stack=1):
    matrices = weight.unflatten(0, (stack, -1))
    packing = lossless.plan_lossless(matrices, *matrices.shape[1:], stack)
    if packing is None:
        return None
    packed = packing.view(torch.empty(packing.nbytes, dtype=torch.uint8))
    for matrix, out in zip(matrices, packed.parts[0].codes, strict=True):
        lossless.encode(matrix, out)
    return packed


def with_exceptions(rows, columns):
    """One weight in 300 is too small for its row, whose first is large."""
    weight = torch.randn(rows, columns)
    weight[torch.rand(rows, columns) < 1 / 300] *= 2**-17
    weight[:, 0] = 4
    return weight.bfloat16()


def bits(values):
    return values.float().contiguous().view(torch.int32)


def test_every_finite_bfloat16_comes_back(kernels):
    every = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16)
    weight = every[every.isfinite()].view(-1, 128).repeat(1, 8)  # each row has one exponent
    extremes = torch.tensor([0.0, -0.0, 1e-40, -2e-38, 3e38, -1.0, 2**-15, 2**-16]).bfloat16()
    weight[2::16, 1:9] = extremes
    weight[5::16, -2:] = extremes[:2]
    weight[2::16, 9:] = extremes[4]
    weight[7] = extremes[:2].repeat(512)
    weight = weight[~(weight.abs() < 2**-126).all(1) | (torch.arange(len(weight)) == 7)]
    packed = pack(weight)
    assert torch.equal(bits(packed.widen(0, len(weight))), bits(weight))
    assert torch.equal(bits(packed.widen(19, 41)), bits(weight[19:41]))
    indices = torch.randperm(len(weight))
    for operators in (kernels, ops.REFERENCE):
        assert torch.equal(bits(operators.lookup(packed, indices)), bits(weight[indices]))


@pytest.mark.parametrize("flaw", [torch.inf, torch.nan, 1 + 2**-9, "sparse", "ragged"])
def test_a_matrix_that_does_not_suit_stays_as_it_is(flaw):
    weight = with_exceptions(32, 256).float()
    assert pack(weight) is not None
    if flaw == "sparse":
        weight[:, 1::8] = 0
    elif flaw == "ragged":
        weight = weight[:, :250]
    else:
        weight[20, 3] = flaw
    assert pack(weight) is None


def test_products(kernels):
    draw = random.Random(0)
    for rows in (*range(1, 20), 70):
        outputs, inputs = draw.randint(1, 140), 16 * draw.randint(8, 60)
        weight = with_exceptions(outputs, inputs)
        x = torch.randn(rows, inputs)
        bias = torch.randn(outputs) if rows % 2 else None
        assert_close(kernels.linear(x, pack(weight), bias), F.linear(x, weight.float(), bias), 1e-5)
    assert torch.equal(kernels.linear(x[:11], pack(weight))[7:8], kernels.linear(x[7:8], pack(weight)))


@pytest.mark.parametrize("rows", [1, 7, 20])
def test_exceptions_count_in_products(kernels, rows):
    weight = with_exceptions(40, 832)
    weight[:, 800] = torch.linspace(-1, 1, 40) * 2**-15
    x = F.one_hot(torch.full((rows,), 800), 832).float()
    assert torch.allclose(kernels.linear(x, pack(weight)), weight[:, 800].float(), rtol=1e-6, atol=0)


@pytest.mark.parametrize("tokens", [1, 40])
def test_experts(kernels, tokens):
    up, down = with_exceptions(4 * 144, 128), with_exceptions(4 * 128, 144)
    x, scores = torch.randn(tokens, 128), torch.randn(tokens, 4)
    packed = Experts(None, Projection(pack(up, 4)), Projection(pack(down, 4)), "silu")
    floats = Experts(None, Projection(up.float()), Projection(down.float()), "silu")
    expected = ops.REFERENCE.experts(x, scores, floats, Routing(2))
    for operators in (kernels, ops.REFERENCE):
        assert_close(operators.experts(x, scores, packed, Routing(2)), expected, 1e-5)


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3_5_moe", "gpt_oss", "gemma4_text", "deepseek_v3"])
def test_families(family, tmp_path):
    config = oracles.make(family).config
    config.hidden_size = 80  # the usual width is no whole number of blocks
    oracles.randomized(config).bfloat16().save_pretrained(tmp_path)
    llm, floats = (LLM.load(tmp_path, quantize=option, kv_dtype="float32") for option in ("lossless", None))
    assert sum(weight.dtype == torch.uint8 for weight in llm.model.parameters()) > config.num_hidden_layers
    expected = tiny.uncached(floats.model, IDS)
    assert llm.memory.length(0) == 0  # asking for the memory makes the caches
    assert_close(torch.cat([llm.model.step({0: part})[0] for part in (IDS[:20], IDS[20:21], IDS[21:])]), expected)


@pytest.fixture
def narrow(folder, tmp_path):
    """A model in bfloat16, wide enough for its matrices to be packed."""
    config = tiny.config("hybrid", n_embd=64, intermediate_size=96, vocab_size=LLM.load(folder).config.vocab_size)
    llm = LLM.load(config, "random", tokenizer_dir=folder, precision="bf16-true")
    tiny.randomize(llm.model)
    llm.save(tmp_path / "narrow")
    return tmp_path / "narrow"


def test_bytes():
    config = tiny.config("hybrid", n_embd=512, intermediate_size=1024, vocab_size=16)
    models = [LLM.load(config, "random", precision="bf16-true", quantize=q).model for q in ("lossless", None)]
    sizes = [sum(weight.nbytes for weight in model.parameters()) for model in models]
    assert 12 < 16 * sizes[0] / sizes[1] < 12.4


def test_saved_caches_are_those_of_the_floats(narrow, tmp_path):
    floats, llm = LLM.load(narrow), LLM.load(narrow, quantize="lossless")
    expected = floats.complete(IDS, max_new_tokens=6)
    floats.save_cache(tmp_path / "cache")
    llm.load_cache(tmp_path / "cache")
    reply = llm.complete(IDS, max_new_tokens=6)
    assert (reply.token_ids, reply.cached_tokens) == (expected.token_ids, 29)
    with pytest.raises(LitCacheError, match="without quantize"):
        llm.save(tmp_path / "out")


def test_adapters_and_drafters(narrow, tmp_path):
    adapt(LLM.load(narrow), "lora").save(tmp_path / "adapter")
    llm = LLM.load(tmp_path / "adapter", quantize="lossless", draft=narrow, draft_tokens=3)
    assert llm.generate(IDS, max_new_tokens=12) == LLM.load(tmp_path / "adapter").generate(IDS, max_new_tokens=12)


def test_lora_trains_as_on_the_floats(narrow, tmp_path):
    losses = []
    for quantize in ("lossless", None):
        rows = [{"prompt": "a", "completion": "bbb"}]
        log = LLM.load(narrow, quantize=quantize).finetune(rows, tmp_path / str(quantize), train={"max_steps": 3})
        losses.append([entry["train_loss"] for entry in log])
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)


def test_it_says_when_it_changes_nothing():
    with pytest.warns(UserWarning, match="changed nothing"):
        LLM.load(tiny.config("hybrid"), "random", precision="32-true", quantize="lossless")
