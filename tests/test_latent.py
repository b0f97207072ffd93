"""Latent attention, beyond what every family is tested for."""

import json

import oracles
import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file
from test_adapters import adapt, load
from test_peft import peft_logits, stepped, train_in_peft
from tiny import assert_close

from litcache import LLM, CacheError, Config, LitCacheError
from litcache.kvcache import Compressor
from litcache.testing import check_kv_cache

IDS = tiny.tokens(40)
LATENT = {"layer_types": ["latent_attention"], "latent_size": 20, "latent_rotary_size": 4, "latent_value_size": 6}

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


@pytest.fixture(scope="module")
def oracle():
    return oracles.make("deepseek_v3")


@pytest.fixture(scope="module")
def base(oracle, tmp_path_factory):
    folder = tmp_path_factory.mktemp("deepseek")
    oracle.save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("kv_dtype", "per_layer"), [("float16", 576 * 2), ("int8", 576 + 9 * 4), ("int4", 288 + 18 * 4)]
)
def test_a_token_takes_the_bytes_of_one_latent(kv_dtype, per_layer):
    model = tiny.model("dense", **LATENT | {"latent_size": 512, "latent_rotary_size": 64}, head_size=70, n_layer=2)
    memory = model.set_kv_caches(max_seq_length=128, kv_dtype=kv_dtype)
    model.step({0: tiny.tokens(128)})
    assert memory.nbytes == 128 * 2 * per_layer


@pytest.mark.parametrize(
    "options",
    [
        {"kv_cache": "h2o", "kv_budget": 16},
        {"kv_cache": "window", "kv_budget": 16, "kv_dtype": "int8"},
        {"kv_cache": "plain_cache.PlainCache", "exact": True},
    ],
    ids=lambda options: options["kv_cache"],
)
def test_other_caches_keep_their_promises(options):
    check_kv_cache(config=tiny.config("dense", **LATENT, n_layer=1), **options)


def test_a_shared_segment_and_a_shift(backend):
    model = tiny.model("dense", backend, **LATENT, latent_rope_interleaved=True, n_layer=1)
    memory, ids = model.set_kv_caches(batch_size=2), tiny.tokens(303)
    model.step({0: ids[:300]})
    alone = memory.nbytes
    memory.fork(0, 1)
    assert memory.nbytes < 2 * alone
    assert_close(model.step({1: ids[300:]})[1], tiny.uncached(model, ids)[300:])
    memory.shift(0, 10, 290)  # which is exact in a model of one layer
    assert_close(model.step({0: ids[300:]})[0], tiny.uncached(model, ids[:10] + ids[290:])[-3:])


def test_a_compressor_sees_the_norms_of_the_expanded_values(base, oracle):
    seen, expanded = [], []

    class Spy(Compressor):
        def score(self, entries):
            seen.append(entries.value_output_norms)
            return entries.positions.float()

    model = load(base).model
    memory = model.set_kv_caches()
    model.step({0: IDS})
    memory.compress(0, Spy(), keep=0.5)
    attention = oracle.model.layers[0].self_attn
    with attention.kv_b_proj.register_forward_hook(lambda module, inputs, output: expanded.append(output)):
        oracles.logits(oracle, IDS)
    values = expanded[0].view(len(IDS), 4, -1)[..., 10:]
    outputs = torch.einsum("thv,ohv->hto", values, attention.o_proj.weight.view(-1, 4, 6))
    assert_close(seen[0][0], outputs.norm(dim=-1))


def test_gradients_equal_the_oracles(base, oracle):
    model, ids = load(base).model, torch.tensor([IDS])
    model(ids).square().mean().backward()
    theirs = oracle.model.layers[2]
    wanted = [theirs.self_attn.kv_b_proj.weight, theirs.self_attn.kv_a_proj_with_mqa.weight, theirs.mlp.gate.weight]
    expected = torch.autograd.grad(oracle(ids, use_cache=False).logits.square().mean(), wanted)
    block = model.transformer.h[2]
    for layer, gradient in zip((block.attn.kv_up, block.attn.kv_down, block.mlp.gate), expected, strict=True):
        assert_close(layer.weight.grad, gradient)
    assert not block.mlp.selection_bias.grad.any()


