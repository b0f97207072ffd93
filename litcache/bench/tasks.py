"""What a bench has the model read, and what it feeds only afterwards: how the text goes on, and questions."""

import math
import random
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from litcache.bench.questions import QuestionRecord
from litcache.caches.history import common_length
from litcache.errors import LitCacheError, PromptTooLongError
from litcache.text.prompts import Question, encode_prompt, reply_opening, shared_beginning
from litcache.text.tokenizer import Tokenizer

FOLLOWING_TOKENS = 64  # so many tokens of the text are fed after a context, and so many decoding steps are timed
KEYS_IN_A_TEXT = 4

_ANIMALS = ("otter", "falcon", "badger", "camel", "heron", "lizard", "walrus", "beaver", "rabbit", "turtle", "donkey")
_SPARE_REPLY_TOKENS = 3  # for a reply that puts a key in quotes or in bold
_SHORTEST_PASSAGE = 8
_SENTENCE_SEARCH = 48  # tokens
_SENTENCE_END = re.compile(r"[.!?\u3002][\"'\u201d]?$")
_LETTER = r"[^\W\u0e00-\u0e7f\u3040-\u9fff]"  # Thai, Japanese and Chinese put no spaces between words
_BEFORE_ANSWER = rf"(?<!{_LETTER})(?!(?<=\d[.,])\d)"
_AFTER_ANSWER = rf"(?!{_LETTER})(?!(?<=\d)[.,]\d)"
_AFTER_A_PASSKEY = 4  # tokens that the text always has after the last key


@dataclass(frozen=True)
class Query:
    """A question, as the tokens that follow its context."""

    text: str
    tokens: list[int]
    answers: tuple[str, ...]
    max_new_tokens: int

    def is_answered_by(self, reply: str) -> bool:
        """Whether the reply has one of the answers in it, and not just as a part of a longer word or number."""
        patterns = [_BEFORE_ANSWER + re.escape(_plain(answer)) + _AFTER_ANSWER for answer in self.answers]
        return any(re.search(pattern, _plain(reply)) for pattern in patterns)


@dataclass(frozen=True)
class BenchTask:
    """A context, which is all that a cache or a compressor sees before it has chosen what to keep."""

    kind: Literal["text", "passkeys", "questions"]
    context: list[int]
    following: Sequence[int] = ()
    queries: Sequence[Query] = ()
    key_positions: Sequence[int] = ()  # where the passkeys are in the context


def texts_for(passkeys: int) -> int:
    """How many texts the passkeys are hidden in."""
    return math.ceil(passkeys / KEYS_IN_A_TEXT)


def passkey_tasks(tokenizer: Tokenizer, ids: list[int], length: int, passkeys: int, block_size: int) -> list[BenchTask]:
    """Passages from all over `ids` with several keys in each, as contexts of about `length` tokens."""
    count = texts_for(passkeys)
    tasks = []
    for index in range(count):
        # The depths of all keys together are evenly spread, and so are those in each text.
        depths = [(key + 0.5) / passkeys for key in range(index, passkeys, count)]
        start = max(0, len(ids) - length - FOLLOWING_TOKENS) * (index + 1) // count
        tasks.append(_passkey_task(tokenizer, ids[start:], length, depths, block_size, random.Random(index)))
    return tasks


def question_tasks(
    tokenizer: Tokenizer, records: Sequence[QuestionRecord], max_new_tokens: int, block_size: int
) -> list[BenchTask]:
    """A task for each context, with all the questions about it."""
    by_context: dict[str, list[QuestionRecord]] = {}
    for record in records:
        by_context.setdefault(record.context, []).append(record)

    tasks = []
    for text, asked in by_context.items():
        prompts = [_prompt(tokenizer, record, max_new_tokens, block_size) for record in asked]
        beginning = shared_beginning(tokenizer, text, **_prompt_options(tokenizer), max_seq_length=block_size)
        length = max(1, min(common_length(beginning, prompt) for prompt in prompts))
        queries = [
            Query(record.question, prompt[length:], record.answers, max_new_tokens)
            for record, prompt in zip(asked, prompts, strict=True)
        ]
        tasks.append(BenchTask("questions", prompts[0][:length], queries=queries))
    return tasks


