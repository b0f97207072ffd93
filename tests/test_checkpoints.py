"""Hugging Face folders as they are found, and as they break."""

import json

import oracles
import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file, save_file
from tiny import assert_close, edit_json

from litcache import GPT, LLM, Config, LitCacheError
from litcache.checkpoint import save, weights
from litcache.model.config import presets

IDS = tiny.tokens(40)


def saved(folder, name="llama", **options):
    oracle = oracles.make(name)
    oracle.save_pretrained(folder, **options)
    return oracles.logits(oracle, IDS)


def logits(folder):
    return tiny.uncached(LLM.load(folder, distribute=None).model, IDS)


def edit_weights(folder, **changes):
    """Each value is a function of the tensors; one that gives None removes its tensor."""
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    merged = tensors | {name: change(tensors) for name, change in changes.items()}
    save_file({name: x.clone() for name, x in merged.items() if x is not None}, folder / "model.safetensors")


def test_shards_are_read_and_written(tmp_path, monkeypatch):
    expected = saved(tmp_path / "a", "qwen3_5", max_shard_size="40KB")
    monkeypatch.setattr(save, "SHARD_BYTES", 50_000)
    LLM.load(tmp_path / "a", distribute=None).save(tmp_path / "b")
    shards = sorted((tmp_path / "b").glob("model-*"))
    assert len(shards) > 2
    assert_close(oracles.logits(oracles.load(tmp_path / "b"), IDS), expected)
    shards[1].unlink()
    with pytest.raises(LitCacheError, match=f"{shards[1].name} is missing"):
        logits(tmp_path / "b")
    edit_json(tmp_path / "b/model.safetensors.index.json", weight_map={"x": "../a/config.json"})
    with pytest.raises(LitCacheError, match="its own folder"):
        logits(tmp_path / "b")


@pytest.mark.parametrize("original", [True, False], ids=["one by one", "stacked"])
def test_experts_in_either_form_and_read_in_pieces(tmp_path, monkeypatch, original):
    monkeypatch.setattr(weights, "pieces", lambda shape: [(i, min(i + 3, shape[0])) for i in range(0, shape[0], 3)])
    expected = saved(tmp_path, "qwen3_next", save_original_format=original)
    assert any("gate_up_proj" in name for name in load_file(tmp_path / "model.safetensors")) != original
    assert_close(logits(tmp_path), expected)


@pytest.mark.parametrize("family", ["Qwen3_5", "Qwen3_5Moe"])
@pytest.mark.parametrize("tie_at", [None, "top", "text"])
def test_a_multimodal_file(tmp_path, family, tie_at):
    vision = {
        "depth": 1,
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_heads": 2,
        "out_hidden_size": 40,
        "num_position_embeddings": 16,
    }
    text = oracles.HYBRID | oracles.EXPERTS | oracles.rope("default", mrope_section=[1, 1, 0], mrope_interleaved=True)
    config = getattr(transformers, f"{family}Config")(
        text_config=text, vision_config=vision, tie_word_embeddings=bool(tie_at)
    )
    oracle = tiny.randomize(getattr(transformers, f"{family}ForConditionalGeneration")(config))
    oracle.save_pretrained(tmp_path)
    edit_weights(tmp_path, **{"mtp.fc.weight": lambda _: torch.zeros(1)})
    inner = json.loads((tmp_path / "config.json").read_text())["text_config"] | {
        "tie_word_embeddings": tie_at == "text"
    }
    edit_json(tmp_path / "config.json", text_config=inner, tie_word_embeddings=tie_at == "top")
    assert_close(logits(tmp_path), oracles.logits(oracle, IDS))


def test_a_tied_model_with_its_head_present(tmp_path):
    expected, embedding = saved(tmp_path, "llama-linear"), "model.embed_tokens.weight"
    edit_weights(tmp_path, **{"lm_head.weight": lambda tensors: tensors[embedding]})
    model = LLM.load(tmp_path, distribute=None).model
    assert model.lm_head.weight is model.transformer.wte.weight
    edit_weights(tmp_path, **{"lm_head.weight": lambda tensors: 2 * tensors[embedding]})
    assert_close(logits(tmp_path), 2 * expected)
    edit_weights(tmp_path, **{"lm_head.weight": lambda tensors: tensors[embedding], embedding: lambda _: None})
    assert_close(logits(tmp_path), expected)


