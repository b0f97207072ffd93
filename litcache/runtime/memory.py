"""The public handle on a model's sequences."""

import os

from torch import Tensor

from litcache.caches.base import State
from litcache.caches.shift import shift, why_no_shift
from litcache.compression.choice import DEFAULT_KEEP, CompressorChoice, choose_compressor
from litcache.compression.selection import Keep
from litcache.errors import CacheError, check_integer, is_integer
from litcache.files import as_path
from litcache.runtime.compress import compress
from litcache.runtime.executor import Executor
from litcache.runtime.plan import MAX_TENTATIVE


def user_key(seq: int, batch_size: int) -> int:
    """The key in the pool of the sequence that a user has named."""
    if not is_integer(seq) or not 0 <= seq < batch_size:
        raise CacheError(
            f"There is no sequence {seq!r}: batch_size is {batch_size}, which gives 0 to {batch_size - 1}. "
            "Set the caches with a larger batch_size."
        )
    return int(seq)


class Memory:
    """The sequences 0 to batch_size - 1 of one model, from `GPT.set_kv_caches`.

    Each operation acts on attention, recurrent and convolution state together, or raises `CacheError` and changes
    nothing. It may be called from any thread.
    """

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._network = executor.network  # keeps it alive, which the executor does not

    @property
    def batch_size(self) -> int:
        return self._executor.pool.batch_size

    @property
    def max_seq_length(self) -> int:
        return self._executor.setup.max_length

    @property
    def max_tentative(self) -> int:
        return MAX_TENTATIVE

    @property
    def nbytes(self) -> int:
        """Bytes allocated for all sequences, `LLM`'s too, with their checkpoints and tentative tokens."""
        with self._executor.access():
            return self._executor.pool.nbytes()

    @property
    def can_shift(self) -> bool:
        with self._executor.access():
            return why_no_shift(self._executor.pool.layout) is None

    def length(self, seq: int) -> int:
        """The tokens that the sequence has seen, tentative ones included."""
        with self._executor.access():
            return len(self._executor.pool.tokens(self._key(seq)))

    def reachable(self, seq: int, n: int) -> int:
        """The largest length up to n that `truncate` can reach exactly."""
        check_integer("n", n, minimum=0, error=CacheError)
        with self._executor.access():
            return self._executor.pool.reachable(self._key(seq), n)

    def truncate(self, seq: int, n: int) -> None:
        """Leaves the sequence as if only its first n tokens had been fed."""
        with self._executor.access():
            check_integer(f"The new length of sequence {seq}", n, 0, self.length(seq), CacheError)
            nearest = self.reachable(seq, n)
            if nearest != n:
                raise CacheError(
                    f"Sequence {seq} cannot go back to {n} tokens, since later ones have overwritten its state. "
                    f"Truncate to {nearest} and feed the rest again, or call checkpoint or step tentatively beforehand."
                )
            self._executor.truncate(self._key(seq), nearest)

    def checkpoint(self, seq: int) -> None:
        """Makes the present length reachable later. When the budget is full, older checkpoints make way."""
        with self._executor.access():
            pool = self._executor.pool
            if not pool.checkpoint(self._key(seq)):
                raise CacheError(
                    f"A checkpoint of sequence {seq} does not fit in checkpoint_bytes ({pool.checkpoint_bytes}). "
                    "Set the caches with a larger budget."
                )

    def fork(self, src: int, dst: int) -> None:
        """Replaces dst with a copy of src."""
        with self._executor.access():
            if self._key(src) == self._key(dst):
                self.truncate(src, self.length(src))  # like any fork, it settles the tentative tokens
            else:
                self._executor.pool.fork(self._key(src), self._key(dst), self.length(src))

    def free(self, seq: int) -> None:
        """Drops the sequence."""
        with self._executor.access():
            self._executor.pool.free(self._key(seq))

    def keep(self, seq: int) -> None:
        """Drops every other sequence."""
        self._free_all_but(self._key(seq))

    def reset(self) -> None:
        """Drops every sequence, and the prefixes that `LLM` keeps. Later steps see even a small edit of the weights."""
        with self._executor.access():
            self._free_all_but(None)
            self._executor.forget_weights()

    def shift(self, seq: int, start: int, stop: int) -> None:
        """Drops tokens [start, stop) and closes the gap. Approximate: later tokens were computed with them in view."""
        with self._executor.access():
            pool = self._executor.pool
            check_integer("stop", stop, 0, self.length(seq), CacheError)
            check_integer("start", start, 0, stop, CacheError)
            if reason := why_no_shift(pool.layout):
                raise CacheError(f"This cache cannot shift, because {reason}. Truncate it and feed the rest again.")
            if stop == self.length(seq):
                self._executor.truncate(self._key(seq), int(start))
            elif start < stop:
                shift(pool, self._key(seq), start, stop)

    def compress(self, seq: int, method: CompressorChoice = "best", keep: Keep = DEFAULT_KEEP) -> None:
        """Keeps only a share of the sequence's keys and values, and frees the rest. This is lossy.

        The sequence keeps its length, but can then go back to no length inside it but 0.

        Args:
            method: "kvzip", "snapkv", "expected_attention", "keydiff", "best", an import path, or a `Compressor`.
            keep: The share of entries that stay, or a list with one for each layer of full attention.
        """
        compressor = choose_compressor(method)
        with self._executor.access():
            compress(self._executor, self._key(seq), compressor, keep)

    def kept(self, seq: int, block: int) -> list[Tensor]:
        """For each KV head of an attention block, the positions of the entries that it holds, ascending."""
        with self._executor.access():
            pool = self._executor.pool
            check_integer("block", block, 0, self._network.config.n_layer - 1, CacheError)
            drivers = pool.layout.drivers
            slots = [slot for slot, driver in enumerate(drivers) if driver.layer.index == block]
            if not slots:
                raise CacheError(f"Block {block} has no cache of its own. Ask for one that has attention.")
            slot = next((slot for slot in slots if drivers[slot].layer.kind == "attention"), slots[0])
            driver = drivers[slot]
            if driver.layer.device != pool.layout.device:
                raise CacheError(f"Block {block} is on another rank. Ask there.")
            sequence = pool.sequences.get(self._key(seq))
            if sequence is None:
                return driver.positions(State(driver.layer, driver.allocate(1)), 0)
            return driver.positions(sequence.storage.states[slot], len(sequence))

    def save(self, seq: int, path: str | os.PathLike[str]) -> None:
        """Writes the sequence, with its token ids and checkpoints, to one safetensors file."""
        with self._executor.access():
            self._executor.save(self._key(seq), as_path(path))

    def load(self, seq: int, path: str | os.PathLike[str]) -> None:
        """Replaces the sequence with one that the same model saved."""
        with self._executor.access():
            self._executor.load(self._key(seq), as_path(path))

    def _key(self, seq: int) -> int:
        return user_key(seq, self.batch_size)

    def _free_all_but(self, kept: int | None) -> None:
        with self._executor.access():
            pool = self._executor.pool
            for key in [key for key in pool.sequences if key != kept]:
                pool.free(key)
