"""Command-line options from signatures and docstrings, so that flags and Python arguments cannot drift apart."""

import inspect
import typing
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, NoReturn

import docstring_parser
from jsonargparse import ArgumentParser

from litcache.errors import LitCacheError, suggestion
from litcache.files import as_path, read_yaml_mapping

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_TYPES = {bool: "true or false", int: "a whole number", float: "a number"}
_MAPPING = """JSON such as '{"name": false}'"""
_BOOLEANS = ("true", "false", "yes", "no")


class _Parser(ArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise LitCacheError(message.splitlines()[0])


class Command:
    """jsonargparse reads values as YAML, so whatever may be text is kept from it, and stays exactly as typed."""

    def __init__(self, name: str, description: str, model: str | None = DEFAULT_MODEL) -> None:
        self._parser = _Parser(prog=f"litcache {name}", description=description, usage="%(prog)s [MODEL] [options]")
        self._parser.add_argument("--model", metavar="MODEL", default=model, help="A Hugging Face id, or a folder.")
        self._parser.add_argument(
            "--config", metavar="FILE", help="A YAML file of these options, which flags override."
        )
        self._defaults: dict[str, Any] = {"model": model}
        self._texts, self._lists, self._booleans = {"model", "config"}, set[str](), set[str]()
        self._expected: dict[str, str] = {}
        self._owners: dict[Callable[..., Any], list[str]] = {}

    def add(
        self,
        title: str,
        function: Callable[..., Any],
        skip: Collection[str] = (),
        only: Collection[str] = (),
        prefix: str = "",
    ) -> None:
        helps = {entry.arg_name: entry.description for entry in docstring_parser.parse(function.__doc__ or "").params}
        group = self._parser.add_argument_group(title)
        self._owners[function] = []
        for argument, parameter in inspect.signature(function).parameters.items():
            if argument in skip or (only and argument not in only) or parameter.default is parameter.empty:
                continue
            name = prefix + argument
            kinds = {parameter.annotation, *typing.get_args(parameter.annotation)}
            options: dict[str, Any] = {"type": parameter.annotation}
            if kinds & {str, Path}:
                self._texts.add(name)
                options = {}
            if Sequence[str] in kinds:
                self._lists.add(name)
            if bool in kinds:
                self._booleans.add(name)
            text = " ".join((helps.get(argument) or "").split()) + " May be given several times." * (
                name in self._lists
            )
            group.add_argument(f"--{name}", default=parameter.default, help=text, **options)
            self._defaults[name] = parameter.default
            inner = (choice for kind in kinds for choice in typing.get_args(kind))
            choices = " or ".join(sorted({choice for choice in inner if isinstance(choice, str)}))
            forms = [choices, *(words for kind, words in _TYPES.items() if kind in kinds)]
            self._expected[name] = " or ".join(filter(None, forms)) or _MAPPING
            self._owners[function].append(name)

    def parse(self, argv: Sequence[str]) -> None:
        texts, flags = self._split(list(argv))
        configured = self._read_config(as_path(texts.pop("config"))) if "config" in texts else {}
        self.values: dict[str, Any] = dict(self._defaults)
        for name, value in (configured | flags).items():
            self.values[name] = value if name in self._texts else self._typed(name, value)
        self.values |= texts

    def arguments(self, function: Callable[..., Any]) -> dict[str, Any]:
        return {name.rpartition(".")[2]: self.values[name] for name in self._owners[function]}

    def _typed(self, name: str, value: Any) -> Any:
        try:
            if isinstance(value, str):
                return self._parser.parse_args([f"--{name}={value}"])[name]
            return self._parser.parse_object({name: value})[name]
        except LitCacheError as error:
            raise LitCacheError(f"--{name} must be {self._expected[name]}, not {str(value)[:60]!r}.") from error

    def _split(self, argv: list[str]) -> tuple[dict[str, Any], dict[str, str]]:
        """The text options, and the others."""
        texts: dict[str, Any] = {}
        flags = {}
        while argv:
            word = argv.pop(0)
            if word in ("-h", "--help"):
                self._parser.parse_args([word])
            if not word.startswith("-"):
                if "model" in texts:
                    raise LitCacheError(f"Unexpected argument {word!r}. Give the prompt after --prompt, in quotes.")
                texts["model"] = word
                continue
            flag, has_value, value = word.partition("=")
            name = flag.lstrip("-").replace("-", "_")
            if name not in self._defaults and name != "config":
                raise LitCacheError(
                    f"Unknown option {flag}.{suggestion(f'--{name}', (f'--{n}' for n in self._defaults))}"
                )
            if not has_value and name in self._booleans:
                value = argv.pop(0) if argv and argv[0].lower() in _BOOLEANS else "true"
            elif not has_value:
                if not argv:
                    raise LitCacheError(f"{flag} needs a value.")
                value = argv.pop(0)
            if name in self._texts:
                texts[name] = [*texts.get(name, ()), value] if name in self._lists else value
            else:
                flags[name] = value
        return texts, flags

    def _flatten(self, values: dict[str, Any]) -> dict[str, Any]:
        """Turns a section such as `train:` into options such as train.epochs."""
        flat: dict[str, Any] = {}
        for name, value in values.items():
            section = isinstance(value, dict) and any(known.startswith(f"{name}.") for known in self._defaults)
            flat |= {f"{name}.{key}": inner for key, inner in value.items()} if section else {name: value}
        return flat

    def _read_config(self, path: Path) -> dict[str, Any]:
        values, as_written = (self._flatten(read_yaml_mapping(path, as_text=as_text)) for as_text in (False, True))
        for name, value in values.items():
            if name not in self._defaults:
                raise LitCacheError(f"{path} has the unknown option {name!r}.{suggestion(name, self._defaults)}")
            if name in self._texts:
                if isinstance(value, {"kv_dtype": list, "json_schema": dict}.get(name, ())):
                    continue
                if isinstance(value, dict) or (isinstance(value, list) and name not in self._lists):
                    raise LitCacheError(f"In {path}, {name} must be text. Put it in quotes.")
                unset = value is None and (name != "prompt" or not as_written[name])
                values[name] = self._defaults[name] if unset else as_written[name]
        return values
