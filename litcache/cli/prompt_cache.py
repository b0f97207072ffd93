"""The file of `litcache generate --prompt_cache`."""

from pathlib import Path

from litcache.caches.saved import LoadedCache
from litcache.cli import shared
from litcache.files import check_writable
from litcache.generate.job import Job
from litcache.ranks import is_first_process
from litcache.session import Session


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
            self._protect_if_worth_more(self.loaded, job)
        elif is_first_process():
            check_writable(path)

    def protect_if_compressed(self) -> None:
        """Keeps a run that did not ask for compression from overwriting a compressed file."""
        if self.loaded is not None and self.loaded.compression is not None:
            self._only_read("is compressed, so a reply that carries on from it is approximate. It is only read.")

    def save(self) -> None:
        """Writes the sequence that was used last."""
        if self._may_write:
            self._session.save_cache(self._path)

    def save_compressed(self) -> None:
        self.save()
        if self._may_write and self.loaded is not None:
            shared.report(f"litcache: {self._path} now holds this compression, in place of what it had.")

    def _protect_if_worth_more(self, loaded: LoadedCache, job: Job) -> None:
        """Keeps this run from overwriting a file that holds something which the run will not compute again."""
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
