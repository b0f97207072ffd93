"""For `serve` and `chat`, whose input only the first rank sees: the others follow it until it has finished."""

import signal
from collections.abc import Callable

from litcache.generate.followers import lead
from litcache.gpt import GPT


def lead_to_the_end(model: GPT, work: Callable[[], None]) -> None:
    """Does the work on the first rank, which may use the decode loop from any thread. Call it on every rank."""
    model.ranks.ends_if_out_of_step = True
    if model.ranks.index > 0:
        # A terminal or a service manager signals all ranks, and the first needs the others to finish its replies.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
    lead(model, work)
