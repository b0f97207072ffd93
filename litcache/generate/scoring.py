"""Log-probabilities of given tokens, in the decode loop. Each step's logits are reduced at once, and none are kept."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields

import torch
from torch import Tensor

from litcache.errors import LitCacheError
from litcache.generate.request import Completion, Request
from litcache.generate.sampling import TokenLogprob

_ROWS_AT_ONCE = 16  # so that the copies that a softmax makes are small


@dataclass(frozen=True, kw_only=True)
class ScoredCompletion(Completion):
    """What a `ScoringRequest` becomes: its reply, which may be empty, and what it has scored."""

    scored: list[TokenLogprob]
    was_likeliest: list[bool]
    rival_count: int


@dataclass(eq=False, kw_only=True)
class ScoringRequest(Request):
    """A request that scores given tokens while its prompt is read, and may then go on to reply.

    Attributes:
        targets: The tokens to score. The logits at `first_position` predict the first, and so on.
        rivals: More tokens to score in the place of the last target, for a request that wants no reply.
        wants_reply: If not, it is finished once its prompt has been read.
        long_rope_after: The model's. A step ends there, so that no score depends on how the prompt was cut.
        scored: One for each target so far, and at the end for each rival, with `alternatives` of the likeliest tokens.
        was_likeliest: For each of those.
    """

    targets: Sequence[int]
    first_position: int
    rivals: Sequence[int] = ()
    wants_reply: bool
    long_rope_after: int | None

    scored: list[TokenLogprob] = field(default_factory=list)
    was_likeliest: list[bool] = field(default_factory=list)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.long_rope_after is not None and self.long_rope_after > self.first_position:
            self.checkpoint_at.add(self.long_rope_after)

    @property
    def needs_only_best(self) -> bool:
        return False

    @property
    def logits_from(self) -> int:
        if len(self.scored) < len(self.targets):
            return self.first_position + len(self.scored)
        return super().logits_from

    def score(self, logits: Tensor) -> bool:
        """Takes the rows from `logits_from` on. Returns whether the reply now gets a token, from the last of them."""
        has_read_prompt = self.logits_from + len(logits) >= self.prompt_length
        try:
            self._score_rows(logits, self.targets[len(self.scored) : len(self.scored) + len(logits)])
            if has_read_prompt and not self.wants_reply:
                self._score_rows(logits[-1].expand(len(self.rivals), -1), self.rivals)
                self.finish_reason = "length"
        except LitCacheError as error:  # it is this request's alone
            self.error = error
            return False
        return has_read_prompt and self.wants_reply

    def _score_rows(self, logits: Tensor, targets: Sequence[int]) -> None:
        for start in range(0, len(targets), _ROWS_AT_ONCE):
            some = targets[start : start + _ROWS_AT_ONCE]
            self._score_few_rows(logits[start : start + len(some)], some)

    def _score_few_rows(self, logits: Tensor, targets: Sequence[int]) -> None:
        logprobs = logits.float().log_softmax(-1)
        peaks = logprobs.amax(-1)
        if not peaks.isfinite().all():
            raise LitCacheError(
                "The model's logits are not finite, so nothing can be scored. If its weights are whole, a value "
                "overflowed float16: try kv_dtype='bfloat16', or else precision='32-true'."
            )
        of_targets = logprobs.gather(-1, torch.tensor(targets, device=logits.device)[:, None])[:, 0]
        self.was_likeliest += (of_targets == peaks).tolist()
        top = logprobs.topk(min(self.alternatives or 0, logprobs.size(-1)))
        rows = zip(targets, of_targets.tolist(), top.indices.tolist(), top.values.tolist(), strict=True)
        for target, logprob, top_ids, top_logprobs in rows:
            self.scored.append(TokenLogprob(target, logprob, dict(zip(top_ids, top_logprobs, strict=True))))

    def completion(self) -> ScoredCompletion:
        reply = super().completion()
        own = {each.name: getattr(reply, each.name) for each in fields(reply) if each.init}
        return ScoredCompletion(
            **own, scored=self.scored, was_likeliest=self.was_likeliest, rival_count=len(self.rivals)
        )


def echoing(request: Request, *, wants_reply: bool, long_rope_after: int | None) -> ScoringRequest:
    """A new request like this one. If it asks for log-probabilities, it also scores its prompt but the first token."""
    return ScoringRequest(
        **{each.name: getattr(request, each.name) for each in fields(request) if each.init},
        targets=[] if request.alternatives is None else request.tokens[1:],
        first_position=0,
        wants_reply=wants_reply,
        long_rope_after=long_rope_after,
    )
