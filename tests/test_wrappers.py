"""The text part of multimodal files, against transformers' whole model."""

import copy
import json
import warnings

import oracles
import peft
import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file, save_file
from test_adapters import adapt
from test_peft import stepped
from tiny import assert_close

from litcache import LLM, LitCacheError

IDS = tiny.tokens(40)
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_TOWER = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 2,
    "out_hidden_size": 40,
    "num_position_embeddings": 16,
    "deepstack_visual_indexes": [0],
}
PIXTRAL = TOWER | {"model_type": "pixtral", "image_size": 28, "patch_size": 14, "head_dim": 8}
SIZES = {key: value for key, value in oracles.GROUPED.items() if value is not None}
M_ROPE = {"rope_scaling": {"rope_type": "default", "mrope_section": [4, 2, 2], "mrope_interleaved": True}}
MINISTRAL_ROPE = oracles.rope(
    "yarn", type="yarn", factor=8.0, mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.3, **oracles.ORIGINAL
)

# transformers' class, and a config.json that says as little as the published ones do.
CASES = {
    "gemma3": (
        "Gemma3",
        {
            "text_config": {
                "vocab_size": tiny.VOCAB,
                "hidden_size": 40,
                "intermediate_size": 52,
                "head_dim": 16,
                "num_hidden_layers": 6,
                "rope_scaling": {"factor": 8.0, "rope_type": "linear"},
                "sliding_window": 7,
            },
            "vision_config": TOWER | {"image_size": 28, "patch_size": 14, "vision_use_head": False},
            "mm_tokens_per_image": 4,
        },
    ),
    "gemma4": (
        "Gemma4",
        {
            "text_config": oracles.FAMILIES["gemma4_text"][1]
            | {"use_bidirectional_attention": "vision", "pad_token_id": 0},
            "vision_config": TOWER | {"head_dim": 8, "num_key_value_heads": 2, "position_embedding_size": 16},
        },
    ),
    "mistral3": (
        "Mistral3",
        {
            "text_config": SIZES | {"model_type": "mistral", "sliding_window": None},
            "vision_config": PIXTRAL,
            "tie_word_embeddings": False,
        },
    ),
    "ministral3": (
        "Mistral3",
        {"text_config": SIZES | MINISTRAL_ROPE | {"model_type": "ministral3"}, "vision_config": PIXTRAL},
    ),
    "qwen3_vl": (
        "Qwen3VL",
        {"text_config": SIZES | M_ROPE, "vision_config": QWEN_TOWER, "tie_word_embeddings": True},
    ),
    "qwen3_vl_moe": (
        "Qwen3VLMoe",
        {
            "text_config": SIZES | M_ROPE | oracles.EXPERTS | {"rope_theta": 5000000, "moe_intermediate_size": 12},
            "vision_config": QWEN_TOWER,
        },
    ),
}


def write(name, folder, **options):
    prefix, settings = CASES[name]
    config = getattr(transformers, f"{prefix}Config")(**copy.deepcopy(settings))
    oracle = tiny.randomize(getattr(transformers, f"{prefix}ForConditionalGeneration")(config))
    oracle.save_pretrained(folder, **options)
    return oracle


def load(folder):
    return LLM.load(folder, distribute=None, precision="32-true")


@pytest.mark.parametrize("name", CASES)
def test_the_text_model_equals_the_whole_on_text(name, tmp_path):
    for original in (True, False):  # the names of published files, and those of transformers' modules
        folder = tmp_path / str(original)
        expected = oracles.logits(write(name, folder, save_original_format=original), IDS)
        if original:
            (folder / "config.json").write_text(json.dumps(CASES[name][1] | {"model_type": name}))
        llm = load(folder)
        assert_close(stepped(llm, IDS), expected)
    llm.save(tmp_path / "text")
    assert_close(oracles.logits(oracles.load(tmp_path / "text"), IDS), expected)


def test_stacks_of_experts_may_be_transposed(tmp_path):
    expected = oracles.logits(write("qwen3_vl_moe", tmp_path, save_original_format=False), IDS)
    tensors = load_file(tmp_path / "model.safetensors")
    stacks = {name: x.mT.contiguous() for name, x in tensors.items() if ".experts." in name}
    assert {tuple(x.shape) for x in stacks.values()} == {(5, 40, 24), (5, 12, 40)}
    save_file(tensors | stacks, tmp_path / "model.safetensors")
    assert_close(tiny.uncached(load(tmp_path).model, IDS), expected)


@pytest.mark.parametrize("name", ["gemma3", "gemma4"])
def test_a_lora_leaves_the_tower_alone(name, tmp_path):
    oracle = write(name, tmp_path / "base")
    llm = adapt(load(tmp_path / "base"))
    llm.save(tmp_path / "lora")
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)  # as of missing keys
        theirs = peft.PeftModel.from_pretrained(oracle, tmp_path / "lora").eval()
    expected = oracles.logits(theirs, IDS)
    assert_close(tiny.uncached(llm.model, IDS), expected)
    theirs.save_pretrained(tmp_path / "theirs")
    assert_close(stepped(LLM.load(tmp_path / "base", adapter=tmp_path / "theirs", precision="32-true"), IDS), expected)


def test_what_is_neither_text_nor_tower_is_refused(tmp_path):
    write("mistral3", tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    save_file(tensors | {"language_model.extra.weight": torch.zeros(1)}, tmp_path / "model.safetensors")
    with pytest.raises(LitCacheError, match=r"unknown language_model\.extra"):
        load(tmp_path)
    tiny.edit_json(tmp_path / "config.json", text_config=SIZES | {"model_type": "llama"})
    with pytest.raises(LitCacheError, match="model_type of text_config"):
        load(tmp_path)
