"""A request as the scheduler sees it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from litcache.generate.prefixes.misses import Miss


@dataclass(eq=False, kw_only=True)
class ScheduledRequest:
    """A prompt that is being read, or a reply that is being written: tokens and plain numbers, and nothing else."""

    tokens: list[int]  # the prompt, and then the reply too
    max_length: int
    boundaries: Sequence[int] = ()  # where the prompt's messages end
    adapter: str | None = None  # the named adapter that computes it

    has_reader: bool = False  # someone is waiting for it now; only such requests run
    abandoned: bool = False

    # The scheduler's notes.
    number: int = 0  # in order of arrival
    key: str | None = None  # of its sequence in the pool, while it has one
    checkpoint_at: set[int] = field(default_factory=set)  # lengths at which its steps end, for later prompts to reuse
    cached_tokens: int | None = None
    compressed_tokens: int = 0
    miss: Miss = Miss()  # noqa: RUF009  (immutable)
    has_searched_disk: bool = False
    disk_branch_point: int = 0  # where it parts from a text on disk, if that is known

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)

    @property
    def is_replying(self) -> bool:
        """Whether its prompt has been read, and has given a first token."""
        return len(self.tokens) > self.prompt_length

    @property
    def logits_from(self) -> int:
        """The first position whose logits it still needs. Only the tokens before it can come from a cache."""
        return len(self.tokens) - 1

    @property
    def needs_only_best(self) -> bool:
        """Whether all that it takes from a row of logits is which is the largest."""
        return False

    @property
    def tokens_to_match(self) -> list[int]:
        """What is looked up in the prefix cache, which never gives the last token of that."""
        return self.tokens[: self.logits_from + 1]

    @property
    def done(self) -> bool:
        return self.abandoned or len(self.tokens) >= self.max_length
