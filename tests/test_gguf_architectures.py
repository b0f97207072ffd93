"""Each architecture in both directions. The oracle is transformers, on the model that the file was made from."""

import contextlib
import dataclasses
import functools
from types import SimpleNamespace

import gguf_cases
import oracles
import pytest
import tiny
import torch
from gguf_writer import Content, convert
from tiny import assert_close

from litcache import LLM, LitCacheError
from litcache.checkpoint.families import FAMILIES, read_config
from litcache.checkpoint.gguf.architectures import ARCHITECTURES
from litcache.checkpoint.gguf.mtp import mtp_tensors
from litcache.checkpoint.gguf.tensors import same_shape
from litcache.checkpoint.gguf.writing import plan_file
from litcache.checkpoint.load import load_pretrained
from litcache.checkpoint.save import choose_family
from litcache.export.merged import MergedWeights
from litcache.export.tensors import TensorGroup
from litcache.loading import LoadedModel

IDS = tiny.tokens(40)

pytestmark = pytest.mark.filterwarnings("error::UserWarning:litcache")


@functools.cache
def oracle(case):
    model = gguf_cases.make(case)
    return model, oracles.logits(model, IDS)


def logits(path):
    return tiny.uncached(LLM.load(path, precision="32-true").model, IDS)


def exported_tensors(plan, folder):
    """What an export writes for the plan's tensors, all in float32."""
    tensors = {name: torch.full(tensor.shape, torch.nan) for name, tensor in plan.tensors.items()}

    def write(name, places, rows):
        values = rows.view(torch.float32)
        tensors[name].view(-1, values.size(1))[places] = values

    weights = MergedWeights(LoadedModel.open(folder))
    TensorGroup(plan.tensors, dict.fromkeys(tensors, "F32"), weights, SimpleNamespace(write=write)).write_the_rest()
    return tensors


def test_every_architecture_has_a_case_and_every_family_an_architecture():
    assert ARCHITECTURES.keys() - {case[0] for case in gguf_cases.CASES.values()} == {"qwen3vl", "qwen3vlmoe"}
    covered = {model_type for architecture in ARCHITECTURES.values() for model_type in architecture.model_types}
    assert FAMILIES.keys() - covered == {"olmo_hybrid", "gated_deltanet"}  # which llama.cpp does not have


@pytest.mark.parametrize("case", gguf_cases.CASES)
def test_both_directions(case, tmp_path):
    model, expected = oracle(case)
    content = convert(case, model)
    llm = LLM.load(content.write(tmp_path / "theirs.gguf"), precision="32-true")
    assert_close(tiny.uncached(llm.model, IDS), expected)
    assert choose_family(llm.model.config, llm.session.loaded.family)[0], "transformers could not load it once saved"

    model.save_pretrained(tmp_path / "original")
    original = LLM.load(tmp_path / "original").model
    with pytest.warns(UserWarning, match="sliding window") if case == "phi3" else contextlib.nullcontext():
        plan = plan_file(original.config, read_config(model.config.to_dict())[0])
    tensors = exported_tensors(plan, tmp_path / "original") | plan.constants
    assert plan.architecture == content.architecture and tensors.keys() == content.tensors.keys()
    for name, theirs in content.tensors.items():
        assert tensors[name].numel() == theirs.numel() and (
            theirs.ndim == 1 or same_shape(tensors[name].shape, theirs.shape)
        )
        assert torch.allclose(tensors[name].flatten(), theirs.flatten(), rtol=1e-5, atol=1e-7), name
    ours = Content(plan.architecture, plan.values, tensors, content.general)
    assert_close(logits(ours.write(tmp_path / "ours.gguf")), expected)


@pytest.mark.parametrize(
    ("case", "joins"),
    [
        ("qwen35", [("attn_qkv_gate", "attn_qkv", "attn_gate"), ("ssm_beta_alpha", "ssm_beta", "ssm_alpha")]),
        ("qwen35", [("attn_qkv", "attn_q", "attn_k", "attn_v")]),
        ("llama", [("attn_qkv", "attn_q", "attn_k", "attn_v")]),
        ("kimi-linear", [("attn_qkv", "attn_q", "attn_k", "attn_v")]),
    ],
)
def test_joined_tensors(case, joins, tmp_path):
    model, expected = oracle(case)
    content = convert(case, model)
    for join in joins:
        content.join(*join)
        assert any(f".{join[0]}." in name for name in content.tensors)
    assert_close(logits(content.write(tmp_path / "x.gguf")), expected)


@pytest.mark.parametrize("case", ["qwen35moe", "gemma4-moe", "gpt-oss"])
def test_joined_experts(case, tmp_path):
    model, expected = oracle(case)
    content = convert(case, model).join("ffn_gate_up_exps", "ffn_gate_exps", "ffn_up_exps", dim=1)
    assert_close(logits(content.write(tmp_path / "x.gguf")), expected)


