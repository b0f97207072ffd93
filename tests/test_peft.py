"""Whatever peft saves gives peft's logits here, or is refused for its real cause."""

import copy
import dataclasses
import json
import shutil
import warnings

import oracles
import peft
import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file
from test_adapters import FIXTURES, adapt, load, shake
from tiny import assert_close, edit_json

from litcache import LLM, LitCacheError
from litcache.checkpoint.digest import weights_digest
from litcache.cli import main
from litcache.model.recordable import needs_python

IDS = tiny.tokens(23)
ROWS = [{"prompt": "Cold soup.", "completion": "bad"}, {"prompt": "Lovely bread.", "completion": "good"}]
ONE_STEP = {"train": {"max_steps": 1}, "eval": {"max_new_tokens": 0}, "val_split_fraction": 0}
TIED = "llama-linear"

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    """Gives the folder of a family's base model, which is saved once."""
    root = tmp_path_factory.mktemp("bases")

    def base(family):
        folder = root / family
        if not folder.exists():
            model = multimodal_model() if family == "multimodal" else oracles.make(family)
            model.save_pretrained(folder)
            tiny.write_tokenizer(folder)
        return folder

    return base


def multimodal_model():
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 40}
    text = oracles.HYBRID | oracles.rope("default", mrope_section=[1, 1, 0], mrope_interleaved=True)
    config = transformers.Qwen3_5Config(text_config=text, vision_config=vision | {"num_position_embeddings": 16})
    return tiny.randomize(transformers.Qwen3_5ForConditionalGeneration(config))


def oracle(base, vocab_size=None):
    if base.name == "multimodal":
        model = transformers.Qwen3_5ForConditionalGeneration.from_pretrained(base, dtype=torch.float32)
    else:
        model = oracles.load(base)
    if vocab_size:
        model.resize_token_embeddings(vocab_size, mean_resizing=False)
    return model


def train_in_peft(base, folder, vocab_size=None, **settings):
    settings = copy.deepcopy(settings)  # peft changes the lists that it is given
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 5, "target_modules": ["q_proj", "down_proj"]} | settings)
    model = peft.get_peft_model(oracle(base, vocab_size), config)
    shake(weight for weight in model.parameters() if weight.requires_grad)
    model.save_pretrained(folder)
    return folder


def peft_logits(base, folder, ids=IDS, vocab_size=None):
    return oracles.logits(peft.PeftModel.from_pretrained(oracle(base, vocab_size), folder).eval(), ids)


def our_logits(folder, **options):
    return tiny.uncached(load(folder, **options).model, IDS)


def stepped(llm, ids):
    """Through the caches. It fails if any part of the model has to run as a Python callback."""
    model = llm.model
    assert not any(map(needs_python, (model.transformer.wte, *model.transformer.h, model.lm_head)))
    assert llm.complete(ids, max_new_tokens=1).backend == "native"
    model.set_kv_caches()
    return torch.cat([model.step({0: part})[0] for part in (ids[:-2], ids[-2:-1], ids[-1:])])


