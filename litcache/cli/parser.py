"""Command-line options from signatures and docstrings, so that flags and Python arguments cannot drift apart."""

import inspect
import re
import typing
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import docstring_parser
from jsonargparse import ArgumentParser

from litcache.cli.litgpt import advice_on_option
from litcache.cli.local_modules import import_local_modules
from litcache.errors import LitCacheError, suggestion
from litcache.files import as_path, read_yaml_mapping

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_TYPE_NAMES = {bool: "true or false", int: "a whole number", float: "a number"}
_MAPPING = """JSON such as '{"name": false}'"""
_BOOLEANS = ("true", "false", "yes", "no")
_DECIMAL = re.compile(r"[-+]?[0-9]{1,100}")
# These options are text on the command line, but a YAML file may also give them in another form.
_STRUCTURED = {"kv_dtype": list, "json_schema": dict, "adapters": dict}
_WITH_COMMAS = ("keep", "kv_dtype")  # one value of these has parts, which a YAML file may give as an inner list


class _Parser(ArgumentParser):
    """jsonargparse's parser, which raises our error where it would exit."""

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise LitCacheError(message.splitlines()[0])


@dataclass(frozen=True)
class _Flag:
    """One option of a command. `types` holds its annotation and, of a union, each member."""

    default: Any
    types: frozenset[Any] = frozenset({str})

    @property
    def is_text(self) -> bool:
        return str in self.types or Path in self.types or self.is_repeatable

    @property
    def is_repeatable(self) -> bool:
        return Sequence[str] in self.types

    @property
    def expected(self) -> str:
        """What its value must be, in words."""
        choices = {choice for kind in self.types for choice in typing.get_args(kind) if isinstance(choice, str)}
        type_names = [words for kind, words in _TYPE_NAMES.items() if kind in self.types]
        return " or ".join([*sorted(choices), *type_names]) or _MAPPING


