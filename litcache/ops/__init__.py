"""The operators that models are written in. Private: use them through `GPT` and the caches."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from litcache.ops.reference import Operators

Value = TypeVar("Value")

__all__ = ["REFERENCE", "Operators", "constant", "current", "using"]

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


def constant(key: object, compute: Callable[[], Value]) -> Value:
    """Something derived from weights alone. Steps keep it until the weights change; training derives it each time."""
    kept = current().constants
    if kept is None:
        return compute()
    if key not in kept:
        with using(REFERENCE):
            kept[key] = compute()
    value: Value = kept[key]
    return value
