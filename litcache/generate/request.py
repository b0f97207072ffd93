"""One reply in the making, and what it becomes."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Literal

from litcache.generate.prefixes.misses import MissReason
from litcache.generate.sampling import Sampler, TokenLogprob
from litcache.generate.scheduled_request import ScheduledRequest
from litcache.text.parts import ReplyPart, ToolCall, join_parts
from litcache.text.reply_stream import ReplyStream


@dataclass(frozen=True, kw_only=True)
class Completion:
    """A reply, and what it cost.

    Attributes:
        text: All that the model wrote, up to the earliest stop string, without special tokens.
        content: The part of that which is meant for the user.
        reasoning: Its thinking.
        tool_calls: The calls that it has made, if it was given tools. A malformed or cut-off one stays in `content`.
        token_ids: Every token generated, the one that ended the reply included.
        finish_reason: "stop" at an end-of-sequence token, a stop string or the one call asked for;
            "length" at a limit.
        prompt_tokens: The length of the prompt, with its chat template.
        cached_tokens: How many of those were not computed again.
        logprobs: One for each token, if asked for.
        steps: Passes of the model after the one that gave the first token.
        prefill_seconds: Spent in steps up to the first token.
        decode_seconds: Spent in the later steps.
        backend: What really ran: "native", "cuda" or "torch".
        miss_reason: Why reuse stopped at `cached_tokens`: "new_text", "evicted", "no_checkpoint", "other_adapter" or
            "reuse_off".
        missed_tokens: How many further tokens had been computed before, and were computed again for that reason.
        compressed_tokens: How many of the cached tokens were compressed. If any were, the reply is approximate.
        dropped_messages: How many old messages `truncate` has left out of the prompt.
    """

    text: str
    token_ids: list[int]
    finish_reason: Literal["stop", "length"]
    prompt_tokens: int
    cached_tokens: int
    logprobs: list[TokenLogprob] | None
    steps: int
    prefill_seconds: float
    decode_seconds: float
    backend: str
    miss_reason: MissReason = "new_text"
    missed_tokens: int = 0
    compressed_tokens: int = 0
    content: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    dropped_messages: int = 0


@dataclass(eq=False, kw_only=True)
class Request(ScheduledRequest):
    """One reply in the making: how its tokens are chosen, when it stops, and its text so far."""

    stop_ids: Collection[int]
    sampler: Sampler
    text: ReplyStream | None  # None if the model has no tokenizer
    alternatives: int | None  # how many log-probabilities to report beside each token's; None reports nothing
    dropped_messages: int = 0

    pieces: list[str] = field(default_factory=list)
    parts: list[ReplyPart] = field(default_factory=list)
    logprobs: list[TokenLogprob] = field(default_factory=list)
    finish_reason: Literal["stop", "length"] | None = None
    error: Exception | None = None

    steps: int = 0
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0
    backend: str = ""

    @property
    def done(self) -> bool:
        return self.finish_reason is not None or self.error is not None or self.abandoned

    @property
    def needs_only_best(self) -> bool:
        sampler = self.sampler
        changes_logits = sampler.has_penalties or sampler.processor is not None or sampler.grammar is not None
        return sampler.sampling.is_greedy and not changes_logits and self.alternatives is None

    @property
    def terms(self) -> tuple[object, ...]:
        """All that decides what it computes and when it ends, on which several ranks must agree."""
        return self.tokens, self.adapter, self.max_length, set(self.stop_ids), self.text and self.text.terms

    @property
    def stop_string(self) -> str | None:
        return None if self.text is None else self.text.stop_string

    @property
    def reasoning_tokens(self) -> int:
        return 0 if self.text is None else self.text.reasoning_tokens

    def add(self, token: int, logprob: TokenLogprob | None) -> None:
        """Adds a token that has been chosen, and all that follows from it."""
        self.tokens.append(token)
        if logprob is not None:
            self.logprobs.append(logprob)
        stopped = token in self.stop_ids
        full = len(self.tokens) >= self.max_length
        if self.text is not None:
            piece, parts = self.text.push(None if stopped else token, last=stopped or full)
            self.parts += parts
            if piece:
                self.pieces.append(piece)
            stopped = stopped or self.text.stopped
        if stopped or full:
            self.finish_reason = "stop" if stopped else "length"

    def count_step(self, seconds: float, backend: str, *, was_replying: bool) -> None:
        self.backend = backend
        if was_replying:
            self.steps += 1
            self.decode_seconds += seconds
        else:
            self.prefill_seconds += seconds

    def completion(self) -> Completion:
        if self.error is not None:
            raise self.error
        assert self.finish_reason is not None and self.cached_tokens is not None
        content, reasoning, tool_calls = join_parts(self.parts)
        return Completion(
            text="".join(self.pieces),
            token_ids=self.tokens[self.prompt_length :],
            finish_reason=self.finish_reason,
            prompt_tokens=self.prompt_length,
            cached_tokens=self.cached_tokens,
            logprobs=None if self.alternatives is None else self.logprobs,
            steps=self.steps,
            prefill_seconds=self.prefill_seconds,
            decode_seconds=self.decode_seconds,
            backend=self.backend,
            miss_reason=self.miss.reason,
            missed_tokens=self.miss.tokens,
            compressed_tokens=self.compressed_tokens,
            content=content,
            reasoning=reasoning,
            tool_calls=tool_calls,
            dropped_messages=self.dropped_messages,
        )
