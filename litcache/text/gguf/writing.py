"""A tokenizer, its templates, stop tokens and sampling defaults as a GGUF file's metadata."""

import json
import re
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from litcache.errors import LitCacheError, check_number
from litcache.text.assets import TextAssets
from litcache.text.gguf.reading import (
    NAMED_IDS,
    PREFIX,
    SAMPLING_KEYS,
    STOP_KEYS,
    TEMPLATE_KEY,
    TokenType,
    VocabularyReader,
)
from litcache.text.gguf.splitting import SPLITTINGS
from litcache.text.tokenizer import Tokenizer

# No two of the known ways to split words agree on this text.
_PROBE = (
    "Hello world, it's McDonald'S 12345678 (3.14) x_y`z`+=1;\n\n\t  if a/b:\r\n    pass  \n"
    "café नमस्ते ภาษาไทย 你好abc世界 こんにちは 안녕 🦙!?\n/path   $5 1 22 end "
)
# A combining accent, a ligature, a superscript, a full-width letter and a no-break space.
_UNNORMALISED = "e\u0301 \ufb01 x\u00b2 \uff21\u00a0b"


def vocabulary_metadata(assets: TextAssets, vocab_size: int, name: str = "", architecture: str = "") -> dict[str, Any]:
    """The values by key, with numeric arrays as NumPy's. What the format cannot hold is named in a warning.

    `name` and `architecture` are the file's, on which llama.cpp's reading of a vocabulary depends.
    """
    tokenizer = assets.tokenizer
    if tokenizer is None:
        return {PREFIX + "model": "none"}
    described = json.loads(tokenizer.core.to_str())
    model = described["model"]
    if model["type"] != "BPE" or model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
        raise _unsupported(f"it is of the kind {model['type']}, not plain BPE")

    values = _token_list(tokenizer, model, vocab_size)
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    if model.get("byte_fallback"):
        values |= _sentencepiece(tokenizer, values["tokens"], merges, architecture)
    else:
        values |= _byte_level(tokenizer, model, merges)
    values |= _special_ids(tokenizer, assets.stop_ids)

    metadata = {PREFIX + key: value for key, value in values.items()}
    metadata |= _templates(tokenizer) | _sampling(assets.generation_config)
    _warn_of_differences(assets, tokenizer, VocabularyReader({**metadata, "general.name": name}, "the export"))
    return metadata


def _token_list(tokenizer: Tokenizer, model: Mapping[str, Any], vocab_size: int) -> dict[str, Any]:
    """Lists a token and its type for each row of the embedding."""
    tokens = [f"[PAD{i}]" for i in range(vocab_size)]
    types = np.full(vocab_size, TokenType.UNUSED, np.int32)
    added = tokenizer.core.get_added_tokens_decoder()
    has_bytes = model.get("byte_fallback")
    for text, i in tokenizer.core.get_vocab().items():
        if i >= vocab_size:
            warnings.warn("The tokens that the model's embedding has no row for are left out.", stacklevel=1)
            continue
        tokens[i] = text
        if has_bytes and tokenizer.is_byte(i):
            types[i] = TokenType.BYTE
        elif i in tokenizer.special_tokens:
            types[i] = TokenType.CONTROL
        elif i in added and not (has_bytes and "▁" in text):  # llama.cpp would print that mark in place of a space
            types[i] = TokenType.USER_DEFINED
        else:
            types[i] = TokenType.NORMAL
    return {"tokens": tokens, "token_type": types}


def _byte_level(tokenizer: Tokenizer, model: Mapping[str, Any], merges: list[list[str]]) -> dict[str, Any]:
    core = tokenizer.core
    words = _words(core.pre_tokenizer) if core.pre_tokenizer else None
    names = [name for name, splitting in SPLITTINGS.items() if _words(splitting.pre_tokenizer()) == words]
    if not names:
        raise _unsupported("it splits words in a way that has no name there")
    exact = [name for name in names if SPLITTINGS[name].whole_words == bool(model.get("ignore_merges"))]
    return {
        "model": "gpt2",
        "pre": (exact or names)[0],
        "merges": _merge_lines(merges),
        "normalizer.nfc": bool(core.normalizer) and core.normalizer.normalize_str("e\u0301") == "é",
        "clean_spaces": False,
    }


