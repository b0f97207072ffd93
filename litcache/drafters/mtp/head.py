"""The MTP head: a network of one block, which reads a hidden state of the target with each token."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from litcache import ops
from litcache.caches.history import SequenceKey
from litcache.drafters.vocabulary import rows_of
from litcache.gpt import GPT
from litcache.model.config import Config
from litcache.model.layers import Embedding, Linear, Norm
from litcache.model.network import Network
from litcache.model.recordable import recordable
from litcache.model.step import Output, Step
from litcache.runtime.micro_batches import Appends, join_outputs, split_into_micro_batches
from litcache.runtime.plan import MICRO_BATCH_TOKENS, Plan

_SPARE_POSITIONS = 8192  # beyond the target's context, so that the drafter need not count to the last row


def mtp_config(target: Config, has_experts: bool) -> Config:
    """The MTP head's block is like one of the target's attention blocks."""
    return replace(
        target,
        n_layer=1,
        layer_types=["attention"],
        dense_mlp_layers=[] if has_experts else [0],
    )


def _concatenate(left: Tensor, right: Tensor) -> Tensor:
    """Joins the last dimensions. `torch.cat` cannot be recorded, and `join_rotary` with no interleaving is the same."""
    return ops.current().join_rotary(left, right, interleaved=False)


@recordable
class Fusion(nn.Module):
    """Makes the block's input from a token's embedding and the hidden state that predicted the token."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.embedding_norm = Norm.of(config, config.n_embd)
        self.hidden_norm = Norm.of(config, config.n_embd)
        self.fc = Linear(2 * config.n_embd, config.n_embd, bias=False)

    def forward(self, embedding: Tensor, hidden: Tensor) -> Tensor:
        joined = _concatenate(self.embedding_norm(embedding), self.hidden_norm(hidden))
        output: Tensor = self.fc(joined)
        return output


class MtpHead(GPT):
    """From the target's state after its final norm and the next token, it predicts the token after that.

    It has an executor and a pool like any model. Its embedding and `lm_head` are the target's, from `attach` on.

    Attributes:
        vocabulary: The token of each of its logits, or None if it has logits for all.
    """

    def __init__(self, config: Config, vocabulary: Sequence[int] | None = None) -> None:
        # `attach` borrows the target's embedding and lm_head, so a vocabulary of 1 avoids allocating real ones.
        super().__init__(replace(config, vocab_size=1))
        self.config = config
        self.vocabulary = vocabulary
        with torch.device("cpu"):  # stand-ins, which are never read from a file or trained
            self.transformer.wte = Embedding(1, config.n_embd).requires_grad_(False)
            self.lm_head = Linear(config.n_embd, 1, bias=False).requires_grad_(False)
        self.transformer.add_module("fusion", Fusion(config))
        # The hidden state that goes with each token of a pass. `attach` allocates it, `feed` writes it and `embed`
        # reads it. It is written in place, since recordings keep its address.
        self._input_states = torch.empty(0)

    def attach(self, target: Network) -> None:
        """Follows the target as it is now: its modules, its device and its backend. The caches are freed."""
        self.clear_kv_caches()
        device = target.weights_device
        self.transformer.wte = target.transformer.wte
        self.lm_head = target.lm_head
        if self.vocabulary is not None:
            with torch.device("meta"):
                self.lm_head = Linear(self.config.n_embd, len(self.vocabulary), bias=False)
            self.lm_head.weight = nn.Parameter(rows_of(target.lm_head.matrix, self.vocabulary, device))
        positions = target.config.block_size + _SPARE_POSITIONS
        self.config = replace(
            self.config, vocab_size=len(self.vocabulary or range(target.config.vocab_size)), block_size=positions
        )
        self.max_seq_length = positions
        self.backend = target.backend
        self.threads = target.threads
        if self.weights_device != device:
            self.to(device)
        dtype = torch.float32 if device.type == "cpu" else target.weights_dtype
        self._input_states = torch.zeros(1, MICRO_BATCH_TOKENS, self.config.n_embd, dtype=dtype, device=device)

    def copy_rows(self, target: Network, places: Sequence[int]) -> None:
        """Follows a change to these places of the vocabulary. It writes in place, since recordings read the rows."""
        tokens = [self.token_at(place) for place in places]
        self.lm_head.weight.data[list(places)] = rows_of(target.lm_head.matrix, tokens, target.weights_device)

    def embed(self, step: Step) -> Tensor:
        hidden = self._input_states[:, : step.tokens.size(1)]
        return step.call(self.transformer.get_submodule("fusion"), super().embed(step), hidden)

    def states(self, step: Step, embedding: Tensor, hidden: Tensor) -> Tensor:
        """For training: its states after its final norm, for whole sequences. All are [1, tokens, width]."""
        (rope,) = self.ropes
        rotation = rope.rotation(step.positions, step.long_rope) if rope else None
        x = self.transformer.get_submodule("fusion")(embedding, hidden)
        states: Tensor = self.transformer.ln_f(step.call_block(self.transformer.h[0], x, rotation, self.mha))
        return states

    def token_at(self, index: int) -> int:
        """The token that one of its logits is for."""
        return index if self.vocabulary is None else self.vocabulary[index]

    def feed(self, appends: Appends, hidden: Tensor) -> dict[SequenceKey, Output]:
        """Runs tokens into its caches. `hidden` has a row for each token, in the order of the appends."""
        assert self.executor is not None
        parts: defaultdict[SequenceKey, list[Output]] = defaultdict(list)
        for micro_batch in split_into_micro_batches(appends, longest_span=lambda key, done: math.inf):
            count = sum(len(append.tokens) for append in micro_batch.values())
            self._input_states[0, :count] = hidden[:count]
            hidden = hidden[count:]
            for key, output in self.executor.run(Plan(appends=micro_batch, hidden_layers=(0,))).items():
                parts[key].append(output)
        return {key: join_outputs(parts[key]) for key in appends}