ENDS = ["embed_tokens", "lm_head"]
VARIANTS = {
    "DoRA": ("llama", {"use_dora": True, "target_modules": ["q_proj", "v_proj", "o_proj", "down_proj"]}),
    "DoRA, gated and recurrent": ("qwen3_5-biased", {"use_dora": True, "target_modules": "all-linear"}),
    "DoRA, transposed": ("gpt2", {"use_dora": True, "target_modules": ["c_attn", "c_proj", "wte", "wpe"]}),
    "DoRA on both ends": (TIED, {"use_dora": True, "target_modules": ENDS}),
    "scaled embedding": ("gemma3_text", {"target_modules": ["embed_tokens", "q_proj"]}),
    "tied LoRAs": (TIED, {"target_modules": ["embed_tokens", "q_proj"], "ensure_weight_tying": True}),
    "saved embedding": (TIED, {"modules_to_save": ["embed_tokens", "input_layernorm"]}),
    "saved head": (TIED, {"modules_to_save": ["lm_head"]}),
    "saved and tied": (TIED, {"modules_to_save": ENDS, "ensure_weight_tying": True}),
    "saved MLP": ("gpt2", {"target_modules": ["c_attn"], "modules_to_save": ["mlp"]}),
    "biases": ("llama", {"bias": "all"}),
    "resized": (TIED, {"vocab_size": 310}),
    "resized and saved": ("llama", {"vocab_size": 310, "modules_to_save": ENDS}),
    "resized, with a saved head": (TIED, {"vocab_size": 310, "modules_to_save": ["lm_head"]}),
    "resized and adapted": ("llama", {"vocab_size": 310, "target_modules": ENDS}),
    "multimodal": ("multimodal", {"target_modules": "all-linear", "modules_to_save": ["language_model.norm"]}),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_variant_runs_merges_trains_and_saves(variant, bases, tmp_path):
    family, settings = VARIANTS[variant]
    base, size = bases(family), settings.get("vocab_size")
    ids = [*IDS, size - 1, 5] if size else IDS
    folder = train_in_peft(base, tmp_path / "lora", **settings)
    expected = peft_logits(base, folder, ids, size)
    llm = load(folder)
    assert_close(tiny.uncached(llm.model, ids), expected)
    assert_close(stepped(llm, ids), expected)

    assert main(["export", str(folder), "--out_dir", str(tmp_path / "merged")]) == 0
    assert_close(oracles.logits(oracles.load(tmp_path / "merged"), ids), expected)

    llm.save(tmp_path / "before")
    llm.finetune(ROWS, tmp_path / "after", lr=0.01, **ONE_STEP)
    trained = tiny.uncached(llm.model, ids)
    assert not (tmp_path / "after/base").exists()
    assert_close(peft_logits(base, tmp_path / "after", ids, size), trained)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_close(tiny.uncached(load(tmp_path / "after").model, ids), trained)
    before, after = (load_file(tmp_path / name / "adapter_model.safetensors") for name in ("before", "after"))
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    saved_modules = settings.get("modules_to_save", [])
    for name in before:
        is_saved = any(f".{module}." in name for module in saved_modules)
        assert (name in changed) == ("lora_" in name or name.endswith(".bias") or is_saved)


@pytest.mark.parametrize("variant", ["DoRA", "DoRA on both ends", "saved embedding", "resized and adapted"])
def test_a_variant_on_quantised_weights(variant, bases, tmp_path):
    family, settings = VARIANTS[variant]
    folder = train_in_peft(bases(family), tmp_path / "lora", **settings)
    llm = load(folder, quantize="int8")
    expected = peft_logits(bases(family), folder, vocab_size=settings.get("vocab_size"))
    assert_close(stepped(llm, IDS), expected, 0.05)
    llm.finetune(ROWS, tmp_path / "after", lr=0.01, **ONE_STEP)
    assert_close(our_logits(tmp_path / "after", quantize="int8"), tiny.uncached(llm.model, IDS))


def test_part_of_a_fused_layer_runs_but_is_not_trained_further(bases, tmp_path):
    folder = train_in_peft(bases("llama"), tmp_path / "lora", modules_to_save=["k_proj"])
    assert_close(our_logits(folder), peft_logits(bases("llama"), folder))
    with pytest.raises(LitCacheError, match=r"k_proj.*cannot be trained further"):
        load(folder).finetune(ROWS, tmp_path / "after", **ONE_STEP)


# For every option of peft's LoraConfig, values to train with...
TRAINED_WITH = {
    "r": [2],
    "lora_alpha": [0.5],
    "lora_dropout": [0.5],
    "rank_pattern": [{"^model.layers.1.*q_proj": 2}],
    "alpha_pattern": [{"down_proj": 30}],
    "use_rslora": [True],
    "use_dora": [True],
    "bias": ["lora_only"],
    "modules_to_save": [["norm"]],
    "ensure_weight_tying": [True],
    "fan_in_fan_out": [True],
    "init_lora_weights": [False, "gaussian", "orthogonal", "eva", "mica", "nora"],
    "task_type": ["CAUSAL_LM"],
}
# ...or values to put into a saved config, which peft then reads too...
EDITED_TO = {
    "target_modules": [["q_proj"], r".*\.[01]\.mlp\.down_proj"],
    "exclude_modules": [["1.mlp.down_proj"], ".*q_proj"],
    "layers_to_transform": [0, [1, 3]],
    "layers_pattern": [[]],
    "peft_version": ["0.13.0"],
    "auto_mapping": [None],
    "inference_mode": [False],
    "base_model_name_or_path": [None],
    "revision": ["v2"],
    "runtime_config": [{"ephemeral_gpu_offload": True}],
    "megatron_core": ["other"],
    "qalora_group_size": [4],
    "eva_config": [{"rho": 3.0}],
    "corda_config": [{"verbose": True}],
    "astra_config": [{"verbose": True}],
    "lora_ga_config": [{"stable_gamma": 4}],
    "loftq_config": [{"loftq_bits": 4}],
}
# ...or values that are refused by name.
REFUSED = {
    "peft_type": ["IA3"],
    "init_lora_weights": ["pissa", "pissa_niter_4", "OLoRA", "olora", "astra", "corda", "loftq", "lora_ga", "new"],
    "megatron_config": [{"tensor_model_parallel_size": 2}],
    "trainable_token_indices": [[0]],
    "velora_config": [{"num_groups": 2}],
    "alora_invocation_tokens": [[0]],
    "use_qalora": [True],
    "monteclora_config": [{"num_samples": 2}],
    "layer_replication": [[[0, 2], [1, 4]]],
    "lora_bias": [True],
    "target_parameters": [["mlp.experts.down_proj"]],
    "use_bdlora": [{"nblocks": 2}],
    "arrow_config": [{"top_k": 2}],
    "kasa_config": [{"beta": 0.1}],
}


def cases(table):
    return [(name, value) for name, values in table.items() for value in values]


@pytest.fixture(scope="module")
def plain(bases, tmp_path_factory):
    return train_in_peft(bases("llama"), tmp_path_factory.mktemp("plain"))


@pytest.fixture
def lora(plain, tmp_path):
    return shutil.copytree(plain, tmp_path / "lora")


def test_every_option_of_peft_is_tested():
    assert {field.name for field in dataclasses.fields(peft.LoraConfig)} == {*TRAINED_WITH, *EDITED_TO, *REFUSED}


@pytest.mark.parametrize(("name", "value"), cases(TRAINED_WITH))
def test_an_option_that_was_trained_with(name, value, bases, tmp_path):
    folder = train_in_peft(bases("llama"), tmp_path, **{name: value})
    assert_close(our_logits(folder), peft_logits(bases("llama"), folder))


@pytest.mark.parametrize(("name", "value"), cases(EDITED_TO))
def test_an_option_that_was_edited(name, value, bases, lora, recwarn):
    edit_json(lora / "adapter_config.json", **{name: value})
    ours = our_logits(bases("llama"), adapter=lora)
    switches_some_off = name in ("target_modules", "exclude_modules", "layers_to_transform")
    assert any("does not target" in str(warning.message) for warning in recwarn) == switches_some_off
    assert_close(ours, peft_logits(bases("llama"), lora))


@pytest.mark.parametrize(
    ("name", "value"),
    [*cases(REFUSED), ("use_something_new", True), ("use_rslora", "false"), ("rank_pattern", {"(a+)+$": 2})],
)
def test_an_option_that_is_refused(name, value, lora):
    edit_json(lora / "adapter_config.json", **{name: value})
    with pytest.raises(LitCacheError, match=name):
        load(lora)


def test_a_classifier_is_refused_as_one(bases, tmp_path):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(bases("llama"))
    peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS")).save_pretrained(tmp_path)
    with pytest.raises(LitCacheError, match="task_type SEQ_CLS"):
        load(tmp_path)


def test_patterns_match_the_files_own_names(bases, tmp_path):
    patterns = {
        "alpha_pattern": {"language_model.layers.3.self_attn.q_proj": 40},
        "rank_pattern": {"language_model.*j": 2},
    }
    folder = train_in_peft(bases("multimodal"), tmp_path, **patterns)
    assert_close(our_logits(folder), peft_logits(bases("multimodal"), folder))


@pytest.mark.parametrize("roles", [["query", "key", "value", "projection", "mlp"], ["value"]])
def test_our_lora_of_a_multimodal_model_works_in_its_own_class(roles, bases, tmp_path):
    base = bases("multimodal")
    llm = adapt(load(base), roles=roles)
    llm.save(tmp_path / "ours")
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        by_hand = peft.PeftModel.from_pretrained(oracle(base), tmp_path / "ours")
        automatic = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "ours", dtype=torch.float32)
    for theirs in (by_hand, automatic):
        assert_close(oracles.logits(theirs.eval(), IDS), tiny.uncached(llm.model, IDS))


