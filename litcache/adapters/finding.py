"""Which base model and which adapter a name leads to. The rules are those of transformers."""

import contextlib
import functools
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

from litcache.adapters import folder as adapter_folder
from litcache.checkpoint.hub import ADAPTER_CONFIG_FILE, is_on_disk
from litcache.checkpoint.load import OpenedModel, is_built_in, load_pretrained, load_random
from litcache.errors import LitCacheError
from litcache.model.config import Config


class FoundFiles(NamedTuple):
    """The base model that a name has led to, and the adapter that goes on it."""

    opened: OpenedModel
    base: str | Path | Config
    revision: str | None
    adapter_folder: Path | None


def find_files(
    name: str | Path | Config,
    adapter: str | Path | None,
    *,
    random: bool,
    token: str | None,
    dtype: torch.dtype | None,
    revision: str | None,
) -> FoundFiles:
    """Opens the base model. `name` may be that of a model, of an adapter, or of a folder that holds both."""
    if revision is not None and (isinstance(name, Config) or is_on_disk(name) or is_built_in(name)):
        raise LitCacheError("revision is for a Hugging Face id, and this model is a path or a config. Leave it out.")
    load = functools.partial(load_random if random else load_pretrained, token=token, dtype=dtype)
    own = None  # the adapter that `name` holds
    if not isinstance(name, Config):
        # With random weights the name may be a config's, and `load` has the better message for a wrong one.
        with contextlib.suppress(LitCacheError) if random else contextlib.nullcontext():
            own = adapter_folder.adapter_given_as_model(name, token, revision)
    given = None if adapter is None else adapter_folder.find_adapter(adapter, token)
    if own is None or isinstance(name, Config):
        return FoundFiles(load(name, revision=revision), name, revision, given)

    if is_on_disk(name) and adapter_folder.holds_model(own):
        if given is None:
            warnings.warn(
                f"{own} holds both a model and an adapter, so the adapter is applied to it, as transformers does. "
                f"If it is merged in already, delete {ADAPTER_CONFIG_FILE}.",
                stacklevel=1,
            )
        return FoundFiles(load(own), own, None, given or own)

    try:
        if given is not None:
            raise LitCacheError(f"{name} is itself an adapter, and a model takes only one. Give its base model.")
        return _open_named_base(name, own, load)
    except LitCacheError as refusal:
        if is_on_disk(name):
            raise
        # Many repositories have a merged model beside its adapter, whose own base is quantised or private.
        try:
            opened = load(name, revision=revision)
        except LitCacheError:
            raise refusal from refusal.__cause__
        warnings.warn(f"The model in {name} runs without the adapter that lies beside it. {refusal}", stacklevel=1)
        return FoundFiles(opened, name, revision, given)


def _open_named_base(name: str | Path, folder: Path, load: Callable[..., OpenedModel]) -> FoundFiles:
    """Opens the base that the adapter in `folder` names."""
    base, revision = adapter_folder.named_base(name, folder)
    try:
        return FoundFiles(load(base, revision=revision), base, revision, folder)
    except LitCacheError as error:
        raise LitCacheError(
            f"{name} is an adapter for {base}, which cannot be loaded. {error} "
            f"Give a base model with float weights as the model, and adapter={str(name)!r}."
        ) from error