def _passkey_task(
    tokenizer: Tokenizer, ids: list[int], length: int, depths: Sequence[float], block_size: int, rng: random.Random
) -> BenchTask:
    def encode(text: str) -> list[int]:
        return tokenizer.encode(text, add_special_tokens=False)

    sentences = []
    queries = []
    for animal in rng.sample(_ANIMALS, len(depths)):
        key = str(rng.randrange(10_000, 100_000))
        cue = f"The secret code of the {animal} is"
        question = f"What is the secret code of the {animal}?"
        sentences.append(encode(f" {cue} {key}."))
        tokens = [*encode(f"\n\n{question}"), *reply_opening(tokenizer), *encode(cue)]
        queries.append(Query(question, tokens, (key,), len(encode(f" {key}")) + _SPARE_REPLY_TOKENS))

    context = _user_opening(tokenizer)
    overhead = len(context) + sum(map(len, sentences))
    room = block_size - max(FOLLOWING_TOKENS, *(len(query.tokens) + query.max_new_tokens for query in queries))
    if room < overhead + _SHORTEST_PASSAGE:
        raise LitCacheError(f"A context of {block_size} tokens has no room for passkeys. Add --passkeys 0.")
    passage = ids[: max(_SHORTEST_PASSAGE, min(length, room) - overhead)]

    key_positions = []
    copied = 0
    for depth, sentence in zip(depths, sentences, strict=True):
        place = max(copied, _sentence_end(tokenizer, passage, round(depth * len(passage))))
        context += [*passage[copied:place], *sentence]
        key_positions.append(len(context) - 1)
        copied = place
    context += passage[copied:]
    return BenchTask("passkeys", context, ids[len(passage) :][:FOLLOWING_TOKENS], queries, key_positions)


def _sentence_end(tokenizer: Tokenizer, passage: list[int], near: int) -> int:
    """The nearest place that follows a sentence, if there is one close by."""
    places = range(max(1, near - _SENTENCE_SEARCH), min(len(passage) - _AFTER_A_PASSKEY, near + _SENTENCE_SEARCH))
    ends = [place for place in places if _SENTENCE_END.search(tokenizer.decode(passage[place - 1 : place]))]
    return min(ends, key=lambda place: abs(place - near), default=near)


def _user_opening(tokenizer: Tokenizer) -> list[int]:
    """The tokens that the chat template puts before a user's text."""
    one, other = (encode_prompt(tokenizer, text, **_prompt_options(tokenizer)).ids for text in "AB")
    return one[: common_length(one, other)]


def _prompt(tokenizer: Tokenizer, record: QuestionRecord, max_new_tokens: int, block_size: int) -> list[int]:
    question = record.question if tokenizer.chat_template else f"Question: {record.question}\nAnswer:"
    too_long = LitCacheError(
        f"{record.place}: the context, the question and a reply of {max_new_tokens} tokens do not fit in the model's "
        f"{block_size}. Shorten it, or leave it out."
    )
    try:
        prompt = Question(record.context, question)
        ids = encode_prompt(tokenizer, prompt, **_prompt_options(tokenizer), max_seq_length=block_size).ids
    except PromptTooLongError:
        raise too_long from None
    if len(ids) + max_new_tokens > block_size:
        raise too_long
    return ids


def _prompt_options(tokenizer: Tokenizer) -> dict[str, Any]:
    """A bench's prompts go through the chat template, if there is one, with no system prompt and no thinking."""
    template_kwargs = {"enable_thinking": False} if tokenizer.chat_template else None
    return {"sys_prompt": None, "raw": False, "template_kwargs": template_kwargs}


def _plain(text: str) -> str:
    """Normalises a text, so that case, spacing and a final full stop make no difference."""
    words = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    return words.removesuffix(".") or words
