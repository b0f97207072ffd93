"""`litcache export --format gguf`. The `gguf` package reads the files, and transformers gives the logits."""

import random
import shutil
import weakref

import gguf
import gguf_cases
import oracles
import peft
import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file
from test_adapters import adapt

from litcache import LLM, Config, LitCacheError
from litcache.checkpoint import sources
from litcache.checkpoint.load import load_pretrained
from litcache.checkpoint.rounding import round_rows
from litcache.cli import export as command
from litcache.export import calibration_text, merged
from litcache.export.feedback import InputMoments, round_with_feedback
from litcache.export.tensor_types import choose_types
from litcache.ops.formats import FORMATS

# Rows must be a multiple of 32 to be quantised.
WIDTHS = {
    **dict.fromkeys(("hidden_size", "n_embd", "intermediate_size", "mamba_d_ssm"), 64),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size", "shared_intermediate_size"), 32),
    **dict.fromkeys(("kv_lora_rank", "q_lora_rank", "hidden_size_per_layer_input"), 32),
    **dict.fromkeys(("linear_value_head_dim", "linear_key_head_dim", "v_head_dim", "mamba_head_dim"), 16),
}
SPECIAL_WIDTHS = {
    "mamba2": {"head_dim": 16},
    "falcon-h1": {"mamba_d_head": 8},
    "granitehybrid": {"mamba_d_head": 16},
}
# Between them, these have every kind of layer, and every way in which a file rearranges our weights.
CASES = ["llama-llama3", "qwen35moe", "gemma4", "gemma4-moe", "gpt2", "gpt-oss", "phi3", "granitehybrid"]
CASES += ["falcon-h1", "nemotron_h_moe", "lfm2moe", "deepseek2", "kimi-linear"]


def words(count, seed):
    vocabulary = ["the", "llama", "eats", "no", "hay", "but", "grass,", "Why?"]
    return " ".join(random.Random(seed).choices(vocabulary, k=count))


@pytest.fixture(scope="module")
def text_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "calibration.txt"
    path.write_text(words(200, seed=0))
    return path


def saved(case, folder, **changes):
    settings = gguf_cases.settings(case)
    settings |= {key: width for key, width in WIDTHS.items() if settings.get(key)} | SPECIAL_WIDTHS.get(case, {})
    model = gguf_cases.make(case, settings | changes)
    model.save_pretrained(folder)
    tiny.write_tokenizer(folder)
    return model


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / "llama"
    saved("llama-linear", folder)
    return folder


def export(model, folder, *flags):
    command.main([str(model), "--format", "gguf", "--out_dir", str(folder), *map(str, flags)])
    (path,) = folder.iterdir()
    return path


def divergence(path, expected, ids):
    logits = tiny.uncached(LLM.load(path).model, ids)
    return torch.kl_div(logits.log_softmax(-1), expected.log_softmax(-1), log_target=True).sum() / len(ids)


def types_in(path):
    return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}


@pytest.mark.parametrize("case", CASES)
def test_f16_gives_the_logits_and_calibration_loses_less_than_rounding(case, text_file, tmp_path):
    model = saved(case, tmp_path / "model")
    ids = LLM.load(tmp_path / "model").tokenizer.encode(words(30, seed=1))
    expected = oracles.logits(model, ids)
    exact = export(tmp_path / "model", tmp_path / "f16")
    nearest = export(tmp_path / "model", tmp_path / "nearest", "--quantize", "q4_0")
    calibrated = export(tmp_path / "model", tmp_path / "calibrated", "--quantize", "q4_0", "--calibration", text_file)

    assert types_in(nearest) == types_in(calibrated)
    assert divergence(exact, expected, ids) < 0.02 * divergence(nearest, expected, ids)
    assert divergence(calibrated, expected, ids) < 0.9 * divergence(nearest, expected, ids)
    for plain, chosen in zip(*(gguf.GGUFReader(path).tensors for path in (nearest, calibrated)), strict=True):
        is_folded = plain.name.endswith(("attn_k_b.weight", "attn_v_b.weight"))
        if plain.tensor_type.name == "Q4_0" and plain.name.startswith("blk.") and not is_folded:
            assert (plain.data != chosen.data).any(), plain.name


