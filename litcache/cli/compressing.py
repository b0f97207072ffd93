"""The flags `--compress` and `--keep`, and what `litcache generate` does with them."""

import time
from dataclasses import dataclass

from litcache.caches.history import common_length
from litcache.caches.saved import LoadedCache
from litcache.cli import shared
from litcache.compression.base import Compressor
from litcache.compression.choice import DEFAULT_KEEP, choose_compressor, describe
from litcache.compression.selection import Keep, checked_keep
from litcache.errors import LitCacheError
from litcache.generate.job import Job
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

    def read(self) -> tuple[Compressor, Keep]:
        """The method and the share, each with its default if its flag was left out."""
        compressor = choose_compressor(self.compress or "best")
        return compressor, DEFAULT_KEEP if self.keep is None else read_keep(self.keep)


class DocumentCompression:
    """Compresses the text of a file or a pipe. Making one checks the flags, before a model is fetched."""

    def __init__(self, flags: CompressionFlags) -> None:
        self._compressor, self._keep = flags.read()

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
