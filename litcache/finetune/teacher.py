"""What a drafter learns from its target: the hidden states that it reads, and the labels that it guesses."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from litcache.caches.history import SequenceKey
from litcache.finetune.examples import Example
from litcache.gpt import GPT
from litcache.runtime.plan import Append, Plan
from litcache.runtime.setup import CacheOptions

NO_LABEL = -1

_KEPT_FEATURE_BYTES = 2**31


def label_of_each_token(vocabulary: Sequence[int] | None, model_vocab_size: int) -> np.ndarray:
    """The index of each of the model's tokens in a draft vocabulary, or `NO_LABEL` for one that is not in it."""
    if vocabulary is None:
        return np.arange(model_vocab_size)
    labels = np.full(model_vocab_size, NO_LABEL)
    labels[list(vocabulary)] = np.arange(len(vocabulary))
    return labels


class Teacher:
    """This is the model that the drafter learns from. It is not a module, so that Fabric leaves it alone.

    Its weights never change, so the features of each example are kept, as far as they fit.

    Args:
        embedding: The embedding that the drafter uses.
        layers: The blocks whose outputs the drafter reads.
        features_of: Makes the features from those outputs, which are [tokens, layers, width].
    """

    def __init__(
        self, model: GPT, embedding: nn.Module, layers: Sequence[int], features_of: Callable[[Tensor], Tensor]
    ) -> None:
        self.model = model
        self.embedding = embedding
        self._layers = tuple(layers)
        self._features_of = features_of
        self._room = _KEPT_FEATURE_BYTES
        self._kept: dict[bytes, Tensor] = {}

    def features(self, examples: Sequence[Example]) -> list[Tensor]:
        """The outputs of the target's blocks that the drafter reads, for all but each example's last token."""
        keys = [example.ids.tobytes() for example in examples]
        missing = {key: example for key, example in zip(keys, examples, strict=True) if key not in self._kept}
        made = dict(zip(missing, self._compute(list(missing.values())), strict=True))
        for key, features in made.items():
            if features.nbytes <= self._room:
                self._kept[key] = features
                self._room -= features.nbytes
        return [made[key] if key in made else self._kept[key] for key in keys]

    def _compute(self, examples: Sequence[Example]) -> list[Tensor]:
        appends: dict[SequenceKey, Append] = {
            f"example {number}": Append(example.ids[:-1].tolist()) for number, example in enumerate(examples)
        }
        plan = Plan(appends=appends, hidden_layers=self._layers)
        executor = self.model.open_caches(CacheOptions())
        features = []
        with torch.autocast(self.model.weights_device.type, enabled=False), executor.access():
            try:
                outputs = executor.run(plan)
            finally:
                for key in appends:
                    executor.pool.free(key)
            for output in outputs.values():
                assert output.hidden is not None
                features.append(self._features_of(output.hidden).bfloat16())
        return features
