"""LoRA against peft, the prefix adapters against their definition, and all of them through the caches."""

import json
import shutil
from pathlib import Path

import oracles
import peft
import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file
from tiny import assert_close

from litcache import LLM, LitCacheError
from litcache.adapters import lora
from litcache.adapters.peft import LoRA
from litcache.adapters.prefix import PrefixAdapter
from litcache.cli import main

IDS = tiny.tokens(23)
FIXTURES = Path(__file__).parent / "fixtures"
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


@torch.no_grad()
def shake(weights, seed=1):
    generator = torch.Generator().manual_seed(seed)
    for weight in weights:
        weight += torch.randn(weight.shape, generator=generator) * 0.1


def adapt(llm, method="lora", roles=lora.ROLES[:-1], seed=1):
    loaded = llm.session.loaded
    if method == "lora":
        targets = lora.linear_targets(llm.model, loaded.family)
        loaded.adapter = LoRA(llm.model, lora.new_pairs(llm.model, targets, [], roles, 3, 5, 0), targets, 0.1)
    else:
        loaded.adapter = PrefixAdapter(llm.model, method, 3, 1)
    shake(loaded.adapter.parameters(), seed)
    return llm


def load(folder, **options):
    return LLM.load(folder, precision="32-true", **options)


def save_peft(family, folder, **settings):
    oracles.make(family).save_pretrained(folder / "base")
    config = peft.LoraConfig(**{"r": 3, "lora_alpha": 5, "target_modules": "all-linear"} | settings)
    theirs = peft.get_peft_model(oracles.load(folder / "base"), config).eval()
    shake(weight for weight in theirs.parameters() if weight.requires_grad)
    theirs.save_pretrained(folder / "lora")
    return theirs


@pytest.mark.parametrize("family", ["llama", "qwen3_5", "olmo_hybrid", "phi3", "gpt_neox", "gpt2"])
def test_peft_and_litcache_read_each_others_lora(family, tmp_path):
    theirs = save_peft(family, tmp_path)
    ours = load(tmp_path / "lora")
    assert_close(tiny.uncached(ours.model, IDS), oracles.logits(theirs, IDS))

    ours = adapt(load(tmp_path / "base"))
    ours.save(tmp_path / "ours")
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "ours", dtype=torch.float32)
    assert_close(tiny.uncached(ours.model, IDS), oracles.logits(theirs, IDS))
    assert not torch.allclose(oracles.logits(theirs, IDS), tiny.uncached(load(tmp_path / "base").model, IDS), atol=0.01)


def test_fused_projections_are_permuted_as_their_weights_are(tmp_path):
    theirs = save_peft("qwen3_next", tmp_path, target_modules=["in_proj_qkvz", "in_proj_ba", "q_proj", "out_proj"])
    assert_close(tiny.uncached(load(tmp_path / "lora").model, IDS), oracles.logits(theirs, IDS))


def test_ranks_and_scales_follow_the_config(tmp_path):
    settings = {"use_rslora": True, "rank_pattern": {"v_proj": 5}, "alpha_pattern": {"layers.1.mlp.up_proj": 20}}
    theirs = save_peft("llama", tmp_path, target_modules=["v_proj", "up_proj", "lm_head"], **settings)
    ours = load(tmp_path / "base", adapter=tmp_path / "lora")
    assert_close(tiny.uncached(ours.model, IDS), oracles.logits(theirs, IDS))
    ours.save(tmp_path / "again")
    again = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "again", dtype=torch.float32)
    assert_close(oracles.logits(again, IDS), oracles.logits(theirs, IDS))


def test_every_tensor_is_used_or_loading_fails(tmp_path):
    theirs = save_peft("qwen3_5", tmp_path)
    path, config = tmp_path / "lora/adapter_model.safetensors", tmp_path / "lora/adapter_config.json"
    tensors = {name: x.clone() for name, x in load_file(path).items()}
    save_file({name.replace(".layers.", ".language_model.layers."): x for name, x in tensors.items()}, path)
    assert_close(tiny.uncached(load(tmp_path / "lora").model, IDS), oracles.logits(theirs, IDS))
    save_file(tensors | {"base_model.model.model.layers.0.nothing.lora_A.weight": torch.ones(3, 40)}, path)
    with pytest.raises(LitCacheError, match=r"nothing\.lora_A"):
        load(tmp_path / "lora")
    save_file(dict(list(tensors.items())[1:]), path)
    with pytest.raises(LitCacheError, match="has an A of"):
        load(tmp_path / "lora")
    save_file(tensors, path)
    tiny.edit_json(config, use_dora=True)
    with pytest.raises(LitCacheError, match="use_dora=True, which does not fit its tensors"):
        load(tmp_path / "lora")


