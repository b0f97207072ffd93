"""Finds the module of an import path, such as `--compress my_module.MyMethod`, in the current folder.

The folder is searched last, and only while that module is imported. So none of its files stands in for an installed
package, or runs without having been named.
"""

import importlib.util
import os
import re
import sys
import warnings
from collections.abc import Mapping
from importlib.machinery import PathFinder
from typing import Any

from litcache.caches.naming import look_up, split_names

_OPTIONS = ("kv_cache", "compress")
_TOP_MODULE = re.compile(r"(\w+)[.:]")


def import_local_modules(values: Mapping[str, Any]) -> None:
    """Imports what a command's options name in the current folder, so that looking it up later succeeds."""
    for option in _OPTIONS:
        given = values.get(option) or []
        for text in [given] if isinstance(given, str) else given:
            for name in split_names(str(text)):
                _import_if_local(option, name)


def _import_if_local(option: str, name: str) -> None:
    match = _TOP_MODULE.match(name)
    if match is None:
        return
    folder = os.getcwd()
    local = PathFinder.find_spec(match[1], [folder])
    if local is None:
        return
    installed = importlib.util.find_spec(match[1])
    if installed is not None and local.origin not in (None, installed.origin):
        warnings.warn(f"{local.origin} is not used, since {match[1]} is installed too. Rename it.", stacklevel=2)
    if folder in sys.path:
        return
    sys.path.append(folder)
    try:
        look_up(option, name, {})
    finally:
        sys.path.remove(folder)
