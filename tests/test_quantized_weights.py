"""`quantize`: no worse than llama.cpp's formats, the same on both backends, and with every family and feature."""

import gguf
import oracles
import pytest
import tiny
import torch
from test_adapters import adapt
from tiny import assert_close

from litcache import LLM, CacheError, LitCacheError
from litcache.ops import packed, rounding

IDS = tiny.tokens(30)
each_width = pytest.mark.parametrize("quantize", ["int8", "int4"])


def relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


@pytest.mark.parametrize(("bits", "kind"), [(8, "Q8_0"), (4, "Q4_0")])
@pytest.mark.parametrize("quantize", [rounding.quantize, rounding.quantize_in_torch])
def test_weights_are_nearer_than_ggufs(bits, kind, quantize):
    weight, kind = torch.distributions.StudentT(6).sample((64, 256)) * 0.03, gguf.GGMLQuantizationType[kind]
    weight[3], weight[5, :40] = 0, 1e-12
    ours = packed.Panels(rounding.FORMAT_OF_BITS[bits], 64, quantize(weight, bits)[None]).widen(0, 64, 256)
    theirs = torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind))
    assert relative_error(ours, weight) < 0.97 * relative_error(theirs, weight) and not ours[3].any()


@each_width
@pytest.mark.parametrize("family", [name for name in oracles.FAMILIES if "-" not in name])
def test_every_family(family, quantize, tmp_path):
    oracles.make(family).save_pretrained(tmp_path)
    llm, floats = (LLM.load(tmp_path, precision="32-true", quantize=option) for option in (quantize, None))
    for name, weight in floats.model.named_parameters():
        owner, _, attribute = name.rpartition(".")
        codes = packed.as_weight(llm.model.get_submodule(owner), attribute)
        if isinstance(codes, packed.Packed):
            widened = torch.cat([codes.matrix(i).widen(0, codes.rows) for i in range(len(weight) // codes.rows)])
            assert relative_error(widened, weight.data) < (0.006 if quantize == "int8" else 0.1)
            weight.data = widened
    expected = tiny.uncached(floats.model, IDS)
    assert_close(tiny.uncached(llm.model, IDS), expected)
    assert llm.memory.length(0) == 0  # asking for the memory makes the caches
    assert llm.model.executor.runner.backend == "native" and llm.model.lm_head.weight.dtype == torch.uint8
    steps = torch.cat([llm.model.step({0: part})[0] for part in (IDS[:20], IDS[20:21], IDS[21:])])
    # The kernels round activations too, which these models amplify, and which can send a token to another expert.
    errors = sorted(map(relative_error, steps, expected))
    assert errors[len(errors) // 2] < (1e-3 if quantize == "int8" else 0.12)


@each_width
def test_bytes(quantize):
    config = tiny.config("hybrid", n_embd=64, intermediate_size=1024, vocab_size=16)
    sizes = [sum(x.nbytes for x in LLM.load(config, "random", quantize=q).model.parameters()) for q in (quantize, None)]
    assert sizes[0] / sizes[1] == pytest.approx({"int8": 8.5, "int4": 4.5}[quantize] / 32, rel=0.15)


@each_width
def test_loading_quantised_equals_quantising_later(quantize, folder, tmp_path):
    early, late = LLM.load(folder, quantize=quantize), LLM.load(folder)
    late.complete(IDS, max_new_tokens=1)
    late.save_cache(tmp_path / "floats")
    late.distribute(quantize=quantize)
    expected = early.complete(IDS, max_new_tokens=6)
    early.save_cache(tmp_path / "codes")
    late.load_cache(tmp_path / "codes")
    reply = late.complete(IDS, max_new_tokens=6)
    assert (reply.token_ids, reply.cached_tokens) == (expected.token_ids, 29)
    with pytest.raises(CacheError, match="another model"):
        late.load_cache(tmp_path / "floats")


@pytest.mark.parametrize("method", ["lora", "adapter_v2"])
def test_adapters_and_drafters(method, folder, tmp_path):
    adapt(LLM.load(folder), method).save(tmp_path / "adapter")
    options = {"quantize": "int8", "precision": "32-true"}
    llm, floats = LLM.load(tmp_path / "adapter", **options), LLM.load(tmp_path / "adapter")
    assert llm.memory and relative_error(llm.model.step({0: IDS})[0], tiny.uncached(floats.model, IDS)) < 0.06
    drafting = LLM.load(tmp_path / "adapter", draft=folder, draft_tokens=3, **options)
    assert drafting.generate(IDS, max_new_tokens=12) == llm.generate(IDS, max_new_tokens=12)


def test_lora_trains_on_quantised_weights(folder, tmp_path):
    llm, rows = LLM.load(folder, quantize="int4"), [{"prompt": "a", "completion": "bbb"}]
    with pytest.raises(LitCacheError, match="without quantize"):
        llm.finetune(rows, tmp_path / "out", method="full")
    with pytest.raises(LitCacheError, match="without quantize"):
        llm.save(tmp_path / "out")
    log = llm.finetune(rows, tmp_path / "out", lr=0.01, train={"max_steps": 10})
    assert log[-1]["train_loss"] < log[0]["train_loss"] / 2
    assert_close(tiny.uncached(LLM.load(tmp_path / "out", quantize="int4").model, IDS), tiny.uncached(llm.model, IDS))


@pytest.mark.parametrize(("method", "quantize"), [("lora", None), ("lora", "int8"), ("adapter_v2", "int4")])
def test_a_cache_from_just_after_finetuning_fits_the_saved_result(method, quantize, folder, tmp_path):
    llm = LLM.load(folder, quantize=quantize)
    llm.finetune([{"prompt": "a", "completion": "b"}], tmp_path / "out", method=method, train={"max_steps": 1})
    llm.complete(IDS, max_new_tokens=1)
    llm.save_cache(tmp_path / "cache")
    again = LLM.load(tmp_path / "out", quantize=quantize)
    again.load_cache(tmp_path / "cache")
    assert again.complete(IDS, max_new_tokens=1).cached_tokens == 29