@pytest.mark.parametrize(
    ("name", "old"),
    [
        ("llama-linear", {"rope_theta": 500, "rope_scaling": {"type": "linear", "factor": 4}}),
        ("qwen3_5", {"rope_theta": 10000, "rope_scaling": None, "layer_types": ..., "full_attention_interval": 4}),
        (
            "gemma3_text",
            {
                "rope_theta": 9000,
                "rope_local_base_freq": 70,
                "rope_scaling": {"rope_type": "linear", "factor": 8},
                "layer_types": ...,
                "sliding_window_pattern": 3,
            },
        ),
        ("gpt_neox", {"rotary_pct": 0.25, "rotary_emb_base": 10000}),
        ("qwen2", {"layer_types": ...}),
        ("olmo_hybrid-nope", {"rope_theta": None}),
    ],
)
def test_older_spellings_give_the_same_logits(tmp_path, name, old):
    expected = saved(tmp_path, name)
    edit_json(tmp_path / "config.json", rope_parameters=..., **old)
    assert_close(logits(tmp_path), expected)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("llama", {"model_type": "bert"}, "'bert' is not supported"),
        ("llama", {"quantization_config": {"quant_method": "hqq"}}, "quantization_config"),
        ("llama", oracles.rope("dynamic", factor=2), "dynamic"),
        ("llama", oracles.rope("linear", factor=2, llama_4_scaling_beta=0.1), "llama_4_scaling_beta"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"sliding_window": 8}, "sliding_window"),
        ("llama", {"hidden_act": "mish"}, "hidden_act.*mish"),
        ("llama", {"hidden_size": ...}, "hidden_size is missing"),
        ("llama", {"hidden_size": "40"}, "whole number"),
        ("llama", {"num_hidden_layers": 10**9}, "n_layer"),
        ("llama", {"num_hidden_layers": 3}, "unknown model.layers.3"),
        ("llama", {"num_hidden_layers": 5}, "lacks model.layers.4"),
        ("llama", {"intermediate_size": 50}, r"is \[52, 40\], not \[50, 40\]"),
        ("llama", {"rope_parameters": [1]}, "wrong type"),
        ("llama-linear", {"tie_word_embeddings": False}, "lacks lm_head.weight"),
        ("gemma3_text", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("qwen3_5", {"attn_output_gate": False}, "attn_output_gate"),
        ("qwen3_5", {"hidden_act": "gelu"}, "hidden_act"),
        ("qwen3_5", {"layer_types": ["mamba"] * 4}, "mamba"),
    ],
)
def test_a_setting_is_honoured_or_refused_by_name(tmp_path, name, changes, message):
    saved(tmp_path, name)
    edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(LitCacheError, match=message):
        logits(tmp_path)


@pytest.mark.parametrize("is_tied", [False, True])
def test_quantised_weights_are_refused(tmp_path, is_tied):
    saved(tmp_path)
    edit_json(tmp_path / "config.json", tie_word_embeddings=is_tied)
    edit_weights(tmp_path, **{"lm_head.weight": lambda tensors: tensors["lm_head.weight"].to(torch.float8_e4m3fn)})
    with pytest.raises(LitCacheError, match=r"lm_head\.weight.*F8_E4M3"):
        logits(tmp_path)


@pytest.mark.parametrize(
    "name", ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json", "generation_config.json"]
)
@pytest.mark.parametrize("spoil", [lambda data: data[: len(data) // 2], lambda data: b"[" * 10**5, lambda data: b"[]"])
def test_a_damaged_file_is_named(folder, name, spoil):
    (folder / name).write_bytes(spoil((folder / name).read_bytes()))
    with pytest.raises(LitCacheError, match=name):
        LLM.load(folder)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_missing_file_is_named(folder, name):
    (folder / name).unlink()
    with pytest.raises(LitCacheError, match=name):
        LLM.load(folder).generate("Hi")


def test_a_reply_ends_at_any_of_the_end_tokens(tmp_path):
    saved(tmp_path, "qwen3_5")
    tiny.write_tokenizer(tmp_path)
    text = json.loads((tmp_path / "config.json").read_text()) | {"eos_token_id": 11}
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "qwen3_5", "eos_token_id": 10, "text_config": text})
    )
    edit_json(tmp_path / "generation_config.json", eos_token_id=[12, 13])
    LLM.load(tmp_path, distribute=None).save(tmp_path / "again")
    for llm in (LLM.load(tmp_path), LLM.load(tmp_path / "again")):
        for token in (2, 10, 11, 12, 13, 14):
            reply = llm.complete(
                [5], None, 3, logits_processor=lambda _, x, t=token: x.index_fill(0, torch.tensor(t), 1e9)
            )
            assert reply.token_ids == [token] * (3 if token == 14 else 1)


