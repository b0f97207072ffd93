"""The public handle on a model's sequences."""

import os
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from litcache.caches import saved
from litcache.caches.pool import MAX_TENTATIVE, Append, Pool
from litcache.caches.shift import shifted, why_no_shift
from litcache.errors import CacheError, check_choice, check_integer, is_integer
from litcache.files import as_path


class StepOutput(dict[int, Tensor]):
    """Logits by sequence. `hidden` has, by sequence, the outputs of the blocks asked for: [tokens, blocks, width]."""

    def __init__(self) -> None:
        super().__init__()
        self.hidden: dict[int, Tensor] = {}


def token_list(tokens: Any, vocab_size: int, owner: str) -> list[int]:
    values = tokens.tolist() if hasattr(tokens, "tolist") else tokens
    if not isinstance(values, list | tuple | range) or not values:
        raise CacheError(f"{owner} needs a list of at least one token id, not {str(values)[:60]}.")
    for value in values:
        if not is_integer(value) or not 0 <= value < vocab_size:
            raise CacheError(
                f"{owner} has the token id {str(value)[:60]}; ids are whole numbers, 0 to {vocab_size - 1}."
            )
    return list(map(int, values))


class Memory:
    """The sequences 0 to batch_size - 1 of one model, from `GPT.set_kv_caches`.

    Each operation acts on attention, recurrent and convolution state together, or raises `CacheError` and changes
    nothing. It may be called from any thread.
    """

    def __init__(self, pool: Pool) -> None:
        self._pool = pool

    @property
    def batch_size(self) -> int:
        return self._pool.batch_size

    @property
    def max_seq_length(self) -> int:
        return self._pool.layout.max_length

    @property
    def max_tentative(self) -> int:
        return MAX_TENTATIVE

    @property
    def nbytes(self) -> int:
        """Bytes allocated for all sequences, `LLM`'s too, with their checkpoints and tentative tokens."""
        with self._pool.access():
            return self._pool.nbytes()

    @property
    def can_shift(self) -> bool:
        with self._pool.access():
            return why_no_shift(self._pool) is None

    def length(self, seq: int) -> int:
        """The tokens that the sequence has seen, tentative ones included."""
        with self._pool.access():
            return len(self._pool.tokens(self._key(seq)))

    def reachable(self, seq: int, n: int) -> int:
        """The largest length up to n that `truncate` can reach exactly."""
        check_integer("n", n, minimum=0, error=CacheError)
        with self._pool.access():
            return self._pool.reachable(self._key(seq), n)

    def truncate(self, seq: int, n: int) -> None:
        """Leaves the sequence as if only its first n tokens had been fed."""
        with self._pool.access():
            check_integer(f"The new length of sequence {seq}", n, 0, self.length(seq), CacheError)
            if (nearest := self.reachable(seq, n)) != n:
                raise CacheError(
                    f"Sequence {seq} cannot go back to {n} tokens, since later ones have overwritten its state. "
                    f"Truncate to {nearest} and feed the rest again, or call checkpoint or step tentatively beforehand."
                )
            self._pool.truncate(self._key(seq), n)

    def checkpoint(self, seq: int) -> None:
        """Makes the present length reachable later. When the budget is full, older checkpoints make way."""
        with self._pool.access():
            if not self._pool.checkpoint(self._key(seq)):
                raise CacheError(
                    f"A checkpoint of sequence {seq} does not fit in checkpoint_bytes ({self._pool.checkpoint_bytes}). "
                    "Set the caches with a larger budget."
                )

    def fork(self, src: int, dst: int) -> None:
        """Replaces dst with a copy of src."""
        with self._pool.access():
            if self._key(src) == self._key(dst):
                return self.truncate(src, self.length(src))
            self._pool.fork(self._key(src), self._key(dst), self.length(src))

    def free(self, seq: int) -> None:
        with self._pool.access():
            self._pool.free(self._key(seq))

    def keep(self, seq: int) -> None:
        """Drops every other sequence."""
        self._free_all_but(self._key(seq))

    def reset(self) -> None:
        """Drops every sequence, and the prefixes that `LLM` keeps."""
        self._free_all_but(None)

    def shift(self, seq: int, start: int, stop: int) -> None:
        """Drops tokens [start, stop) and closes the gap. Approximate: later tokens were computed with them in view."""
        with self._pool.access():
            check_integer("stop", stop, 0, self.length(seq), CacheError)
            check_integer("start", start, 0, stop, CacheError)
            if reason := why_no_shift(self._pool):
                raise CacheError(f"This cache cannot shift, because {reason}. Truncate it and feed the rest again.")
            if stop == self.length(seq):
                self._pool.truncate(self._key(seq), start)
            elif start < stop:
                self._pool.put(self._key(seq), shifted(self._pool, self._pool.sequences[seq], start, stop))

    def save(self, seq: int, path: str | os.PathLike[str]) -> None:
        """Writes the sequence, with its token ids and checkpoints, to one safetensors file."""
        with self._pool.access():
            saved.save(self._pool, self._key(seq), as_path(path))

    def load(self, seq: int, path: str | os.PathLike[str]) -> None:
        """Replaces the sequence with one that the same model saved."""
        with self._pool.access():
            saved.load(self._pool, self._key(seq), as_path(path))

    def _step(
        self,
        tokens: Mapping[int, Sequence[int] | Tensor],
        tentative: bool | Collection[int],
        logits: Literal["all", "last", "none"],
        hidden_layers: Sequence[int],
    ) -> StepOutput:
        if not isinstance(tokens, Mapping):
            raise CacheError("step takes a dict from sequence to token ids, such as {0: [5, 6, 7]}.")
        check_choice("logits", logits, ("all", "last", "none"), CacheError)
        if not isinstance(hidden_layers, Sequence):
            raise CacheError(f"hidden_layers must be a list of block indices, not {hidden_layers!r}.")
        for layer in hidden_layers:
            check_integer("Each of hidden_layers", layer, 0, len(self._pool.layout.layers) - 1, CacheError)
        if isinstance(tentative, bool):
            tentative = tokens.keys() if tentative else ()
        if not isinstance(tentative, Collection) or not all(seq in tokens for seq in tentative):
            raise CacheError(f"tentative must be a bool, or a set of this step's sequences, not {tentative!r}.")
        vocab_size = self._pool.model.vocab_size
        appends: dict[Hashable, Append] = {}
        for seq, given in tokens.items():
            ids = token_list(given, vocab_size, f"Sequence {seq}")
            appends[self._key(seq)] = Append(ids, {"all": len(ids), "last": 1, "none": 0}[logits], seq in tentative)
        with self._pool.access():
            self._pool.step(appends, tuple(hidden_layers))
        output = StepOutput()
        for seq, append in zip(tokens, appends.values(), strict=True):
            device = self._pool.layout.device
            output[seq] = torch.empty(0, vocab_size, device=device) if append.logits is None else append.logits
            if append.hidden is not None:
                output.hidden[seq] = append.hidden
        return output

    def _key(self, seq: int) -> int:
        if not is_integer(seq) or not 0 <= seq < self.batch_size:
            raise CacheError(
                f"There is no sequence {seq!r}: "
                f"batch_size is {self.batch_size}, which gives 0 to {self.batch_size - 1}. "
                "Set the caches with a larger batch_size."
            )
        return int(seq)

    def _free_all_but(self, kept: int | None) -> None:
        with self._pool.access():
            for key in [key for key in self._pool.sequences if key != kept]:
                self._pool.free(key)