def test_k_types_with_reordered_columns(text_file, tmp_path):
    """Qwen3.5's output projection has its heads in another order in the file, and so in other blocks of 256."""
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2}
    sizes |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    model = saved("qwen35", tmp_path / "model", **sizes, layer_types=["linear_attention", "full_attention"])
    ids = LLM.load(tmp_path / "model").tokenizer.encode(words(30, seed=1))
    expected = oracles.logits(model, ids)
    nearest = export(tmp_path / "model", tmp_path / "a", "--quantize", "q4_k_m")
    calibrated = export(tmp_path / "model", tmp_path / "b", "--quantize", "Q4_K_M", "--calibration", text_file)
    assert set(types_in(calibrated).values()) == {"F32", "Q4_K", "Q6_K", "Q5_0"}
    assert divergence(calibrated, expected, ids) < 0.6 * divergence(nearest, expected, ids)


def test_q8_0_is_what_gguf_makes_of_the_weights_whatever_the_size_of_a_piece(llama, tmp_path, monkeypatch):
    whole = export(llama, tmp_path / "whole", "--quantize", "q8_0")
    monkeypatch.setattr(sources, "_VALUES_IN_A_PIECE", 5 * 64)
    assert export(llama, tmp_path / "pieces", "--quantize", "q8_0").read_bytes() == whole.read_bytes()
    assert whole.name == "llama-Q8_0.gguf"

    reader = gguf.GGUFReader(whole)
    assert reader.fields["general.file_type"].contents() == gguf.LlamaFileType.MOSTLY_Q8_0
    assert reader.fields["tokenizer.chat_template"].contents() == tiny.CHATML
    tensor = next(tensor for tensor in reader.tensors if tensor.name == "blk.2.ffn_down.weight")
    original = load_file(llama / "model.safetensors")["model.layers.2.mlp.down_proj.weight"].numpy()
    theirs = gguf.quantize(original, tensor.tensor_type)
    assert (tensor.data == theirs).mean() > 0.98  # it finds codes before it rounds the scale, and we after


@pytest.mark.parametrize("options", [{}, {"use_dora": True}, {"target_modules": ["lm_head", "embed_tokens"]}])
def test_a_lora_is_merged(options, llama, text_file, tmp_path):
    config = peft.LoraConfig(r=2, init_lora_weights=False, **{"target_modules": "all-linear"} | options)
    adapted = peft.get_peft_model(oracles.load(llama), config)
    adapted.save_pretrained(tmp_path / "lora", save_embedding_layers=False)
    ids = LLM.load(llama).tokenizer.encode(words(30, seed=1))
    expected = oracles.logits(adapted, ids)
    tiny.assert_close(tiny.uncached(LLM.load(export(tmp_path / "lora", tmp_path / "a")).model, ids), expected, 1e-2)

    calibrated = export(tmp_path / "lora", tmp_path / "b", "--quantize", "q8_0", "--calibration", text_file)
    unmerged = export(llama, tmp_path / "c")
    assert divergence(calibrated, expected, ids) < 0.1 * divergence(unmerged, expected, ids)


def small_lora(base, folder):
    """Saves a LoRA that moves the weights by a small part of a step of Q4_0."""
    llm = adapt(LLM.load(base))
    with torch.no_grad():
        for weight in llm.session.loaded.adapter.parameters():
            weight.normal_(std=0.03)
    llm.save(folder)
    return folder


def matrices_in(path):
    tensors = [tensor for tensor in gguf.GGUFReader(path).tensors if "ffn_up" in tensor.name]
    return torch.cat([torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type)) for tensor in tensors])


@pytest.mark.filterwarnings("ignore:The weights are quantised already")
@pytest.mark.parametrize("calibrated", [False, True])
def test_a_small_finetune_of_a_quantised_file_survives_rounding_to_its_type(calibrated, llama, text_file, tmp_path):
    base = export(llama, tmp_path / "base", "--quantize", "q4_0")
    lora = small_lora(base, tmp_path / "lora")
    update = matrices_in(export(lora, tmp_path / "f16")) - matrices_in(base)
    with pytest.warns(UserWarning, match="would erase the finetune"):
        path = export(lora, tmp_path / "out", "--quantize", "q4_0", *["--calibration", text_file] * calibrated)
    kept = ((matrices_in(path) - matrices_in(base)) * update).sum() / update.square().sum()
    assert 0.8 < kept < 1.2


def test_merging_into_a_quantised_base_warns_of_rounding_it_again(llama, tmp_path):
    lora = small_lora(export(llama, tmp_path / "base", "--quantize", "q4_0"), tmp_path / "lora")
    with pytest.warns(UserWarning, match="can erase the finetune"):
        command.main([str(lora), "--out_dir", str(tmp_path / "merged")])