def test_a_lora_without_the_multimodal_prefix_still_opens(bases, tmp_path):
    """Release 0.1.0 wrote those names, as peft does on the text-only class."""
    model = peft.get_peft_model(oracles.load(bases("multimodal")), peft.LoraConfig(target_modules=["q_proj"])).eval()
    shake(weight for weight in model.parameters() if weight.requires_grad)
    model.save_pretrained(tmp_path)
    assert not any("language_model" in name for name in load_file(tmp_path / "adapter_model.safetensors"))
    assert_close(our_logits(tmp_path), oracles.logits(model, IDS))


def test_the_folders_that_people_have(bases, lora, tmp_path):
    base = bases("llama")
    expected = peft_logits(base, lora)
    both = shutil.copytree(base, shutil.copytree(lora, tmp_path / "both"), dirs_exist_ok=True)
    edit_json(both / "adapter_config.json", base_model_name_or_path="/nowhere")
    with pytest.warns(UserWarning, match="both a model and an adapter"):
        assert_close(our_logits(both), oracles.logits(oracles.load(both), IDS))
    assert_close(our_logits(both, adapter=lora), expected)

    shutil.copy(base / "config.json", lora)
    assert_close(our_logits(lora), expected)
    torch.save(load_file(lora / "adapter_model.safetensors"), lora / "adapter_model.bin")
    (lora / "adapter_model.safetensors").unlink()
    assert_close(our_logits(lora / "adapter_model.bin"), expected)
    (lora / "chat_template.jinja").write_text("{{ messages }}")
    with pytest.warns(UserWarning, match="base model's tokenizer and chat template"):
        load(lora)
    for options in ({"model": tmp_path}, {"model": base, "adapter": tmp_path}):
        with pytest.raises(LitCacheError, match=r"subfolders.*lora"):
            LLM.load(**options)


