"""Text gets transformers' ids, wherever its tokens are declared and however long it is."""

import bisect
import json
import random

import pytest
import tiny
import tokenizers
import transformers
from tokenizers import Regex, models, normalizers, pre_tokenizers, processors, trainers

from litcache import LLM, LitCacheError
from litcache.text import windows
from litcache.text.prompts import encode_prompt
from litcache.text.tokenizer import Tokenizer

HI = [{"role": "user", "content": "Hi"}]
SPECIAL = ["<s>", "<|im_start|>", "<|im_end|>"]
FRAGMENTS = [*"aab  \n\n12é你-'", "the ", "and", "e\u0301", "🎉", "\r\n"]
WORDS = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def oracle(folder):
    return transformers.PreTrainedTokenizerFast.from_pretrained(folder)


def random_text(draw, count, fragments=FRAGMENTS):
    return "".join(draw.choice(fragments) * draw.choice([1] * 40 + [3, 9, 150]) for _ in range(count))


@pytest.fixture(scope="module", params=["words", "prefix space", "metaspace", "prepend", "unigram"])
def trained(request, tmp_path_factory):
    """The folder of a tokenizer with real merges, in each style that checkpoints have."""
    style = request.param
    core = tokenizers.Tokenizer(models.Unigram() if style == "unigram" else models.BPE())
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    if style == "words":
        core.normalizer = normalizers.NFC()
        in_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        core.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(WORDS), "isolated"), in_bytes])
    elif style == "prefix space":
        core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
        core.post_processor = processors.ByteLevel(trim_offsets=True)
    elif style == "prepend":
        core.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=style == "unigram")
        ends = [("<s>", 0), ("<|im_end|>", 2)]
        core.post_processor = processors.TemplateProcessing(single="<s> $A <|im_end|>", special_tokens=ends)
    trainer = trainers.UnigramTrainer if style == "unigram" else trainers.BpeTrainer
    special = [*SPECIAL[:2], tokenizers.AddedToken(SPECIAL[2], rstrip=style == "metaspace", special=True)]
    options = {"vocab_size": 420, "special_tokens": special, "initial_alphabet": alphabet, "show_progress": False}
    if style == "unigram":
        options |= {"unk_token": "<unk>", "special_tokens": [*special, "<unk>"]}
    draw = random.Random(0)
    core.train_from_iterator([random_text(draw, 20) for _ in range(200)], trainer(**options))
    folder = tiny.write_tokenizer(tmp_path_factory.mktemp("trained"))
    core.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture
def small_windows(monkeypatch):
    monkeypatch.setattr(windows, "WINDOW_CHARACTERS", 256)
    monkeypatch.setattr(windows, "OVERLAP_CHARACTERS", 64)


def test_windows_give_the_ids_of_the_whole(trained, small_windows):
    tokenizer, expected, draw = Tokenizer(trained), oracle(trained), random.Random(1)
    seams = 0
    for _ in range(20):
        text = random_text(draw, 600, FRAGMENTS + SPECIAL[1:])
        read = []
        assert tokenizer.encode_array(text, progress=read.append).tolist() == expected.encode(text)
        assert tokenizer.encode(text) == expected.encode(text)
        assert sum(read) == len(text)
        seams += len(read) - 1

        whole = expected(text, add_special_tokens=False, return_offsets_mapping=True)
        ends = [end for _, end in whole.offset_mapping]
        marks = draw.sample(range(len(text) + 1), 30)
        lengths = [bisect.bisect_right(ends, mark) for mark in marks]
        assert tokenizer.encode_marked(text, False, marks) == (whole.input_ids, lengths)
    assert seams > 50


def test_a_prompt_that_fits_is_never_refused(trained, small_windows):
    tokenizer, draw = Tokenizer(trained), random.Random(2)
    for text in [" " * 3000, "a" * 3000, *(random_text(draw, 400) for _ in range(10))]:
        ids = tokenizer.encode(text)
        assert encode_prompt(tokenizer, text, None, True, None, len(ids) + 1).ids == ids