def test_a_small_finetune_of_floats_is_not_dithered(llama, tmp_path, recwarn):
    export(small_lora(llama, tmp_path / "lora"), tmp_path / "out", "--quantize", "q4_0")
    assert not [warning for warning in recwarn if "dithered" in str(warning.message)]


def test_an_mtp_head_goes_along(tmp_path):
    saved("qwen35moe", tmp_path / "model")
    tensors = load_file(tmp_path / "model" / "model.safetensors")
    head = gguf_cases.mtp_head(tensors, 64)
    save_file(tensors | head, tmp_path / "model" / "model.safetensors")
    path = export(tmp_path / "model", tmp_path / "out", "--quantize", "q8_0")
    assert types_in(path)["blk.4.nextn.eh_proj.weight"] == "Q8_0"
    found = load_pretrained(path, None, None).mtp.tensors()
    for name, values in head.items():  # the reply below would be the same with any values
        tiny.assert_close(found[name], values, 1e-2)
    options = {"max_new_tokens": 6, "temperature": 0}
    assert LLM.load(path, draft="mtp").generate("Why?", **options) == LLM.load(path).generate("Why?", **options)


def test_a_quantised_file_is_rounded_again_with_a_notice(llama, tmp_path):
    first = export(llama, tmp_path / "a", "--quantize", "q8_0")
    with pytest.warns(UserWarning, match="rounded twice"):
        second = export(first, tmp_path / "b", "--quantize", "q4_0")
    assert types_in(second)["blk.0.ffn_up.weight"] == "Q4_0"
    assert second.name == "llama-Q4_0.gguf"


def test_the_name_keeps_no_old_type_part_number_or_hash(tmp_path):
    (tmp_path / "0123abcd").touch()
    link = tmp_path / "m-1.5B.Q8_0.gguf"
    link.symlink_to(tmp_path / "0123abcd")
    for model in (str(link), "org/m-1.5B", "org/m-1.5B:Q8_0", "org/repo/m-1.5B-UD-Q4_K_XL-00001-of-00002.gguf"):
        assert command._short_name(model) == "m-1.5B"


def test_calibration_never_holds_more_than_one_block(llama, text_file, tmp_path, monkeypatch):
    alive = {}
    module = merged.MergedWeights.module

    def watched(self, prefix, rows_of):
        assert not [name for name, block in alive.items() if block() is not None]
        made = module(self, prefix, rows_of)
        alive[prefix] = weakref.ref(made)
        return made

    monkeypatch.setattr(merged.MergedWeights, "module", watched)
    export(llama, tmp_path / "out", "--quantize", "q4_0", "--calibration", text_file)
    assert len(alive) == 5


@pytest.mark.parametrize("name", ["Q4_0", "Q5_0", "Q4_K", "Q6_K"])
def test_feedback_lowers_the_error_of_a_layers_output(name):
    format = FORMATS[name]
    weight = torch.randn(24, 512)
    mixing = torch.randn(40, 512) * torch.rand(512) * 3
    seen, unseen = (torch.randn(2, 2000, 40) @ mixing + 0.3 * torch.randn(2, 2000, 512)).unbind()
    moments = InputMoments(512)
    moments.add(seen, seen)
    columns = torch.randperm(512)
    chosen = format.decode(round_with_feedback(weight, format, moments, columns))[:, columns.argsort()]
    nearest = format.decode(round_rows(weight, format))
    assert (unseen @ (chosen - weight).T).norm() < 0.6 * (unseen @ (nearest - weight).T).norm()


def test_feedback_makes_up_for_earlier_layers():
    weight = torch.randn(8, 64)
    exact = torch.randn(4000, 64)
    moments = InputMoments(64)
    moments.add(exact, 0.8 * exact)
    chosen = FORMATS["Q8_0"].decode(round_with_feedback(weight, FORMATS["Q8_0"], moments))
    assert (0.8 * chosen - weight).norm() < 0.7 * (0.8 * weight - weight).norm()


def test_an_expert_that_got_no_token_is_rounded_to_the_nearest():
    weight = torch.randn(8, 64)
    format = FORMATS["Q4_0"]
    chosen = format.decode(round_with_feedback(weight, format, InputMoments(64)))
    assert (chosen - weight).norm() <= (format.decode(round_rows(weight, format)) - weight).norm()