def test_a_quantised_base_gets_a_remedy(bases, lora, tmp_path):
    quantised = shutil.copytree(bases("llama"), tmp_path / "llama-bnb-4bit")
    edit_json(quantised / "config.json", quantization_config={"quant_method": "bitsandbytes"})
    edit_json(lora / "adapter_config.json", base_model_name_or_path=str(quantised))
    with pytest.raises(LitCacheError, match=r"quantization_config.*float weights.*adapter="):
        load(lora)


@pytest.mark.parametrize("method", ["lora", "adapter"])
def test_a_replaced_base_is_noticed_and_a_cast_one_is_not(method, bases, tmp_path):
    base = shutil.copytree(bases("llama"), tmp_path / "base")
    adapt(LLM.load(base, precision="16-true", quantize="int4"), method).save(tmp_path / "tuned")
    oracles.load(base).bfloat16().save_pretrained(tmp_path / "narrow", max_shard_size="40KB")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        load(tmp_path / "tuned")
        load(tmp_path / "narrow", adapter=tmp_path / "tuned")
    changed = oracles.make("llama")
    shake([changed.model.layers[2].self_attn.v_proj.weight])
    changed.save_pretrained(base)
    with pytest.warns(UserWarning, match="trained on other weights"):
        load(tmp_path / "tuned")


