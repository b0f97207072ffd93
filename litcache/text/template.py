"""Chat templates. They come with a checkpoint, so they run in a sandbox, on plain data, within limits."""

import functools
import json
import re
import time
from collections.abc import Iterable, Iterator, Mapping
from contextvars import ContextVar
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import Template, nodes
from jinja2.exceptions import SecurityError
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from litcache.errors import LitCacheError, first_line

MAX_SECONDS = 5  # of the thread's own processor time, so that a busy or suspended machine fails no template
MAX_CHARACTERS = 2**26

_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")

_deadline: ContextVar[float] = ContextVar("deadline")


def render(source: str, variables: Mapping[str, Any]) -> str:
    """The text that a template makes of its variables, as in transformers."""
    _deadline.set(time.thread_time() + MAX_SECONDS)
    pieces = []
    length = 0
    try:
        for piece in _compile(source).generate(variables):
            pieces.append(piece)
            length += len(piece)
            _check_size(length)
    except Exception as error:  # a template can raise anything
        raise LitCacheError(
            f"The model's chat template failed: {first_line(error)}. Change the messages, or skip it with raw."
        ) from error
    return "".join(pieces)


def _check_size(size: float) -> None:
    if size > MAX_CHARACTERS:
        raise SecurityError(f"it makes more than {MAX_CHARACTERS} characters")


def _check_time() -> None:
    if time.thread_time() > _deadline.get():
        raise SecurityError(f"it takes more than {MAX_SECONDS} seconds")


def _timed(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _check_time()
        yield item


def _sized(value: Any) -> Any:
    if isinstance(value, str | list | tuple):
        _check_size(len(value))
    return value


def _magnitude(operand: Any) -> float:
    """The length of a sequence, or the size of a number."""
    return len(operand) if isinstance(operand, str | list | tuple) else abs(float(operand))


class _AddLimits(NodeTransformer):
    """Rewrites a template so that each loop checks the time, and each joining of text or lists checks the size."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = nodes.Filter(node.iter, "_timed", [], [], None, None)
        elif isinstance(node, nodes.Add | nodes.Concat):
            return nodes.Filter(node, "_sized", [], [], None, None)
        return node


class _Sandbox(ImmutableSandboxedEnvironment):
    """Jinja's sandbox, which also checks time and size at each call, and size before each product or power."""

    intercepted_binops = frozenset({"*", "**"})

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        _check_time()
        return _sized(super().call(context, function, *args, **kwargs))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "*":
            _check_size(_magnitude(left) * _magnitude(right))
        else:
            _check_size(_magnitude(left) ** _magnitude(right))
        return super().call_binop(context, operator, left, right)

    def unsafe_undefined(self, obj: Any, attribute: str) -> NoReturn:
        raise SecurityError(f"it reaches for {attribute!r}, which is unsafe")


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Replaces Jinja's `tojson`, which escapes HTML and sorts keys. No model was trained on that."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _as_plain_block(tag: re.Match[str]) -> str:
    """A `generation` tag only marks a reply, so it becomes a condition that always holds."""
    opening, is_end, closing = tag.groups()
    return opening + ("endif" if is_end else "if true") + closing


@functools.lru_cache(maxsize=8)
def _compile(source: str) -> Template:
    sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    sandbox.filters |= {"tojson": _to_json, "_timed": _timed, "_sized": _sized}
    sandbox.globals.update(raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form))
    tree = sandbox.parse(_GENERATION_TAG.sub(_as_plain_block, source))
    limited = _AddLimits().visit(tree).set_environment(sandbox)
    return sandbox.from_string(limited)
