"""Quantised keys in a basis of their own, for models whose biases would swamp the codes."""

from pathlib import Path

import biased_keys
import pytest
import tiny
import torch
import torch.nn.functional as F
from biased_keys import IDS, SAVED, load
from released_cases import CHECKPOINT, SAVED_LENGTH, carry_on, save_sequence
from safetensors import safe_open
from safetensors.torch import load_file
from tiny import assert_close, uncached

from litcache import LLM, CacheError, ops
from litcache.caches import saved
from litcache.caches.tail import Tail
from litcache.kvcache import Compressor, EvictingKVCache
from litcache.ops.codec import Codec
from litcache.runtime import setup

FIXTURES = Path(__file__).parent / "fixtures"

pytestmark = pytest.mark.filterwarnings("error:.*another basis")


def error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


def bases(model):
    return [driver.layer.key_basis for driver in model.executor.pool.layout.drivers]


def without_basis(monkeypatch):
    monkeypatch.setattr(setup, "balanced_basis", lambda *_: None)


def logits_of(model, ids, **options):
    """A prefill, and then single tokens, which are recorded and replayed."""
    model.set_kv_caches(**options)
    return torch.cat([model.step({0: part})[0] for part in (ids[:-4], *([token] for token in ids[-4:]))])


@pytest.mark.parametrize(("kv_dtype", "limit"), [("int8", 0.01), ("int4", 0.15)])
def test_large_biases_no_longer_swamp_the_codes(kv_dtype, limit, backend, monkeypatch):
    model = load(backend=backend).model
    expected = uncached(model, IDS)
    assert error(logits_of(model, IDS, kv_dtype=kv_dtype), expected) < limit
    without_basis(monkeypatch)
    assert error(logits_of(model, IDS, kv_dtype=kv_dtype), expected) > 3 * limit


def test_a_bias_that_rope_turns_slowly(backend, monkeypatch):
    """As in Qwen2, all of a head is rotated."""
    model = tiny.model("dense", backend, attn_bias=True, rope_base=1e6, block_size=256)
    with torch.no_grad():
        for block in model.transformer.h:
            block.attn.qkv.bias.view(-1, 2, 6)[4:6, :, -1] = 100
    ids = tiny.tokens(250)
    expected = uncached(model, ids)
    ours = error(logits_of(model, ids, kv_dtype="int8"), expected)
    without_basis(monkeypatch)
    assert 5 * ours < error(logits_of(model, ids, kv_dtype="int8"), expected)


@pytest.mark.parametrize("overrides", [{}, {"attn_bias": True}, {"norm_class_name": "LayerNorm"}], ids=str)
def test_small_biases_or_none_keep_the_plain_codes(overrides):
    model = tiny.model("dense", **overrides)
    model.set_kv_caches(kv_dtype="int4")
    assert bases(model) == [None] * 4


def test_it_follows_the_weights_even_to_zero():
    model = load().model
    model.set_kv_caches(kv_dtype="int8")
    with torch.no_grad():
        model.transformer.h[0].attn.qkv.bias.neg_()
        model.transformer.h[1].attn.qkv.weight.zero_()
    assert error(model.step({0: IDS})[0], uncached(model, IDS)) < 0.01


def test_with_quantised_weights():
    llm = load()
    llm.distribute("cpu", quantize="int8")
    expected = logits_of(llm.model, IDS, kv_dtype="float32")
    assert error(logits_of(llm.model, IDS, kv_dtype="int8"), expected) < 0.01


def test_the_window_turns_its_sinks_past_the_context(backend):
    model = load(backend=backend).model
    options = {"kv_cache": "window", "kv_budget": 16, "max_seq_length": 400}
    expected = logits_of(model, IDS * 2, kv_dtype="float32", **options)
    assert error(logits_of(model, IDS * 2, kv_dtype="int8", **options), expected) < 0.01


class Watching(EvictingKVCache):
    """Keeps the latest, and notes what it first saw."""

    uses_attention = True
    seen = None

    def score(self, entries):
        self.seen = self.seen or (entries.keys, entries.queries.clone(), entries.attention)
        return entries.positions.float()


def test_a_policy_sees_the_true_keys_and_queries(backend):
    model = load(backend=backend).model
    exact, quantised = Watching(16), Watching(16)
    logits_of(model, IDS[:24], kv_cache=exact, kv_dtype="float32")
    logits_of(model, IDS[:24], kv_cache=quantised, kv_dtype="int8")
    for actual, expected in zip(quantised.seen, exact.seen, strict=True):
        assert (actual - expected).abs().mean() < 0.02 * expected.std(-2).mean()


class EveryOther(Compressor):
    def score(self, entries):
        return (entries.positions % 2 * 1000 + entries.positions).float()


def compressed(kv_dtype):
    model = load().model
    memory = model.set_kv_caches(kv_dtype=kv_dtype)
    model.step({0: IDS[:100]})
    memory.compress(0, EveryOther(), keep=0.5)
    return model, memory


