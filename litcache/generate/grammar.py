"""Constrained decoding: replies that follow a grammar, by llguidance."""

import json
import re
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import numpy as np

from litcache.errors import LitCacheError, OptionError, first_line
from litcache.files import as_path, check_nesting, parse_json, read_json_object
from litcache.text.assets import TextAssets
from litcache.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

Schema = Mapping[str, Any] | str | Path

# Forced text would be tokenised, and a string such as "<think>" in it taken for a special token.
_OPTIONS = '%llguidance {"no_forcing": true}\n'
_PLACE_IN_GRAMMAR = re.compile(r"at \d+\(\d+\): |failed to compile JSON schema: ")

_VOCABULARIES: WeakKeyDictionary[Tokenizer, "LLTokenizer"] = WeakKeyDictionary()
_LOCK = threading.Lock()


def read_schema(schema: Schema) -> str:
    """The JSON text of a schema, which is given as a dict, as JSON text, or as the path of a file."""
    if isinstance(schema, str) and schema.lstrip().startswith("{"):
        schema = parse_json(schema, "json_schema")
    elif isinstance(schema, str | Path):
        schema = read_json_object(as_path(schema))
    check_nesting(schema, "json_schema")
    try:
        return json.dumps({**schema}, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise LitCacheError(f"json_schema must be a dict of plain data, its JSON or a file: {error}.") from error


def vocabulary(assets: TextAssets, size: int) -> "LLTokenizer":
    """The bytes of each token, as llguidance needs them. That takes a moment to make, so it is kept."""
    from llguidance import LLTokenizer

    tokenizer = assets.require_tokenizer()
    with _LOCK:
        if tokenizer not in _VOCABULARIES:
            size = max(size, tokenizer.core.get_vocab_size())
            stop_ids = sorted(assets.stop_ids)
            try:
                _VOCABULARIES[tokenizer] = LLTokenizer(tokenizer.core.to_str(), size, stop_ids or None)
            except ValueError as error:
                raise LitCacheError(f"llguidance cannot read this model's tokenizer: {first_line(error)}.") from error
        return _VOCABULARIES[tokenizer]


class Grammar:
    """Tracks where one reply stands in its grammar, and so which tokens may come next."""

    def __init__(self, matcher: "LLMatcher", option: str) -> None:
        self._matcher = matcher
        self._option = option

    @classmethod
    def of(cls, definition: str, option: str, assets: TextAssets, vocab_size: int) -> "Grammar":
        """The grammar at the start of a reply. `definition` is in Lark's syntax, and errors blame the `option`."""
        from llguidance import LLMatcher

        grammar = cls(LLMatcher(vocabulary(assets, vocab_size), _OPTIONS + definition, log_level=0), option)
        grammar._raise_if_failed()
        return grammar

    def copy(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy(), self._option)

    def restrict(self, logits: np.ndarray) -> np.ndarray:
        """The logits, with minus infinity for each token that the grammar does not allow next."""
        allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)[: len(logits)]
        self._raise_if_failed()
        return np.where(allowed, logits, np.float32(-np.inf))

    def bitmask(self) -> bytes | None:
        """For sampling on a device: bit i % 8 of byte i // 8 says whether token i may come next. None allows all."""
        allowed = self._matcher.compute_bitmask()
        self._raise_if_failed()
        return allowed

    def advance(self, token: int) -> None:
        """Moves past a token that the reply has taken."""
        self._matcher.consume_token(token)
        self._raise_if_failed()

    def _raise_if_failed(self) -> None:
        """Raises the matcher's error, if it has one. llguidance keeps errors until it is asked for them."""
        if self._matcher.is_error():
            reason = _reason(self._matcher.get_error())
            raise OptionError(f"{self._option} cannot be followed: {reason}. Simplify or repair it.", self._option)


def grammar_problem(definition: str) -> str:
    """Why llguidance refuses a grammar; empty if it does not."""
    from llguidance import LLMatcher

    failed, messages = LLMatcher.validate_grammar_with_warnings(definition)
    return _reason(messages[0]) if failed else ""


def _reason(error: str) -> str:
    """llguidance's message without the lines of the grammar, which the user has not written."""
    message = re.split(r"\n *\d+ \| |\n<state>", error)[0]
    return " ".join(_PLACE_IN_GRAMMAR.sub("", message).split())[:200].rstrip(".")
