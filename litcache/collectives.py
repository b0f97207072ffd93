"""What passes between the processes that run one model together."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from litcache.errors import LitCacheError
from litcache.ranks import LOST_RANK, is_lost_rank

T = TypeVar("T")


@contextmanager
def _communicating() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if is_lost_rank(error):
            raise LitCacheError(LOST_RANK) from error
        raise


class PeerGroup:
    """The run of `count` adjacent ranks that this one is in."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.index = dist.get_rank() % count
        group, _ = dist.new_subgroups(count)
        self._group = weakref.ref(group)  # PyTorch owns it, and must be able to end its threads at exit

    @_communicating()
    def stacked(self, x: Tensor) -> Tensor:
        """Every peer's tensor, along a new first dimension."""
        parts = x.new_empty(self.count, *x.shape)
        dist.all_gather(list(parts.unbind()), x.contiguous(), self._group())
        return parts


class Ranks:
    """The processes that hold a model: by default just this one. Each must make the same calls in the same order."""

    def __init__(self, index: int = 0, count: int = 1) -> None:
        self.index = index
        self.count = count
        self._peer_groups: dict[int, PeerGroup] = {}

    @classmethod
    def launched(cls) -> "Ranks":
        """All the processes of torch.distributed's default group."""
        return cls(dist.get_rank(), dist.get_world_size())

    def peers(self, count: int) -> PeerGroup:
        if count not in self._peer_groups:
            self._peer_groups[count] = PeerGroup(count)
        return self._peer_groups[count]

    def decide(self, value: T) -> T:
        """The first rank's value."""
        if self.count == 1:
            return value
        box: list[Any] = [value if self.index == 0 else None]
        with _communicating():
            dist.broadcast_object_list(box, src=0)
        decided: T = box[0]
        return decided

    def collect(self, value: T) -> list[T]:
        """Every rank's value."""
        values = [value] * self.count
        if self.count > 1:
            with _communicating():
                dist.all_gather_object(values, value)
        return values

    def gather(self, value: T) -> list[T]:
        """Every rank's value on the first rank, and an empty list elsewhere."""
        values = [value] * self.count if self.index == 0 else []
        if self.count > 1:
            with _communicating():
                dist.gather_object(value, values or None, dst=0)
        return values

    @_communicating()
    def summed(self, x: Tensor) -> Tensor:
        """The sum of every rank's tensor, added up in float32."""
        total = x.detach().to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        dist.all_reduce(total)
        return total.to(x.dtype)

    @_communicating()
    def sent_to_all(self, x: Tensor, source: int) -> Tensor:
        """One rank's tensor."""
        x = x.detach().clone(memory_format=torch.contiguous_format)
        dist.broadcast(x, source)
        return x