def test_a_model_that_no_family_fits_saves_in_our_own_layout(kind, tmp_path, tokenizer_dir):
    llm = tiny.llm(kind, tokenizer_dir, precision="bf16-true")
    llm.save(tmp_path / "out")
    again = LLM.load(tmp_path / "out", distribute=None)
    assert again.config == llm.config
    torch.testing.assert_close(again.model.state_dict(), llm.model.state_dict(), rtol=0, atol=0)
    assert again.generate("Hi", max_new_tokens=5) == llm.generate("Hi", max_new_tokens=5)
    with pytest.raises(LitCacheError, match="not an empty folder"):
        llm.save(tmp_path / "out")


@pytest.mark.parametrize("init", ["pretrained", "random"])
def test_config_json_stands_for_its_folder(folder, init):
    assert LLM.load(folder / "config.json", init=init).config == LLM.load(folder).config


def test_a_newer_folder_is_refused(folder):
    edit_json(folder / "config.json", format_version=2)
    with pytest.raises(LitCacheError, match="Upgrade"):
        LLM.load(folder)


@pytest.mark.parametrize("name", presets())
def test_each_built_in_config_builds(name):
    if name.endswith("tiny"):
        assert LLM.load(name, init="random", distribute=None).complete([1, 2], max_new_tokens=2).backend == "native"
        return
    with torch.device("meta"):
        count = sum(weight.numel() for weight in GPT.from_name(name).parameters())
    size = name.rpartition("-")[2]
    assert count == pytest.approx(float(size[:-1]) * {"m": 1e6, "b": 1e9}[size[-1]], rel=0.13)


@pytest.mark.parametrize(("name", "expected"), [("gdn2-hybrid-1.3b", 1_300_314_384), ("gdn2-1.3b", 1_302_638_112)])
def test_the_published_gdn2_shapes(name, expected):
    with torch.device("meta"):
        assert sum(weight.numel() for weight in GPT.from_name(name).transformer.h.parameters()) == expected


def test_a_config_file_as_people_write_it(tmp_path):
    (tmp_path / "c.yaml").write_text(
        "norm_eps: 2e-5\r\nlayer_types: gdn, attention\r\nn_layer: 4", encoding="utf-8-sig"
    )
    config = Config.from_file(tmp_path / "c.yaml")
    assert (config.norm_eps, config.layer_types) == (2e-5, ("gdn", "attention") * 2)
    with pytest.raises(LitCacheError, match="Did you mean 'n_layer'"):
        Config.from_file(tmp_path / "c.yaml", n_layers=2)
    for name, model in (("c.yaml", tmp_path / "c.yaml"), ("model_config.yaml", tmp_path)):
        (tmp_path / name).write_text("")
        with pytest.raises(LitCacheError, match=f"{name} has no settings"):
            LLM.load(model, init="random")


def test_weights_read_late_come_from_the_same_file_or_not_at_all(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(folder.parent)
    moved, stale = (LLM.load(folder.name, distribute=None) for _ in range(2))
    monkeypatch.chdir(folder)
    assert torch.equal(moved.model.lm_head.weight, LLM.load(folder).model.lm_head.weight)
    tiny.llm("hybrid").save(tmp_path / "other")
    (tmp_path / "other/model.safetensors").replace(folder / "model.safetensors")
    with pytest.raises(LitCacheError, match="has changed since"):
        stale.generate("Hi")


def test_yarns_attn_factor_is_ignored_as_in_transformers(tmp_path):
    saved(tmp_path, "qwen2-yarn")
    edit_json(tmp_path / "config.json", **oracles.rope("yarn", factor=4.0, attn_factor=0.878, **oracles.ORIGINAL))
    with pytest.warns(UserWarning, match="attn_factor .* is ignored"):
        ours = logits(tmp_path)
    assert_close(ours, oracles.logits(oracles.load(tmp_path), IDS))
