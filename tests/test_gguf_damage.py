"""Files that are cut off, damaged or absurd, or that say what we cannot honour."""

import copy
import random
import struct
import subprocess
import sys
import tracemalloc
import warnings

import gguf
import gguf_cases
import numpy as np
import pytest
import torch
from gguf_writer import convert

from litcache import LLM, LitCacheError
from litcache.checkpoint.gguf import header
from litcache.checkpoint.gguf.header import read_header
from litcache.checkpoint.load import load_pretrained
from litcache.cli import main

STRING, ARRAY, UINT32 = 8, 9, 4


@pytest.fixture(scope="module")
def original():
    return convert("llama", gguf_cases.make("llama", gguf_cases.settings("llama") | {"num_hidden_layers": 1}))


@pytest.fixture
def content(original):
    return copy.deepcopy(original)


def text(value):
    return struct.pack("<Q", len(value)) + value


def start(tensors=0, keys=0, version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, keys)


def tensor(name, shape, kind=0, offset=0):
    return text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, offset)


def array(code, count):
    return start(keys=1) + text(b"list") + struct.pack("<IIQ", ARRAY, code, count)


ABSURD = {
    "does not begin": b"",
    "does not begin as": b"<!DOCTYPE html>",
    "git lfs pull": b"version https://git-lfs.github.com/spec/v1\n",
    "version 1,": start(version=1),
    "big-endian": start(version=3 << 24),
    "claims .* tensors": start(tensors=2**62),
    "claims .* keys": start(keys=2**62),
    "bytes in the name of a key": start(keys=1) + struct.pack("<Q", 2**63),
    "ends in name": start(keys=1) + text(b"name") + struct.pack("<IQ", STRING, 2**63),
    "claims .* strings in list": array(STRING, 2**40),
    "ends in list": array(STRING, 2**20),
    "claims .* numbers in list": array(UINT32, 2**40),
    "list of lists": array(ARRAY, 1),
    "not UTF-8": array(STRING, 1) + text(b"\xff"),
    "has the name": start(keys=1) + text(b"\x1b[2J"),
    "key a twice": start(keys=2) + (text(b"a") + struct.pack("<II", UINT32, 1)) * 2,
    "power of 2": start(keys=1) + text(b"general.alignment") + struct.pack("<II", UINT32, 0),
    "5 dimensions": start(tensors=1) + tensor(b"a", [1] * 5),
    "type number 99": start(tensors=1) + tensor(b"a", [32], kind=99),
    "impossible for Q4_K": start(tensors=1) + tensor(b"a", [32], kind=12),
    "a ends at": start(tensors=1) + tensor(b"a", [2**63, 2**63]),
    "a and b overlap": start(tensors=2) + tensor(b"a", [16]) + tensor(b"b", [16], offset=32) + bytes(200),
    "not aligned": start(tensors=1) + tensor(b"a", [16], offset=4) + bytes(200),
    "architecture 'None'": start(),
}


@pytest.mark.parametrize("words", ABSURD)
def test_an_absurd_header_is_refused_by_name_without_allocating(words, tmp_path):
    (tmp_path / "x.gguf").write_bytes(ABSURD[words])
    tracemalloc.start()
    try:
        with pytest.raises(LitCacheError, match=rf"x\.gguf.*{words}"):
            load_pretrained(tmp_path / "x.gguf", None, None)
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


