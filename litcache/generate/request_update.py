"""For a program that runs on every rank: each has its own copy of a request, which keeps up with the first rank's."""

from typing import NamedTuple

from litcache.errors import LitCacheError
from litcache.generate.followers import portable
from litcache.generate.request import Request
from litcache.generate.sampling import TokenLogprob
from litcache.generate.scoring import ScoringRequest

# What a finished request reports, beside all that follows from its tokens.
_RESULTS = (
    *("finish_reason", "cached_tokens", "compressed_tokens", "miss"),
    *("steps", "prefill_seconds", "decode_seconds", "backend"),
)
_SCORES = ("scored", "was_likeliest")


class RequestUpdate(NamedTuple):
    """What a step has changed in one request."""

    tokens: list[int]
    logprobs: list[TokenLogprob]
    results: dict[str, object]
    error: LitCacheError | None

    @classmethod
    def of(cls, request: Request, earlier_length: int) -> "RequestUpdate":
        names = (*_RESULTS, *_SCORES) if isinstance(request, ScoringRequest) else _RESULTS
        return cls(
            tokens=request.tokens[earlier_length:],
            logprobs=request.logprobs[earlier_length - request.prompt_length :],
            results={name: getattr(request, name) for name in names} if request.done else {},
            error=None if request.error is None else portable(request.error),
        )

    def apply_to(self, request: Request) -> None:
        for index, token in enumerate(self.tokens):
            request.add(token, self.logprobs[index] if self.logprobs else None)
        for name, value in self.results.items():
            setattr(request, name, value)
        request.error = self.error
