"""A tokenizer, its stop tokens and sampling defaults from a GGUF file's metadata, by llama.cpp's rules."""

import functools
import math
import warnings
from collections.abc import Callable, Mapping
from enum import IntEnum
from typing import Any

import numpy as np
from tokenizers import AddedToken, decoders, normalizers, processors

from litcache.errors import LitCacheError, is_integer
from litcache.text.gguf.core import LazyCore, Recipe
from litcache.text.gguf.splitting import SPLITTINGS, Splitting
from litcache.text.tokenizer import Tokenizer, TokenizerParts
from litcache.text.tokenizer_config import DEFAULT_TEMPLATE

MAX_TOKEN_CHARACTERS = 2**12

PREFIX = "tokenizer.ggml."
TEMPLATE_KEY = "tokenizer.chat_template"
NAMED_IDS = {
    "bos_token": "bos_token_id",
    "eos_token": "eos_token_id",
    "unk_token": "unknown_token_id",
    "pad_token": "padding_token_id",
}
STOP_KEYS = ("eos_token_id", "eot_token_id", "eom_token_id")
SAMPLING_KEYS = {
    "temperature": "general.sampling.temp",
    "top_k": "general.sampling.top_k",
    "top_p": "general.sampling.top_p",
    "min_p": "general.sampling.min_p",
    "repetition_penalty": "general.sampling.penalty_repeat",
}

