"""From an option's text, such as "h2o", "my_module.MyCache" or "kvzip(across=heads)", to a class and its arguments."""

import ast
import pkgutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from litcache.errors import CacheError, first_line, suggestion

_MAX_ARGUMENTS_LENGTH = 1000


def look_up(option: str, text: str, built_in: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """What a built-in name or an import path stands for, and the keyword arguments in brackets after it."""
    name = text.partition("(")[0].strip()
    arguments = arguments_of(option, text)
    found = built_in[name] if name in built_in else _import(option, name, built_in)
    return found, arguments


def arguments_of(option: str, text: str) -> dict[str, Any]:
    """The keyword arguments in brackets after a name, if there are any."""
    _, bracket, rest = text.partition("(")
    return _read_arguments(option, text, bracket + rest) if bracket else {}


def split_names(text: str) -> list[str]:
    """The names in a list such as "h2o, kvzip(across=heads, refit=true)". Commas in brackets do not divide it."""
    names = [""]
    depth = 0
    for character in text:
        depth += {"(": 1, ")": -1}.get(character, 0)
        if character == "," and depth == 0:
            names.append("")
        else:
            names[-1] += character
    return [name.strip() for name in names]


def without_argument(option: str, text: str, unwanted: str) -> str:
    """The same text, less one of the arguments in its brackets."""
    name = text.partition("(")[0].strip()
    arguments = arguments_of(option, text)
    listed = ", ".join(f"{keyword}={value!r}" for keyword, value in arguments.items() if keyword != unwanted)
    return f"{name}({listed})" if listed else name


def _import(option: str, path: str, built_in: Mapping[str, Any]) -> Any:
    if path.endswith(".py"):
        raise CacheError(f"{option} takes a class, not a file. Write it as {Path(path).stem}.ClassName.")
    if "." not in path and ":" not in path:
        raise CacheError(
            f"{option} {path!r} is neither one of {', '.join(built_in)} nor an import path such as "
            f"'my_module.MyClass'.{suggestion(path, built_in)}"
        )
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise CacheError(f"Cannot import {option} {path!r}: {first_line(error)}. Check it, and PYTHONPATH.") from error


def _read_arguments(option: str, text: str, brackets: str) -> dict[str, Any]:
    """Parses the brackets, and executes nothing: a value is a Python literal, or a bare word."""
    problem = CacheError(f"Cannot read the arguments of {option} {text[:100]!r}. Write them as in name(a=1, b=word).")
    if len(brackets) > _MAX_ARGUMENTS_LENGTH:
        raise problem
    try:
        call = ast.parse(f"name{brackets}", mode="eval").body
        if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Name) or call.args:
            raise problem
        return {str(keyword.arg): _value(keyword.value) for keyword in call.keywords}
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        raise problem from None


def _value(node: ast.expr) -> Any:
    if isinstance(node, ast.Name):
        return {"true": True, "false": False}.get(node.id, node.id)
    return ast.literal_eval(node)
