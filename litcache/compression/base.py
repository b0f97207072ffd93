"""What a compression method is."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import ClassVar

from torch import Tensor

from litcache.caches.entries import Entries
from litcache.compression.matching import match_attention
from litcache.compression.probes import Probe, ProbeContext
from litcache.compression.selection import ACROSS, Keep, select_highest
from litcache.errors import CacheError, check_choice


class Compressor(ABC):
    """Chooses which entries of a sequence stay. Write `score`; the rest can be replaced too.

    Args:
        across: Where entries compete. In each "head", all keep the same share; across "heads", those of a layer share
            a budget; across "layers", all of the model's do.
        refit: Give each entry that stays a bias and a new value, so that together they stand in for those that go.
    """

    across: str = "head"
    refit: bool = False

    # What is costly is recomputed only for a method that declares it.
    uses_queries: ClassVar[bool] = False  # whether `score` reads Entries.queries
    uses_attention: ClassVar[bool] = False  # or Entries.attention
    uses_received: ClassVar[bool] = False  # or Entries.received
    uses_inputs: ClassVar[bool] = False  # or Entries.inputs
    observed_tokens: int = 64  # the latest tokens whose queries, attention and inputs it sees, unless it has probes

    def __init__(self, across: str | None = None, refit: bool | None = None) -> None:
        if across is not None:
            check_choice("across", across, ACROSS, CacheError)
            self.across = across
        if refit is not None:
            check_choice("refit", refit, (True, False), CacheError)
            self.refit = refit

    def probes(self, context: ProbeContext) -> Iterable[Probe]:
        """Tokens to feed after the sequence and take back. `score` and `rewrite` are then called once for each."""
        return ()

    @abstractmethod
    def score(self, entries: Entries) -> Tensor:
        """[KV heads, entries], for one layer. The highest stay; of equal scores, the later."""

    def select(self, scores: Sequence[Tensor], keep: Keep) -> list[Tensor]:
        """From every layer's scores to masks of the same shapes, with True for what stays.

        Minus infinity marks what is not an entry: the padding of a sequence that has been compressed before.
        """
        return select_highest(scores, keep, self.across)

    def rewrite(self, entries: Entries, kept: Tensor) -> tuple[Tensor, Tensor] | None:
        """New values, [KV heads, entries, size], and biases on the scores, [KV heads, entries]; or None to keep both.

        Only those of the entries that are `kept`, and within `entries.span`, are used.
        """
        return match_attention(entries, kept) if self.refit else None
