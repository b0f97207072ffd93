"""The errors that a user can cause, and the checks that raise them most often."""

import difflib
import math
import re
from collections.abc import Iterable
from numbers import Integral, Real
from typing import Any


class LitCacheError(Exception):
    """Something that the caller can put right. The message names the cause and the remedy."""


class CacheError(LitCacheError):
    """A cache operation was refused, and nothing changed."""


class DeviceMemoryError(CacheError):
    """A request does not fit in the device's memory. Other requests go on."""


class PromptTooLongError(LitCacheError):
    """A prompt leaves no room in the context for a reply."""


class OptionError(LitCacheError):
    """An error for which one option is to blame. The server names it to its client."""

    def __init__(self, message: str, option: str = "") -> None:  # pickle needs the default
        super().__init__(message)
        self.option = option


class UnenforcedWarning(UserWarning):
    """A schema has keywords that a reply cannot be made to follow. The message quotes them."""


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote."""
    lines = str(error).strip().splitlines()
    return lines[0][:200] if lines else type(error).__name__


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an allocation failed.

    It goes by the message, because PyTorch raises a RuntimeError both for that and for faults such as an illegal memory
    access.
    """
    wording = r"out of memory|can't allocate memory|cannot allocate memory|not enough memory|ALLOC_FAILED|bad_alloc"
    return isinstance(error, MemoryError) or re.search(wording, str(error), re.IGNORECASE) is not None


def suggestion(word: object, known: Iterable[str]) -> str:
    """A sentence to append to a message, which offers the closest known word. It is empty if none is close."""
    close = difflib.get_close_matches(str(word), list(known), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def counted(count: int, noun: str) -> str:
    """As in "1 example" and "2 examples"."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def is_integer(value: object) -> bool:
    """Whether the value is a whole number, such as Python's or NumPy's. A bool is not."""
    if type(value) is int:  # the common case, and much quicker to test
        return True
    return isinstance(value, Integral) and not isinstance(value, bool)


def check_integer(
    name: str, value: Any, minimum: int = 1, maximum: float = math.inf, error: type[LitCacheError] = LitCacheError
) -> None:
    """Refuses anything but a whole number from `minimum` to `maximum`, both included."""
    if not is_integer(value) or not minimum <= value <= maximum:
        bounds = f"of at least {minimum}" if maximum == math.inf else f"from {minimum} to {maximum}"
        raise error(f"{name} must be a whole number {bounds}, not {value!r}.")


def check_format_version(source: object, name: str, version: Any, newest: int) -> None:
    """Refuses a stored file whose field `name` has no version, or that of a format which this litcache cannot read."""
    check_integer(f"In {source}, {name}", version)
    if version > newest:
        raise LitCacheError(f"{source} has format version {version}, newer than {newest}. Upgrade litcache.")


def token_list(tokens: Any, vocab_size: int, owner: str) -> list[int]:
    """Checks the token ids in a list, an array or a tensor, and returns a list. Errors name their `owner`."""
    values = tokens.tolist() if hasattr(tokens, "tolist") else tokens
    if not isinstance(values, list | tuple | range) or not values:
        raise CacheError(f"{owner} needs a list of at least one token id, not {str(values)[:60]}.")
    for value in values:
        if not is_integer(value) or not 0 <= value < vocab_size:
            raise CacheError(
                f"{owner} has the token id {str(value)[:60]}; ids are whole numbers, 0 to {vocab_size - 1}."
            )
    return list(map(int, values))


def check_number(name: str, value: Any, minimum: float = 0, maximum: float = math.inf, *, above: bool = False) -> None:
    """Refuses anything but a finite number within the bounds. With `above`, the minimum itself is refused too."""
    finite = isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
    if not finite or not minimum <= value <= maximum or (above and value == minimum):
        lower = f"above {minimum}" if above else f"of at least {minimum}"
        upper = "" if maximum == math.inf else f" and at most {maximum}"
        raise LitCacheError(f"{name} must be a number {lower}{upper}, not {value!r}.")


def check_choice(
    name: str, value: object, choices: Iterable[object], error: type[LitCacheError] = LitCacheError
) -> None:
    """Refuses a value that is not among the choices, and lists them."""
    options = list(choices)
    if value not in options:
        raise error(f"{name} must be one of {', '.join(map(repr, options))}, not {value!r}.")
