"""What users bring is honoured or refused: layer types, attention, and subclasses of the caches."""

import gc
import weakref
from dataclasses import replace

import pytest
import tiny
from plain_cache import PlainCache
from tiny import assert_close

from litcache import CacheError, LitCacheError, ops
from litcache.attention import MultiHeadSelfAttention
from litcache.caches.inputs import Inputs
from litcache.caches.policies import WindowKVCache
from litcache.kvcache import HybridKVCache, KVCache, LayerSpec
from litcache.model import config, mixers
from litcache.model.layers import Linear
from litcache.model.recordable import recordable
from litcache.parallel.tensor import check_rank_count

IDS = tiny.tokens(90)


@recordable
class TwoWindows(mixers.Mixer):
    """A layer type with two cache slots: attention over everything, added to attention over the last few tokens."""

    def __init__(self, config, block_idx, kv_cache=None):
        super().__init__(config, block_idx, kv_cache)
        sizes = {"query_heads": 2, "key_heads": 2, "value_heads": 2, "key_size": 20, "value_size": 20}
        whole = LayerSpec(index=block_idx, kind="attention", **sizes)
        self.caches = [whole, replace(whole, part=1, window=3)]
        self.mix_in = Linear(config.n_embd, 40, bias=False)

    def forward(self, x, step):
        y = self.mix_in(x).unflatten(-1, (2, 20))
        far, near = (step.mix(Inputs(y, y, y), layer).flatten(-2) for layer in self.caches)
        return self.sum_over_ranks(ops.current().add(far, near))

    def shards(self, rank):
        raise LitCacheError("TwoWindows cannot be sharded.")


@recordable
class NoMixing(mixers.Mixer):
    """A layer type with no cache slot."""

    def forward(self, x, step):
        return x

    shards = TwoWindows.shards


@pytest.fixture
def new_layer_types(monkeypatch):
    monkeypatch.setattr(config, "LAYER_TYPES", (*config.LAYER_TYPES, "two_windows", "nothing"))
    monkeypatch.setitem(mixers.MIXERS, "two_windows", TwoWindows)
    monkeypatch.setitem(mixers.MIXERS, "nothing", NoMixing)


@pytest.mark.parametrize("layer_types", [["nothing", "two_windows", "gdn", "attention"], ["nothing"]], ids="-".join)
def test_a_new_layer_type_needs_only_its_mixer(new_layer_types, layer_types, backend, tmp_path):
    model = tiny.model("hybrid", backend, layer_types=layer_types)
    memory, expected = model.set_kv_caches(batch_size=3), tiny.uncached(model, IDS)
    assert_close(model.step({0: IDS[:50], 1: [7]})[0], expected[:50])
    model.step({0: [*IDS[50:53], 1, 1]}, tentative=True)
    memory.truncate(0, 53)
    memory.fork(0, 1)
    memory.save(0, tmp_path / "cache")
    memory.load(2, tmp_path / "cache")
    for logits in model.step(dict.fromkeys(range(3), IDS[53:])).values():
        assert_close(logits, expected[53:])
    assert not model.executor.runner.unrecordable
    with pytest.raises(LitCacheError, match="cannot be sharded"):
        check_rank_count(model, 2)


def test_a_mixer_gives_its_own_lora_roles(new_layer_types):
    model = tiny.model("hybrid", layer_types=["two_windows", "attention"])
    own, attention = (block.attn.lora_roles() for block in model.transformer.h[:2])
    assert own == {"mix_in": [("projection", range(40))]}
    assert attention["qkv"] == [("query", range(48)), ("key", range(48, 72)), ("value", range(72, 96))]


def test_the_public_cache_holds_only_what_its_author_sees():
    own = {name for name in vars(KVCache) if not name.startswith(("__", "_abc"))}
    assert own == {"allocate", "attend", "options", "layer_kinds"}


class Blurred(MultiHeadSelfAttention):
    def scaled_dot_product_attention(self, query, *arguments, **options):
        return super().scaled_dot_product_attention(query * 0, *arguments, **options)


class BlurredCache(PlainCache):
    def attend(self, q, *arguments):
        return super().attend(q * 0, *arguments)


@pytest.mark.parametrize("how", ["subclass", "attribute"])
def test_attention_that_decoding_would_ignore_is_refused(how):
    llm = tiny.llm("hybrid")
    model = llm.model
    llm.complete(IDS, max_new_tokens=3)
    if how == "subclass":
        model.mha = Blurred(model.mha.scale)
    else:
        model.mha.scaled_dot_product_attention = Blurred(model.mha.scale).scaled_dot_product_attention
    for decode in (lambda: llm.complete(IDS, max_new_tokens=3), model.set_kv_caches):
        with pytest.raises(CacheError, match=r"overrides scaled_dot_product_attention.*KVCache"):
            decode()
    model.set_kv_caches(kv_cache=BlurredCache())
    assert_close(model.step({0: IDS})[0], tiny.uncached(model, IDS))


@pytest.mark.parametrize("method", ["attend", "allocate"])
def test_a_hybrid_cache_whose_own_methods_would_never_run_is_refused(method):
    subclass = type("Mine", (HybridKVCache,), {method: lambda *_: None})
    for choice in (subclass(), HybridKVCache(attention=subclass())):
        with pytest.raises(CacheError, match=r"Mine replaces.*parts"):
            tiny.model("hybrid").set_kv_caches(kv_cache=choice)


def test_a_policys_own_attend_runs_although_it_never_evicts():
    class Silent(WindowKVCache):
        def attend(self, q, *arguments):
            return super().attend(q * 0, *arguments)

    model = tiny.model("dense")
    model.set_kv_caches(1, 90, kv_cache=Silent(128))
    logits = model.step({0: IDS})[0]
    model.mha = Blurred(model.mha.scale)
    assert_close(logits, tiny.uncached(model, IDS))


def test_a_bounded_cache_inside_a_users_own_does_not_silently_wrap_around():
    class Wrapper(KVCache):
        inner = WindowKVCache(8)

        def allocate(self, layer, capacity):
            return self.inner.allocate(layer, capacity)

        def attend(self, *arguments):
            return self.inner.attend(*arguments)

    model = tiny.model("dense")
    model.set_kv_caches(kv_cache=Wrapper())
    with pytest.raises(CacheError, match="Subclass it"):
        model.step({0: IDS})


@pytest.mark.parametrize(
    "options", [{}, {"kv_cache": "h2o", "kv_budget": 8}, {"kv_cache": PlainCache()}], ids=["dense", "h2o", "own"]
)
def test_a_model_is_freed_without_the_garbage_collector(options, backend):
    """So there is no ring of objects. A `Memory` keeps its model alive, and the model does not keep it."""
    gc.collect()
    gc.disable()
    try:
        llm = tiny.llm("hybrid", backend=backend, draft="ngram", **options)
        llm.complete([IDS, IDS[:5]], max_new_tokens=4)
        memory, model, executor = llm.memory, weakref.ref(llm.model), weakref.ref(llm.model.executor)
        assert llm.memory is memory
        del llm
        model().step({0: IDS})
        assert memory.length(0) == len(IDS)
        del memory
        assert (model(), executor()) == (None, None)
    finally:
        gc.enable()
