"""A draft vocabulary: the only tokens that a drafter proposes, so that it needs only those rows of `lm_head`."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from litcache import ops
from litcache.ops.packed import Weight

_ROWS_AT_ONCE = 1024  # while lm_head is copied, only so many of its rows are widened to float32


class AdaptiveVocabulary:
    """A draft vocabulary that needs no training data, since it follows the text.

    BPE numbers its tokens roughly from frequent to rare, so the lowest ids are always in it. The spare places start
    with the highest ids, among which are the special tokens. They go to the other tokens that the text has, first
    in, first out.

    Attributes:
        tokens: The token in each place. The list is changed in place.
    """

    COMMON = 24_576
    SPARE = 8_192

    def __init__(self, model_vocab_size: int) -> None:
        self.tokens = [*range(self.COMMON), *range(model_vocab_size - self.SPARE, model_vocab_size)]
        self._members = set(self.tokens)
        self._admitted = 0

    @classmethod
    def if_worthwhile(cls, model_vocab_size: int) -> "AdaptiveVocabulary | None":
        """Returns one if it would at least halve the rows of `lm_head`, and otherwise None."""
        return cls(model_vocab_size) if model_vocab_size >= 2 * (cls.COMMON + cls.SPARE) else None

    def admit(self, text: Iterable[int]) -> list[int]:
        """Takes in the tokens that it lacks, and returns the places that have changed."""
        changed = set()
        for token in text:
            if token in self._members:
                continue
            place = self.COMMON + self._admitted % self.SPARE
            self._members.remove(self.tokens[place])
            self._members.add(token)
            self.tokens[place] = token
            self._admitted += 1
            changed.add(place)
        return sorted(changed)


def rows_of(lm_head: Weight, vocabulary: Sequence[int], device: torch.device) -> Tensor:
    """A copy of the rows of `lm_head` for these tokens, as floats."""
    ids = torch.tensor(vocabulary, device=device)
    rows = [ops.REFERENCE.lookup(lm_head, part).to(lm_head.dtype) for part in ids.split(_ROWS_AT_ONCE)]
    return torch.cat(rows).detach()