def test_a_compressed_sequence_opens_in_any_basis(tmp_path, monkeypatch):
    expected = compressed("float32")[0].step({0: IDS[100:110]})[0]
    model, memory = compressed("int8")
    memory.save(0, tmp_path / "cache")
    memory.load(0, tmp_path / "cache")
    assert error(model.step({0: IDS[100:110]})[0], expected) < 0.01

    def another(*arguments, fit=setup.balanced_basis):
        basis = fit(*arguments)
        return basis.of(basis.centres + 0.1, basis.for_keys.flip(-1), basis.centres.device)

    monkeypatch.setattr(setup, "balanced_basis", another)
    with pytest.warns(UserWarning, match="another basis"):
        model.set_kv_caches(kv_dtype="int8").load(0, tmp_path / "cache")
    assert error(model.step({0: IDS[100:110]})[0], expected) < 0.01


def test_version_2_with_a_basis_carries_on(backend, tmp_path):
    exact = load()
    save_sequence(exact, tmp_path / "exact")
    llm = load(backend=backend, kv_dtype="int8")
    actual = carry_on(llm, FIXTURES / "cache-basis-v2.safetensors")
    assert error(actual, carry_on(exact, tmp_path / "exact")) < 0.01
    llm.memory.save(1, tmp_path / "again")
    with safe_open(tmp_path / "again", "pt") as file:
        assert file.metadata()["version"] == "2"  # release 0.1.0 would misread it


def plain_entries(tensors, prefix, side, kv_dtype):
    codec = Codec(kv_dtype, biased_keys.SIZE)
    return ops.REFERENCE.hadamard(codec.decode(tensors[f"{prefix}{side}s"], tensors[f"{prefix}{side}_scales"]))


@pytest.mark.parametrize("length", [CHECKPOINT, SAVED_LENGTH])
def test_a_released_cache_carries_on_from_the_keys_that_it_has(length, backend):
    """The oracle is a float32 cache that is given the file's keys and values, with all their error."""
    path = FIXTURES / "released-0.1.0" / "biased_keys.int8.cache"
    tensors = load_file(path)
    exact = load().model
    exact.set_kv_caches()
    exact.step({0: IDS[:length]})
    ring, full = exact.executor.pool.sequences[0].storage.states
    ring_prefix = "layers.0." if length == SAVED_LENGTH else f"checkpoints.{length}.layers.0."
    for side in ("key", "value"):
        latest = plain_entries(tensors, ring_prefix, side, "int8")
        Tail(ring).write(f"{side}s", length - latest.size(1), latest)
        Tail(full).write(f"{side}s", 0, plain_entries(tensors, "layers.1.", side, "int8")[:, :length])

    llm = load(backend=backend, kv_dtype="int8")
    with pytest.warns(UserWarning, match="another basis"):
        llm.memory.load(0, path)
    llm.memory.truncate(0, length)
    assert error(llm.model.step({0: IDS[100:107]})[0], exact.step({0: IDS[100:107]})[0]) < 0.03


def test_a_released_bounded_cache_keeps_its_queries():
    path = FIXTURES / "released-0.1.0" / "biased_keys.h2o_int4.cache"
    llm = load(**SAVED["h2o_int4"])
    with pytest.warns(UserWarning, match="another basis"):
        llm.memory.load(0, path)
    state = llm.model.executor.pool.sequences[0].storage.states[1]
    expected = ops.REFERENCE.hadamard(load_file(path)["layers.1.queries"])
    assert_close(state.layer.key_basis.given_queries(state["queries"]), expected)
    assert llm.model.step({0: IDS[:20]})[0].isfinite().all()


@pytest.mark.parametrize(
    "spoil",
    [torch.zeros_like, lambda x: x[:1], lambda x: x * torch.nan, lambda x: x.long(), lambda x: x.sum()],
    ids=["singular", "heads", "nan", "type", "scalar"],
)
def test_a_damaged_basis_is_refused(spoil, tmp_path, monkeypatch):
    def spoiled(layer, parts=saved.basis_parts):
        return {name: (spoil(tensor), place) for name, (tensor, place) in parts(layer).items()}

    monkeypatch.setattr(saved, "basis_parts", spoiled)
    llm = load(kv_dtype="int8")
    save_sequence(llm, tmp_path / "cache")
    with pytest.raises(CacheError, match="the basis of its keys"):
        llm.memory.load(0, tmp_path / "cache")
    assert llm.memory.length(0) == SAVED_LENGTH


@pytest.mark.hub
def test_pythia():
    llm = LLM.load("EleutherAI/pythia-160m", distribute=None)
    ids = llm.tokenizer.encode((FIXTURES.parents[1] / "LICENSE").read_text())[:200]
    exact = logits_of(llm.model, ids, kv_dtype="float32").log_softmax(-1)
    for kv_dtype, limit in (("int8", 0.01), ("int4", 0.2)):
        ours = logits_of(llm.model, ids, kv_dtype=kv_dtype).log_softmax(-1)
        assert F.kl_div(ours, exact, reduction="batchmean", log_target=True) < limit
