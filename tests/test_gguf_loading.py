"""Quantised GGUF files with every feature. The oracle is the same file with its types decoded by `gguf`."""

import json
import subprocess
import sys
from pathlib import Path

import gguf
import gguf_cases
import numpy as np
import oracles
import pytest
import tiny
import torch
from gguf_writer import convert
from test_adapters import adapt, load
from test_formats import random_rows
from test_peft import peft_logits, train_in_peft
from tiny import assert_close

from litcache import LLM, LitCacheError
from litcache.checkpoint.gguf.files import GgufFiles
from litcache.checkpoint.load import load_pretrained
from litcache.cli import main
from litcache.ops import reference
from litcache.ops.formats import FORMATS
from litcache.ops.packed import Packed
from litcache.ops.widening import widening_linear

IDS = tiny.tokens(24)
GREEDY = {"max_new_tokens": 6, "temperature": 0}
# Sizes at which rows are whole blocks of 32, and stay so on each of two ranks.
SIZES = {"hidden_size": 64, "intermediate_size": 128, "moe_intermediate_size": 64, "head_dim": 32}
SIZES |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "kv_lora_rank": 32, "qk_nope_head_dim": 32}


def content_of(case, mtp=False, **changes):
    settings = gguf_cases.settings(case)
    settings |= {key: size for key, size in SIZES.items() if key in settings} | changes
    model = gguf_cases.make(case, settings)
    return convert(case, model, gguf_cases.mtp_head(model.state_dict(), 64) if mtp else None)


def mixed(name):
    """Parts of one of our matrices differ, as in Q4_K_M."""
    return "Q8_0" if "attn_v." in name or "token_embd" in name else "Q5_1" if "down" in name else "Q4_0"


def write_pair(content, folder, kind_of=mixed):
    codes, floats = content.quantized(kind_of)
    return codes.write(folder / "codes.gguf"), floats.write(folder / "floats.gguf")


def stepped(llm, ids=IDS):
    llm.model.set_kv_caches(kv_dtype="float32")
    return llm.model.step({0: ids})[0]


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return write_pair(content_of("qwen35", mtp=True), tmp_path_factory.mktemp("gguf"))


@pytest.mark.parametrize("case", ["llama", "qwen35", "qwen35moe", "deepseek2", "gpt-oss", "phi3"])
def test_codes_are_kept_and_give_the_decoded_files_logits(case, tmp_path):
    content = content_of(case)
    if case == "qwen35moe":
        content.join("attn_qkv_gate", "attn_qkv", "attn_gate").join("ssm_beta_alpha", "ssm_beta", "ssm_alpha")
        content.join("ffn_gate_up_exps", "ffn_gate_exps", "ffn_up_exps", dim=1)
    codes, floats = write_pair(content, tmp_path, lambda name: "MXFP4" if "_exps" in name else mixed(name))
    ours, decoded = (load_pretrained(file, None, None) for file in (codes, floats))
    for name, weight in ours.model.named_parameters():
        assert torch.equal(ours.stored.read(name, 0, len(weight)), decoded.stored.read(name, 0, len(weight))), name

    llm = load(codes, backend="torch")
    assert sum(weight.nbytes for weight in llm.model.parameters()) < 0.5 * floats.stat().st_size
    assert_close(stepped(llm), stepped(load(floats)))


def test_the_kernels_multiply_permuted_rows_and_columns(tmp_path):
    """At 8 bits, where they round the activations least."""
    for case in ("llama", "qwen35"):
        codes, floats = write_pair(content_of(case), tmp_path, lambda name: "Q8_0")
        assert_close(stepped(load(codes)), stepped(load(floats)), 5e-3)


@pytest.mark.parametrize("case", ["qwen35moe", "gemma4-moe"])
def test_the_kernels_differ_at_4_bits_only_by_rounding_activations(case, tmp_path, monkeypatch):
    def rounding_first(x, weight):
        if isinstance(weight, Packed):
            groups = torch.nn.functional.pad(x, (0, -x.size(-1) % 32)).unflatten(-1, (-1, 32))
            peaks = groups.abs().amax(-1, keepdim=True).clamp(min=1e-30)
            x = ((groups * (127 / peaks)).round() * (peaks / 127)).flatten(-2)[..., : x.size(-1)]
        return widening_linear(x, weight)

    codes, _ = write_pair(content_of(case), tmp_path, lambda name: "Q5_1" if "down" in name else "Q4_0")
    kernels, exact = stepped(load(codes)), stepped(load(codes, backend="torch"))
    monkeypatch.setattr(reference, "widening_linear", rounding_first)
    rounded = stepped(load(codes, backend="torch"))
    # Once one activation has been rounded the other way, all later tokens differ. So this takes the first few.
    assert_close(kernels[:3], rounded[:3])
    assert (kernels - exact)[:3].abs().max() > 20 * (kernels - rounded)[:3].abs().max()