def test_the_digest_that_adapters_store_stays_the_same():
    expected = "da3eee4f9ae04ce9d5ed09624db49e128d4c1bafc8b15456df00abeb496ed1fc"
    assert weights_digest(LLM.load(FIXTURES / "model-v1").model) == expected


def test_a_load_without_an_adapter_reads_no_digest(bases, monkeypatch):
    monkeypatch.delattr("litcache.checkpoint.digest._hash_rows")
    assert LLM.load(bases("llama")).complete([1, 2], max_new_tokens=1).token_ids


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_a_base_that_is_replaced_before_the_adapter_is_saved_is_noticed(quantize, bases, tmp_path):
    base = shutil.copytree(bases("llama"), tmp_path / "base")
    llm = adapt(LLM.load(base, quantize=quantize), "lora")
    changed = oracles.make("llama")
    shake([changed.model.layers[2].self_attn.v_proj.weight])
    changed.save_pretrained(base)
    llm.save(tmp_path / "tuned")
    with pytest.warns(UserWarning, match="trained on other weights"):
        load(tmp_path / "tuned")


def test_peft_does_not_take_our_lora_for_one_of_the_experts(bases, tmp_path):
    llm = adapt(load(bases("qwen3_next")))
    llm.save(tmp_path / "ours")
    assert_close(peft_logits(bases("qwen3_next"), tmp_path / "ours"), tiny.uncached(llm.model, IDS))


def test_a_dry_run_knows_the_added_tokens(bases, tmp_path, capsys):
    folder = train_in_peft(bases("llama"), tmp_path / "lora", vocab_size=310)
    tokenizer = transformers.AutoTokenizer.from_pretrained(bases("llama"))
    tokenizer.add_tokens([f"<{number}>" for number in range(310 - len(tokenizer))])
    tokenizer.save_pretrained(folder)
    (tmp_path / "rows.json").write_text(json.dumps([{"prompt": "Hi", "completion": "<50>"}]))
    assert main(["finetune", str(folder), "--data", str(tmp_path / "rows.json"), "--dry_run"]) == 0
    assert json.loads(capsys.readouterr().out)["target"].startswith("<50>")


@pytest.mark.filterwarnings("error:.*trained on other weights")
@pytest.mark.parametrize("init", ["pretrained", "random"])
def test_an_attention_scale_that_was_set_is_saved(init, bases, tmp_path):
    def scaled():
        llm = load(bases("gpt2"), init=init)
        tiny.randomize(llm.model)
        llm.model.mha.scale = 0.9
        return llm

    llm = scaled()
    llm.save(tmp_path / "model")
    assert_close(our_logits(tmp_path / "model"), tiny.uncached(llm.model, IDS))
    for method in ("full", "lora"):  # the LoRA's base is then the full finetune
        llm.finetune(ROWS, tmp_path / method, method=method, **ONE_STEP)
        assert_close(our_logits(tmp_path / method), tiny.uncached(llm.model, IDS))
    for method in ("adapter", "lora"):
        llm = adapt(scaled(), method)
        llm.save(tmp_path / f"saved-{method}")
        assert_close(our_logits(tmp_path / f"saved-{method}"), tiny.uncached(llm.model, IDS))
    assert main(["export", str(tmp_path / "saved-lora"), "--out_dir", str(tmp_path / "merged")]) == 0
    assert_close(our_logits(tmp_path / "merged"), tiny.uncached(llm.model, IDS))
    llm.model.mha.scale = -1.0
    with pytest.raises(LitCacheError, match=r"mha\.scale"):
        llm.save(tmp_path / "negative")


def test_a_lora_opens_on_a_random_base_that_was_saved_as_a_family(bases, tmp_path):
    llm = adapt(load(load(bases("gpt2")).config, init="random"))
    llm.save(tmp_path / "lora")
    assert json.loads((tmp_path / "lora/base/config.json").read_text())["model_type"] == "gpt2"
    assert_close(our_logits(tmp_path / "lora"), tiny.uncached(llm.model, IDS))