def test_a_header_has_a_limit_however_large_the_file(tmp_path):
    with (tmp_path / "x.gguf").open("wb") as file:
        file.write(array(UINT32, header.MAX_HEADER_BYTES // 4))
        file.truncate(2 * header.MAX_HEADER_BYTES)
    with pytest.raises(LitCacheError, match="limit of 64 MiB"):
        read_header(tmp_path / "x.gguf")


def test_the_header_equals_ggufs_reading(content, tmp_path):
    content.general |= {"a.flags": [True, False], "a.floats": [0.5, -2.0], "a.text": "é\n", "a.flag": True}
    file = content.quantized(lambda name: "Q4_0")[0].write(tmp_path / "x.gguf")
    metadata, tensors = read_header(file)
    reader = gguf.GGUFReader(file)
    expected = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    assert {key: v.tolist() if isinstance(v, np.ndarray) else v for key, v in metadata.items()} == expected
    assert {name: (t.kind, t.shape[::-1], t.offset, t.nbytes) for name, t in tensors.items()} == {
        t.name: (t.tensor_type.name, tuple(t.shape), t.data_offset, t.n_bytes) for t in reader.tensors
    }


def test_a_file_cut_anywhere_is_refused(content, tmp_path, capsys):
    file = content.write(tmp_path / "x.gguf")
    whole = file.read_bytes()
    places = read_header(file).tensors.values()
    data, end = min(each.offset for each in places), max(each.offset + each.nbytes for each in places)
    for length in [*range(40), *random.Random(0).sample(range(data), 200), data, end - 1]:
        file.write_bytes(whole[:length])
        with pytest.raises(LitCacheError, match=r"x\.gguf is cut off"):
            LLM.load(file)
    assert main(["generate", str(file), "--prompt", "Hi"]) != 0
    assert "cut off" in capsys.readouterr().err


def outcome(file, runs=False):
    """Anything but our own error fails the test."""
    with warnings.catch_warnings(action="ignore"):
        try:
            if runs:
                LLM.load(file).generate("Hi", max_new_tokens=1)
            else:
                load_pretrained(file, None, None)
        except LitCacheError:
            return "refused"
    return "loaded"


def test_fuzzed_bytes(content, tmp_path):
    file = content.write(tmp_path / "x.gguf")
    whole = file.read_bytes()
    data = min(each.offset for each in read_header(file).tensors.values())
    # Most of a header is its vocabulary, so the keys before that and the tensors after it get turns of their own.
    regions = [range(whole.index(b"tokenizer.ggml")), range(data), range(whole.index(b"token_embd") - 200, data)]
    generator = random.Random(0)
    outcomes = set()
    for _ in range(400):
        damaged = bytearray(whole)
        for place in generator.sample(generator.choice(regions), generator.choice([1, 1, 3])):
            damaged[place] = generator.choice([0, 1, 127, 255, generator.randrange(256)])
        file.write_bytes(damaged)
        outcomes.add(outcome(file, runs=True))
    assert outcomes == {"refused", "loaded"}


ODD_VALUES = (
    0,
    1,
    3,
    -1,
    1000,
    2**24,
    2**31 - 1,
    0.0,
    -1.0,
    1e-40,
    1e38,
    float("nan"),
    True,
    "x",
    ["x"],
    [0],
    [0.5] * 9,
)


@pytest.mark.parametrize(
    "case", ["llama-llama3", "qwen35moe", "gemma4", "deepseek2", "nemotron_h_moe", "granitehybrid"]
)
def test_fuzzed_settings(case, tmp_path):
    content = convert(case, gguf_cases.make(case))
    values, tensors = content.values, content.tensors
    generator = random.Random(0)
    outcomes = set()
    for _ in range(50):
        content.values = values | {generator.choice(list(values)): generator.choice(ODD_VALUES)}
        content.tensors = dict(tensors)
        if generator.random() < 0.2:
            content.tensors[generator.choice(list(tensors))] = torch.zeros([2] * generator.randint(1, 4))
        outcomes.add(outcome(content.write(tmp_path / "x.gguf")))
    assert outcomes == {"refused", "loaded"}


UNDER_A_CAP = """
import resource, sys, psutil
from litcache import LLM, LitCacheError

resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**28,) * 2)
for file in sys.argv[1:]:
    try:
        LLM.load(file)
    except LitCacheError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it needs RLIMIT_AS")
def test_huge_sizes_are_refused_under_a_memory_cap(content, tmp_path):
    values = content.values
    keys = ("block_count", "embedding_length", "attention.head_count", "attention.key_length", "rope.dimension_count")
    for key in keys:
        content.values = values | {key: 2**24, "attention.value_length": 2**24 if "key_length" in key else 16}
        content.write(tmp_path / f"{key}.gguf")
    (tmp_path / "strings.gguf").write_bytes(array(STRING, header.MAX_STRINGS) + text(b"ab") * header.MAX_STRINGS)
    files = sorted(tmp_path.iterdir())
    done = subprocess.run([sys.executable, "-c", UNDER_A_CAP, *files], capture_output=True, text=True, check=True)
    assert [line.split()[0] for line in done.stdout.splitlines()] == list(map(str, files))


@pytest.mark.parametrize(
    ("part", "changes", "words"),
    [
        ("values", {"attention.causal": False}, r"llama\.attention\.causal=False is not supported"),
        ("values", {"attention.clamp_kqv": 8.0}, "clamp_kqv"),
        ("values", {"attention.value_length": 8}, "value_length other than"),
        ("values", {"rope.scaling.type": "dynamic"}, r"rope\.scaling\.type must be"),
        ("values", {"rope.dimension_count": 8}, "RoPE on only part of a head"),
        ("values", {"rope.scaling.attn_factor": 1.5}, "attn_factor"),
        ("values", {"attention.head_count_kv": 4}, r"attn_k\.weight is \[32, 40\], not \[64, 40\]"),
        ("general", {"general.type": "adapter"}, "LoRA in llama.cpp's format"),
        ("general", {"prism.hadamard.version": 1}, "rotated weights"),
        ("general", {"tokenizer.ggml.pre": "new"}, "tokenizer_dir"),
        ("tensors", {"blk.0.ffn_up.scale": torch.ones(1)}, r"unknown blk\.0\.ffn_up\.scale"),
        ("tensors", {"blk.1.attn_norm.weight": torch.ones(40)}, r"unknown blk\.1"),
        ("tensors", {"output_norm.weight": torch.ones(40, dtype=torch.int32)}, "type I32"),
        ("tensors", {"rope_freqs.weight": torch.zeros(8)}, "RoPE"),
    ],
)
def test_what_cannot_be_honoured_is_refused(content, part, changes, words, tmp_path):
    getattr(content, part).update(changes)
    with pytest.raises(LitCacheError, match=words):
        LLM.load(content.write(tmp_path / "x.gguf"))


@pytest.mark.parametrize(("architecture", "words"), [("bert", "'bert', which is not supported"), ("clip", "projector")])
def test_other_architectures_are_refused(content, architecture, words, tmp_path):
    content.architecture = architecture
    with pytest.raises(LitCacheError, match=words):
        LLM.load(content.write(tmp_path / "x.gguf"))


def test_unknown_keys_and_samplers_are_named(content, tmp_path):
    content.values |= {"attention.novelty": 2, "another": 1}
    content.general["general.sampling.mirostat"] = 2
    with pytest.warns(UserWarning) as caught:
        LLM.load(content.write(tmp_path / "x.gguf"))
    said = " ".join(str(each.message) for each in caught)
    assert "llama.attention.novelty" in said and "llama.another" in said and "mirostat" in said


def test_an_unfinished_download_of_the_full_size_is_refused(content, tmp_path):
    path = tmp_path / "model.gguf"
    content.write(path)
    size = path.stat().st_size
    with path.open("r+b") as file:
        file.truncate(read_header(path).tensors["blk.0.ffn_norm.weight"].offset)
        file.truncate(size)
    with pytest.raises(LitCacheError, match="is all zeros, as when a download has not finished"):
        LLM.load(path)