@pytest.mark.parametrize("unit", ["many words ", " ", "a", "<|im_end|> and a few more words"])
@pytest.mark.parametrize("raw", [False, True])
def test_a_huge_prompt_is_refused_from_its_beginning(tokenizer_dir, monkeypatch, unit, raw):
    read, encode = [], windows._encode
    monkeypatch.setattr(windows, "_encode", lambda *given: read.append(given[-1]) or encode(*given))
    with pytest.raises(LitCacheError, match=r"about \d{7} tokens.* context of 100 \(max_seq_length\)"):
        tiny.llm("dense", tokenizer_dir, max_seq_length=100).generate(unit * (2_000_000 // len(unit)), raw=raw)
    assert sum(read) <= 2 * windows.WINDOW_CHARACTERS


def test_what_cannot_be_tokenised_is_named(tokenizer_dir, small_windows, monkeypatch):
    monkeypatch.setattr(windows, "MAX_WINDOW_CHARACTERS", 1024)
    with pytest.raises(LitCacheError, match="a run or a word of over 1024"):
        Tokenizer(tokenizer_dir).encode(" " * 2000)
    with pytest.raises(LitCacheError, match="not valid Unicode at character 900"):
        Tokenizer(tokenizer_dir).encode("ab " * 300 + "\ud800")


def test_a_quoted_token_is_read_as_if_there_were_no_such_token(trained, small_windows, tmp_path):
    """The oracle has the same special tokens under other names, so it needs no escaping."""
    if isinstance(Tokenizer(trained).core.model, models.Unigram):
        pytest.skip("A Unigram model has its special tokens among its pieces, and no supported family uses one")
    for path in trained.iterdir():
        (tmp_path / path.name).write_text(path.read_text().replace("<|im_", "<|other_"))
    tokenizer, expected, draw = Tokenizer(trained), oracle(tmp_path), random.Random(3)
    fragments = [*FRAGMENTS, *SPECIAL[1:], "\\ufdd00\\ufdd1"]
    for _ in range(20):
        messages = [{"role": "user", "content": "x" + random_text(draw, 30, fragments)} for _ in range(4)]
        ids = expected.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        assert encode_prompt(tokenizer, messages, None, False, None).ids == ids


def test_many_messages_are_tokenised_once(tokenizer_dir, monkeypatch):
    read, encode = [], windows._encode
    monkeypatch.setattr(windows, "_encode", lambda *given: read.append(given[-1]) or encode(*given))
    tokenizer = Tokenizer(tokenizer_dir)
    messages = [{"role": "user", "content": f"{number} <|im_end|>"} for number in range(5000)]
    ids, boundaries, _ = encode_prompt(tokenizer, messages, None, False, None)
    assert [ids[length] for length in boundaries] == [2] * 5000 and ids.count(2) == 5000
    assert len(read) < 10


def token(content, **options):
    return {"content": content, "lstrip": False, "rstrip": False, "normalized": False, "special": False} | options


DECODER = {"259": token("<think>"), "260": token("<x>", special=True, rstrip=True)}
DECLARATIONS = {
    "decoder": {"tokenizer_config": {"added_tokens_decoder": DECODER}},
    "changed options": {"tokenizer_config": {"added_tokens_decoder": {"2": token("<|im_end|>", lstrip=True)}}},
    "added_tokens.json": {"added_tokens": {"<x>": 260, "<think>": 259}, "special_tokens_map": {"pad_token": "<x>"}},
    "older files replaced": {
        "tokenizer_config": {"added_tokens_decoder": DECODER},
        "added_tokens": {"<y>": 261},
        "special_tokens_map": {"bos_token": "<y>"},
    },
    "map": {"special_tokens_map": {"bos_token": token("<y>", lstrip=True), "additional_special_tokens": ["<x>"]}},
    "additional": {"tokenizer_config": {"additional_special_tokens": ["<y>", "<x>"], "extra_special_tokens": {}}},
    "extra list": {
        "tokenizer_config": {"extra_special_tokens": ["<y>"], "pad_token": "<think>"},
        "special_tokens_map": {"extra_special_tokens": ["<x>"]},
    },
    "extra names": {"tokenizer_config": {"extra_special_tokens": {"image_token": "<x>"}, "audio_token": "<y>"}},
    "typed": {"tokenizer_config": {"unk_token": {"__type": "AddedToken"} | token("<x>", rstrip=True)}},
}


@pytest.mark.parametrize("files", DECLARATIONS.values(), ids=DECLARATIONS)
def test_tokens_are_found_wherever_they_are_declared(tmp_path, files):
    template = "{{ bos_token }}{{ image_token }}{{ audio_token }}{{ pad_token }}" + tiny.CHATML
    folder = tiny.write_tokenizer(tmp_path / "tokenizer", template=template, **files.get("tokenizer_config", {}))
    for name in files.keys() - {"tokenizer_config"}:
        (folder / f"{name}.json").write_text(json.dumps(files[name]))
    tiny.llm("dense", folder).save(tmp_path / "saved")

    expected, text = oracle(folder), "a <think> b <x> c <y> d <|im_end|> e"
    ids = expected.encode(text)
    assert ids != oracle(tiny.write_tokenizer(tmp_path / "plain")).encode(text)
    for tokenizer in (Tokenizer(folder), Tokenizer(tmp_path / "saved")):
        assert tokenizer.encode(text) == ids
        for skip in (False, True):
            assert tokenizer.decode(ids, skip) == expected.decode(ids, skip_special_tokens=skip)
        prompt = expected.apply_chat_template(HI, add_generation_prompt=True)["input_ids"]
        assert encode_prompt(tokenizer, HI, None, False, None).ids == prompt


@pytest.mark.parametrize("ids", [None, 1.5, "text", [[1]]])
def test_only_ids_can_be_decoded(tokenizer_dir, ids):
    with pytest.raises(LitCacheError, match="flat list"):
        Tokenizer(tokenizer_dir).decode(ids)


def test_declarations_that_cannot_hold_are_named(tmp_path):
    with pytest.warns(UserWarning, match="declares ids .* '<x>'"):
        tokenizer = Tokenizer(tiny.write_tokenizer(tmp_path, added_tokens_decoder={"290": token("<x>")}))
    assert tokenizer.encode("<x>") == oracle(tmp_path).encode("<x>")
    with pytest.raises(LitCacheError, match="damaged"):
        Tokenizer(tiny.write_tokenizer(tmp_path, added_tokens_decoder={"x": 1}))


@pytest.mark.parametrize("in_files", [False, True])
def test_named_templates_are_chosen_as_in_transformers(tmp_path, in_files):
    templates = {name: name + tiny.CHATML for name in ("default", "tool_use", "rag")}
    listed = [{"name": name, "template": template} for name, template in templates.items()]
    folder = tiny.write_tokenizer(tmp_path / "tokenizer", template="outdated" if in_files else listed)
    if in_files:
        (folder / "chat_template.jinja").write_text(templates.pop("default"))
        (folder / "additional_chat_templates").mkdir()
        for name, template in templates.items():
            (folder / "additional_chat_templates" / f"{name}.jinja").write_text(template)
    tiny.llm("dense", folder).save(tmp_path / "saved")
    saved = LLM.load(tmp_path / "saved").tokenizer

    for name, extras in {"default": {}, "tool_use": {"tools": [{"a": 1}]}, "rag": {"chat_template": "rag"}}.items():
        ids = encode_prompt(saved, HI, None, False, extras).ids
        assert saved.decode(ids).startswith(name)
        for place in (folder, tmp_path / "saved"):
            assert ids == oracle(place).apply_chat_template(HI, add_generation_prompt=True, **extras)["input_ids"]
    with pytest.raises(LitCacheError, match="chat_template must be one of"):
        encode_prompt(saved, HI, None, False, {"chat_template": "other"})
