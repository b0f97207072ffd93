"""Telling whether a user's strategy or compressor has been edited since something was stored with it."""

import hashlib
import inspect
import secrets
import sys
from collections.abc import Iterable

_THIS_PROCESS = secrets.token_hex(8)


def sources_of(classes: Iterable[type]) -> list[str]:
    """A digest of each module that defines one of these classes or their bases, other than litcache's own."""
    modules = {base.__module__ for each in classes for base in each.__mro__} - {"abc", "builtins"}
    return [_digest(module) for module in sorted(modules) if not module.startswith("litcache.")]


def _digest(module: str) -> str:
    try:
        return hashlib.sha256(inspect.getsource(sys.modules[module]).encode()).hexdigest()[:16]
    except (KeyError, OSError, TypeError):  # as in a notebook, where nothing says what another process will define
        return _THIS_PROCESS
