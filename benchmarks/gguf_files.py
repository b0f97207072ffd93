"""Checks the loading of files from llama.cpp's own converter and llama-quantize.

    python benchmarks/gguf_files.py LLAMA_CPP [--programs DIR] [--only families vocabularies smollm2] [--work DIR]

families: for a small random model of each architecture, in each type, the weights must equal the `gguf` package's
    decoding, and the logits must be those of transformers on the same weights.
vocabularies: the ids must be those that llama.cpp's tests expect.
smollm2: prints a reply of SmolLM2-135M-Instruct in each type, which must name Paris, or else begin as llama.cpp's does.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import gguf
import torch
from common import SMOL
from safetensors.torch import load_file, save_file

from litcache import LLM, LitCacheError
from litcache.checkpoint.families.common import without
from litcache.checkpoint.gguf.header import read_header
from litcache.checkpoint.hub import locate
from litcache.checkpoint.load import load_pretrained
from litcache.text.assets import TextAssets

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import gguf_cases
import oracles
import tiny

FAMILY_TYPES = ("Q4_K_M", "Q8_0")
SMOLLM2_TYPES = (
    *("Q8_0", "Q6_K", "Q5_K_M", "Q5_1", "Q5_0", "Q4_K_M", "Q4_1", "Q4_0"),
    *("IQ4_NL", "IQ4_XS", "Q3_K_M", "Q2_K", "IQ3_S", "BF16"),
)
VOCABULARIES = ("llama-spm", "llama-bpe", "qwen2", "qwen35", "gemma-4", "phi-3", "gpt-2", "mpt")  # MPT has GPT-NeoX's
SEPARATOR = "\n__ggml_vocab_test__\n"
QUESTION = (
    "<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face<|im_end|>\n"
    "<|im_start|>user\nWhat is the capital of France?<|im_end|>\n<|im_start|>assistant\n"
)
COMPLETION_FLAGS = ("-n", "16", "-c", "256", "-t", "1", "--temp", "0", "-no-cnv", "--no-display-prompt")
IDS = tiny.tokens(40)

# K-quants need rows of a multiple of 256. These replace the sizes that a case has.
WIDE = {"hidden_size": 256, "n_embd": 256, "intermediate_size": 256, "moe_intermediate_size": 256, "head_dim": 64}
WIDE |= {"linear_key_head_dim": 64, "linear_value_head_dim": 64, "linear_head_dim": 64, "mamba_head_dim": 32}
WIDE |= dict.fromkeys(("shared_expert_intermediate_size", "shared_intermediate_size", "q_lora_rank"), 64)
WIDE |= {"moe_shared_expert_intermediate_size": 64, "hidden_size_per_layer_input": 32, "global_head_dim": 128}
WIDE |= {"kv_lora_rank": 64, "qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 64, "n_routed_experts": 8}
WIDE |= {"mamba_d_head": 64, "mamba_d_ssm": 512, "query_pre_attn_scalar": 64, "block_multiple_of": 256}
# Published config.json files spell these so, and the converter needs that.
PUBLISHED = {
    "gpt2": {"n_ctx": 1024},
    "gptneox": {"rotary_pct": 0.25},
    "mamba2": {"intermediate_size": 512},
    "granitemoe": {"layer_types": ["attention"] * 4},
    "granitehybrid": {"layer_types": ["mamba", "mamba", "attention", "mamba"]},
    "deepseek2": {"scoring_func": "sigmoid"},
    "kimi-linear": {
        "linear_attn_config": {
            "full_attn_layers": [2],
            "kda_layers": [1, 3, 4],
            "head_dim": 64,
            "num_heads": 4,
            "short_conv_kernel_size": 4,
        },
        "num_shared_experts": 1,
        "first_k_dense_replace": 1,
        "moe_router_activation_func": "sigmoid",
    },
}


def wide_settings(name):
    settings = gguf_cases.settings(name)
    settings |= {key: size for key, size in WIDE.items() if settings.get(key)}
    if name == "phi3-longrope":
        settings["rope_parameters"]["partial_rotary_factor"] = 0.125
    return settings


def write_sources(name, work):
    """Saves a model, and a twin whose matrices hold the index of each of their values. Gives both folders."""
    model = gguf_cases.make(name, wide_settings(name))
    for weight in model.parameters():
        if weight.ndim > 1 and weight.shape[-1] > 8:
            weight.data *= 0.4  # to suit the greater width
    folder, twin = work / name, work / f"{name}.indices"
    model.save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text()) | PUBLISHED.get(gguf_cases.CASES[name][0], {})
    if name == "nemotron_h":  # the converter takes these keys for a sign of experts
        config = without(config, "num_experts_per_tok", "n_routed_experts", "n_group", "topk_group")
    if name.startswith("nemotron_h"):
        config["hybrid_override_pattern"] = gguf_cases.settings(name)["hybrid_override_pattern"]
        config["num_hidden_layers"] = len(config.pop("layers_block_type"))
    (folder / "config.json").write_text(json.dumps(config))
    # The converter of Gemma 3 counts these, and reads nothing else of them.
    vocabulary = {"model": {"vocab": list(range(tiny.VOCAB))}, "added_tokens": []}
    (folder / "tokenizer.json").write_text(json.dumps(vocabulary))

    tensors = load_file(folder / "model.safetensors")
    if name == "kimi-linear":  # transformers also gives a dense MLP the experts' prefix
        tensors = {key.replace("layers.0.block_sparse_moe", "layers.0.mlp"): value for key, value in tensors.items()}
    if name.startswith(("qwen35", "qwen3next")):
        tensors |= gguf_cases.mtp_head(tensors, config["hidden_size"])
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})

    shutil.copytree(folder, twin, dirs_exist_ok=True)
    if name == "falcon-h1":  # the converter multiplies the weights by these, so a quantised file's oracle has none
        ones = {key: [1.0] * len(v) if isinstance(v, list) else 1.0 for key, v in oracles.FALCON_MULTIPLIERS.items()}
        tiny.edit_json(twin / "config.json", **ones)
    first = 0
    for key in matrices(tensors):
        tensors[key] = torch.arange(first, first + tensors[key].numel()).float().view_as(tensors[key])
        first += tensors[key].numel()
    assert first <= 2**24, "float32 cannot hold the indices"
    save_file(tensors, twin / "model.safetensors", {"format": "pt"})
    return folder, twin


def matrices(tensors):
    """The names of those that llama.cpp may quantise."""
    return sorted(key for key, tensor in tensors.items() if tensor.ndim > 1 and min(tensor.shape[-2:]) > 1)


def decoded(path):
    tensors = gguf.GGUFReader(path).tensors
    return {each.name: torch.tensor(gguf.dequantize(each.data, each.tensor_type)).flatten() for each in tensors}


def write_oracle(folder, twin, file, destination):
    """Saves a file's weights, as `gguf` decodes them, for transformers. The twin shows where each belongs."""
    tensors = load_file(folder / "model.safetensors")
    names = matrices(tensors)
    values = torch.cat([tensors[key].flatten() for key in names])
    indices, originals = decoded(twin / "F32.gguf"), decoded(folder / "F32.gguf")
    for name, stored in decoded(file).items():
        if not torch.equal(indices[name], originals[name]):  # else it is a vector, which the twin has unchanged
            values[indices[name].long()] = stored
    for key, part in zip(names, values.split([tensors[key].numel() for key in names]), strict=True):
        tensors[key] = part.view_as(tensors[key]).clone()
    destination.mkdir(exist_ok=True)
    shutil.copy(twin / "config.json", destination)
    save_file(tensors, destination / "model.safetensors", {"format": "pt"})


