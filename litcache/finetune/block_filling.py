"""DFlash's objective: fill in blocks after random anchors in the target's replies."""

import math
from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from litcache.drafters.dflash.model import DFlash, DraftContext
from litcache.finetune.examples import Example
from litcache.finetune.objective import Objective, as_indices, summed_loss
from litcache.finetune.teacher import NO_LABEL, Teacher, label_of_each_token
from litcache.gpt import GPT

_BLOCKS_AT_ONCE = 64


class BlockFilling(Objective):
    """The drafter sees a reply up to one of its tokens, the anchor, and guesses the block of tokens that follows."""

    def __init__(self, drafter: DFlash, target: GPT, anchors: int) -> None:
        super().__init__()
        features_of = partial(drafter.features_of, target)
        self._target = Teacher(target, drafter.embedding_for(target), drafter.config.target_layer_ids, features_of)
        self._anchors = anchors
        self.drafter = drafter.to(target.weights_device)
        head = drafter.head_for(target)
        self._head = head.detach() if isinstance(head, Tensor) else head
        self._label_of_token = label_of_each_token(drafter.config.vocabulary, target.config.vocab_size)

        # A guess counts only if all before it are right, so the early slots of a block weigh most.
        # The DFlash paper gives the decay for blocks of 8, 10 and 16 tokens.
        size = drafter.config.block_size
        decay_length = np.interp(size, [8, 10, 16], [4, 5, 7])
        decay = np.exp(-np.arange(size - 1) / decay_length)
        self._slot_weights = decay / decay.sum()

    def blocks(self) -> Iterable[nn.Module]:
        return ()  # the context is projected outside the drafter's blocks, so FSDP must gather it whole

    def weight(self, example: Example) -> int:
        return min(self._anchors, len(_anchors_of(example)))

    def forward(self, examples: Sequence[Example]) -> Tensor:
        anchors = [self._draw_anchors(example) for example in examples]
        slots = self._slots(self.drafter, examples, self._target.features(examples), anchors)
        labels = np.concatenate(list(map(self._labels_after, examples, anchors)))
        weights = np.where(labels == NO_LABEL, 0, self._slot_weights)

        logits_of = partial(self.drafter.logits, head=self._head)
        flat_labels = as_indices(labels.clip(min=0), slots.device).flatten()
        flat_weights = torch.from_numpy(weights).to(slots.device, torch.float32).flatten()
        return summed_loss(logits_of, self._head.shape[0], slots.flatten(0, 1), flat_labels, flat_weights)

    @torch.no_grad()
    def tokens_per_step(self, drafter: DFlash, examples: Sequence[Example]) -> float:
        """Returns how many tokens a step greedy decoding of these replies would give, with whole blocks."""
        drafter.to(self._target.model.weights_device)
        tokens = 0
        steps = 0
        for example in examples:
            accepted = self._accepted_after_each_anchor(drafter, example)
            position = 0
            while position < len(accepted):
                position += accepted[position] + 1  # and the target's own token
                steps += 1
            tokens += len(accepted)
        return tokens / steps

    def _accepted_after_each_anchor(self, drafter: DFlash, example: Example) -> list[int]:
        """Counts the right guesses before the first wrong one, in the block after each anchor."""
        all_anchors = _anchors_of(example)
        features = self._target.features([example])
        accepted: list[int] = []
        for anchors in np.array_split(all_anchors, math.ceil(len(all_anchors) / _BLOCKS_AT_ONCE)):
            slots = self._slots(drafter, [example], features, [anchors])
            guesses = drafter.logits(slots, self._head).argmax(-1).cpu().numpy()
            right_so_far = np.logical_and.accumulate(guesses == self._labels_after(example, anchors), axis=1)
            accepted += np.count_nonzero(right_so_far, axis=1).tolist()
        return accepted

    def _draw_anchors(self, example: Example) -> np.ndarray:
        anchors = _anchors_of(example)
        drawn: np.ndarray = anchors[torch.randperm(len(anchors))[: self._anchors].numpy()]
        return drawn

    def _slots(
        self, drafter: DFlash, examples: Sequence[Example], features: list[Tensor], anchors: list[np.ndarray]
    ) -> Tensor:
        """The drafter's output for each slot of each block: [anchors of all examples, block size - 1, width]."""
        device = features[0].device
        lengths = [len(rows) for rows in features]
        positions = [torch.arange(length, device=device) for length in lengths]
        context = drafter.context(torch.cat(features).float())
        stored = drafter.keys_and_values(context, torch.cat(positions)).split(lengths, dim=3)
        contexts = []
        for index, example in enumerate(examples):
            anchor_positions = as_indices(anchors[index], device)
            anchor_tokens = as_indices(example.ids[anchors[index]], device)
            contexts.append(DraftContext(stored[index], positions[index], anchor_positions, anchor_tokens))
        slots: Tensor = drafter(contexts, lambda ids: self._target.embedding(ids).detach().float())
        return slots

    def _labels_after(self, example: Example, anchors: np.ndarray) -> np.ndarray:
        """Returns [anchors, block size - 1], with no label past the end or for a token outside the vocabulary."""
        slots = len(self._slot_weights)
        padded = np.concatenate([self._label_of_token[example.ids], np.full(slots, NO_LABEL)])
        labels: np.ndarray = padded[anchors[:, None] + 1 + np.arange(slots)]
        return labels


def _anchors_of(example: Example) -> np.ndarray:
    """Every token of a reply but the last can be an anchor."""
    return np.flatnonzero(example.trained)[:-1]
