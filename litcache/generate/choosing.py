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


def choose_tokens(logits: Tensor, turns: Sequence[Turn], on_device: bool) -> None:
    """Gives each request its new tokens, or an error of its own."""
    drawn = sample_on_device(logits, _device_draws(turns)) if on_device else {}
    is_all_settled = len(drawn) == len(logits)
    unsettled = [] if is_all_settled else [row for turn in turns for row in turn.rows if row not in drawn]
    on_host = _read_rows(logits, unsettled, on_device)
    for turn in turns:
        try:
            _take_turn(turn, drawn, on_host)
        except Exception as error:  # such as from a logits_processor
            turn.request.error = error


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


def _read_rows(logits: Tensor, rows: list[int], on_device: bool) -> dict[int, np.ndarray]:
    if not rows:
        return {}
    if on_device:
        return dict(zip(rows, logits[rows].cpu().float().numpy(), strict=True))
    every_row = logits.float().cpu().numpy()  # on a CPU, this copies nothing
    return {row: every_row[row] for row in rows}


def _take_turn(turn: Turn, drawn: dict[int, Drawn], on_host: dict[int, np.ndarray]) -> None:
    request = turn.request
    for row, drafted in enumerate((*turn.draft, None), turn.first_row):
        if row in drawn:
            token, logprob = drawn[row]
            request.sampler.advance(token)
        else:
            token = request.sampler.choose(on_host[row], request.tokens)
            wants_logprob = request.alternatives is not None
            logprob = token_logprob(on_host[row], token, request.alternatives or 0) if wants_logprob else None
        request.add(token, logprob)
        if request.finish_reason or token != drafted:
            return