def same_matrices(file, oracle):
    """Whether the file gives our model the very matrices that the oracle's folder does."""
    ours, theirs = (load_pretrained(path, None, torch.float32) for path in (file, oracle))
    if theirs.mtp is not None:
        heads = [opened.mtp.tensors() for opened in (ours, theirs)]
        if not all(torch.equal(heads[0][name], values) for name, values in heads[1].items() if values.ndim > 1):
            return False
    heights = {name: len(weight) for name, weight in ours.model.named_parameters() if weight.ndim > 1}
    return all(torch.equal(ours.stored.read(n, 0, rows), theirs.stored.read(n, 0, rows)) for n, rows in heights.items())


def logit_errors(file, oracle):
    """Errors as shares of the largest logit: the worst token's in PyTorch's arithmetic, and the median one's through
    the kernels. Those round the activations too, which now and then changes a token's experts.
    """
    expected = oracles.logits(oracles.load(oracle), IDS)
    model = LLM.load(file, precision="32-true").model
    model.set_kv_caches(max_seq_length=64)
    found = [tiny.uncached(model, IDS), model.step({0: IDS}, logits="all")[0]]
    exact, kernels = ((logits - expected).abs().amax(-1) / expected.abs().max() for logits in found)
    return float(exact.max()), float(kernels.median())


