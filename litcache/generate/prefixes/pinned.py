"""What `LLM.prefill` returns."""

from litcache.caches.storage import bytes_in
from litcache.generate.prefixes.keeper import PrefixKeeper


class PinnedPrefix:
    """A beginning that has been read, and that stays in the cache until it is released.

    It is also dropped with the caches: when they are cleared or reset, or the model is moved or changed.
    """

    def __init__(self, keeper: PrefixKeeper, key: str) -> None:
        self._keeper = keeper
        self._key = key
        self._network = keeper.executor.network  # keeps it alive, which the executor does not

    @property
    def length(self) -> int:
        """The tokens that it stands for; 0 once it is gone."""
        with self._keeper.executor.lock:
            return len(self._keeper.executor.pool.tokens(self._key))

    @property
    def nbytes(self) -> int:
        """The memory that it holds; 0 once it is gone."""
        with self._keeper.executor.lock:
            pool = self._keeper.executor.pool
            if self._key not in pool.sequences:
                return 0
            return bytes_in([pool.sequences[self._key].storage]) + pool.bytes_in_checkpoints([self._key])

    def release(self) -> None:
        """Frees it. If it was compressed, later prompts are computed exactly again."""
        with self._keeper.executor.lock:
            self._keeper.unpin(self._key)
