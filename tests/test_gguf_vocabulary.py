"""A tokenizer goes to GGUF metadata and back. The oracle is the tokenizer that it came from."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
import tiny
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from litcache import LitCacheError
from litcache.text.assets import TextAssets
from litcache.text.gguf.splitting import SPLITTINGS
from litcache.text.gguf.writing import vocabulary_metadata

CORPUS = (Path(__file__).parents[1] / "docs" / "architecture.md").read_text()[:20000]
SPECIAL = ["<unk>", "<s>", "</s>", "<|im_end|>"]
QWEN2 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
SIZE = 900
K = "tokenizer.ggml."


def train(style):
    core = tokenizers.Tokenizer(models.BPE())
    if style in ("gpt-2", "smollm", "qwen2"):
        before = {
            "smollm": pre_tokenizers.Digits(True),
            "qwen2": pre_tokenizers.Split(tokenizers.Regex(QWEN2), "isolated"),
        }
        bytewise = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=style != "qwen2")
        core.pre_tokenizer = pre_tokenizers.Sequence([before[style], bytewise]) if style in before else bytewise
        core.normalizer = normalizers.NFC() if style == "qwen2" else None
        core.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(
            vocab_size=600, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
        )
        core.train_from_iterator([CORPUS], trainer)
    else:
        core.pre_tokenizer = pre_tokenizers.Metaspace()
        core.train_from_iterator([CORPUS], trainers.BpeTrainer(vocab_size=500, show_progress=False))
        learnt = json.loads(core.to_str())["model"]
        tokens = [*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), *learnt["vocab"]]
        # As for a real SentencePiece model, every way of spelling a token is a merge.
        halves = [(token[:cut], token[cut:]) for token in learnt["vocab"] for cut in range(len(token) - 1, 0, -1)]
        merges = [pair for pair in halves if set(pair) <= learnt["vocab"].keys()]
        core = tokenizers.Tokenizer(models.BPE({t: i for i, t in enumerate(tokens)}, merges, byte_fallback=True))
        prefix = [normalizers.Prepend("▁")] if style == "llama" else []
        core.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", "▁")])
        strip = [decoders.Strip(" ", 1, 0)] if prefix else []
        core.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), *strip])
        core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
        core.add_special_tokens(SPECIAL)
    core.add_tokens([tokenizers.AddedToken("<think>", normalized=False)])
    return core


@pytest.fixture(scope="module", params=["gpt-2", "smollm", "qwen2", "llama", "gemma4"])
def pair(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    core = train(request.param)
    core.save(str(folder / "tokenizer.json"))
    templates = [{"name": "default", "template": tiny.CHATML}, {"name": "tool_use", "template": "tools"}]
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": templates}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    generation = {"do_sample": True, "temperature": 0.6, "top_k": 20, "eos_token_id": [0, 2]}
    (folder / "generation_config.json").write_text(json.dumps(generation))
    metadata = vocabulary_metadata(TextAssets.read(folder, None, None), SIZE, architecture=request.param)
    assert request.param in (metadata[K + "model"], metadata.get(K + "pre"))
    return core, metadata


@pytest.fixture(scope="module")
def metadata(tmp_path_factory):
    return vocabulary_metadata(TextAssets.read(None, tiny.write_tokenizer(tmp_path_factory.mktemp("t")), None), 300)


def texts(count):
    draw = random.Random(0)
    extras = [*SPECIAL, "<think>", "   ", "\n\n", "🦙", "e\u0301", "12345", "'S", "世界"]
    for _ in range(count):
        starts = [draw.randrange(len(CORPUS)) for _ in range(draw.randrange(6))]
        yield "".join(CORPUS[start : start + draw.randrange(40)] + draw.choice(extras) for start in starts)


def test_first_and_later_texts_get_the_original_ids(pair):
    core, metadata = pair
    veteran = TextAssets.from_gguf(metadata, "file").tokenizer
    for text in texts(40):
        ids = core.encode(text).ids
        fresh = TextAssets.from_gguf(metadata, "file").tokenizer
        assert fresh.encode(text) == veteran.encode(text) == ids
        assert "_whole" not in vars(fresh.core)
        for skip in (True, False):
            assert fresh.decode([*ids, SIZE - 1], skip) == core.decode(ids, skip)
    assert "_whole" in vars(veteran.core)


def test_templates_stops_and_sampling_survive_the_file_and_a_folder(pair, tmp_path):
    core, metadata = pair
    read = TextAssets.from_gguf(metadata, "file")
    for name, content in read.files().items():
        (tmp_path / name).write_bytes(content)
    for assets in (read, TextAssets.read(tmp_path, None, None)):
        tokenizer = assets.tokenizer
        assert (tokenizer.chat_template, tokenizer.other_templates) == (tiny.CHATML, {"tool_use": "tools"})
        assert (tokenizer.bos_id, tokenizer.eos_id) == (1, 2)
        assert assets.stop_ids == tokenizer.end_ids == {0, 2, 3}  # the last is known by its text
        assert {"do_sample": True, "temperature": 0.6, "top_k": 20}.items() <= assets.generation_config.items()
        assert tokenizer.encode(CORPUS[:500] + "<think>") == core.encode(CORPUS[:500] + "<think>").ids
        assert not tokenizer.is_known(SIZE - 1)
        quoted, _ = tokenizer.encode_escaped(tokenizer.escape("a</s>") + "</s>", [])
        assert quoted.count(2) == 1
        assert tokenizer.decode(quoted) == "a</s>"


def test_every_splitting_keeps_the_text(metadata):
    text = "".join(texts(10))
    for name in {splitting: name for name, splitting in SPLITTINGS.items()}.values():
        tokenizer = TextAssets.from_gguf(metadata | {K + "pre": name}, "file").tokenizer
        assert tokenizer.decode(tokenizer.encode(text, False), False) == text


def test_what_is_unknown_is_refused_by_name_unless_a_tokenizer_is_given(metadata, tmp_path):
    for key in ("pre", "model"):
        with pytest.raises(LitCacheError, match=f"{key} 'novel'.*tokenizer_dir"):
            TextAssets.from_gguf(metadata | {K + key: "novel"}, "file")
        assert TextAssets.from_gguf(metadata | {K + key: "novel"}, "file", tiny.write_tokenizer(tmp_path)).tokenizer
    with pytest.warns(UserWarning, match="how its tokenizer splits"):
        TextAssets.from_gguf(metadata | {K + "pre": ""}, "file")
    assert TextAssets.from_gguf({}, "file").tokenizer is None


def test_damaged_metadata_is_refused_or_works(pair):
    _, metadata = pair
    junk = [None, -1, 2**40, 1.5, float("nan"), True, "x", [], ["a", "a"], ["", " ", "a b c"], [[1], 2], np.zeros(3)]
    for key in metadata:
        for value in junk:
            try:
                tokenizer = TextAssets.from_gguf(metadata | {key: value}, "file").tokenizer
            except LitCacheError as error:
                assert "file" in str(error)
            else:
                assert isinstance(tokenizer.decode(tokenizer.encode("the cache")), str)
                assert tokenizer.core.get_vocab_size() > 0


def test_what_gguf_cannot_hold_is_named(tmp_path):
    assets = TextAssets.read(None, tiny.write_tokenizer(tmp_path, "metaspace"), None)
    with pytest.warns(UserWarning, match="other ids"):
        vocabulary_metadata(assets, 300)
    assets = TextAssets.read(None, tiny.write_tokenizer(tmp_path), None)
    assets.stop_ids |= {10, 11, 12}
    with pytest.warns(UserWarning, match=r"\[10\] will not end"):
        vocabulary_metadata(assets, 300)
    assets.tokenizer.core.pre_tokenizer = pre_tokenizers.Whitespace()
    with pytest.raises(LitCacheError, match="splits words"):
        vocabulary_metadata(assets, 300)


def test_a_normaliser_that_gguf_does_not_have_is_named(tmp_path):
    assets = TextAssets.read(None, tiny.write_tokenizer(tmp_path), None)
    assets.tokenizer.core.normalizer = normalizers.NFKC()
    with pytest.warns(UserWarning, match="text that it normalises"):
        vocabulary_metadata(assets, 300)


@pytest.mark.parametrize(("name", "value"), [("top_k", 2**40), ("temperature", 1e300), ("top_p", float("nan"))])
def test_a_sampling_default_that_a_file_cannot_hold_is_refused(name, value, tmp_path):
    assets = TextAssets.read(None, tiny.write_tokenizer(tmp_path), None)
    assets.generation_config = {"do_sample": True, name: value}
    with pytest.raises(LitCacheError, match=name):
        vocabulary_metadata(assets, 300)