@pytest.mark.parametrize("use_dora", [False, True])
def test_an_adapter_on_the_up_projection_is_folded_in_but_cannot_be_mixed(base, tmp_path, use_dora):
    folded = train_in_peft(base, tmp_path / "folded", target_modules=["kv_b_proj", "q_b_proj"], use_dora=use_dora)
    assert_close(stepped(load(base, adapter=folded), IDS), peft_logits(base, folded, IDS))
    other = train_in_peft(base, tmp_path / "other", target_modules=["kv_a_proj_with_mqa"])
    for options in ({"adapters": {"a": folded}}, {"adapter": folded, "adapters": {"a": other}}):
        with pytest.raises(LitCacheError, match="kv_b_proj"):
            load(base, **options)
    reply = load(base, adapters={"a": other}).complete(IDS, adapter="a", max_new_tokens=1, temperature=0, logprobs=0)
    expected = float(peft_logits(base, other, IDS)[-1].log_softmax(-1).max())
    assert reply.logprobs[0].logprob == pytest.approx(expected, abs=1e-3)


def test_the_bias_of_adapter_v2_is_folded_in(base):
    llm, oracle = adapt(load(base), "adapter_v2"), oracles.make("deepseek_v3")
    for name, module in llm.model.named_modules():
        if not name.endswith("kv_up") and getattr(module, "adapter", None) is not None:
            module.adapter = None
    plain = load(base).model.state_dict()
    llm.model.load_state_dict(plain, strict=False)  # the norms that were trained
    for block, layer in zip(llm.model.transformer.h, oracle.model.layers, strict=True):
        rescale = block.attn.kv_up.adapter
        layer.self_attn.kv_b_proj.register_forward_hook(lambda module, x, y, rescale=rescale: rescale(x[0], y))
    assert_close(stepped(llm, IDS), oracles.logits(oracle, IDS))


def test_quantised_weights(base, oracle):
    logits, expected = stepped(load(base, quantize="int8"), IDS), oracles.logits(oracle, IDS)
    assert 0 < (logits - expected).abs().median() < 0.05 * expected.abs().median()


def test_the_prediction_head_after_the_last_layer_is_skipped(base, oracle, tmp_path):
    (tmp_path / "config.json").write_text((base / "config.json").read_text())
    tensors = load_file(base / "model.safetensors") | {"model.layers.4.eh_proj.weight": torch.zeros(40, 80)}
    save_file(tensors, tmp_path / "model.safetensors")
    assert_close(tiny.uncached(load(tmp_path).model, IDS), oracles.logits(oracle, IDS))


def test_a_refit_is_refused_before_the_text_is_read(base):
    llm = load(base)
    llm.model.transformer.wte.register_forward_hook(lambda *_: pytest.fail("The text was read."))
    with pytest.raises(CacheError, match="no refit"):
        llm.prefill(IDS, compress="best", keep=0.5)


def test_what_needs_values_of_their_own_is_refused(base):
    model = load(base).model
    with pytest.raises(CacheError, match="one latent"):
        model.set_kv_caches(kv_dtype="int8,int4")
    memory = model.set_kv_caches()
    model.step({0: IDS})
    with pytest.raises(CacheError, match="no refit"):
        memory.compress(0, "best", keep=0.5)
    with pytest.raises(LitCacheError, match="latent attention"):
        adapt(load(base), "adapter")


@pytest.mark.parametrize(
    ("setting", "value", "named"),
    [
        ("scoring_func", "softmax", None),
        ("topk_method", "greedy", None),
        ("moe_layer_freq", 2, None),
        ("num_key_value_heads", 2, None),
        ("kv_lora_rank", None, None),
        ("qk_nope_head_dim", "10", None),
        ("mlp_layer_types", ["dense"], None),
        ("n_group", 5, "moe_groups"),
        ("num_experts_per_tok", 7, "n_expert_per_token"),
    ],
)
def test_a_setting_that_cannot_be_followed_is_named(base, tmp_path, setting, value, named):
    (tmp_path / "config.json").write_text(json.dumps(json.loads((base / "config.json").read_text()) | {setting: value}))
    with pytest.raises(LitCacheError, match=named or setting):
        LLM.load(tmp_path, init="random")


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"layer_types": ["attention"]}, "no layer uses it"),
        ({"latent_rotary_size": 3}, "latent_rotary_size"),
        ({"latent_value_size": 0}, "latent_value_size"),
        ({"norm_qk": "head"}, "norm_qk"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(change, named):
    with pytest.raises(LitCacheError, match=named):
        Config(**LATENT | change)
