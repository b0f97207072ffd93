"""JSON and YAML, as plain data of bounded depth."""

import functools
import json
import re
import warnings
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from litcache.errors import LitCacheError, first_line
from litcache.files.reading import read_text

MAX_YAML_CHARACTERS = 2**20
MAX_NESTING = 64

_EXPONENT_FORM = re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$")
_DECIMAL = re.compile(r"^[-+]?\d+$")


def check_nesting(value: object, source: str) -> None:
    """Refuses data so deep that a recursive reader, ours or a library's, could overflow its stack."""
    level = [value]
    for _ in range(MAX_NESTING + 1):
        # By identity, since YAML can name one list many times.
        containers = {id(item): item for item in level if isinstance(item, dict | list | tuple)}
        if not containers:
            return
        level = [child for container in containers.values() for child in _children(container)]
    raise _too_deep(source)


def plain_data(value: Any, source: str) -> Any:
    """A copy made only of what JSON has, so that a template is handed no object whose methods it could call."""
    check_nesting(value, source)
    try:
        return json.loads(json.dumps(value))
    except (TypeError, ValueError) as error:
        raise LitCacheError(f"{source} must be plain data, as in JSON: {first_line(error)}.") from error


def parse_json(text: str, source: str) -> Any:
    """The value that a JSON text holds. `source` names the text in errors."""
    try:
        value = json.loads(text)
    except RecursionError:
        raise _too_deep(source) from None
    except ValueError as error:
        raise LitCacheError(f"{source} is not valid JSON ({first_line(error)}). Repair or replace it.") from error
    if text.count("[") + text.count("{") > MAX_NESTING:  # most records have too few brackets to need the walk
        check_nesting(value, source)
    return value


def read_json_object(path: Path, *, optional: bool = False) -> dict[str, Any]:
    """The object that a JSON file holds. An `optional` file that is missing counts as empty."""
    if optional and not path.exists():
        return {}
    value = parse_json(read_text(path), str(path))
    if not isinstance(value, dict):
        raise LitCacheError(f"{path} must hold a JSON object, not {type(value).__name__}. Repair or replace it.")
    return value


def parse_yaml(text: str, source: str, *, as_text: bool = False) -> Any:
    """The plain data that a YAML text holds. With `as_text`, every scalar stays the string that was written."""
    import yaml  # only some commands need it

    if len(text) > MAX_YAML_CHARACTERS:
        raise LitCacheError(f"{source} is longer than {MAX_YAML_CHARACTERS} characters. Check the path.")
    try:
        value = yaml.load(text, yaml.BaseLoader if as_text else _yaml_loader(source))
    except RecursionError:
        raise _too_deep(source) from None
    except (yaml.YAMLError, ValueError) as error:
        raise LitCacheError(f"{source} is not valid YAML ({' '.join(str(error).split())[:200]}). Repair it.") from error
    except (LookupError, AttributeError, OverflowError) as error:  # how PyYAML fails on a value such as `!!bool x`
        raise LitCacheError(f"{source} is not valid YAML (a value does not fit its type). Repair it.") from error
    check_nesting(value, source)
    return value


def read_yaml_mapping(path: Path, *, as_text: bool = False) -> dict[str, Any]:
    """The mapping that a YAML file holds. An empty file counts as an empty one."""
    value = parse_yaml(read_text(path), str(path), as_text=as_text)
    if not isinstance(value, dict | None):
        raise LitCacheError(f"{path} must hold lines of the form 'name: value'. Check the path.")
    return value or {}


def _too_deep(source: str) -> LitCacheError:
    return LitCacheError(f"{source} is nested more than {MAX_NESTING} levels deep. Flatten it.")


def _children(container: Any) -> Iterable[Any]:
    children: Iterable[Any] = container.values() if isinstance(container, dict) else container
    return children


def _yaml_loader(source: str) -> Any:
    """PyYAML's safe loader, with YAML 1.2's numbers. In 1.1, which it follows, 2e-5 is a string and 010 is eight."""
    import yaml

    class Loader(yaml.SafeLoader):
        """A subclass, so that other users of PyYAML keep its rules."""

    Loader.add_implicit_resolver("tag:yaml.org,2002:float", _EXPONENT_FORM, list("-+.0123456789"))
    Loader.add_implicit_resolver("tag:yaml.org,2002:int", _DECIMAL, list("-+0123456789"))
    Loader.add_constructor("tag:yaml.org,2002:int", _construct_integer)
    Loader.add_constructor("tag:yaml.org,2002:map", functools.partial(_construct_mapping, source))
    return Loader


def _construct_integer(loader: Any, node: Any) -> Any:
    return int(node.value) if _DECIMAL.match(loader.construct_scalar(node)) else loader.construct_yaml_int(node)


def _construct_mapping(source: str, loader: Any, node: Any) -> Any:
    """Makes a dict, with a warning for a repeated key. PyYAML lets the last one win without a word."""
    entries = node.value if node.id == "mapping" else []
    for name, count in Counter(key.value for key, _ in entries if key.id == "scalar").items():
        if count > 1:
            warnings.warn(f"{source} sets {name!r} more than once. Only the last is used.", stacklevel=2)
    return loader.construct_yaml_map(node)
