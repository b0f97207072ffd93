"""An MTP head's objective: from the target's state and the next token, guess the token after that."""

from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from litcache import ops
from litcache.drafters.mtp.head import MtpHead
from litcache.drafters.vocabulary import rows_of
from litcache.finetune.examples import Example
from litcache.finetune.objective import Objective, as_indices, summed_loss
from litcache.finetune.teacher import NO_LABEL, Teacher, label_of_each_token
from litcache.gpt import GPT
from litcache.model.step import Step
from litcache.runtime.plan import Append
from litcache.runtime.setup import CacheOptions

# The weight in the loss of each of a draft's first tokens. A guess counts only if all before it are right.
_DEPTH_WEIGHTS = (0.5, 0.3, 0.2)
_SEQUENCE = "example"  # the key of the one sequence that validation drafts in


class MultiTokenPrediction(Objective):
    """Row p reads the target's state at position p and the token at p + 1, and is trained on the token at p + 2.

    That is depth 1. At depths 2 and 3, each reply row takes the MTP head's own state from the row before, in place of
    the target's. In decoding only the drafted rows do. Ignoring that difference saves an attention mask for each depth.
    """

    def __init__(self, head: MtpHead, target: GPT, draft_length: int) -> None:
        super().__init__()
        norm = target.transformer.ln_f
        last_block = [target.config.n_layer - 1]
        self._target = Teacher(target, target.transformer.wte, last_block, lambda outputs: norm(outputs[:, 0]))
        self._draft_length = draft_length
        self.head = head.to(target.weights_device)

        matrix = target.lm_head.matrix
        if head.vocabulary is not None:
            matrix = rows_of(matrix, head.vocabulary, target.weights_device)
        self._lm_head_weight = matrix.detach() if isinstance(matrix, Tensor) else matrix
        self._label_of_token = label_of_each_token(head.vocabulary, target.config.vocab_size)

    def blocks(self) -> Iterable[nn.Module]:
        return ()  # the head has only one block

    def weight(self, example: Example) -> int:
        return int(example.trained[1:-1].sum())

    def forward(self, examples: Sequence[Example]) -> Tensor:
        hidden = torch.cat([states[:-1] for states in self._target.features(examples)]).float()[None]
        device = hidden.device
        tokens = as_indices(np.concatenate([example.ids[1:-1] for example in examples]), device)
        lengths = [len(example.ids) - 2 for example in examples]
        step = Step.packed(tokens, lengths, self.head.long_rope_after, self.activation_checkpointing)
        embedding = self._target.embedding(step.tokens).detach().float()

        is_scored = np.concatenate([example.trained[1:-1] for example in examples])
        takes_own_state = np.concatenate([example.trained[:-2] for example in examples])  # never an example's first row
        own_state_mask = torch.from_numpy(takes_own_state).to(device)[:, None]
        rows = as_indices(np.flatnonzero(is_scored), device)
        labels = self._label_of_token[np.concatenate([example.ids[2:] for example in examples])[is_scored]]
        has_label = torch.from_numpy(labels != NO_LABEL).to(device, torch.float32)
        indices = as_indices(labels.clip(min=0), device)
        logits_of = partial(ops.REFERENCE.linear, weight=self._lm_head_weight)

        total = torch.zeros((), device=device)
        for depth_weight in _DEPTH_WEIGHTS[: self._draft_length]:
            states = self.head.states(step, embedding, hidden)
            loss = summed_loss(logits_of, self._lm_head_weight.shape[0], states[0, rows], indices, has_label)
            total = total + depth_weight * loss
            hidden = torch.where(own_state_mask, states.roll(1, dims=1), hidden)
        return total

    def tokens_per_step(self, head: MtpHead, examples: Sequence[Example]) -> float:
        """Returns how many tokens a step greedy decoding of these replies would give. It attaches the head."""
        head.attach(self._target.model)
        steps = sum(self._steps(head, example) for example in examples)
        return sum(map(self.weight, examples)) / steps

    def _steps(self, head: MtpHead, example: Example) -> int:
        """Drafts through the reply in the head's caches, as the decode loop would, and counts the steps."""
        (states,) = self._target.features([example])
        ids = example.ids.tolist()
        last = int(example.trained.argmax())  # the position of the latest token that the target has written
        rows = 0  # how many rows of the head's sequence were made from the target's states
        steps = 0
        executor = head.open_caches(CacheOptions())
        with executor.access(check=None):
            while last + 1 < len(ids):
                executor.truncate(_SEQUENCE, rows)
                tokens = ids[rows + 1 : last + 1]
                hidden = states[rows:last]
                rows = last
                for wanted in ids[last + 1 : last + 1 + self._draft_length]:
                    logits, outputs = head.feed({_SEQUENCE: Append(tokens, logit_count=1)}, hidden)[_SEQUENCE]
                    assert logits is not None and outputs is not None
                    if head.token_at(int(logits.argmax())) != wanted:
                        break
                    tokens = [wanted]
                    hidden = head.transformer.ln_f(outputs[-1])
                    last += 1
                last += 1  # the target's own token
                steps += 1
        return steps
