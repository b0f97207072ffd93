"""What `litcache generate` does with the text before it replies: `--prompt_cache`, `--compress` and `--keep`."""

import time
from dataclasses import dataclass
from pathlib import Path

from litcache.caches.history import common_length
from litcache.caches.saved import LoadedCache
from litcache.cli import shared
from litcache.compression.choice import DEFAULT_KEEP, choose_compressor, describe
from litcache.compression.selection import Keep, checked_keep
from litcache.errors import LitCacheError
from litcache.files import check_writable
from litcache.generate.job import Job
from litcache.ranks import is_first_process
from litcache.session import Session


@dataclass
class CompressionFlags:
    """These options keep only a share of the keys and values of the file or piped text. That is lossy.

    Args:
        compress: The method: kvzip, snapkv, expected_attention, keydiff, best, or the import path of a Compressor.
            Its own arguments go in brackets, as in "keydiff(across=heads)". With only --keep, it is best.
        keep: The share of entries that stay, 0.5 by default; or one for each layer of full attention, with commas.
    """

    compress: str | None = None
    keep: str | None = None

    @property
    def are_given(self) -> bool:
        return self.compress is not None or self.keep is not None


class DocumentCompression:
    """The method and the share that the flags ask for. Both are checked before a model is fetched."""

    def __init__(self, flags: CompressionFlags) -> None:
        self._compressor = choose_compressor(flags.compress or "best")
        self._keep = DEFAULT_KEEP if flags.keep is None else read_keep(flags.keep)

    def apply(self, session: Session, job: Job, document: str, loaded: LoadedCache | None) -> bool:
        """Compresses the prompt's document, unless the `loaded` file holds just that. Returns whether it did."""
        ids = session.prefix_ids(document, job.options)
        request = next(iter(job))
        ids = ids[: common_length(ids, request.tokens[:-1])]
        if loaded is not None and loaded.adapter == request.adapter and self._is_in(loaded, ids):
            return False
        start = time.perf_counter()
        prefix = session.pin(ids, self._compressor, self._keep, request.adapter)
        seconds = time.perf_counter() - start
        shared.report(
            f"[{prefix.length} tokens read and compressed to {prefix.nbytes / 1e6:.1f} MB in {seconds:.2f} s]"
        )
        return True

    def _is_in(self, loaded: LoadedCache, ids: list[int]) -> bool:
        compression = loaded.compression
        if compression is None or compression.method != describe(self._compressor, self._keep):
            return False
        return loaded.tokens[: compression.length] == ids


def read_keep(text: str) -> Keep:
    """A share such as "0.3", or several with commas between them."""
    try:
        shares = [float(share) for share in text.strip("[] ").split(",")]
        return checked_keep(shares[0] if len(shares) == 1 else shares)
    except ValueError:
        raise LitCacheError(f"--keep must be the share of entries that stay, such as 0.3, not {text[:60]!r}.") from None


class PromptCache:
    """The file of `--prompt_cache`. It is loaded if it exists, and written only where that loses nothing.

    Attributes:
        loaded: What the file held, if there was one.
    """

    def __init__(self, session: Session, job: Job, path: Path) -> None:
        self._session = session
        self._path = path
        self.loaded: LoadedCache | None = None
        self._may_write = True
        is_new = not path.exists() or path.stat().st_size == 0
        if not session.model.ranks.decide(is_new):
            self.loaded = session.load_cache(path)
            self._keep_if_worth_more(self.loaded, job)
        elif is_first_process():
            check_writable(path)

    def keep_if_compressed(self) -> None:
        """For a run that did not ask for compression."""
        if self.loaded is not None and self.loaded.compression is not None:
            self._only_read("is compressed, so a reply that carries on from it is approximate. It is only read.")

    def save(self) -> None:
        """Writes the conversation used last."""
        if self._may_write:
            self._session.save_cache(self._path)

    def save_compressed(self) -> None:
        self.save()
        if self._may_write and self.loaded is not None:
            shared.report(f"litcache: {self._path} now holds this compression, in place of what it had.")

    def _keep_if_worth_more(self, loaded: LoadedCache, job: Job) -> None:
        length = len(loaded.tokens)
        if loaded.adapter != job.options.adapter:
            self._only_read("was saved under another adapter, so it is not used, and is left as it is.")
        elif loaded.note:
            self._only_read("holds a chat, so it is only read.")
        elif length > 2 * next(iter(job)).prompt_length + job.options.max_new_tokens:
            self._only_read(
                f"holds a much longer text ({length} tokens), so it is left as it is. "
                "The model sees only the prompt: give the text again with each question."
            )

    def _only_read(self, reason: str) -> None:
        if self._may_write:
            shared.report(f"litcache: {self._path} {reason}")
        self._may_write = False
