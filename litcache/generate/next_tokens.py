"""From a step's logits to its requests' new tokens."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from litcache.errors import LitCacheError
from litcache.generate.device_sampling import Draw, Drawn, sample_on_device
from litcache.generate.request import Request
from litcache.generate.sampling import token_logprob


class Turn(NamedTuple):
    """A request that gets a token in this step, and another for each drafted one that turns out to be right."""

    request: Request
    first_row: int  # of the step's logits; the draft's rows follow it
    draft: Sequence[int]

    @property
    def rows(self) -> range:
        return range(self.first_row, self.first_row + 1 + len(self.draft))


def choose_on_host(logits: Tensor, turns: Sequence[Turn]) -> None:
    """Gives each request its new tokens, or an error of its own."""
    rows = _on_host(logits)
    for turn in turns:
        _take_turn(turn, {}, rows)


def choose_on_device(logits: Tensor, turns: Sequence[Turn]) -> None:
    """The same for a GPU, which chooses all at once. Only the rows that it cannot settle are read back."""
    drawn = sample_on_device(logits, _device_draws(turns))
    is_all_settled = len(drawn) == len(logits)
    unsettled = [] if is_all_settled else [row for turn in turns for row in turn.rows if row not in drawn]
    rows = dict(zip(unsettled, _on_host(logits[unsettled]), strict=True)) if unsettled else {}
    for turn in turns:
        _take_turn(turn, drawn, rows)


def _device_draws(turns: Sequence[Turn]) -> list[Draw]:
    """All rows but those that need Python: for a user's processor, or to follow a draft with penalties or a grammar."""
    draws = []
    for request, first_row, draft in turns:
        sampler = request.sampler
        follows_text = sampler.has_penalties or sampler.grammar is not None
        if sampler.processor is not None or (draft and follows_text):
            continue
        try:
            bitmask = None if sampler.grammar is None else sampler.grammar.bitmask()
        except LitCacheError:  # the host meets it again, and gives it to this request alone
            continue
        for offset in range(1 + len(draft)):
            draws.append(Draw(first_row + offset, request, len(request.tokens) + offset, bitmask))
    return draws


def _on_host(logits: Tensor) -> np.ndarray:
    """The logits as float32. On a CPU this copies nothing."""
    return logits.cpu().float().numpy()


def _take_turn(turn: Turn, drawn: dict[int, Drawn], logits: np.ndarray | dict[int, np.ndarray]) -> None:
    """Adds tokens to the request until one differs from the draft. Both `drawn` and `logits` are by row."""
    request = turn.request
    try:
        for row, drafted in enumerate((*turn.draft, None), turn.first_row):
            if row in drawn:
                token, logprob = drawn[row]
                request.sampler.advance(token)
            else:
                token = request.sampler.choose(logits[row], request.tokens)
                count = request.alternatives
                logprob = None if count is None else token_logprob(logits[row], token, count)
            request.add(token, logprob)
            if request.finish_reason or token != drafted:
                return
    except Exception as error:  # such as from a logits_processor
        request.error = error