def quantize(options, source, destination, kind):
    command = [options.programs / "llama-quantize", source, destination, kind, "1"]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        raise LitCacheError(f"llama-quantize fails: {done.stderr[-300:]}")
    return destination


def check_family(options, name, folder, twin):
    floats = max(max(logit_errors(folder / file, folder)) for file in ("F32.gguf", "fused.gguf"))
    line = f"{name:22} F32 {floats:.0e}"
    passed = floats < 1e-4
    for kind in options.types:
        file = quantize(options, folder / "F32.gguf", folder / f"{kind}.gguf", kind)
        write_oracle(folder, twin, file, options.work / "oracle")
        is_same = same_matrices(file, options.work / "oracle")
        exact, kernels = logit_errors(file, options.work / "oracle")
        line += f" | {kind} weights {'equal' if is_same else 'DIFFER'}, logits {exact:.0e}, kernels {kernels:.0e}"
        passed &= is_same and exact < 1e-4
        if kind == "Q8_0":  # beside narrower types, activations have 8 bits, whose error these models magnify
            passed &= kernels < 2e-3
    print(line, flush=True)
    return passed


def check_families(options):
    sources = {name: write_sources(name, options.work) for name in options.cases}
    folders = [folder for pair in sources.values() for folder in pair]
    subprocess.run(
        [sys.executable, Path(__file__).with_name("gguf_convert.py"), options.llama_cpp, *folders], check=True
    )
    results = []
    for name, (folder, twin) in sources.items():
        try:
            results.append(check_family(options, name, folder, twin))
        except LitCacheError as error:
            print(f"{name:22} {error}", flush=True)
            results.append(False)
    return all(results)


def check_vocabularies(options):
    results = []
    for name in VOCABULARIES:
        path = options.llama_cpp / f"models/ggml-vocab-{name}.gguf"
        core = TextAssets.from_gguf(read_header(path).metadata, path).tokenizer.core
        texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
        expected = [list(map(int, line.split())) for line in Path(f"{path}.out").read_text().splitlines()]
        right = [
            core.encode(text, add_special_tokens=False).ids == ids for text, ids in zip(texts, expected, strict=True)
        ]
        print(f"{name:22} {sum(right)} of {len(right)} texts have llama.cpp's ids", flush=True)
        results += right
    return all(results)


def check_smollm2(options):
    original = options.work / "smol-F16.gguf"
    if not original.exists():
        folder = locate(SMOL, None, weights=True)
        converter = [sys.executable, options.llama_cpp / "convert_hf_to_gguf.py"]
        subprocess.run([*converter, folder, "--outtype", "f16", "--outfile", original], check=True, capture_output=True)
    results = []
    for kind in ("F16", *SMOLLM2_TYPES):
        file = options.work / f"smol-{kind}.gguf"
        if not file.exists():
            quantize(options, original, file, kind)
        with warnings.catch_warnings(action="ignore"):
            reply = LLM.load(file).generate(QUESTION, raw=True, max_new_tokens=16, temperature=0)
        command = [options.programs / "llama-completion", "-m", file, "-p", QUESTION, *COMPLETION_FLAGS]
        theirs = subprocess.run(command, input="", capture_output=True, text=True, check=True).stdout.strip()
        print(f"{kind:8} {reply!r}\n{'':8} {theirs!r} from llama.cpp", flush=True)
        results.append("Paris" in reply or reply[:40] == theirs[:40])
    return all(results)


CHECKS = {"families": check_families, "vocabularies": check_vocabularies, "smollm2": check_smollm2}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("llama_cpp", type=Path, help="a checkout of llama.cpp")
    parser.add_argument("--programs", type=Path, help="where its programs are; by default LLAMA_CPP/build/bin")
    parser.add_argument("--only", nargs="+", choices=CHECKS, default=list(CHECKS))
    parser.add_argument("--cases", nargs="+", choices=gguf_cases.CASES, default=list(gguf_cases.CASES))
    parser.add_argument("--types", nargs="*", default=FAMILY_TYPES, help="for the families")
    parser.add_argument("--work", type=Path, help="keep the files in this folder")
    options = parser.parse_args()
    options.programs = options.programs or options.llama_cpp / "build/bin"
    with tempfile.TemporaryDirectory() as temporary:
        options.work = options.work or Path(temporary)
        options.work.mkdir(parents=True, exist_ok=True)
        failed = [name for name in options.only if not CHECKS[name](options)]
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
