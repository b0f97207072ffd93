"""From rows to the examples of a run. Whatever a row holds is trained on, or is counted and named."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from litcache.errors import LitCacheError
from litcache.finetune.examples import Example, ExampleList, hold_out
from litcache.finetune.options import TrainingOptions
from litcache.finetune.prompt_format import tokenizer_for_training
from litcache.finetune.rows import RowList, RowTally, TrainingRow, TrainingRows
from litcache.model.config import Config
from litcache.progress import ProgressReport
from litcache.text.assets import TextAssets
from litcache.text.loss_mask import EncodedReplies, ReplyEncoder, enough_characters

_CONVERSATION_LENGTH = 2048
_TEXT_LENGTH = 256
_BUDGETS_IN_AN_EXAMPLE = 4
_LONG_TEXT = 2**20  # characters; such a row reports its own progress
_TAIL = 256  # characters at the end of a text, in which an end token is looked for


class Dataset(NamedTuple):
    """A dataset is the examples of a run, with the prompt format and the stop tokens that they teach, in `assets`."""

    train: Sequence[Example]
    validation: Sequence[Example]
    assets: TextAssets

    def preview(self) -> Iterator[dict[str, Any]]:
        """Yields each training example and its trained part: as text, and as tokens in the vocabulary's spelling."""
        tokenizer = self.assets.require_tokenizer()
        for example in self.train:
            ids = example.ids.tolist()
            target = example.ids[example.trained].tolist()
            yield {
                "text": tokenizer.decode(ids, skip_special_tokens=False),
                "target": tokenizer.decode(target, skip_special_tokens=False),
                "tokens": [tokenizer.core.id_to_token(token) for token in ids],
                "target_tokens": [tokenizer.core.id_to_token(token) for token in target],
            }


def encode_rows(
    rows: TrainingRows,
    assets: TextAssets,
    config: Config,
    options: TrainingOptions,
    untrained: bool,
    kv_budget: int | None = None,
) -> Dataset:
    """Tokenises the rows. `assets` is not changed: the dataset has its own.

    Under a `kv_budget`, the default lengths are long enough for most tokens to come after an eviction.
    """
    tokenizer = tokenizer_for_training(assets.require_tokenizer(), rows.train, options.data, untrained)
    least_default = _BUDGETS_IN_AN_EXAMPLE * (kv_budget or 0)
    encoder = _RowEncoder(replace(assets, tokenizer=tokenizer), config, options.train.max_seq_length, least_default)
    train = encoder.examples(rows.train)
    if rows.validation is not None:
        return Dataset(train, encoder.examples(rows.validation), encoder.assets)
    validation = train.take_out(hold_out(len(train), options))
    return Dataset(train, validation, encoder.assets)


