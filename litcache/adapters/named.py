"""Named LoRAs. They lie beside the model's own modules, and each request chooses one."""

import hashlib
import math
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import nn

from litcache.adapters import prefix
from litcache.adapters.base import SCALE_SETTING, Adapter
from litcache.adapters.folder import check_base_weights, open_adapter
from litcache.adapters.lora import Pair, low_ranks_by_layer
from litcache.adapters.peft_reading import LoRAFile, with_magnitudes
from litcache.checkpoint.digest import FilesDigest
from litcache.checkpoint.load import OpenedModel
from litcache.checkpoint.weights import listed
from litcache.errors import LitCacheError
from litcache.gpt import GPT
from litcache.model.adapting import Adaptable
from litcache.model.layers import Linear

_REMEDY = "Load it alone, with adapter= or --adapter."

_FOLDED = "changes kv_b_proj, a weight that latent attention folds into the queries of all rows"


def check_default_gives_way(model: GPT, default: Adapter | None) -> None:
    """Refuses a default adapter that cannot be switched off for the rows that name another."""
    if default is None:
        return
    if default.method != "lora":
        cause = f"is of the method {default.method}, and only LoRAs can be mixed"
    elif default.replaced_matrices():
        cause = f"replaces whole tensors of the base ({listed(default.replaced_matrices())})"
    elif any(_is_folded(layer) and layer.adapter is not None for layer in model.modules()):
        cause = _FOLDED
    elif not math.isclose(model.mha.scale, model.config.attention_scale):
        cause = "changes the scale of the attention's scores"
    else:
        return
    raise LitCacheError(
        f"Named adapters cannot take the place of this model's default adapter, which {cause}. "
        "Load the base model without it."
    )


@torch.inference_mode(False)
def attach_named(opened: OpenedModel, name: str, folder: Path, base_digest: FilesDigest | None) -> None:
    """Gives each layer its part of the LoRA in a folder. One that changes what all rows share is refused."""
    model = opened.model
    config, source = open_adapter(folder)
    if config.get("format") == prefix.FORMAT:
        raise LitCacheError(f"{folder} is not a LoRA, and only LoRAs can be mixed with others. {_REMEDY}")
    if SCALE_SETTING in config:
        raise LitCacheError(f"{folder} changes the scale of the attention's scores, which all rows share. {_REMEDY}")
    file = LoRAFile(opened, config, source)
    if file.vocab_size != model.config.vocab_size:
        raise LitCacheError(
            f"{folder} resizes the vocabulary from {model.config.vocab_size} to {file.vocab_size} tokens, and all "
            f"adapters share one. {_REMEDY}"
        )
    if replaced := file.read_whole_tensors():
        raise LitCacheError(
            f"{folder} replaces whole tensors ({listed(replaced)}), as modules_to_save and trained biases do, and all "
            f"adapters share those. {_REMEDY}"
        )
    pairs = file.read_pairs()
    low_ranks = low_ranks_by_layer(pairs, dropout=0.0)
    if any(_is_folded(model.get_submodule(layer_name)) for layer_name in low_ranks):
        raise LitCacheError(f"{folder} {_FOLDED}. {_REMEDY}")
    digest = _digest(pairs, folder)

    for layer_name, part in with_magnitudes(opened, pairs, low_ranks).items():
        layer = model.get_submodule(layer_name)
        assert isinstance(layer, Adaptable)
        layer.named_adapters[name] = part.eval().requires_grad_(False)
    model.adapter_digests[name] = digest
    check_base_weights(opened, folder, source, base_digest)


def _is_folded(layer: nn.Module) -> bool:
    return isinstance(layer, Linear) and layer.is_folded


def _digest(pairs: Mapping[str, Pair], folder: Path) -> str:
    """Hashes all the LoRA's values, and refuses any that is not finite. The hash must not change: caches store it."""
    digest = hashlib.sha256()
    for name, pair in sorted(pairs.items()):
        tensors = [pair.down.detach().cpu(), pair.read_up()]
        if pair.magnitudes:
            tensors.append(pair.read_magnitude())
        if not all(tensor.isfinite().all() for tensor in tensors):
            raise LitCacheError(f"{folder} has weights for {name} that are not finite. Use an earlier checkpoint.")
        digest.update(f"{name} {len(pair.down)} {pair.scale:.6g}".encode())
        for tensor in tensors:
            digest.update(tensor.numpy().astype("<f4").tobytes())
    return digest.hexdigest()
