"""The operators that models are written in. Private: use them through `GPT` and the caches."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from litcache.ops.reference import Operators

REFERENCE = Operators()

_current = ContextVar("operators", default=REFERENCE)


def current() -> Operators:
    """The operators of the step that this thread is running; outside a step, the PyTorch reference."""
    return _current.get()


@contextmanager
def using(operators: Operators) -> Iterator[None]:
    token = _current.set(operators)
    try:
        yield
    finally:
        _current.reset(token)