@pytest.mark.parametrize("roles", ["q", "k", "v", "qk", "qv", "kv", "qkv"])
@pytest.mark.parametrize("kind", ["dense", "hybrid"])
def test_merging_moves_only_the_adapted_rows(kind, roles):
    llm = adapt(tiny.llm(kind), roles=[role for role in lora.ROLES[:3] if role[0] in roles])
    unmerged, before = tiny.uncached(llm.model, IDS), [m.qkv.weight.clone() for m in llm.model.mixers()]
    for _ in range(2):
        lora.merge(llm.model)
        assert_close(tiny.uncached(llm.model, IDS), unmerged)
    for mixer, weight in zip(llm.model.mixers(), before, strict=True):
        moved = [bool(part.any()) for part in (mixer.qkv.weight != weight).split(mixer.widths)]
        assert moved == [letter in roles for letter in "qkv"]


def test_the_prefix_is_a_separate_softmax_without_rope():
    llm = adapt(tiny.llm("dense"), "adapter")
    attn, y, query = llm.model.transformer.h[2].attn, *torch.randn(2, 1, 5, 4, 12)
    _, k, v = (attn.adapter.adapter_wte @ attn.qkv.weight.T).split([48, 24, 24], dim=-1)
    k, v = (x.view(3, 2, 12).repeat_interleave(2, dim=1) for x in (k, v))
    weights = (torch.einsum("bthd,phd->bthp", query, k) / 12**0.5).softmax(-1)
    expected = y + attn.adapter.gating_factor * torch.einsum("bthp,phd->bthd", weights, v)
    assert_close(attn.adapter(y, query, llm.model.mha, attn), expected)


@pytest.mark.parametrize("method", ["lora", "adapter", "adapter_v2"])
@pytest.mark.parametrize("kind", ["dense", "hybrid", "windowed_hybrid"])
def test_adapters_decode_as_they_train(method, kind, backend):
    llm = tiny.llm(kind, backend=backend)
    plain, model = tiny.uncached(llm.model, IDS), adapt(llm, method).model
    expected = tiny.uncached(model, IDS)
    assert not torch.allclose(expected, plain, atol=1e-3)
    model.set_kv_caches(batch_size=2)
    parts = [model.step({0: IDS[a:b], 1: [7]})[0] for a, b in ((0, 19), (19, 20), (20, 21), (21, 23))]
    assert_close(torch.cat(parts), expected)
    assert model.executor.runner.backend == ("native" if backend == "auto" else "torch")
    assert not model.executor.runner.unrecordable & {*model.transformer.h, model.lm_head}


@pytest.mark.parametrize("method", ["lora", "adapter_v2"])
@pytest.mark.parametrize("cache", [{"kv_cache": "h2o", "kv_budget": 8}, {"kv_dtype": "int8"}])
def test_adapters_work_with_other_caches(method, cache):
    native, reference = (adapt(tiny.llm("hybrid", backend=b, **cache), method) for b in tiny.BACKENDS)
    assert native.memory and reference.memory
    assert_close(native.model.step({0: IDS})[0], reference.model.step({0: IDS})[0], 3e-3)


def test_no_prefix_or_saved_cache_outlives_its_adapter(tmp_path):
    def reply(llm):
        return llm.complete(IDS, max_new_tokens=4, logprobs=0)

    llm = tiny.llm("hybrid")
    llm.save(tmp_path / "base")
    reply(llm)
    llm.save_cache(tmp_path / "plain.cache")
    for seed in (1, 2):  # the second overwrites the first
        shutil.rmtree(tmp_path / "lora", ignore_errors=True)
        made = adapt(load(tmp_path / "base"), seed=seed)
        made.save(tmp_path / "lora")
        assert reply(load(tmp_path / "lora")).logprobs == reply(made).logprobs
    with pytest.raises(LitCacheError, match="another model"):
        made.load_cache(tmp_path / "plain.cache")
    warm = reply(adapt(llm, seed=2))
    assert (warm.cached_tokens, warm.token_ids) == (0, reply(made).token_ids)


def test_export_merges_for_transformers(tmp_path, capsys):
    theirs = save_peft("qwen3_5-biased", tmp_path)
    assert main(["export", str(tmp_path / "lora"), "--out_dir", str(tmp_path / "merged")]) == 0
    assert_close(oracles.logits(oracles.load(tmp_path / "merged"), IDS), oracles.logits(theirs, IDS))
    adapt(load(tmp_path / "base"), "adapter").save(tmp_path / "prefix")
    assert main(["export", str(tmp_path / "prefix"), "--out_dir", str(tmp_path / "other")]) == 1
    assert "cannot be merged" in capsys.readouterr().err and not (tmp_path / "other").exists()


@pytest.mark.parametrize("name", ["lora-v1", "adapter-v1"])
def test_stored_adapters_open(name):
    expected = json.loads((FIXTURES / name / "logits.json").read_text())
    llm = load(FIXTURES / "model-v1", adapter=FIXTURES / name)
    assert_close(tiny.uncached(llm.model, [1, 2, 3, 4])[-1], torch.tensor(expected))