class _RowEncoder:
    """Turns rows into examples that begin with at most one first token, and end with exactly one that stops a reply."""

    def __init__(self, assets: TextAssets, config: Config, length: int | None, least_default: int) -> None:
        if length is not None and length > config.block_size:
            raise LitCacheError(f"train.max_seq_length is {length}, past the model's {config.block_size}. Lower it.")
        self.assets = assets
        self._tokenizer = tokenizer = assets.require_tokenizer()
        self._vocab_size = config.vocab_size
        self._length = length or min(max(_CONVERSATION_LENGTH, least_default), config.block_size)
        self._text_length = length or min(max(_TEXT_LENGTH, least_default), config.block_size)
        self._limit = f"train.max_seq_length ({self._length} tokens)"
        # The token that is added at an example's end, in a list that is empty if the model has no such token.
        self._end = sorted(assets.stop_ids)[:1] if tokenizer.eos_id is None else [tokenizer.eos_id]
        self._end_texts = tuple(text for token, text in tokenizer.special_tokens.items() if token in assets.stop_ids)
        self._replies = ReplyEncoder(tokenizer, assets.stop_ids)

    def examples(self, rows: RowList) -> ExampleList:
        tally = RowTally()
        examples = ExampleList(self._each_example(rows, tally))
        if not examples:
            raise LitCacheError(" ".join(["No row can be trained on.", *tally.sentences(len(rows))]))
        tally.warn(len(rows))
        return examples

    def _each_example(self, rows: RowList, tally: RowTally) -> Iterator[Example]:
        with ProgressReport("Tokenising", len(rows), "rows") as progress:
            for row in rows:
                try:
                    yield from self._conversation(row, tally) if row.messages else self._text(row)
                except LitCacheError as error:
                    raise LitCacheError(f"{row.place}: {error}") from error
                progress.advance()

    def _text(self, row: TrainingRow) -> Iterator[Example]:
        """Cuts a text into examples. Each starts with the last token of the one before, so that all are trained on."""
        text = self._without_space_after_end(row.text)
        if len(text) < _LONG_TEXT:
            ids = self._tokenizer.encode_array(text)
        else:
            with ProgressReport(f"Tokenising {row.place}", len(text), "characters") as progress:
                ids = self._tokenizer.encode_array(text, progress=progress.advance)
        ids, ending = self._without_repeated_ends(ids[self._repeated_first_tokens(ids) :])
        self._check_vocabulary(np.append(ids.max(initial=0), ending))
        for start in range(0, len(ids) + len(ending) - 1, self._text_length - 1):
            piece = ids[start : start + self._text_length]
            if len(piece) < self._text_length:
                piece = np.append(piece, ending)
            yield Example.of(piece, [range(len(piece))])

    def _conversation(self, row: TrainingRow, tally: RowTally) -> Iterator[Example]:
        """Yields one example, or none if nothing of the row can be trained on."""
        encoded = self._templated(row) if self._tokenizer.chat_template else self._joined(row)
        for problem in encoded.problems:
            tally.add(problem, row.place)
        ids, trained = Example.of(encoded.ids, encoded.replies)
        is_cut = not encoded.is_whole or trained[self._length :].any()
        if trained[: self._length].any():
            self._check_vocabulary(ids)
            if is_cut:
                tally.add(f"are cut short at {self._limit}", row.place)
            yield Example(ids[: self._length], trained[: self._length])
        elif is_cut:
            tally.add(f"are left out, as the prompt fills {self._limit}, which may be raised", row.place)
        else:
            tally.add("are left out, as no reply is found in what the chat template makes of them", row.place)

    def _templated(self, row: TrainingRow) -> EncodedReplies:
        """Renders a conversation with the chat template. The token that ends its last turn becomes a stop token."""
        encoded = self._replies.encode(row.messages, row.tools, self._length)
        if not encoded.replies or not encoded.is_whole:
            return encoded
        *earlier, last = encoded.replies
        if encoded.is_closed:
            self.assets.stop_ids |= {encoded.ids[last[-1]]}
            return encoded
        # The format has no token that ends a turn, and the model must still learn to stop.
        ids = encoded.ids[: last.stop] + self._end
        return encoded._replace(ids=ids, replies=[*earlier, range(last.start, len(ids))])

    def _joined(self, row: TrainingRow) -> EncodedReplies:
        """Without a template, the reply follows the prompt directly."""
        if [message["role"] for message in row.messages] != ["user", "assistant"]:
            raise LitCacheError("raw joins one prompt and one reply, and this row has more. Leave raw out.")
        prompt, reply = row.messages
        if row.tools or "tool_calls" in reply:
            raise LitCacheError("raw joins one prompt and one reply, and this row has tools or calls. Leave raw out.")
        problems = ["have reasoning that raw leaves out"] if "reasoning_content" in reply else []
        text = self._without_space_after_end(prompt["content"] + reply["content"])
        reach = enough_characters(self._tokenizer, text, self._length)
        ids, (start,) = self._tokenizer.encode_marked(text[:reach], True, [len(prompt["content"])])
        repeats = self._repeated_first_tokens(ids)
        kept, ending = self._without_repeated_ends(np.array(ids[repeats:]))
        ids = kept.tolist() + ending
        return EncodedReplies(ids, [range(start - repeats, len(ids))], problems, is_whole=reach == len(text))

    def _without_space_after_end(self, text: str) -> str:
        """Removes the line break that often follows an end token which the text has of its own."""
        return text.rstrip() if text[-_TAIL:].rstrip().endswith(self._end_texts) else text

    def _repeated_first_tokens(self, ids: Sequence[int] | np.ndarray) -> int:
        """Counts the surplus BOS tokens, as when a text has one of its own and the tokenizer adds another."""
        count = 0
        while count + 1 < len(ids) and ids[count] == ids[count + 1] == self._tokenizer.bos_id:
            count += 1
        return count

    def _without_repeated_ends(self, ids: np.ndarray) -> tuple[np.ndarray, list[int]]:
        """Returns the ids with at most one stop token at their end, and the one to add if they have none."""
        stops = self.assets.stop_ids
        while len(ids) > 1 and ids[-1] in stops and ids[-2] in stops:
            ids = ids[:-1]
        has_end = len(ids) > 0 and ids[-1] in stops
        return ids, [] if has_end else self._end

    def _check_vocabulary(self, ids: np.ndarray) -> None:
        if ids.max() >= self._vocab_size:
            raise LitCacheError(f"The model has no token {int(ids.max())}. Use a tokenizer that fits it.")
