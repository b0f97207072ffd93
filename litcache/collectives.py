"""What passes between the processes that run one model together."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from litcache.errors import LitCacheError
from litcache.ranks import LOST_RANK, is_lost_rank

T = TypeVar("T")

_IDLE = timedelta(days=3650)  # a follower waits for its next plan for as long as a server waits for a request
_FAILING = timedelta(seconds=20)  # for the other ranks to fail too, once one has

_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)  # its name before PyTorch 2.13

# By default group and timeout. All references to groups are weak: PyTorch must be able to end their threads at exit.
_host_groups: "weakref.WeakKeyDictionary[Any, dict[timedelta, weakref.ref[Any]]]" = weakref.WeakKeyDictionary()


@contextmanager
def _communicating() -> Iterator[None]:
    """Turns the backend's error for a rank that has died into one that says so."""
    try:
        yield
    except RuntimeError as error:
        if is_lost_rank(error):
            raise LitCacheError(LOST_RANK) from error
        raise


def _host_group(timeout: timedelta) -> Any:
    """A group of all ranks for Python's objects. Through NCCL they would be copied to the device, and wait for it."""
    groups = _host_groups.setdefault(dist.group.WORLD, {})
    if timeout not in groups:
        backend = "gloo" if "nccl" in dist.get_backend() else None
        groups[timeout] = weakref.ref(dist.new_group(timeout=timeout, backend=backend))
    return groups[timeout]()


def _stacked(x: Tensor, count: int, group: Any = None) -> Tensor:
    """The tensors of the group's `count` ranks, along a new first dimension."""
    parts = x.new_empty(count, *x.shape)
    _all_gather(parts.view(-1), x.detach().reshape(-1), group)
    return parts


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
        return _stacked(x, self.count, self._group())


class Ranks:
    """The processes that hold a model: by default just this one. Each must make the same calls in the same order.

    Tensors go through the default group, in calls that a CUDA graph can hold. Python's objects never touch a device.

    Attributes:
        allows_graphs: Whether graphs may hold its collectives. They must then be freed before the group is destroyed.
        is_leading: Whether this is the first rank, and the others are following it: see generate/followers.py.
        is_out_of_step: Whether one has failed where the others have not. No collective can be trusted after that.
        ends_if_out_of_step: Whether that ends the process, as it must for a server, which outlives every error.
        progress: Rises with each collective, to tell whether ranks that have failed did so at the same place.
    """

    def __init__(self, index: int = 0, count: int = 1, allows_graphs: bool = True) -> None:
        self.index = index
        self.count = count
        self.allows_graphs = allows_graphs
        self.is_leading = False
        self.is_out_of_step = False
        self.ends_if_out_of_step = False
        self.progress = 0
        self._peer_groups: dict[int, PeerGroup] = {}

    @classmethod
    def launched(cls, allows_graphs: bool) -> "Ranks":
        """All the processes of torch.distributed's default group."""
        for timeout in (_IDLE, _FAILING):  # now, since making a group takes every rank
            _host_group(timeout)
        return cls(dist.get_rank(), dist.get_world_size(), allows_graphs)

    def peers(self, count: int) -> PeerGroup:
        """The `count` adjacent ranks that this one is among. The first call for each count is a collective."""
        if count not in self._peer_groups:
            self._peer_groups[count] = PeerGroup(count)
        return self._peer_groups[count]

    # Python's objects

    def decide(self, value: T) -> T:
        """The first rank's value."""
        if self.count == 1:
            return value
        box: list[Any] = [value if self.index == 0 else None]
        with self._collective():
            dist.broadcast_object_list(box, src=0, group=_host_group(_IDLE))
        decided: T = box[0]
        return decided

    def collect(self, value: T) -> list[T]:
        """Every rank's value."""
        values = [value] * self.count
        if self.count > 1:
            with self._collective():
                dist.all_gather_object(values, value, _host_group(_IDLE))
        return values

    def gather(self, value: T) -> list[T]:
        """Every rank's value on the first rank, and an empty list elsewhere."""
        values = [value] * self.count if self.index == 0 else []
        if self.count > 1:
            with self._collective():
                dist.gather_object(value, values or None, dst=0, group=_host_group(_IDLE))
        return values

    def have_failed_alike(self) -> bool:
        """For a rank that has failed: whether all soon do, with the same `progress`. Only then can they go on."""
        everyones = [self.progress] * self.count
        try:
            dist.all_gather_object(everyones, self.progress, _host_group(_FAILING))
        except RuntimeError:  # another has died, or is waiting in a collective that this one will never reach
            return False
        return len(set(everyones)) == 1

    # Tensors

    def summed(self, x: Tensor) -> Tensor:
        """The sum of every rank's tensor. It may overwrite `x`."""
        total = x.detach().contiguous()
        with self._collective():
            dist.all_reduce(total)
        return total

    def concatenated(self, x: Tensor) -> Tensor:
        """Every rank's tensor, side by side in the last dimension."""
        with self._collective():
            return _stacked(x, self.count).movedim(0, -2).flatten(-2)

    def sent_to_all(self, x: Tensor, source: int) -> Tensor:
        """The tensor of the rank `source`, on every rank."""
        x = x.detach().clone(memory_format=torch.contiguous_format)
        with self._collective():
            dist.broadcast(x, source)
        return x

    @contextmanager
    def _collective(self) -> Iterator[None]:
        """Surrounds a collective: refuses it if the ranks are out of step, and counts it once it is done."""
        if self.is_out_of_step:
            raise LitCacheError("One rank has failed where the others have not, so they cannot go on. Start again.")
        with _communicating():
            yield
        self.progress += 1
