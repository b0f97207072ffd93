"""LitGPT folders and NVlabs-layout checkpoints."""

import json
import shutil
from pathlib import Path

import oracles
import pytest
import tiny
import torch
import yaml
from tiny import assert_close

from litcache import LLM, LitCacheError
from litcache.text.prompts import encode_prompt

LITGPT = Path(__file__).parent / "fixtures/litgpt"
IDS = [i % 13 for i in range(40)]


@pytest.fixture
def lit(tmp_path):
    return shutil.copytree(LITGPT / "Llama-3.2-1B", tmp_path / "lit")


def last_logits(path):
    return (
        LLM.load(path, distribute=None, precision="32-true").complete(IDS, max_new_tokens=1, logprobs=999).logprobs[0]
    )


@pytest.mark.parametrize("source", sorted(LITGPT.glob("*/lit_model.pth")), ids=lambda path: path.parent.name)
def test_a_litgpt_folder_gives_litgpts_logits_and_saves_for_transformers(source, tmp_path):
    llm, expected = LLM.load(source.parent, distribute=None), json.loads(source.with_name("logits.json").read_text())
    llm.model.set_kv_caches()
    assert_close(llm.model.step({0: IDS})[0][-1], torch.tensor(expected))
    llm.save(tmp_path / "out")
    if "pythia" not in source.parent.name:  # transformers' has no head size of its own
        assert_close(oracles.logits(oracles.load(tmp_path / "out"), IDS)[-1], torch.tensor(expected))


@pytest.mark.parametrize(
    ("style", "expected"), [*json.loads((LITGPT / "prompts.json").read_text()).items(), ("Default", "Hi")]
)
def test_prompt_styles(lit, style, expected):
    tiny.write_tokenizer(lit)
    (lit / "prompt_style.yaml").write_text(f"class_path: litgpt.prompts.{style}\n")
    LLM.load(lit).save(lit / "out")
    for tokenizer in (LLM.load(lit).tokenizer, LLM.load(lit / "out").tokenizer):
        text = tokenizer.decode(encode_prompt(tokenizer, "Hi", None, False, None).ids, skip_special_tokens=False)
        assert text == expected.removeprefix("<|begin_of_text|>")  # a tokenizer that has one adds it


def test_a_training_checkpoint_with_the_older_interleaved_rows(lit):
    (lit / "model_config.yaml").write_text((LITGPT / "pythia-14m/model_config.yaml").read_text())
    weights = torch.load(LITGPT / "pythia-14m/lit_model.pth")
    for name in [name for name in weights if ".qkv." in name]:
        weights[name.replace("qkv", "attn")] = weights.pop(name).unflatten(0, (3, 2, 8)).transpose(0, 1).flatten(0, 2)
    torch.save({"model": weights, "step_count": 7}, lit / "lit_model.pth")
    assert last_logits(lit) == last_logits(LITGPT / "pythia-14m")


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_nothing_that_a_checkpoint_brings_is_run(lit):
    (lit / "prompt_style.yaml").write_text("class_path: os.abort\n")
    with pytest.raises(LitCacheError, match=r"os\.abort"):
        LLM.load(lit)
    torch.save({"weight": Trap(lit / "sprung")}, lit / "lit_model.pth")
    with pytest.raises(LitCacheError, match="could run code"):
        LLM.load(lit)
    assert not (lit / "sprung").exists()


@pytest.mark.parametrize(
    "change",
    [
        {"final_logit_softcapping": 30.0},
        {"shared_attention_norm": True},
        {"mlp_class_name": "LLaMAMoE"},
        {"a_new_setting": 1},
    ],
)
def test_a_litgpt_setting_is_refused_by_name(lit, change):
    path = lit / "model_config.yaml"
    path.write_text(yaml.dump(yaml.safe_load(path.read_text()) | change))
    with pytest.raises(LitCacheError, match=next(iter(change))):
        LLM.load(lit)


def test_damaged_and_unmerged_folders(lit):
    weights = lit / "lit_model.pth"
    weights.write_bytes(weights.read_bytes()[:2000])
    with pytest.raises(LitCacheError, match=r"lit_model\.pth is .*damaged"):
        LLM.load(lit)
    weights.rename(lit / "lit_model.pth.lora")
    with pytest.raises(LitCacheError, match="merge_lora"):
        LLM.load(lit)


@pytest.mark.parametrize("spoil", [torch.Tensor.to_sparse, lambda weight: weight.to("meta")], ids=["sparse", "meta"])
@pytest.mark.filterwarnings("ignore:.*[Ss]parse")
def test_a_tensor_without_plain_values_is_named(lit, spoil):
    weights = torch.load(lit / "lit_model.pth")
    torch.save(weights | {"lm_head.weight": spoil(weights["lm_head.weight"])}, lit / "lit_model.pth")
    with pytest.raises(LitCacheError, match=r"lm_head\.weight .* is sparse, or has no values"):
        LLM.load(lit)


def test_a_git_lfs_pointer_is_recognised(lit):
    (lit / "lit_model.pth").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(LitCacheError, match="git lfs pull"):
        LLM.load(lit)


def in_nvlabs_layout(model):
    renames = {
        "mlp.fc_1": "mlp.swiglu.w1",
        "mlp.fc_2": "mlp.swiglu.w2",
        "mlp.proj": "mlp.swiglu.w3",
        "attn.norm": "attn.o_norm",
    }
    renames |= {
        "attn.decay": "attn.f_proj",
        "attn.gate": "attn.g_proj",
        "attn.erase": "attn.b_proj",
        "attn.write": "attn.w_proj",
    }
    result = {}
    for name, weight in model.state_dict().items():
        recurrent = name.startswith(("transformer.h.0", "transformer.h.2"))
        for ours, theirs in (renames | ({"attn.proj": "attn.o_proj"} if recurrent else {})).items():
            name = name.replace(ours, theirs)
        if recurrent and name.endswith(("qkv.weight", "conv_weight")):
            for part, rows in zip("qkv", weight.split([20, 20, 24]), strict=True):
                new = name.replace("qkv.", f"{part}_proj.").replace("conv_weight", f"{part}_conv1d.weight")
                result[new] = rows[:, None] if "conv" in name else rows
        elif "qkv" in name:
            by_group = [rows.unflatten(0, (2, -1)) for rows in weight.split([40, 20, 20])]
            result[name.replace("qkv", "attn")] = torch.cat(by_group, dim=1).flatten(0, 1)
        else:
            result[name] = weight
    return result


@pytest.mark.parametrize("window", [2048, 6])
def test_an_nvlabs_checkpoint(tmp_path, window):
    model = tiny.model("windowed_hybrid", head_size=10, sliding_window_size=window)
    torch.save({"model": in_nvlabs_layout(model), "iter_num": 3}, tmp_path / "final-model-ckpt.pth")
    if window != 2048:
        (tmp_path / "model_config.yaml").write_text(f"local_window: {window}\nn_head: 4\nmamba_init: true\n")
    for path in (tmp_path, tmp_path / "final-model-ckpt.pth"):
        assert torch.equal(tiny.uncached(LLM.load(path, distribute=None).model, IDS), tiny.uncached(model, IDS))
