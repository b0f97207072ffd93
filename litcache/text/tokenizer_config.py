"""The tokens and chat templates that a checkpoint declares beside tokenizer.json, read by transformers' rules."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import AddedToken

from litcache.errors import LitCacheError, first_line
from litcache.files import read_json_object, read_text

SETTINGS_FILE = "tokenizer_config.json"
SPECIAL_TOKENS_FILE = "special_tokens_map.json"
ADDED_TOKENS_FILE = "added_tokens.json"
TEMPLATE_FILE = "chat_template.jinja"
DEFAULT_TEMPLATE = "default"

# In the order in which they get ids, if they have none.
_USUAL_NAMES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_TOKEN_OPTIONS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def add_declared_tokens(core: Any, folder: Path, settings: Mapping[str, Any]) -> dict[str, str]:
    """Gives `core` the tokens that it lacks. Returns the text of those that have a name, such as eos_token."""
    try:
        if "added_tokens_decoder" in settings:  # it replaces the two older files
            named, unnamed = _special_tokens(settings, {})
            numbered = {int(i): _token(entry) for i, entry in (settings["added_tokens_decoder"] or {}).items()}
        else:
            named, unnamed = _special_tokens(settings, read_json_object(folder / SPECIAL_TOKENS_FILE, optional=True))
            numbered = _older_added_tokens(folder, [*named.values(), *unnamed]) | core.get_added_tokens_decoder()
        _add_tokens(core, numbered, named, unnamed)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise LitCacheError(
            f"The added or special tokens that {folder} declares are damaged ({first_line(error)}). Download it again."
        ) from error
    if moved := [token.content for i, token in numbered.items() if core.token_to_id(token.content) != i]:
        warnings.warn(
            f"{folder} declares ids that its tokenizer.json cannot give, as for {moved[0]!r}. "
            "As in transformers, such tokens keep their ids or take the next free ones.",
            stacklevel=2,
        )
    return {name: token.content for name, token in named.items()}


def older_end_token(folder: Path) -> str:
    """The eos_token of special_tokens_map.json, or nothing."""
    entry = read_json_object(folder / SPECIAL_TOKENS_FILE, optional=True).get("eos_token")
    return str(_token(entry).content) if _is_token(entry) else ""


def read_templates(folder: Path, settings: Mapping[str, Any]) -> dict[str, str]:
    """The chat templates by name. If there are any, one is the default."""
    paths = {path.stem: path for path in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    if (folder / TEMPLATE_FILE).exists():
        paths.setdefault(DEFAULT_TEMPLATE, folder / TEMPLATE_FILE)
    templates = {name: read_text(path) for name, path in paths.items()}
    if DEFAULT_TEMPLATE not in templates:
        templates = _templates_in_json(folder, settings) | templates
    all_text = all(isinstance(template, str) for template in templates.values())
    if templates and not (all_text and DEFAULT_TEMPLATE in templates):
        raise LitCacheError(f"The chat_template in {folder} is not text, and none is named 'default'. Repair it.")
    return templates


def _templates_in_json(folder: Path, settings: Mapping[str, Any]) -> dict[str, Any]:
    given = settings.get("chat_template")
    if not given:  # a multimodal checkpoint may have only its processor's file
        given = read_json_object(folder / "chat_template.json", optional=True).get("chat_template")
    if isinstance(given, list):
        return {str(entry.get("name")): entry.get("template") for entry in given if isinstance(entry, dict)}
    if isinstance(given, dict):
        return given
    return {} if given is None else {DEFAULT_TEMPLATE: given}


def _is_token(entry: Any) -> bool:
    content = entry.get("content") if isinstance(entry, dict) else entry
    return isinstance(content, str) and content != ""


def _token(entry: Any, **overrides: bool) -> Any:
    """A token from its text, or from an object with `content` and options."""
    if isinstance(entry, str):
        return AddedToken(entry, **overrides)
    options = {name: entry[name] for name in _TOKEN_OPTIONS if name in entry}
    return AddedToken(entry["content"], **options | overrides)


def _special_tokens(settings: Mapping[str, Any], older: Mapping[str, Any]) -> tuple[dict[str, Any], list[Any]]:
    """Returns the special tokens with a name, and those without. `older`, special_tokens_map.json, overrides."""
    entries = dict.fromkeys(_USUAL_NAMES)
    unnamed: list[Any] = []
    for source in (settings, older):
        entries |= {name: entry for name, entry in source.items() if name.endswith("_token")}
        extra = source.get("extra_special_tokens")
        if isinstance(extra, dict):
            entries |= extra
        elif extra:
            unnamed += extra
        if not unnamed:
            unnamed += source.get("additional_special_tokens") or []
    named = {name: _token(entry, special=True) for name, entry in entries.items() if _is_token(entry)}
    return named, [_token(entry, special=True) for entry in unnamed if _is_token(entry)]


def _older_added_tokens(folder: Path, special: list[Any]) -> dict[int, Any]:
    """The tokens of added_tokens.json, by id."""
    special_texts = {token.content for token in special}
    ids = read_json_object(folder / ADDED_TOKENS_FILE, optional=True)
    return {int(i): AddedToken(text, special=text in special_texts) for text, i in ids.items()}


def _add_tokens(core: Any, numbered: Mapping[int, Any], named: Mapping[str, Any], unnamed: list[Any]) -> None:
    """Adds the tokens that are new or have other options: first those with an id, in order, and then the others."""
    present = core.get_added_tokens_decoder().values()
    unchanged = set(map(repr, present))
    tokens = [numbered[i] for i in sorted(numbered) if repr(numbered[i]) not in unchanged]

    named_texts = {token.content for token in named.values()}
    for token in tokens:
        if token.content in named_texts:
            token.special = True

    known = {token.content for token in (*present, *tokens)}
    for token in (*named.values(), *unnamed):
        if token.content not in known:
            known.add(token.content)
            tokens.append(token)
    if tokens:
        core.add_tokens(tokens)
