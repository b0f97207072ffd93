"""From rows to token ids, with the tokens that are trained on."""

import copy
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from litcache.errors import LitCacheError
from litcache.finetune.options import TrainingOptions
from litcache.finetune.rows import TrainingRow, TrainingRows, name_places
from litcache.model.config import Config
from litcache.text.assets import TextAssets
from litcache.text.replies import encode_replies

MAX_HELD_OUT = 200

_EXAMPLE_LENGTH, _TEXT_LENGTH = 2048, 256
_PLAIN_TEMPLATE = (
    "{% for message in messages %}### {{ message.role | capitalize }}:\n{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' }}\n\n{% endfor %}"
    "{{ '### Assistant:\n' if add_generation_prompt }}"
)


class Example(NamedTuple):
    ids: np.ndarray
    trained: np.ndarray  # whether the loss covers each id; never the first

    @classmethod
    def of(cls, ids: Sequence[int], replies: Sequence[range]) -> "Example":
        trained = np.zeros(len(ids), bool)
        for reply in replies:
            trained[max(1, reply.start) : reply.stop] = True
        return cls(np.array(ids, np.int32), trained)

    @property
    def prompt(self) -> list[int]:
        """What comes before the first reply; of a text, its beginning."""
        start = int(self.trained.argmax())
        ids: list[int] = self.ids[: start if start > 1 else min(16, len(self.ids) - 1)].tolist()
        return ids


class Dataset(NamedTuple):
    train: list[Example]
    validation: list[Example]
    assets: TextAssets  # with the prompt format and stop tokens that the examples teach

    def preview(self) -> Iterator[dict[str, str]]:
        decode = self.assets.require_tokenizer().decode
        for example in self.train:
            yield {"text": decode(example.ids, False), "target": decode(example.ids[example.trained], False)}


def hold_out(count: int, options: TrainingOptions) -> set[int]:
    """Too few examples for the fraction to reach one leave none for validation."""
    size = min(int(count * options.data.val_split_fraction), MAX_HELD_OUT)
    return set(np.random.default_rng(options.loop.seed).permutation(count)[:size].tolist())


def encode_rows(
    rows: TrainingRows, assets: TextAssets, config: Config, options: TrainingOptions, untrained: bool
) -> Dataset:
    """An `untrained` model knows no prompt format, whatever its tokenizer brings."""
    tokenizer = copy.copy(assets.require_tokenizer())
    conversations = any(row.messages for row in rows.train)
    if options.data.raw or (untrained and not conversations):
        tokenizer.chat_template = ""
    elif conversations and not tokenizer.chat_template:
        tokenizer.set_bare_template(_PLAIN_TEMPLATE)
    encoder = _Encoder(replace(assets, tokenizer=tokenizer), config, options.train.max_seq_length)
    train = encoder.examples(rows.train)
    if rows.validation is not None:
        return Dataset(train, encoder.examples(rows.validation), encoder.assets)
    held = hold_out(len(train), options)
    return Dataset([x for i, x in enumerate(train) if i not in held], [train[i] for i in sorted(held)], encoder.assets)


class _Encoder:
    def __init__(self, assets: TextAssets, config: Config, length: int | None) -> None:
        if length is not None and length > config.block_size:
            raise LitCacheError(f"train.max_seq_length is {length}, past the model's {config.block_size}. Lower it.")
        self.assets, self._tokenizer, self._vocab_size = assets, assets.require_tokenizer(), config.vocab_size
        self._length, self._text_length = (length or min(n, config.block_size) for n in (_EXAMPLE_LENGTH, _TEXT_LENGTH))
        self._end = sorted(assets.stop_ids)[:1] if self._tokenizer.eos_id is None else [self._tokenizer.eos_id]

    def examples(self, rows: Sequence[TrainingRow]) -> list[Example]:
        examples, cut, lost = [], [], []
        for row in rows:
            try:
                whole = self._conversation(row) if row.messages else self._text(row.text)
                if whole.ids.max() >= self._vocab_size:
                    raise LitCacheError(f"The model has no token {whole.ids.max()}. Use a tokenizer that fits it.")
            except LitCacheError as error:
                raise LitCacheError(f"{row.place}: {error}") from error
            if not row.messages:  # each piece starts with the last token of the one before, so all are trained on
                starts = range(0, len(whole.ids) - 1, self._text_length - 1)
                pieces = (whole.ids[start : start + self._text_length].tolist() for start in starts)
                examples += [Example.of(piece, [range(len(piece))]) for piece in pieces]
            elif whole.trained[: self._length].any():
                examples.append(Example(whole.ids[: self._length], whole.trained[: self._length]))
                cut += [row.place] * bool(whole.trained[self._length :].any())
            else:
                lost.append(row.place)
        limit = f"train.max_seq_length ({self._length} tokens)"
        if not examples:
            raise LitCacheError(f"In all {len(rows)} rows the prompt fills {limit}: {name_places(lost)}. Raise it.")
        for places, problem in ((lost, f"left out, as the prompt fills {limit}"), (cut, f"cut short at {limit}")):
            if places:
                warnings.warn(f"{len(places)} of {len(rows)} rows are {problem}: {name_places(places)}.", stacklevel=2)
        return examples

    def _text(self, text: str) -> Example:
        ids = self._tokenizer.encode(text) + self._end
        return Example.of(ids, [range(len(ids))])

    def _conversation(self, row: TrainingRow) -> Example:
        if self._tokenizer.chat_template:
            ids, replies = encode_replies(self._tokenizer, row.messages, {"tools": row.tools}, self.assets.stop_ids)
        elif [message["role"] for message in row.messages] == ["user", "assistant"]:
            prompt, reply = (message["content"] for message in row.messages)
            ids, (start,) = self._tokenizer.encode_marked(prompt + reply, True, [len(prompt)])
            replies = [range(start, len(ids))]
        else:
            raise LitCacheError("raw joins one prompt and one reply, and this row has more. Leave raw out.")
        if not replies:
            raise LitCacheError("The chat template leaves the reply out. Check the roles.")
        last = replies[-1]
        if last and ids[last[-1]] in self._tokenizer.special_tokens:
            self.assets.stop_ids |= {ids[last[-1]]}
        else:  # a format with no end of turn: the model must still learn to stop
            ids, replies[-1] = ids[: last.stop] + self._end, range(last.start, last.stop + len(self._end))
        return Example.of(ids, replies)