def _merge_lines(merges: list[list[str]]) -> list[str]:
    """Writes each merge as its two tokens with a space between.

    A vocabulary of bytes has no merges, but llama.cpp needs the list and the gguf package writes no empty one. So it
    gets one empty line, which merges nothing.
    """
    return [" ".join(merge) for merge in merges] or [""]


def _words(pre_tokenizer: Any) -> list[str]:
    return [word for word, _ in pre_tokenizer.pre_tokenize_str(_PROBE)]


def _sentencepiece(
    tokenizer: Tokenizer, tokens: list[str], merges: list[list[str]], architecture: str
) -> dict[str, Any]:
    adds_space = tokenizer.core.encode("a", add_special_tokens=False).tokens[0].startswith("▁")
    if architecture == "gemma4" and not adds_space:
        return {"model": "gemma4", "merges": _merge_lines(merges), "add_space_prefix": False}
    # SentencePiece has no list of merges. It makes the token with the highest score first.
    ranks: dict[str, int] = {}
    for rank, merge in enumerate(merges):
        ranks.setdefault("".join(merge), rank)
    scores = np.array([-ranks.get(token, len(merges)) for token in tokens], np.float32)
    return {"model": "llama", "pre": "default", "scores": scores, "add_space_prefix": adds_space}


def _special_ids(tokenizer: Tokenizer, stop_ids: frozenset[int]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, key in NAMED_IDS.items():
        if (i := tokenizer.core.token_to_id(tokenizer.named_tokens.get(name, ""))) is not None:
            values[key] = i
    # The tokenizer's own comes first, since templates write it as eos_token.
    values |= zip(STOP_KEYS, sorted(stop_ids, key=lambda i: (i != tokenizer.eos_id, -i)), strict=False)

    bare = tokenizer.encode("a", add_special_tokens=False)
    framed = tokenizer.encode("a")
    values["add_bos_token"] = framed[: len(bare)] != bare
    values["add_eos_token"] = framed[-len(bare) :] != bare
    if values["add_bos_token"]:
        values.setdefault("bos_token_id", framed[0])
    return values


def _templates(tokenizer: Tokenizer) -> dict[str, Any]:
    if not tokenizer.chat_template:
        return {}
    others = {re.sub("[^A-Za-z0-9]", "_", name): text for name, text in tokenizer.other_templates.items()}
    values: dict[str, Any] = {f"{TEMPLATE_KEY}.{name}": text for name, text in others.items()}
    if others:
        values[TEMPLATE_KEY + "s"] = list(others)
    return values | {TEMPLATE_KEY: tokenizer.chat_template}


def _sampling(generation_config: Mapping[str, Any]) -> dict[str, Any]:
    names = list(SAMPLING_KEYS) if generation_config.get("do_sample") else ["repetition_penalty"]
    given = {name: generation_config[name] for name in names if isinstance(generation_config.get(name), int | float)}
    for name, value in given.items():
        check_number(f"In generation_config.json, {name}", value, minimum=-1, maximum=2**31 - 1)
    # llama.cpp reads top_k as a signed integer.
    return {SAMPLING_KEYS[name]: np.int32(value) if name == "top_k" else float(value) for name, value in given.items()}


def _warn_of_differences(assets: TextAssets, original: Tokenizer, reader: VocabularyReader) -> None:
    """Reads the metadata back, as llama.cpp will, and warns of what comes out differently."""
    copy = reader.tokenizer()
    assert copy is not None
    special = original.special_tokens.get(original.eos_id or 0, "")
    texts = {
        "ordinary text": _PROBE,
        "the text after a special token": f"a{special}b{special}\nc",
        "text that it normalises": _UNNORMALISED,
    }
    for what, text in texts.items():
        if copy.encode(text) != original.encode(text):
            warnings.warn(
                f"GGUF cannot describe this tokenizer exactly: {what} may get other ids from the exported file.",
                stacklevel=1,
            )
            break
    if lost := sorted(assets.stop_ids - reader.stop_ids(copy)):
        warnings.warn(f"GGUF has room for three stop tokens, so the ids {lost} will not end a reply.", stacklevel=1)


def _unsupported(reason: str) -> LitCacheError:
    return LitCacheError(f"This tokenizer cannot be written to GGUF, since {reason}. Export without --format gguf.")