@pytest.mark.parametrize("kind", ["Q4_K", "Q6_K", "IQ4_XS", "IQ2_XXS", "IQ3_S", "TQ2_0"])
def test_types_that_gguf_cannot_encode(kind, tmp_path, recwarn):
    content = content_of("llama-mistral", hidden_size=256, num_hidden_layers=1)
    type_ = gguf.GGMLQuantizationType[kind]
    if kind in FORMATS:
        rows = random_rows(FORMATS[kind], 128, 256).numpy()
    else:
        rows = np.random.default_rng(0).integers(256, size=(128, gguf.GGML_QUANT_SIZES[type_][1]), dtype=np.uint8)
        rows[:, slice(-2, None) if kind == "TQ2_0" else slice(2)] = np.float16([0.001]).view(np.uint8)
    content.tensors["blk.0.ffn_up.weight"] = content.tensors["blk.0.ffn_gate.weight"] = (rows, type_)
    opened = load_pretrained(content.write(tmp_path / "x.gguf"), None, None)
    found = opened.stored.read("transformer.h.0.mlp.fc_2.weight", 0, 128)
    expected = torch.tensor(gguf.dequantize(rows, type_))
    notices = [str(each.message) for each in recwarn if "kernel" in str(each.message)]
    if kind in FORMATS:
        assert torch.equal(found, expected) and not notices
    else:
        assert (found - expected).norm() < 0.08 * expected.norm()
        assert len(notices) == 1 and f"{kind} to Q" in notices[0]
    assert len(LLM.load(tmp_path / "x.gguf").complete(IDS, **GREEDY).token_ids) == 6


def test_16_bit_weights_keep_their_type(tmp_path):
    content = content_of("llama")
    rounded = {}
    for name, tensor in content.tensors.items():
        if tensor.ndim > 1:
            kind = gguf.GGMLQuantizationType["BF16" if "ffn" in name else "F16"]
            content.tensors[name] = (gguf.quantize(tensor.numpy(), kind), kind)
            rounded[name] = tensor.to(torch.bfloat16 if "ffn" in name else torch.float16)
    block = LLM.load(content.write(tmp_path / "x.gguf")).model.transformer.h[1]
    assert block.mlp.proj.weight.dtype == torch.bfloat16 and block.attn.proj.weight.dtype == torch.float16
    assert torch.equal(block.mlp.proj.weight, rounded["blk.1.ffn_down.weight"])
    assert torch.equal(block.attn.proj.weight, rounded["blk.1.attn_output.weight"])


def test_text_comes_from_the_metadata_or_a_tokenizer_dir(pair, tokenizer_dir):
    llm = LLM.load(pair[0])
    prompt = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    other = LLM.load(pair[0], tokenizer_dir=tokenizer_dir)
    expected = other.complete(other.tokenizer.encode(prompt), **GREEDY).token_ids
    assert llm.complete("Hi", **GREEDY).token_ids == expected and llm.tokenizer.end_ids == {2}
    assert LLM.load(pair[0], init="random").model.config == llm.model.config


def test_a_template_runs_in_the_sandbox(tmp_path):
    content = content_of("llama")
    content.general["tokenizer.chat_template"] = "{{ messages.__class__.__base__.__subclasses__() }}"
    with pytest.raises(LitCacheError, match="unsafe"):
        LLM.load(content.write(tmp_path / "x.gguf")).generate("Hi", **GREEDY)


@pytest.mark.parametrize("draft", ["mtp", "file"])
def test_drafters(pair, draft):
    expected = load(pair[0], backend="torch").complete(IDS, **GREEDY).token_ids
    llm = load(pair[0], backend="torch", draft=pair[1] if draft == "file" else draft, draft_tokens=3)
    reply = llm.complete(IDS, **GREEDY)
    assert reply.token_ids == expected and (draft == "mtp" or reply.steps < 6)


def test_a_saved_cache_fits_its_own_file_alone(pair, tmp_path):
    llm = LLM.load(pair[0])
    llm.complete(IDS[:20], max_new_tokens=1)
    llm.save_cache(tmp_path / "cache")
    again = LLM.load(pair[0])
    again.load_cache(tmp_path / "cache")
    reply = again.complete(IDS, **GREEDY)
    assert reply.cached_tokens == 20 and reply.token_ids == llm.complete(IDS, **GREEDY).token_ids
    other, _ = write_pair(content_of("qwen35"), tmp_path, lambda name: "Q8_0")
    with pytest.raises(LitCacheError, match="model"):
        LLM.load(other).load_cache(tmp_path / "cache")


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("case", ["llama", "qwen35"])
def test_a_lora_of_the_original_model_fits_its_file(case, tmp_path):
    model = gguf_cases.make(case)
    model.save_pretrained(tmp_path / "base")
    adapter = train_in_peft(tmp_path / "base", tmp_path / "lora", target_modules="all-linear")
    llm = load(convert(case, model).write(tmp_path / "x.gguf"), adapter=adapter)
    assert_close(stepped(llm), peft_logits(tmp_path / "base", adapter, IDS))


