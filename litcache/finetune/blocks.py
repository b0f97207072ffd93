"""DFlash's objective: fill in blocks after random anchors in the target's replies."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from litcache.caches.history import SequenceKey
from litcache.drafters.dflash.model import DFlash, DraftContext
from litcache.finetune.examples import Example
from litcache.finetune.objective import Objective, summed_loss
from litcache.gpt import GPT
from litcache.runtime.plan import Append, Plan
from litcache.runtime.setup import CacheOptions

_KEPT_FEATURE_BYTES = 2**31
_BLOCKS_AT_ONCE = 64


class _Target:
    """Not a module, so that Fabric leaves it alone. It is frozen, so its features are kept as far as they fit."""

    def __init__(self, model: GPT, drafter: DFlash) -> None:
        self.model, self.embedding = model, drafter.embedding_for(model)
        self._drafter, self._room = drafter, _KEPT_FEATURE_BYTES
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
        plan = Plan(appends=appends, hidden_layers=tuple(self._drafter.config.target_layer_ids))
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
                features.append(self._drafter.features_of(self.model, output.hidden).bfloat16())
        return features


class BlockFilling(Objective):
    def __init__(self, drafter: DFlash, target: GPT, anchors: int) -> None:
        super().__init__()
        self._target, self._anchors = _Target(target, drafter), anchors
        self.drafter = drafter.to(target.weights_device)
        head = drafter.head_for(target)
        self._head = head.detach() if isinstance(head, Tensor) else head
        vocabulary = drafter.config.vocabulary or range(target.config.vocab_size)
        self._classes, self._labels = len(vocabulary), np.full(target.config.vocab_size, -1)
        self._labels[list(vocabulary)] = np.arange(len(vocabulary))
        size = drafter.config.block_size
        decay = np.exp(-np.arange(size - 1) / np.interp(size, [8, 10, 16], [4, 5, 7]))  # early slots matter most
        self._slot_weights = decay / decay.sum()

    def blocks(self) -> Iterable[nn.Module]:
        return ()  # the context is projected outside them

    def weight(self, example: Example) -> int:
        return min(self._anchors, int(example.trained.sum()) - 1)

    def forward(self, examples: Sequence[Example]) -> Tensor:
        anchors = [_anchors_of(x) for x in examples]
        anchors = [some[torch.randperm(len(some))[: self._anchors].numpy()] for some in anchors]
        slots = self._slots(self.drafter, examples, self._target.features(examples), anchors)
        labels = np.concatenate([self._labels_after(x, some) for x, some in zip(examples, anchors, strict=True)])
        weights = torch.from_numpy((labels >= 0) * self._slot_weights).to(slots.device, torch.float32)
        targets = torch.from_numpy(labels.clip(0)).to(slots.device)

        def head(rows: Tensor) -> Tensor:
            return self.drafter.logits(rows, self._head)

        return summed_loss(head, self._classes, slots.flatten(0, 1), targets.flatten(), weights.flatten())

    @torch.no_grad()
    def tokens_per_step(self, drafter: DFlash, examples: Sequence[Example]) -> float:
        """What greedy decoding of these replies would give, with whole blocks."""
        drafter.to(self._target.model.weights_device)
        tokens = steps = 0
        for example in examples:
            anchors, features, runs = _anchors_of(example), self._target.features([example]), []
            for some in np.array_split(anchors, -(-len(anchors) // _BLOCKS_AT_ONCE)):
                guesses = drafter.logits(self._slots(drafter, [example], features, [some]), self._head).argmax(-1)
                runs += (guesses.cpu().numpy() == self._labels_after(example, some)).cumprod(1).sum(1).tolist()
            done = 0
            while done < len(runs):
                done, steps = done + runs[done] + 1, steps + 1
            tokens += len(runs)
        return tokens / steps

    def _slots(
        self, drafter: DFlash, examples: Sequence[Example], features: list[Tensor], anchors: list[np.ndarray]
    ) -> Tensor:
        device, lengths = features[0].device, list(map(len, features))
        positions = torch.cat([torch.arange(length, device=device) for length in lengths])
        stored = drafter.keys_and_values(drafter.context(torch.cat(features).float()), positions)
        contexts = [
            DraftContext(own, places, *(torch.from_numpy(x).to(device, torch.int64) for x in (some, example.ids[some])))
            for own, places, some, example in zip(
                stored.split(lengths, dim=3), positions.split(lengths), anchors, examples, strict=True
            )
        ]
        slots: Tensor = drafter(contexts, lambda ids: self._target.embedding(ids).detach().float())
        return slots

    def _labels_after(self, example: Example, anchors: np.ndarray) -> np.ndarray:
        """[anchors, block size - 1], with -1 past the end and for tokens outside the vocabulary."""
        padded = np.concatenate([self._labels[example.ids], np.full(len(self._slot_weights), -1)])
        labels: np.ndarray = padded[anchors[:, None] + 1 + np.arange(len(self._slot_weights))]
        return labels


def _anchors_of(example: Example) -> np.ndarray:
    return example.trained.nonzero()[0][:-1]