_OTHER_SAMPLERS = ("general.sampling.xtc_probability", "general.sampling.mirostat")
_SENTENCEPIECE_IDS = {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
# Most files give only one id that ends a reply, so the others are known by their text.
_STOP_TEXTS = (
    *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end|>"),
    *("<|return|>", "<|call|>", "<end_of_turn>", "<turn|>", "<|tool_response>", "<eos>", "</s>", "<EOT>"),
    *("[EOT]", "[EOS]", "<\uff5cend▁of▁sentence\uff5c>"),
)


class TokenType(IntEnum):
    """The values of `tokenizer.ggml.token_type`."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


class VocabularyReader:
    """Reads and checks what one file's metadata says about text. `source` names the file in errors."""

    def __init__(self, metadata: Mapping[str, Any], source: object) -> None:
        self._metadata = metadata
        self._source = source
        self._model = self._value(PREFIX + "model", str, "none")

    def tokenizer(self) -> Tokenizer | None:
        if self._model in ("none", "no_vocab"):
            return None
        named = {name: self._tokens[i] for name, key in NAMED_IDS.items() if (i := self._id(key)) is not None}
        core = LazyCore(self._recipe(named))
        return Tokenizer(TokenizerParts(core, named, named.get("eos_token", ""), self._templates()))

    def stop_ids(self, tokenizer: Tokenizer | None) -> frozenset[int]:
        """The ids that the file gives, and those of the tokenizer's added tokens that are known to end a reply."""
        ids = {self._id(key) for key in STOP_KEYS}
        if tokenizer is not None:
            added = {token.content: i for i, token in tokenizer.core.get_added_tokens_decoder().items()}
            if "<|return|>" in added:  # in gpt-oss, this one only ends a part of the reply
                added.pop("<|end|>", None)
            ids.update(added.get(text) for text in _STOP_TEXTS)
        return frozenset(i for i in ids if i is not None)

    def generation_config(self) -> dict[str, Any]:
        """The sampling defaults, under the names of generation_config.json."""
        config: dict[str, Any] = {}
        for name, key in SAMPLING_KEYS.items():
            value = self._metadata.get(key)
            if value is None:
                continue
            if not (is_integer(value) or (isinstance(value, float | np.floating) and math.isfinite(value))):
                raise self._damaged(f"{key} is not a number")
            config[name] = int(value) if is_integer(value) else round(float(value), 6)  # it was stored as a float32
        if unused := [key for key in _OTHER_SAMPLERS if self._is_set(key)]:
            warnings.warn(f"{self._source} recommends {', '.join(unused)}, which litcache does not have.", stacklevel=1)
        if config.keys() - {"repetition_penalty"}:
            config["do_sample"] = True
        return config

    def _recipe(self, named: Mapping[str, str]) -> Recipe:
        if self._model not in ("gpt2", "llama", "gemma4"):
            raise self._unsupported("model", self._model, "gpt2, llama, gemma4")
        splitting = self._splitting() if self._model == "gpt2" else None
        tokens = self._tokens[: self._count_without_padding()]
        ids = dict(zip(tokens, range(len(tokens)), strict=True))
        if len(ids) < len(tokens):
            raise self._damaged("a token is listed twice")

        if splitting is not None:
            options: dict[str, Any] = {"ignore_merges": splitting.whole_words}
            stages = functools.partial(_byte_level_stages, splitting, is_nfc=self._flag("normalizer.nfc", False))
            adds_bos = self._flag("add_bos_token", splitting.adds_bos)
        else:
            options = {"byte_fallback": True}
            if named.get("unk_token") in ids:
                options["unk_token"] = named["unk_token"]
            adds_space = self._flag("add_space_prefix", self._model == "llama")
            stages = functools.partial(_sentencepiece_stages, adds_space=adds_space)
            adds_bos = self._model == "gemma4" or self._flag("add_bos_token", True)
        before = self._id("bos_token_id") if adds_bos else None
        after = self._id("eos_token_id") if self._flag("add_eos_token", False) else None
        framed = functools.partial(_with_frame, stages, self._tokens, before, after)
        return Recipe(tokens, ids, self._added_tokens(len(tokens)), *self._merges_or_scores(), options, framed)

    def _splitting(self) -> Splitting:
        name = self._value(PREFIX + "pre", str, "")
        if not name:
            warnings.warn(
                f"{self._source} does not say how its tokenizer splits words, so llama.cpp's default is used, which "
                "may give worse replies. Get a newer file, or give the original model as tokenizer_dir.",
                stacklevel=1,
            )
            name = "default"
        if name not in SPLITTINGS:
            raise self._unsupported("pre", name, ", ".join(sorted(SPLITTINGS)))
        return SPLITTINGS[name]

    def _merges_or_scores(self) -> tuple[list[str] | None, list[float]]:
        if self._model == "llama":
            return None, self._numbers("scores", 0).tolist()
        if PREFIX + "merges" not in self._metadata and self._metadata.get(PREFIX + "pre") == "kimi-k2":
            return None, [-float(i) for i in range(len(self._tokens))]  # as in tiktoken, an id is also a rank
        return self._strings("merges"), []

    def _added_tokens(self, count: int) -> dict[int, Any]:
        # Nothing in the file says that Phi-3's tokens swallow the spaces after them. llama.cpp goes by the name too.
        name = self._value("general.name", str, "").lower()
        strips = "phi-3" in name or "phi3" in name
        added = {}
        types = self._types[:count]
        for i in np.flatnonzero((types >= TokenType.UNKNOWN) & (types <= TokenType.UNUSED)).tolist():
            text = self._tokens[i]
            special = bool(types[i] != TokenType.USER_DEFINED)
            rstrip = strips and text not in ("<unk>", "<s>", "<|endoftext|>")
            added[i] = AddedToken(text, special=special, normalized=False, rstrip=rstrip)
        return added

    def _count_without_padding(self) -> int:
        """The number of tokens without the padding at their end, as in the tokenizer that the file came from."""
        count = len(self._tokens)
        while count > 1 and self._tokens[count - 1] == f"[PAD{count - 1}]":
            count -= 1
        return count

    def _templates(self) -> dict[str, str]:
        keys = [key for key in self._metadata if key.startswith(TEMPLATE_KEY + ".")]
        templates = {key.removeprefix(TEMPLATE_KEY + "."): self._value(key, str, "") for key in keys}
        if TEMPLATE_KEY in self._metadata:
            templates[DEFAULT_TEMPLATE] = self._value(TEMPLATE_KEY, str, "")
        if templates and DEFAULT_TEMPLATE not in templates:
            raise self._damaged("it has chat templates, and none is the default")
        return templates

    @functools.cached_property
    def _tokens(self) -> list[str]:
        tokens = self._strings("tokens")
        if not tokens or max(map(len, tokens)) > MAX_TOKEN_CHARACTERS:
            raise self._damaged(f"there are no tokens, or one has over {MAX_TOKEN_CHARACTERS} characters")
        return tokens if all(tokens) else [token or f"[EMPTY_{i}]" for i, token in enumerate(tokens)]

    @functools.cached_property
    def _types(self) -> np.ndarray:
        return self._numbers("token_type", TokenType.NORMAL)

    def _id(self, key: str) -> int | None:
        """The id of a special token. As in llama.cpp, one beyond the vocabulary means that there is none."""
        value = self._metadata.get(PREFIX + key, _SENTENCEPIECE_IDS.get(key) if self._model == "llama" else None)
        if value is None:
            return None
        if not is_integer(value):
            raise self._damaged(f"{PREFIX}{key} is not a token id")
        count = len(self._tokens) if PREFIX + "tokens" in self._metadata else 2**31
        return int(value) if 0 <= value < count else None

    def _is_set(self, key: str) -> bool:
        value = self._metadata.get(key)
        return isinstance(value, int | float) and value > 0

    def _flag(self, key: str, default: bool) -> bool:
        return bool(self._value(PREFIX + key, bool | np.bool_, default))

    def _value(self, key: str, kind: Any, default: Any) -> Any:
        value = self._metadata.get(key, default)
        if not isinstance(value, kind):
            raise self._damaged(f"{key} has the wrong type")
        return value

    def _strings(self, key: str) -> list[str]:
        values = self._metadata.get(PREFIX + key)
        if isinstance(values, np.ndarray) and not values.size:
            return []
        if not isinstance(values, list) or set(map(type, values)) - {str}:
            raise self._damaged(f"{PREFIX}{key} is missing, or is no list of strings")
        return values

    def _numbers(self, key: str, default: int) -> np.ndarray:
        """A list of numbers with one for each token. If the key is missing, all are `default`."""
        count = len(self._tokens)
        given = self._metadata.get(PREFIX + key, np.full(count, default))
        is_flat = isinstance(given, np.ndarray) or (isinstance(given, list) and set(map(type, given)) <= {int, float})
        values = np.asarray(given if is_flat else [])
        if values.ndim != 1 or values.dtype.kind not in "iuf" or len(values) < count:
            raise self._damaged(f"{PREFIX}{key} does not have a number for each token")
        return values[:count]

    def _damaged(self, fault: str) -> LitCacheError:
        return LitCacheError(f"The vocabulary in {self._source} is damaged: {fault}. Download it again.")

    def _unsupported(self, key: str, name: str, known: str) -> LitCacheError:
        return LitCacheError(
            f"{self._source} has the {PREFIX}{key} {name[:60]!r}, which is not supported. Give the original model as "
            f"tokenizer_dir. These are supported: {known}."
        )


def _byte_level_stages(splitting: Splitting, *, is_nfc: bool) -> dict[str, Any]:
    return {
        "normalizer": normalizers.Sequence([normalizers.NFC()] if is_nfc else []),
        "pre_tokenizer": splitting.pre_tokenizer(),
        "decoder": decoders.ByteLevel(),
    }


def _sentencepiece_stages(*, adds_space: bool) -> dict[str, Any]:
    """The stages of a SentencePiece vocabulary. An added space goes before each run of text, not just the first."""
    normalizing: list[Any] = [normalizers.Replace(" ", "▁")]
    decoding: list[Any] = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if adds_space:
        normalizing.insert(0, normalizers.Prepend("▁"))
        decoding.append(decoders.Strip(" ", 1, 0))
    return {"normalizer": normalizers.Sequence(normalizing), "decoder": decoders.Sequence(decoding)}


def _with_frame(
    stages: Callable[[], dict[str, Any]], tokens: list[str], before: int | None, after: int | None
) -> dict[str, Any]:
    """The stages, with one that puts these ids around a text."""
    ends = {name: i for name, i in (("bos", before), ("eos", after)) if i is not None}
    template = [part for part in ("bos", "$A", "eos") if part == "$A" or part in ends]
    special = [{"id": name, "ids": [i], "tokens": [tokens[i]]} for name, i in ends.items()]
    return {**stages(), "post_processor": processors.TemplateProcessing(single=template, special_tokens=special)}