def test_older_files(tmp_path):
    model, expected = oracle("qwen3next")
    content = convert("qwen3next", model)
    for index in range(3):
        del content.tensors[f"blk.{index}.attn_qkv.weight"], content.tensors[f"blk.{index}.attn_gate.weight"]
        content.tensors[f"blk.{index}.ssm_in.weight"] = model.model.layers[index].linear_attn.in_proj_qkvz.weight.data
    assert_close(logits(content.write(tmp_path / "next.gguf")), expected)

    model, expected = oracle("deepseek2")
    content = convert("deepseek2", model)
    for index, block in enumerate(model.model.layers):
        del content.tensors[f"blk.{index}.attn_k_b.weight"], content.tensors[f"blk.{index}.attn_v_b.weight"]
        content.tensors[f"blk.{index}.attn_kv_b.weight"] = block.self_attn.kv_b_proj.weight.data
    for key in ("attention.key_length", "attention.value_length"):
        content.values[key] = content.values.pop(key + "_mla")
    assert_close(logits(content.write(tmp_path / "latent.gguf")), expected)


@pytest.mark.parametrize("case", ["qwen3", "qwen3moe"])
def test_the_text_model_of_qwen3_vl(case, tmp_path):
    model, expected = oracle(case)
    content = convert(case, model)
    content.architecture = case.replace("qwen3", "qwen3vl")
    content.values |= {"rope.dimension_sections": [4, 2, 2, 0], "n_deepstack_layers": 3}
    assert_close(logits(content.write(tmp_path / "x.gguf")), expected)


def test_llama_3s_scaling_is_recognised(tmp_path):
    model, _ = oracle("llama-llama3")
    opened = load_pretrained(convert("llama-llama3", model).write(tmp_path / "x.gguf"), None, None)
    assert opened.model.config == read_config(model.config.to_dict())[1]


@pytest.mark.parametrize(("case", "is_joined"), [("qwen35", False), ("qwen35moe", False), ("qwen3next", True)])
def test_an_mtp_head_has_qwens_tensors_and_drafts(case, is_joined, tmp_path):
    model, _ = oracle(case)
    head = gguf_cases.mtp_head(model.state_dict(), model.config.hidden_size)
    content = convert(case, model, head)
    last_block = {name: tensor for name, tensor in content.tensors.items() if name.startswith("blk.4.")}
    if is_joined:
        content.join("attn_qkv", "attn_q", "attn_k", "attn_v")
        content.join("ffn_gate_up_exps", "ffn_gate_exps", "ffn_up_exps", dim=1)
    file = content.write(tmp_path / "x.gguf")

    opened = load_pretrained(file, None, None)
    found = opened.mtp.tensors()
    for name, tensor in head.items():
        if ".experts." not in name:
            assert torch.allclose(found[name], tensor, atol=1e-6), name
    written = mtp_tensors(opened.mtp, opened.model.config)
    assert written.keys() == last_block.keys()
    assert all(torch.allclose(written[name], tensor, atol=1e-6) for name, tensor in last_block.items())

    options = {"max_new_tokens": 6, "temperature": 0}
    expected = LLM.load(file).complete(IDS[:9], **options).token_ids
    assert LLM.load(file, draft="mtp").complete(IDS[:9], **options).token_ids == expected


def test_a_head_in_another_layout_is_named_when_saving(tmp_path):
    model, expected = oracle("deepseek2-glm")
    content = convert("deepseek2-glm", model)
    content.values |= {"block_count": 5, "nextn_predict_layers": 1}
    content.tensors["blk.4.nextn.enorm.weight"] = torch.ones(40)
    with pytest.warns(UserWarning, match="without its MTP head"):
        LLM.load(content.write(tmp_path / "x.gguf")).save(tmp_path / "saved")
    assert_close(oracles.logits(oracles.load(tmp_path / "saved"), IDS), expected)


@pytest.mark.parametrize("case", ["falcon-h1", "olmo2"])
def test_a_tied_head_is_written_where_llama_cpp_needs_one(case, tmp_path):
    model = gguf_cases.make(case, gguf_cases.settings(case) | {"tie_word_embeddings": True})
    model.save_pretrained(tmp_path / "original")
    original = LLM.load(tmp_path / "original").model
    plan = plan_file(original.config, read_config(model.config.to_dict())[0])
    tensors = exported_tensors(plan, tmp_path / "original")
    assert "output.weight" in tensors
    file = Content(plan.architecture, plan.values, tensors, {}).write(tmp_path / "x.gguf")
    assert_close(logits(file), oracles.logits(model, IDS))


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("mistral", "sliding_window_size"),
        ("gemma3_text", "attention_scores_scalar"),
        ("gpt_oss", "moe_swiglu_limit"),
        ("qwen3_next", "moe_renormalize"),
        ("smollm3", "nope_layers"),
        ("deepseek_v3", "RoPE"),
        ("lfm2", "no tensor for .*conv_bias"),
        ("qwen2-yarn", "head_size to be n_embd"),
        ("gemma4_text", "share their caches"),
        ("qwen3_5", "delta_key_size"),
        ("mamba2", "no biases"),
        ("olmo_hybrid", "no architecture for olmo_hybrid"),
    ],
)
def test_what_a_file_would_lose_is_refused(name, words):
    family, config = read_config(oracles.make(name).config.to_dict())
    with pytest.raises(LitCacheError, match=words):
        plan_file(config, family)


@pytest.mark.parametrize(("case", "words"), [("llama", "only part of a head"), ("qwen3", "the whole of each head")])
def test_partial_rope_is_refused_where_llama_cpp_has_none(case, words):
    family, config = read_config(oracle(case)[0].config.to_dict())
    with pytest.raises(LitCacheError, match=words):
        plan_file(dataclasses.replace(config, rotary_percentage=0.5), family)
