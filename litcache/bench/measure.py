"""Memory, speed and quality of caches and compressors, all on the same tasks."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from litcache.bench.reader import HeldContext, Reader
from litcache.bench.settings import CacheSetting
from litcache.bench.tasks import BenchTask
from litcache.compression.choice import choose_compressor
from litcache.errors import CacheError
from litcache.session import Session

_CHUNK = 128  # tokens whose logits are held at once
_MAX_LOSS = 700  # the exponential of much more does not fit in a float
_TRIAL_TOKENS = 64
_MAP_COLUMNS = 256


class Reply(NamedTuple):
    """What the model said to one question."""

    question: str
    answers: tuple[str, ...]
    reply: str
    right: bool


class KeptMap(NamedTuple):
    """Which entries a cache held once it had read a context."""

    shares: Tensor  # [KV heads of all blocks, runs of positions]: how much of each run stayed
    blocks: list[int]  # the block that each row belongs to


@dataclass
class Measurement:
    """What one row cost. docs/bench.md says what each figure means."""

    setting: CacheSetting
    cache_bytes: int = 0
    prefill_tokens_per_second: float = 0.0
    decode_tokens_per_second: float = 0.0
    perplexity: float | None = None
    kl_divergence: float | None = None
    divergences_after: list[float] = field(default_factory=list)  # for each token that follows a context
    passkey_replies: list[Reply] = field(default_factory=list)
    replies: list[Reply] = field(default_factory=list)  # to the user's questions
    context_bytes: list[int] = field(default_factory=list)  # for each of their contexts
    kept: KeptMap | None = None

    @property
    def kl_divergence_after(self) -> float | None:
        return _mean(self.divergences_after)

    @property
    def passkey_accuracy(self) -> float | None:
        return _mean([reply.right for reply in self.passkey_replies])

    @property
    def answer_accuracy(self) -> float | None:
        return _mean([reply.right for reply in self.replies])

    @property
    def context_cache_bytes(self) -> float | None:
        return _mean(self.context_bytes)


class Bench:
    """Measures one group of rows after another. The first task is the text, on which bytes and speed are taken.

    Attributes:
        mapped: The task for which it notes what each head kept: the first with passkeys, or else the text.
    """

    def __init__(self, session: Session, tasks: Sequence[BenchTask], settings: Sequence[CacheSetting]) -> None:
        self.tasks = tasks
        self.mapped = next((task for task in tasks if task.kind == "passkeys"), tasks[0])
        self._reader = Reader(session)
        self._block_size = session.config.block_size
        self._compressors = {row.compress: choose_compressor(row.compress) for row in settings if row.compress}
        self._compressed_caches = {row.uncompressed for row in settings if row.compress}
        # The exact float32 cache's last hidden states. Logits would take gigabytes.
        self._exact_text = torch.empty(0)
        self._exact_following: dict[int, Tensor] = {}

    @torch.no_grad()
    def check(self, group: Sequence[CacheSetting]) -> None:
        """Tries the rows on a few tokens, with as little room after them as the longest context leaves."""
        first = group[0]
        sample = self.tasks[0].context[:_TRIAL_TOKENS]
        room = self._block_size - max(len(task.context) for task in self.tasks)
        try:
            self._reader.use(first.uncompressed, len(sample) + room if first.compress else self._block_size)
            list(self._at_each_size(self._reader.read(sample), group))
        except CacheError as error:
            has_list = any(isinstance(setting.keep, tuple) for setting in group)
            hint = " To sweep shares, give --keep several times." if has_list else ""
            raise CacheError(f"Cannot measure {first.method} with {first.kv_dtype}: {error}{hint}") from error

    @torch.no_grad()
    def measure_reference(self, advance: Callable[[], None]) -> None:
        """Runs the exact float32 cache, from which divergences are taken. It calls `advance` after each task."""
        self._reader.use(CacheSetting(kv_dtype="float32"))
        for index, task in enumerate(self.tasks):
            if task.kind != "questions":
                held = self._reader.read(task.context, with_hidden=task.kind == "text")
                if held.hidden is not None:
                    self._exact_text = held.hidden
                if task.following:
                    self._exact_following[index] = self._reader.hidden_after(held, task.following)
            advance()

    @torch.no_grad()
    def measure(self, group: Sequence[CacheSetting], advance: Callable[[], None]) -> list[Measurement]:
        """Measures rows that differ only in `keep`. It calls `advance` after each task."""
        cache = group[0].uncompressed
        self._reader.use(cache)
        rows = [Measurement(setting) for setting in group]
        again_later = cache in self._compressed_caches  # then other compressors start from the same reading
        for index, task in enumerate(self.tasks):
            whole = self._reader.read(task.context, again_later=again_later, with_hidden=task.kind == "text")
            for row, held in zip(rows, self._at_each_size(whole, group), strict=True):
                self._add_task(row, index, held)
            advance()
        return rows

    def _at_each_size(self, whole: HeldContext, group: Sequence[CacheSetting]) -> Iterable[HeldContext]:
        """The context as each row of the group holds it."""
        if group[0].compress is None:
            return [whole]
        shares = [setting.keep for setting in group if setting.keep is not None]
        return self._reader.compressed(whole, self._compressors[group[0].compress], shares)

    def _add_task(self, row: Measurement, index: int, held: HeldContext) -> None:
        task = self.tasks[index]
        if task is self.mapped and not row.setting.is_exact:
            row.kept = _kept_map(self._reader.kept(held), len(task.context))
        if task.following:
            own = self._reader.logprobs(self._reader.hidden_after(held, task.following))
            row.divergences_after += self._divergences(own, self._exact_following[index])

        replies = [
            Reply(query.text, query.answers, text, query.is_answered_by(text))
            for query, text in zip(task.queries, self._reader.replies(held, task.queries), strict=True)
        ]
        if task.kind == "passkeys":
            row.passkey_replies += replies
        elif task.kind == "questions":
            row.replies += replies
            row.context_bytes.append(held.nbytes)
        else:
            self._add_text(row, task.context, held)

    def _add_text(self, row: Measurement, ids: list[int], held: HeldContext) -> None:
        row.cache_bytes = held.nbytes
        row.prefill_tokens_per_second = len(ids) / held.seconds
        row.decode_tokens_per_second = self._reader.decode_speed(held, ids[-1])
        if held.hidden is None:  # a compressor acts after the text, so it has no effect on the text itself
            return
        loss = 0.0
        divergences = []
        targets = torch.tensor(ids[1:], device=held.hidden.device)
        for start in range(0, len(targets), _CHUNK):
            chunk = slice(start, min(start + _CHUNK, len(targets)))
            logprobs = self._reader.logprobs(held.hidden[chunk])
            loss += float(F.nll_loss(logprobs, targets[chunk], reduction="sum"))
            divergences += self._divergences(logprobs, self._exact_text[chunk])
        row.perplexity = math.exp(min(loss / len(targets), _MAX_LOSS))
        row.kl_divergence = fmean(divergences)

    def _divergences(self, logprobs: Tensor, exact_hidden: Tensor) -> list[float]:
        """The KL divergence at each token. Rounding can leave one just below zero."""
        terms = F.kl_div(logprobs, self._reader.logprobs(exact_hidden), reduction="none", log_target=True)
        return terms.sum(-1).clamp(min=0).tolist()


def _kept_map(kept: Mapping[int, list[Tensor]], length: int) -> KeptMap | None:
    heads = [(block, positions) for block, by_head in kept.items() for positions in by_head]
    if not heads:
        return None
    columns = min(length, _MAP_COLUMNS)
    column_of = torch.arange(length) * columns // length
    counts = [column_of[positions.cpu()].bincount(minlength=columns) for _, positions in heads]
    return KeptMap(torch.stack(counts) / column_of.bincount(), [block for block, _ in heads])


def _mean(values: Sequence[float]) -> float | None:
    return fmean(values) if values else None
