"""The operators that models are written in. Private: use them through `GPT` and the caches."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from litcache.ops.reference import Operators

Derived = TypeVar("Derived")

__all__ = ["REFERENCE", "Operators", "constant", "current", "using"]

REFERENCE = Operators()

_current = ContextVar("operators", default=REFERENCE)


def current() -> Operators:
    """The operators of the step that this thread is running; outside a step, the PyTorch reference."""
    return _current.get()


@contextmanager
def using(operators: Operators) -> Iterator[None]:
    """Makes these the current operators of this thread, inside the `with` block."""
    token = _current.set(operators)
    try:
        yield
    finally:
        _current.reset(token)


def constant(key: object, compute: Callable[[], Derived]) -> Derived:
    """Returns `compute()`, which must depend on the weights alone.

    Steps keep the result under `key` until the weights change. Training computes it each time.
    """
    kept = current().constants
    if kept is None:
        return compute()
    if key not in kept:
        with using(REFERENCE):
            kept[key] = compute()
    value: Derived = kept[key]
    return value
