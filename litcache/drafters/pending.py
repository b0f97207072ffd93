"""Hidden states of the target that a drafter has observed, but not yet used."""

import torch
from torch import Tensor

MAX_PENDING = 128  # with more states than this waiting, a drafter uses them without being asked for a draft


class PendingStates:
    """The target's hidden states at the positions from `start` up to, but not including, `end`.

    They wait here, so that observing costs next to nothing while no draft is asked for.
    """

    def __init__(self, start: int = 0) -> None:
        self.start = start
        self.end = start
        self._chunks: tuple[Tensor, ...] = ()  # never changed in place, so a shallow copy is independent

    def __len__(self) -> int:
        return self.end - self.start

    def append(self, states: Tensor) -> None:
        self._chunks += (states.clone(),)  # a view would keep the states of the whole step alive
        self.end += len(states)

    def continue_at(self, position: int) -> None:
        """Makes this the position of the next state. Only the states that lead up to it without a gap stay."""
        if position == self.end:
            return
        if self.start < position < self.end:
            self._chunks = (torch.cat(self._chunks)[: position - self.start],)
        else:
            self._chunks = ()
            self.start = position
        self.end = position

    def take(self, count: int) -> Tensor:
        """Removes the first `count` states, and returns them."""
        states = torch.cat(self._chunks)
        self._chunks = (states[count:].clone(),) if count < len(states) else ()
        self.start += count
        return states[:count]
