"""From the `draft` option to a drafter that suits the target."""

from pathlib import Path

import torch

from litcache.checkpoint.hub import CONFIG_FILE, is_dflash, is_mtp_head, locate
from litcache.drafters.base import Drafter
from litcache.drafters.dflash.drafter import DFlashDrafter
from litcache.drafters.dflash.files import read_dflash
from litcache.drafters.mtp.drafter import MtpDrafter
from litcache.drafters.mtp.files import read_own_head, read_trained_head
from litcache.drafters.ngram import NgramDrafter
from litcache.drafters.small import ModelDrafter
from litcache.drafters.vocabulary import AdaptiveVocabulary
from litcache.errors import LitCacheError
from litcache.files import read_json_object
from litcache.loading import LoadedModel


def load_drafter(
    name: str | Path, target: LoadedModel, token: str | None, dtype: torch.dtype | None, quantize: str | None
) -> Drafter:
    """`name` is "ngram" or "mtp", or else the folder or hub name of a trained drafter or a small model."""
    if name == "ngram":
        return NgramDrafter()
    if name == "mtp" and not Path(name, CONFIG_FILE).exists():  # a drafter's folder may have that name
        vocabulary = AdaptiveVocabulary.if_worthwhile(target.model.config.vocab_size)
        return MtpDrafter(read_own_head(target, quantize), target.model.config.n_layer, vocabulary)
    try:
        folder = locate(name, token, weights=True)
    except LitCacheError as error:
        raise LitCacheError(f"draft must be 'ngram', 'mtp', a small model or a trained drafter. {error}") from error
    raw = read_json_object(folder / CONFIG_FILE, optional=True)
    if is_mtp_head(raw):
        return MtpDrafter(read_trained_head(folder, target.model, quantize), target.model.config.n_layer)
    if is_dflash(raw):
        dflash = read_dflash(folder, target.model.config, dtype)
        return DFlashDrafter(dflash, target.model)

    small = LoadedModel.open(folder, token=token, dtype=dtype)
    _check_vocabulary(name, small, target)
    small.realize(quantize)
    small.model.backend = target.model.backend
    small.model.threads = target.model.threads
    return ModelDrafter(small.model)


def _check_vocabulary(name: str | Path, small: LoadedModel, target: LoadedModel) -> None:
    """Refuses a drafter with other token ids. Special tokens may differ, as between a base and an instruction model."""
    theirs = small.assets.tokenizer
    ours = target.assets.tokenizer
    if theirs is None or ours is None:
        agree = small.model.config.vocab_size == target.model.config.vocab_size
    else:
        agree = theirs.core.get_vocab(with_added_tokens=False) == ours.core.get_vocab(with_added_tokens=False)
    if not agree:
        raise LitCacheError(f"The drafter {name} has another vocabulary than the model. Choose one of its own family.")
