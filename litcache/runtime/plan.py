"""What the executor is asked to do, as plain data: it holds no tensor, and could be sent to another process."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from litcache.caches.history import SequenceKey

MICRO_BATCH_TOKENS = 512  # the most in one pass through the network on a CPU; see `Runner.pass_tokens`
MAX_TENTATIVE = 16  # tokens of one sequence


@dataclass(slots=True)  # not frozen, which takes three times as long to make, and a step makes one for each reply
class Append:
    """New tokens for one sequence."""

    tokens: Sequence[int]
    logit_count: int = 0  # logits are wanted for this many of the last tokens
    tentative: bool = False  # whether they can be taken back
    adapter: str | None = None  # the named adapter that computes them; a sequence keeps the one that it began with
    only_best: bool = False  # whether only each row's largest logit is needed, so that others may be -inf


@dataclass(frozen=True)
class Reuse:
    """Makes `target` the first `length` tokens of `source`: by forking, or by rewinding if they are the same."""

    source: SequenceKey
    target: SequenceKey
    length: int


@dataclass(frozen=True, kw_only=True)
class Plan:
    """One round of work, in the order of its fields."""

    reuses: Sequence[Reuse] = ()
    appends: Mapping[SequenceKey, Append] = field(default_factory=dict)
    checkpoints: Sequence[SequenceKey] = ()
    hidden_layers: tuple[int, ...] = ()  # the blocks whose outputs are wanted
