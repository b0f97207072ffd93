"""Whole tensors that a LoRA brings in place of the base's: saved modules, trained biases, resized embeddings.

They are written into the model's own parameters, so running with them needs no further module.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from litcache.checkpoint.filling import WeightSpec, fill, read_rows
from litcache.checkpoint.load import OpenedModel
from litcache.checkpoint.table import TableEntry
from litcache.checkpoint.weights import EMBEDDING, HEAD
from litcache.errors import LitCacheError
from litcache.gpt import GPT


@dataclass
class Replaced:
    """Which of the checkpoint's tensors an adapter has replaced.

    Attributes:
        entries: Their entries in the weight table, by the checkpoint's names.
        saved_modules: The modules that PEFT trains as whole copies, its `modules_to_save`.
        bias: PEFT's setting of that name. Unless it is "none", the replaced biases are trained too.
    """

    entries: Mapping[str, TableEntry] = field(default_factory=dict)
    saved_modules: Collection[str] = ()
    bias: str = "none"

    def targets(self) -> set[str]:
        """The names of our parameters that hold the replaced tensors."""
        return {run.target for entry in self.entries.values() for run in entry.runs}

    def is_in_saved_module(self, name: str) -> bool:
        return any(name.startswith(f"{module}.") for module in self.saved_modules)

    def trained_parameters(self, model: GPT) -> list[nn.Parameter]:
        """The parameters that PEFT would train further. It refuses one of which PEFT would train only some rows."""
        trained_rows: dict[str, int] = {}
        their_names = {}
        for name, entry in self.entries.items():
            if self.is_in_saved_module(name) or (self.bias != "none" and name.endswith(".bias")):
                for run in entry.runs:
                    trained_rows[run.target] = trained_rows.get(run.target, 0) + run.size
                    their_names[run.target] = name
        parameters = {}
        for target, rows in trained_rows.items():
            parameter = model.get_parameter(target)
            if rows < len(parameter):
                raise LitCacheError(
                    f"This adapter trains {their_names[target]} whole, which here is only a part of {target}, so it "
                    "cannot be trained further. Merge it with `litcache export`, and train the result."
                )
            parameters[id(parameter)] = parameter  # a tied one comes up twice
        return list(parameters.values())

    def tensors(self, model: GPT) -> dict[str, Tensor]:
        """The present values of the replaced tensors, as the checkpoint would have them."""
        weights = {target: model.get_parameter(target) for target in self.targets()}
        return {name: entry.gather(weights) for name, entry in self.entries.items()}


def is_tied(model: GPT) -> bool:
    return model.lm_head.weight is model.transformer.wte.weight


def stored_name(model: GPT, target: str) -> str:
    """The name under which a parameter's values are stored: a tied head has the embedding's."""
    return EMBEDDING if target == HEAD and is_tied(model) else target


def is_unchanged(opened: OpenedModel, entry: TableEntry, tensor: Tensor) -> bool:
    """Whether a tensor is only a copy of the base's, perhaps rounded. PEFT stores a copy of an adapted head."""
    model = opened.model
    name = stored_name(model, entry.runs[0].target)
    parameter = model.get_parameter(name)
    if name not in (EMBEDDING, HEAD) or parameter.shape != tensor.shape:
        return False
    ours = read_rows(model, opened.stored, name, 0, len(parameter)).cpu()
    return torch.allclose(ours.float(), tensor.float(), rtol=2**-7, atol=1e-7)


@torch.no_grad()
def replace_weights(
    opened: OpenedModel, replaced: Replaced, tensors: Mapping[str, Tensor], vocab_size: int, tied: bool
) -> None:
    """Writes the tensors into the model, at the types of the base's weights.

    Args:
        opened: The base model.
        replaced: Where each tensor goes.
        tensors: By the checkpoint's names. If the vocabulary changes, the embedding and the head are among them.
        vocab_size: The vocabulary afterwards.
        tied: Whether the embedding and the head are one parameter afterwards.
    """
    model = opened.model
    targets = replaced.targets()
    if is_tied(model) and not tied:
        targets.add(HEAD)
    values = {}
    for target in targets:
        old = model.get_parameter(target)
        if target in (EMBEDDING, HEAD) and vocab_size != len(old):
            values[target] = torch.empty(vocab_size, old.size(1), dtype=old.dtype, device="cpu")
        else:
            rows = read_rows(model, opened.stored, stored_name(model, target), 0, len(old))
            values[target] = rows.clone(memory_format=torch.contiguous_format).view(old.shape)
    for name, entry in replaced.entries.items():
        entry.scatter(tensors[name], values)

    for target, value in values.items():
        owner, _, leaf = target.rpartition(".")
        model.get_submodule(owner).register_parameter(leaf, nn.Parameter(value))
    if tied:
        model.lm_head.weight = model.transformer.wte.weight
    model.transformer.wte.num_embeddings = model.lm_head.out_features = vocab_size
    model.config = replace(model.config, vocab_size=vocab_size, tie_embeddings=tied)
    fill(model, None, {stored_name(model, target): WeightSpec() for target in targets})  # moves them into huge pages
