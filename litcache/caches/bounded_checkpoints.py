"""Keeping a bounded cache, whose every checkpoint is a copy of all it holds, smaller than the exact cache.

It may always have one checkpoint. Otherwise a text that is not far beyond the budget could never be reused.
"""

from collections.abc import Mapping
from operator import attrgetter

from litcache.caches.layout import TensorKey
from litcache.caches.sequence import Checkpoint, SequenceState
from litcache.caches.tail import bytes_per_token

_NEAR = 16  # tokens


def make_room_in_bounded_cache(sequence: SequenceState, new: Mapping[TensorKey, int]) -> bool:
    """Drops checkpoints until a new one of these sizes fits in what the cache saves. Returns whether to add it."""
    layout = sequence.layout
    slots = {slot for slot, driver in enumerate(layout.drivers) if driver.evicts}
    if not slots:
        return True

    def bytes_in_slots(checkpoint: Checkpoint) -> int:
        return sum(tensor.nbytes for key, tensor in checkpoint.tensors.items() if key.slot in slots)

    exact = len(sequence) * sum(bytes_per_token(layout.drivers[slot].layer) for slot in slots)
    live = sum(tensor.nbytes for slot in slots for tensor in sequence.storage.states[slot].values())
    room = exact - live - sum(nbytes for key, nbytes in new.items() if key.slot in slots)
    if room < 0 and any(checkpoint.is_from_file for checkpoint in sequence.checkpoints.values()):
        return False  # those that the user saved are worth more than the one that would take their place
    while sequence.checkpoints and sum(map(bytes_in_slots, sequence.checkpoints.values())) > room:
        victim = min(sequence.checkpoints.values(), key=attrgetter("is_branch_point", "last_used"))
        if len(sequence) - victim.length < _NEAR:  # it serves nearly as well, and also if the last tokens change
            return False
        del sequence.checkpoints[victim.length]
    return True