def test_the_types_are_those_of_llama_quantize():
    """As it chose them for SmolLM2-135M, whose rows of 576 are no multiple of 256."""
    block = {"attn_v": (192, 576), "attn_q": (576, 576), "ffn_down": (576, 1536), "attn_norm": (576,)}
    shapes = {f"blk.{index}.{name}.weight": shape for index in range(30) for name, shape in block.items()}
    types = choose_types(shapes | {"token_embd.weight": (49152, 576)}, "q4_k_m", Config(n_layer=30), "llama")
    wider = [0, 1, 2, 5, 8, 11, 14, 17, 20, 23, 26, 27, 28, 29]
    assert types.pop("token_embd.weight") == "Q8_0"
    for index in range(30):
        expected = ["Q8_0", "Q5_0", "Q6_K", "F32"] if index in wider else ["Q5_0", "Q5_0", "Q4_K", "F32"]
        assert [types[f"blk.{index}.{name}.weight"] for name in block] == expected


def test_a_long_text_is_sampled_evenly_with_a_notice(tmp_path, monkeypatch):
    tiny.write_tokenizer(tmp_path, style="sentencepiece")
    tokenizer = tiny.llm("dense", tmp_path).tokenizer
    (tmp_path / "text").write_text("a" * 500 + "b" * 500)
    monkeypatch.setattr(calibration_text, "MOST_TOKENS", 200)
    with pytest.warns(UserWarning, match="uses 196 of the 1,001 tokens"):
        windows = calibration_text.read_windows(tmp_path / "text", tokenizer, tiny.VOCAB, context=50)
    assert [(len(window), window[0], tokenizer.decode(window[-1:])) for window in windows] == [
        (50, tokenizer.bos_id, letter) for letter in "aabb"
    ]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--quantize q4_0", "Add --format gguf"),
        ("--format onnx", "format"),
        ("--format gguf --quantize int4", "q4_k_m"),
        ("--format gguf --precision 32-true", "give --quantize"),
        ("--format gguf --calibration short.txt", "f16 has none"),
        ("--format gguf --quantize q4_0 --calibration missing.txt", "Cannot read"),
        ("--format gguf --quantize q4_0 --calibration short.txt", "has 5 tokens"),
    ],
)
def test_bad_options_are_refused(flags, message, llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "short.txt").write_text("Hello")
    with pytest.raises(LitCacheError, match=message):
        command.main([str(llama), "--out_dir", "out", *flags.split()])
    assert not (tmp_path / "out").exists()


def test_an_out_dir_that_ends_in_gguf_is_the_file(llama, tmp_path):
    command.main([str(llama), "--format", "gguf", "--out_dir", str(tmp_path / "new" / "mine.gguf")])
    assert "F16" in types_in(tmp_path / "new" / "mine.gguf").values()
    with pytest.warns(UserWarning, match="add --format gguf"):
        command.main([str(llama), "--out_dir", str(tmp_path / "forgot.gguf")])


def test_a_file_with_an_adapter_is_not_named_as_its_base_is(llama, tmp_path):
    adapt(LLM.load(llama)).save(tmp_path / "reviews")
    assert export(llama, tmp_path / "out", "--adapter", tmp_path / "reviews").name == "llama-reviews-F16.gguf"


def test_training_data_as_calibration_text_gets_a_notice(llama, tmp_path):
    path = tmp_path / "examples.jsonl"
    path.write_text('{"prompt": "Cold soup.", "completion": "bad"}\n' * 10)
    with pytest.warns(UserWarning, match="read as plain text"):
        calibration_text.read_windows(path, LLM.load(llama).tokenizer, tiny.VOCAB, context=50)


def test_a_full_disk_is_refused_before_any_weight_is_read(llama, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    monkeypatch.delattr(merged.MergedWeights, "rows")
    with pytest.raises(LitCacheError, match="make room"):
        export(llama, tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_file_is_never_replaced(llama, tmp_path):
    export(llama, tmp_path)
    with pytest.raises(LitCacheError, match="exists"):
        export(llama, tmp_path)


@pytest.mark.parametrize(("value", "message"), [(torch.nan, "not finite"), (1e6, "too large for F16")])
def test_a_bad_weight_is_named_and_leaves_no_file(value, message, tmp_path):
    saved("llama-linear", tmp_path / "model")
    tensors = load_file(tmp_path / "model" / "model.safetensors")
    tensors["model.layers.3.mlp.up_proj.weight"][3, 3] = value
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, tmp_path / "model" / "model.safetensors")
    with pytest.raises(LitCacheError, match=rf"\.3\..*{message}"):
        export(tmp_path / "model", tmp_path / "out")
    assert not list((tmp_path / "out").iterdir())
