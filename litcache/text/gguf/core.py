"""A tokenizer of the `tokenizers` library that is built only when it pays.

Building one with 250,000 tokens takes about a second, which would be most of the wait for a first reply. But BPE can
only ever make tokens that are parts of the text. So the first few short texts each get a tokenizer of just those.
"""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tokenizers
from tokenizers.models import BPE

EARLY_TEXTS = 8
MAX_EARLY_CHARACTERS = 2**13

_BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]


@dataclass(frozen=True)
class Recipe:
    """All that makes a BPE tokenizer.

    Attributes:
        ids: The inverse of `tokens`.
        added: The `AddedToken`s by id. They are looked for in the text before anything else.
        merges: Each is two tokens with a space between, the earliest first.
        scores: Without merges, any two tokens that spell a third are merged, the highest score first.
        options: Arguments of `BPE`.
        stages: Makes the tokenizer's other stages, such as its `normalizer`, by name.
    """

    tokens: Sequence[str]
    ids: Mapping[str, int]
    added: Mapping[int, Any]
    merges: Sequence[str] | None
    scores: Sequence[float]
    options: Mapping[str, Any]
    stages: Callable[[], dict[str, Any]]

    def build(self, ids: Mapping[str, int], merges: list[tuple[str, str]]) -> Any:
        """A tokenizer with these of the tokens."""
        core = tokenizers.Tokenizer(BPE(dict(ids), merges, **self.options))
        for name, stage in self.stages().items():
            setattr(core, name, stage)
        core.add_tokens([token for token in self.added.values() if token.content in ids])
        return core

    def all_merges(self) -> list[tuple[str, str]]:
        if self.merges is None:
            return self.merges_into(self.ids)
        ids = self.ids
        parts = (merge.partition(" ") for merge in self.merges)
        return [(left, right) for left, _, right in parts if left in ids and right in ids and left + right in ids]

    def merges_into(self, ids: Mapping[str, int]) -> list[tuple[str, str]]:
        """The merges among these tokens, the earliest first."""
        halves = ((token[:cut], token[cut:]) for token in ids for cut in range(1, len(token)))
        pairs = [(left, right) for left, right in halves if left in ids and right in ids]
        if self.merges is None:
            # SentencePiece breaks a tie to the left. In a run, as of spaces, that is where the longest piece is.
            return sorted(pairs, key=lambda pair: (-self.scores[ids[pair[0] + pair[1]]], -len(pair[0]), pair))
        by_text = {f"{left} {right}": (left, right) for left, right in pairs if " " not in left}
        return [by_text[merge] for merge in filter(by_text.__contains__, self.merges)] if pairs else []


class LazyCore:
    """Stands for a `tokenizers.Tokenizer`. Whatever it does not answer itself goes to the whole one."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._decoder = recipe.stages()["decoder"]
        self._special_ids = {i for i, token in recipe.added.items() if token.special}
        self._early_texts_left = EARLY_TEXTS

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._whole, name)

    def encode(self, text: str, add_special_tokens: bool = True) -> Any:
        is_early = self._early_texts_left > 0 and len(text) <= MAX_EARLY_CHARACTERS
        core = self._just_for(text) if is_early else self._whole
        return core.encode(text, add_special_tokens=add_special_tokens)

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        tokens = self._recipe.tokens
        skipped = self._special_ids if skip_special_tokens else ()
        text: str = self._decoder.decode([tokens[i] for i in ids if i < len(tokens) and i not in skipped])
        return text

    def id_to_token(self, token_id: int) -> str | None:
        return self._recipe.tokens[token_id] if 0 <= token_id < len(self._recipe.tokens) else None

    def token_to_id(self, token: str) -> int | None:
        return self._recipe.ids.get(token)

    def get_added_tokens_decoder(self) -> dict[int, Any]:
        return dict(self._recipe.added)

    @functools.cached_property
    def _whole(self) -> Any:
        self._early_texts_left = 0
        return self._recipe.build(self._recipe.ids, self._recipe.all_merges())

    @functools.cached_property
    def _longest_token(self) -> int:
        return max(map(len, self._recipe.tokens))

    def _just_for(self, text: str) -> Any:
        """A tokenizer that gives this text the ids that the whole one would."""
        recipe = self._recipe
        added = [token.content for token in recipe.added.values() if token.content in text]
        characters = set(text) | set(recipe.stages()["normalizer"].normalize_str(text))
        alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
        needed = {*added, *characters, *alphabet, *_BYTE_TOKENS, "▁", recipe.options.get("unk_token", "")}
        unmerged = recipe.build(self._known(needed), [])

        spelled = unmerged.encode(text, add_special_tokens=False)
        symbols = zip(spelled.word_ids, spelled.tokens, strict=True)
        words = {"".join(s for _, s in word) for _, word in itertools.groupby(symbols, key=lambda pair: pair[0])}
        words -= set(added)
        if not words:
            return unmerged
        self._early_texts_left -= 1
        for word in words:
            for start in range(len(word)):
                stops = range(start + 1, min(len(word), start + self._longest_token) + 1)
                needed.update(filter(recipe.ids.__contains__, (word[start:stop] for stop in stops)))
        ids = self._known(needed)
        return recipe.build(ids, recipe.merges_into(ids))

    def _known(self, tokens: set[str]) -> dict[str, int]:
        ids = self._recipe.ids
        return {token: ids[token] for token in tokens if token in ids}