def test_falcon_h1_takes_only_adapters_of_the_same_file(tmp_path):
    model = gguf_cases.make("falcon-h1")
    model.save_pretrained(tmp_path / "base")
    file = convert("falcon-h1", model).write(tmp_path / "x.gguf")
    adapt(load(tmp_path / "base")).save(tmp_path / "foreign")
    with pytest.raises(LitCacheError, match="multipliers inside the weights"):
        load(file, adapter=tmp_path / "foreign")
    llm = adapt(load(file))
    llm.save(tmp_path / "own")
    assert_close(stepped(load(tmp_path / "own")), stepped(llm))


def test_commands_train_run_and_merge(pair, tmp_path, capsys, recwarn):
    codes, floats = pair
    (tmp_path / "rows.json").write_text(json.dumps([{"prompt": "Cold soup.", "completion": "bad"}]))
    flags = ["--data", str(tmp_path / "rows.json"), "--train.max_steps", "3", "--eval.max_new_tokens", "0"]
    assert main(["finetune", str(codes), *flags, "--out_dir", str(tmp_path / "lora")]) == 0
    settings = json.loads((tmp_path / "lora/adapter_config.json").read_text())
    assert settings["base_model_name_or_path"] == str(codes)
    adapted = stepped(load(tmp_path / "lora", backend="torch"))
    assert not [each for each in recwarn if "other weights" in str(each.message)]
    assert not torch.allclose(adapted, stepped(load(floats)), atol=1e-3)
    assert_close(adapted, stepped(load(floats, adapter=tmp_path / "lora")))

    assert main(["export", str(tmp_path / "lora"), "--out_dir", str(tmp_path / "merged")]) == 0
    assert_close(oracles.logits(oracles.load(tmp_path / "merged"), IDS), adapted, 1e-3)
    merged = LLM.load(tmp_path / "merged", draft="mtp")
    assert merged.tokenizer.chat_template == tiny.CHATML

    capsys.readouterr()
    assert main(["generate", str(codes), "--prompt", "Hi", "--max_new_tokens", "6", "--temperature", "0"]) == 0
    assert capsys.readouterr().out == LLM.load(codes).generate("Hi", **GREEDY) + "\n"


def test_a_folder_a_file_without_suffix_and_split_files(tmp_path):
    content = content_of("llama")
    expected = stepped(load(content.write(tmp_path / "sha256-0123")))
    folder = tmp_path / "split"
    folder.mkdir()
    content.write(folder / "m.gguf", split_max_tensors=30)
    parts = sorted(folder.iterdir())
    (folder / "mmproj-F16.gguf").touch()
    assert len(parts) == 3
    for name in (parts[0], parts[2], folder):
        assert torch.equal(stepped(load(name)), expected)

    content.write(folder / "other.gguf")
    with pytest.raises(LitCacheError, match="2 GGUF models"):
        load(folder)
    parts[1].rename(folder / "renamed.gguf")
    with pytest.raises(LitCacheError, match=r"00002-of-00003\.gguf is missing"):
        load(parts[0])
    with pytest.raises(LitCacheError, match="is part 2 of 3"):
        load(folder / "renamed.gguf")


def test_a_file_that_changes_while_it_loads_is_refused(tmp_path):
    file = content_of("llama").write(tmp_path / "x.gguf")
    files = GgufFiles(file)
    file.write_bytes(file.read_bytes()[:5000])
    with pytest.raises(LitCacheError, match="has changed"):
        files.values("output.weight")


ON_RANKS = """
import sys, tiny
from litcache import LLM

for file in sys.argv[1:]:
    one, many = (LLM.load(file, distribute=None, precision="32-true", backend="torch") for _ in range(2))
    many.distribute("cpu", 2, generate_strategy="tensor_parallel")
    for llm in (one, many):
        llm.model.set_kv_caches()
    tiny.assert_close(*(llm.model.step({0: tiny.tokens(9)})[0] for llm in (many, one)))
print("passed")
"""


def test_tensor_parallel(pair, tmp_path):
    (tmp_path / "program.py").write_text(f"import sys; sys.path.append({str(Path(__file__).parent)!r})" + ON_RANKS)
    files = [pair[0]]
    for case in ("llama", "qwen35moe"):
        (tmp_path / case).mkdir()
        files.append(write_pair(content_of(case), tmp_path / case)[0])
    done = subprocess.run(
        [sys.executable, tmp_path / "program.py", *files], capture_output=True, text=True, check=False
    )
    assert done.stdout.count("passed") == 2, done.stderr[-3000:]