class Command:
    """The options of one command. After `parse`, `values` holds them all by name, with a list for a repeatable one.

    jsonargparse writes the help and checks types. But it reads values as YAML, so whatever may be text is kept from
    it, and stays exactly as typed.
    """

    def __init__(self, name: str, description: str, model: str | None = DEFAULT_MODEL) -> None:
        self.values: dict[str, Any] = {}
        self._parser = _Parser(prog=f"litcache {name}", description=description, usage="%(prog)s [MODEL] [options]")
        kinds = "A Hugging Face id, a folder, a GGUF file, or ID:TAG for one on the hub, as in org/repo:Q4_K_M."
        self._parser.add_argument("--model", metavar="MODEL", default=model, help=kinds)
        self._parser.add_argument(
            "--config", metavar="FILE", help="A YAML file of these options, which flags override."
        )
        self._flags = {"model": _Flag(model)}
        self._names_by_function: dict[Callable[..., Any], list[str]] = {}

    def add(
        self,
        title: str,
        function: Callable[..., Any],
        skip: Collection[str] = (),
        only: Collection[str] = (),
        prefix: str = "",
    ) -> None:
        """Adds a flag for each argument of `function` that has a default, as a section of the help."""
        helps = {entry.arg_name: entry.description for entry in docstring_parser.parse(function.__doc__ or "").params}
        group = self._parser.add_argument_group(title)
        self._names_by_function[function] = []
        for argument, parameter in inspect.signature(function).parameters.items():
            wanted = argument not in skip and (not only or argument in only)
            if not wanted or parameter.default is parameter.empty:
                continue
            name = prefix + argument
            flag = _Flag(parameter.default, frozenset({parameter.annotation, *typing.get_args(parameter.annotation)}))
            self._flags[name] = flag
            self._names_by_function[function].append(name)

            description = " ".join((helps.get(argument) or "").split())
            if flag.is_repeatable:
                description += " May be given several times."
            typed = {} if flag.is_text else {"type": parameter.annotation}
            group.add_argument(f"--{name}", default=flag.default, help=description, **typed)

    def parse(self, argv: Sequence[str]) -> None:
        """Flags override the file of --config, which overrides the defaults."""
        given = self._read_flags(argv)
        configured = self._read_config(as_path(given.pop("config"))) if "config" in given else {}
        self.values = {name: flag.default for name, flag in self._flags.items()}
        for name, value in (configured | given).items():
            self.values[name] = value if self._flags[name].is_text else self._typed(name, value)
        import_local_modules(self.values)

    def arguments(self, function: Callable[..., Any]) -> dict[str, Any]:
        """The values of the flags that were added for this function, under its own names for them."""
        return {name.rpartition(".")[2]: self.values[name] for name in self._names_by_function[function]}

    def _typed(self, name: str, value: Any) -> Any:
        try:
            if not isinstance(value, str):
                return self._parser.parse_object({name: value})[name]
            written = int(value) if _DECIMAL.fullmatch(value) else value  # as YAML, 010 would be eight
            return self._parser.parse_args([f"--{name}={written}"])[name]
        except LitCacheError as error:
            raise LitCacheError(f"--{name} must be {self._flags[name].expected}, not {str(value)[:60]!r}.") from error

    def _read_flags(self, argv: Sequence[str]) -> dict[str, Any]:
        """What was typed for each flag; for a repeatable one, a list."""
        given: dict[str, Any] = {}
        for name, value in self._names_and_values(list(argv)):
            if name in self._flags and self._flags[name].is_repeatable:
                given.setdefault(name, []).append(value)
                continue
            if name in given:
                warnings.warn(f"--{name} takes one value and was given again. Only the last is used.", stacklevel=2)
            given[name] = value
        return given

    def _names_and_values(self, words: list[str]) -> Iterator[tuple[str, str]]:
        has_model = False
        while words:
            word = words.pop(0)
            if word in ("-h", "--help"):
                self._parser.parse_args([word])
            if word.startswith("-"):
                name, value = self._take_flag(word, words)
            elif has_model:
                raise LitCacheError(f"Unexpected argument {word!r}. Give the prompt after --prompt, in quotes.")
            else:
                name, value = "model", word
            has_model = has_model or name == "model"
            yield name, value

    def _take_flag(self, word: str, following: list[str]) -> tuple[str, str]:
        """A flag's name and its value, which is removed from the `following` words unless it came after =."""
        typed, equals, value = word.partition("=")
        name = typed.lstrip("-").replace("-", "_")
        if name not in self._flags and name != "config":
            known = [f"--{other}" for other in self._flags]
            remedy = advice_on_option(name, self._flags) or suggestion(f"--{name}", known)
            raise LitCacheError(f"Unknown option {typed}.{remedy or ' --help lists the options.'}")
        if equals:
            return name, value
        is_boolean = name in self._flags and bool in self._flags[name].types
        if is_boolean and not (following and following[0].lower() in _BOOLEANS):
            return name, "true"
        if not following:
            raise LitCacheError(f"{typed} needs a value.")
        return name, following.pop(0)

    def _read_config(self, path: Path) -> dict[str, Any]:
        values = self._flatten(read_yaml_mapping(path))
        as_written = self._flatten(read_yaml_mapping(path, as_text=True))
        for name, value in values.items():
            if name not in self._flags:
                remedy = advice_on_option(name, self._flags) or suggestion(name, self._flags)
                raise LitCacheError(f"{path} has the unknown option {name!r}.{remedy}")
            if self._flags[name].is_text:
                values[name] = self._configured_text(path, name, value, as_written[name])
        return values

    def _configured_text(self, path: Path, name: str, parsed: Any, written: Any) -> Any:
        """The value of a text option in a YAML file, which is given both as YAML parses it and as it is written."""
        flag = self._flags[name]
        if parsed is None and (name != "prompt" or not written):  # as a prompt, `null` is the word
            return flag.default
        if flag.is_repeatable and not isinstance(parsed, dict):
            entries = written if isinstance(written, list) else [written]
            if name in _WITH_COMMAS:
                entries = [",".join(map(str, entry)) if isinstance(entry, list) else entry for entry in entries]
            if all(isinstance(entry, str) for entry in entries):
                return entries
        elif isinstance(parsed, _STRUCTURED.get(name, ())):
            return parsed
        elif isinstance(written, str):
            return written
        raise LitCacheError(f"In {path}, {name} must be text. Put it in quotes.")

    def _flatten(self, values: dict[str, Any]) -> dict[str, Any]:
        """Turns a section such as `train:` into options such as train.epochs."""
        flat: dict[str, Any] = {}
        for name, value in values.items():
            is_section = isinstance(value, dict) and any(known.startswith(f"{name}.") for known in self._flags)
            if is_section:
                flat |= {f"{name}.{key}": inner for key, inner in value.items()}
            else:
                flat[name] = value
        return flat
