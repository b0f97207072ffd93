"""Soft caps, sinks, and blocks that read another's cache: what test_families.py does not reach."""

import json

import oracles
import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file, save_file
from test_adapters import adapt
from tiny import assert_close

from litcache import GPT, LLM, CacheError, LitCacheError
from litcache.checkpoint import weights
from litcache.checkpoint.families import read_config
from litcache.finetune.bounded import NextTokenThroughCache, TrainingCache
from litcache.finetune.examples import Example
from litcache.finetune.objective import NextToken
from litcache.finetune.options import CacheArgs
from litcache.kvcache import DenseKVCache, EvictingKVCache
from litcache.ops import attention
from litcache.parallel.sequential import check_block_count, keep_own_blocks

IDS = tiny.tokens(60)
NAMES = ["gemma2", "gpt_oss", "gemma4_text"]
SMALL = {"vocab_size": tiny.VOCAB, "hidden_size": 40, "intermediate_size": 24, "head_dim": 16, "sliding_window": 9}

# The settings of published files that are not sizes.
GPT_OSS = {
    "model_type": "gpt_oss",
    "attention_bias": True,
    "experts_per_token": 4,
    "hidden_act": "silu",
    "initial_context_length": 4096,
    "layer_types": ["sliding_attention", "full_attention"],
    "max_position_embeddings": 131072,
    "num_attention_heads": 8,
    "num_experts_per_tok": 4,
    "num_hidden_layers": 2,
    "num_key_value_heads": 1,
    "num_local_experts": 6,
    "rms_norm_eps": 1e-05,
    "rope_scaling": {
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "factor": 32.0,
        "original_max_position_embeddings": 4096,
        "rope_type": "yarn",
        "truncate": False,
    },
    "rope_theta": 150000,
    "swiglu_limit": 7.0,
    "tie_word_embeddings": False,
}
GEMMA4_A4B = {
    "model_type": "gemma4_text",
    "attention_k_eq_v": True,
    "enable_moe_block": True,
    "final_logit_softcapping": 30.0,
    "global_head_dim": 32,
    "hidden_size_per_layer_input": 0,
    "layer_types": ["sliding_attention"] * 5 + ["full_attention"],
    "max_position_embeddings": 262144,
    "moe_intermediate_size": 12,
    "num_attention_heads": 4,
    "num_experts": 6,
    "num_global_key_value_heads": 1,
    "num_hidden_layers": 6,
    "num_key_value_heads": 2,
    "num_kv_shared_layers": 0,
    "rope_parameters": {
        "full_attention": {"partial_rotary_factor": 0.25, "rope_theta": 1000000.0, "rope_type": "proportional"},
        "sliding_attention": {"rope_theta": 10000.0, "rope_type": "default"},
    },
    "top_k_experts": 3,
    "use_bidirectional_attention": "vision",
    "use_double_wide_mlp": False,
    "vocab_size_per_layer_input": 262144,
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The folder and the oracle of a family."""
    made = {}

    def get(name):
        if name not in made:
            made[name] = tmp_path_factory.mktemp(name), oracles.make(name)
            made[name][1].save_pretrained(made[name][0])
        return made[name]

    return get


def load(folder, **options):
    return LLM.load(folder, distribute=None, precision="32-true", **options)


def stepped(llm, ids):
    llm.model.set_kv_caches()
    return torch.cat([llm.model.step({0: part})[0] for part in (ids[:-9], ids[-9:-8], ids[-8:])])


def example(ids):
    return Example(torch.tensor(ids).numpy(), torch.arange(len(ids)).numpy() > 0)


@pytest.mark.parametrize("published", [GPT_OSS, GEMMA4_A4B], ids=lambda raw: raw["model_type"])
def test_a_published_config(published, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(published | SMALL))
    oracle = oracles.randomized(transformers.AutoConfig.from_pretrained(tmp_path))
    oracle.save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(published | SMALL))
    for backend in tiny.BACKENDS:
        assert_close(stepped(load(tmp_path, backend=backend), IDS), oracles.logits(oracle, IDS))


@pytest.mark.parametrize(
    ("raw", "words"),
    [
        (GPT_OSS | {"quantization_config": {"quant_method": "quark"}}, "quark"),
        (GPT_OSS | {"swiglu_limit": None}, "swiglu_limit"),
        (GEMMA4_A4B | {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        (GEMMA4_A4B | {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        (GEMMA4_A4B | {"hidden_size_per_layer_input": 8}, "vocab_size_per_layer_input"),
        (GEMMA4_A4B | {"per_layer_config": {"0": {"head_dim": 8}}}, "per_layer_config"),
        (GEMMA4_A4B | {"per_layer_config": {"5": {"intermediate_size": 8}}}, "per_layer_config"),
        (GEMMA4_A4B | {"num_kv_shared_layers": 1}, "kv_shared_layers"),
        (GEMMA4_A4B | {"num_experts": None}, "num_experts"),
        (GEMMA4_A4B | {"rope_parameters": {"rope_theta": 10.0}}, "rope_parameters"),
    ],
)
def test_a_setting_is_refused_by_name(raw, words):
    with pytest.raises(LitCacheError, match=words):
        read_config(raw | SMALL)


def test_alternating_experts_are_read_in_pieces(saved, monkeypatch):
    folder, oracle = saved("gpt_oss")
    monkeypatch.setattr(weights, "pieces", lambda shape: [(i, min(i + 3, shape[0])) for i in range(0, shape[0], 3)])
    assert_close(tiny.uncached(load(folder).model, IDS), oracles.logits(oracle, IDS))


@pytest.mark.parametrize("name", NAMES)
def test_quantised_weights(name, saved):
    folder, oracle = saved(name)
    expected = oracles.logits(oracle, IDS)
    error = stepped(LLM.load(folder, quantize="int8"), IDS) - expected
    assert 0 < error.abs().median() < 0.1 * expected.abs().median()


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("name", NAMES)
def test_the_training_loss_and_its_gradients(name, checkpointing, saved, monkeypatch):
    monkeypatch.setattr(attention, "_SCORES_AT_ONCE", 2000)
    folder, oracle = saved(name)
    model = load(folder).model
    objective = NextToken(model)
    objective.activation_checkpointing = checkpointing
    texts = [IDS[:30], IDS[30:45]]
    loss = objective([example(ids) for ids in texts])
    losses = [oracle(torch.tensor([ids]), labels=torch.tensor([ids])).loss * (len(ids) - 1) for ids in texts]
    assert_close(loss, sum(losses))

    pairs = [(model.transformer.wte.weight, oracle.model.embed_tokens.weight)]
    if name == "gpt_oss":
        pairs.append((model.transformer.h[0].attn.sinks, oracle.model.layers[0].self_attn.sinks))
    ours, theirs = zip(*pairs, strict=True)
    for actual, expected in zip(torch.autograd.grad(loss, ours), torch.autograd.grad(sum(losses), theirs), strict=True):
        assert_close(actual, expected, 1e-3)


@pytest.mark.parametrize("policy", ["window", "h2o"])
@pytest.mark.parametrize("name", NAMES)
def test_a_bounded_cache_is_the_same_however_it_is_fed(name, policy, saved):
    """Training keeps its own entries, so it is an oracle for which of them a later block sees."""
    folder, oracle = saved(name)
    model = load(folder).model
    loss = NextTokenThroughCache(model, TrainingCache(model, CacheArgs(kv_cache=policy, kv_budget=16)))([example(IDS)])
    for model.backend, size in (("auto", 59), ("torch", 7)):
        model.set_kv_caches(kv_cache=policy, kv_budget=16)
        logits = torch.cat([model.step({0: IDS[:59][start : start + size]})[0] for start in range(0, 59, size)])
        assert_close(torch.nn.functional.cross_entropy(logits, torch.tensor(IDS[1:]), reduction="sum"), loss)
    assert not torch.allclose(logits, oracles.logits(oracle, IDS[:59]), atol=1e-2)


@pytest.mark.parametrize("name", ["gemma2", "gpt_oss"])
def test_a_policy_sees_the_real_attention_weights(name, saved):
    seen = {}

    class Spy(EvictingKVCache):
        uses_attention = True

        def score(self, entries):
            seen.setdefault(entries.layer.index, entries.attention)
            return entries.positions.float()

    folder, oracle = saved(name)
    model = load(folder).model
    model.set_kv_caches(kv_cache=Spy(16))
    model.step({0: IDS[:21]})
    with torch.no_grad():
        expected = oracle(torch.tensor([IDS[:20]]), output_attentions=True).attentions[1][0]
    assert_close(seen[1], expected.unflatten(0, (2, 2)).mean(1)[:, 16:])


@pytest.mark.parametrize("option", [{"attention_sinks": True}, {"attention_logit_softcapping": 2.0}], ids=str)
def test_quantised_keys_get_a_basis_but_no_centre(option):
    model = tiny.model("dense", attn_bias=True, rope_base=None, **option)
    with torch.no_grad():
        for block in model.transformer.h:
            block.attn.qkv.bias[:48:12] = 30  # in each query head
    model.set_kv_caches(kv_dtype="int8")
    bases = [driver.layer.key_basis for driver in model.executor.pool.layout.drivers]
    assert all(basis is not None and not basis.centres.any() for basis in bases)


@pytest.mark.parametrize(("name", "words"), [("gemma2", "soft cap"), ("gpt_oss", "sinks"), ("gemma4_text", "read")])
def test_a_whole_cache_is_refused_where_it_would_ignore_something(name, words, saved):
    class Own(DenseKVCache):
        def attend(self, q, k, v, state, positions):
            return q

    with pytest.raises(CacheError, match=words):
        load(saved(name)[0]).model.set_kv_caches(kv_cache=Own())


def test_a_replaced_attention_is_refused_beside_a_cap():
    model = tiny.model("dense", attention_logit_softcapping=2.0)
    model.mha.scaled_dot_product_attention = lambda query, *_, **__: query
    with pytest.raises(LitCacheError, match="soft cap"):
        tiny.uncached(model, IDS)


@pytest.mark.parametrize(
    ("name", "values_of_a_token"),
    [("gemma2", 2 * 2 * 2 * 16), ("gpt_oss", 2 * 2 * 2 * 16), ("gemma4_text", 2 * 24), ("gemma4_text-moe", 4 * 24)],
)
def test_only_full_attention_with_its_own_keys_grows(name, values_of_a_token, saved):
    """That is layers x 2 x KV heads x size, of float32. The lengths are past every window and its slack."""
    config = load(saved(name)[0]).model.config
    config.block_size = 2048
    model = GPT(config).eval()
    sizes = [model.set_kv_caches(max_seq_length=length, fixed=True).nbytes for length in (1024, 2048)]
    assert sizes[1] - sizes[0] == 1024 * 4 * values_of_a_token
    assert len(model.executor.pool.layout.drivers) == config.n_layer - config.kv_shared_layers


def test_a_shared_window_wraps(backend):
    model = tiny.model("windowed", backend, kv_shared_layers=2)
    ids = tiny.tokens(1150)
    model.set_kv_caches(batch_size=2)
    parts = [model.step({1: ids[:3], 0: part})[0] for part in (ids[:1100], ids[1100:1101], ids[1101:])]
    assert_close(torch.cat(parts), tiny.uncached(model, ids))


def test_a_long_prompt_skips_the_blocks_that_write_nothing(backend):
    options = {"precision": "32-true", "backend": backend, "prefix_reuse": False}
    llm = LLM.load(tiny.config("windowed", kv_shared_layers=2), "random", **options)
    tiny.randomize(llm.model)
    prompts = [tiny.tokens(length, seed=length) for length in (200, 90, 5)]
    expected = [tiny.greedy(llm.model, prompt, 3) for prompt in prompts]
    assert [reply.token_ids for reply in llm.complete(prompts, max_new_tokens=3, temperature=0)] == expected

    seen = []
    llm.model.transformer.h[-1].register_forward_hook(lambda block, inputs, output: seen.append(output.size(1)))
    assert llm.complete(prompts[0], max_new_tokens=1, temperature=0).token_ids == expected[0][:1]
    assert seen == [1]


def test_a_hook_on_either_block_of_a_shared_cache(saved):
    folder, oracle = saved("gemma4_text")
    llm = load(folder)
    for index in (2, 3):
        llm.model.transformer.h[index].register_forward_hook(lambda *_: None)
    assert_close(stepped(llm, IDS), oracles.logits(oracle, IDS))
    with pytest.raises(LitCacheError, match="cannot run alone"):
        llm.model.transformer.h[3](torch.zeros(1, 2, 40), None, llm.model.mha)


def test_spare_projections_are_skipped_only_in_shared_layers(saved, tmp_path):
    oracle = saved("gemma4_text")[1]
    oracle.save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    spare = {f"model.layers.4.self_attn.{name}.weight": torch.zeros(2) for name in ("k_proj", "v_proj", "k_norm")}
    save_file(tensors | spare, tmp_path / "model.safetensors")
    assert_close(tiny.uncached(load(tmp_path).model, IDS), oracles.logits(oracle, IDS))
    save_file(tensors | {"model.layers.1.self_attn.v_norm.weight": torch.zeros(2)}, tmp_path / "model.safetensors")
    with pytest.raises(LitCacheError, match="v_norm"):
        load(tmp_path)


@pytest.mark.parametrize("method", ["lora", "adapter_v2"])
def test_an_adapter_where_values_come_from_keys(method, saved):
    llm = adapt(load(saved("gemma4_text-moe")[0]), method)
    assert_close(stepped(llm, IDS), tiny.uncached(llm.model, IDS))


def test_blocks_that_share_caches_share_a_device():
    class ThirdOfThree:
        index, count = 2, 3

    model = tiny.model("windowed", n_layer=9, kv_shared_layers=4)
    keep_own_blocks(model, ThirdOfThree())
    assert model.block_owners == [0, 0, 1, 2, 2, 2, 2, 2, 2]
    with pytest.raises(LitCacheError, match="1 to 4 devices"):
        check_block_count(model.config, 5)
