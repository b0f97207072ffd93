"""`GPT`: the network, with its caches."""

import weakref
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal, NoReturn

import torch
from torch import Tensor

from litcache.caches.base import KVCache
from litcache.caches.history import SequenceKey
from litcache.caches.select import CacheChoice, DTypeChoice
from litcache.compression.probes import Wording
from litcache.errors import CacheError, LitCacheError, check_choice, check_integer, token_list
from litcache.model.config import Config
from litcache.model.mixers import Mixer
from litcache.model.network import Network
from litcache.runtime.executor import Executor
from litcache.runtime.memory import Memory, user_key
from litcache.runtime.plan import Append, Plan
from litcache.runtime.setup import CacheOptions, CacheSetup
from litcache.threads import ModelLock


class StepOutput(dict[int, Tensor]):
    """Logits by sequence. `hidden` has, by sequence, the outputs of the blocks asked for: [tokens, blocks, width]."""

    def __init__(self) -> None:
        super().__init__()
        self.hidden: dict[int, Tensor] = {}


class GPT(Network):
    """A decoder whose blocks mix tokens by softmax attention or by a recurrence, as `Config.layer_types` says.

    Attributes:
        backend: "auto" lets `step` use our kernels, on a CPU or a GPU; "torch" keeps it on the reference operators.
        threads: For `step` on a CPU. None takes PyTorch's number.
    """

    def __init__(self, config: Config, **mha_kwargs: Any) -> None:
        if not isinstance(config, Config):
            raise LitCacheError(
                f"GPT takes litcache's own Config, not {str(config)[:60]!r}. For a name, use GPT.from_name or LLM.load."
            )
        super().__init__(config, **mha_kwargs)
        self.lock = ModelLock()  # the only one: the caches, and an `LLM` around the model, use it too
        self.executor: Executor | None = None  # while it has caches
        self.wording = Wording()  # for compressors' probes; an `LLM` gives it its tokenizer's
        self._handle: weakref.ref[Memory] | None = None  # weak, since a `Memory` keeps its model alive
        self._assigned: dict[Mixer, tuple[KVCache | None, KVCache]] = {}  # each mixer's strategy before, and now

    @classmethod
    def from_name(cls, name: str, **overrides: Any) -> "GPT":
        """A model from config_hub/models, with random weights."""
        return cls(Config.from_name(name, **overrides))

    def forward(
        self, idx: Tensor, input_pos: None = None, input_pos_maxp1: None = None, lm_head_chunk_size: Literal[0] = 0
    ) -> Tensor:
        """The logits, [batch, tokens, vocabulary], of [batch, tokens] ids. It uses no cache, and is differentiable.

        The other arguments are LitGPT's, and only say what to use instead.
        """
        if input_pos is not None or input_pos_maxp1 is not None:
            raise CacheError(
                "model(idx, input_pos) is LitGPT's. Call set_kv_caches(batch_size, max_seq_length), and then "
                "step({sequence: tokens}): each sequence knows its own position."
            )
        if lm_head_chunk_size:
            raise LitCacheError("lm_head_chunk_size is LitGPT's. Leave it out, and split the logits if you need to.")
        return super().forward(idx)

    def set_kv_caches(
        self,
        batch_size: int = 1,
        max_seq_length: int | None = None,
        *,
        kv_cache: CacheChoice = None,
        kv_budget: int | None = None,
        kv_dtype: DTypeChoice = None,
        checkpoint_bytes: int | None = None,
        fixed: bool = False,
    ) -> Memory:
        """Gives every block a cache, and returns their new, empty `Memory`.

        It first frees any earlier caches, so those are gone even if it then refuses the options.

        Args:
            batch_size: How many sequences there are.
            max_seq_length: The most tokens in one. Defaults to the model's `max_seq_length`.
            kv_cache: "dense", "recurrent", "hybrid", "window", "h2o", "snapkv", an import path, a `KVCache`, or a
                function from block index to one. By default a block keeps its own strategy, or gets the exact one.
            kv_budget: The tokens that a bounded cache keeps.
            kv_dtype: Of stored keys and values: a float type, "int8", "int4", or a pair. Defaults to the width of
                the weights.
            checkpoint_bytes: The budget that all checkpoints share.
            fixed: Allocate everything now, rather than as sequences grow.
        """
        with self.lock:
            self.clear_kv_caches()
            if self.training:
                raise CacheError("set_kv_caches needs a model in eval mode. Call model.eval() first.")
            options = CacheOptions(
                batch_size=batch_size,
                max_seq_length=max_seq_length,
                kv_cache=kv_cache,
                kv_budget=kv_budget,
                kv_dtype=kv_dtype,
                checkpoint_bytes=checkpoint_bytes,
                fixed=fixed,
            )
            self.open_caches(options)
            return self.memory_handle()

    def clear_kv_caches(self) -> None:
        """Frees all caches. Always safe."""
        with self.lock:
            if self.executor is not None:
                self.executor.close()
            for mixer, (own, assigned) in self._assigned.items():
                if mixer.kv_cache is assigned:
                    mixer.kv_cache = own
            self.executor = None
            self._handle = None
            self._assigned = {}

    def set_kv_cache(self, *args: Any, **kwargs: Any) -> NoReturn:
        """LitGPT's method, which only says what to use. Its caches go with `forward`, and ours with `step`."""
        raise CacheError(
            "set_kv_cache is LitGPT's. Call set_kv_caches(batch_size, max_seq_length), "
            "and then step({sequence: tokens}) in place of model(idx, input_pos)."
        )

    def clear_kv_cache(self) -> NoReturn:
        """LitGPT's method, which only says what to use."""
        raise CacheError("clear_kv_cache is LitGPT's. Call clear_kv_caches().")

    def step(
        self,
        tokens: Mapping[int, Sequence[int] | Tensor],
        *,
        tentative: bool | Collection[int] = False,
        logits: Literal["all", "last", "none"] = "all",
        hidden_layers: Sequence[int] = (),
    ) -> StepOutput:
        """Appends tokens to sequences, and returns a dict from sequence to its [tokens, vocabulary] logits.

        Args:
            tokens: The new token ids of each sequence.
            tentative: The sequences (or all, or none) whose new tokens `Memory.truncate` must be able to take back.
            logits: For "all" new tokens, for the "last" of each sequence, or for "none".
            hidden_layers: The blocks whose outputs go into the result's `hidden`.
        """
        with self.lock:
            executor = self._require_executor()
            plan = self._plan(tokens, tentative, logits, hidden_layers)
            with executor.access():
                outputs = executor.run(plan)
        result = StepOutput()
        no_logits = torch.empty(0, self.config.vocab_size, device=executor.pool.layout.device)
        for seq, output in zip(tokens, outputs.values(), strict=True):
            result[seq] = no_logits if output.logits is None else output.logits
            if output.hidden is not None:
                result.hidden[seq] = output.hidden
        return result

    def open_caches(self, options: CacheOptions) -> Executor:
        """The executor of the model's caches. If it has none, they are set with these options."""
        with self.lock:
            if self.executor is None:
                setup = CacheSetup(self, options)
                self.executor = Executor(self, setup, self.lock, self.wording)
                for mixer, strategy in setup.by_mixer.items():
                    self._assigned[mixer] = (mixer.kv_cache, strategy)
                    mixer.kv_cache = strategy
            return self.executor

    def memory_handle(self) -> Memory:
        """The `Memory` of the model's caches: the same object for as long as anyone holds it."""
        with self.lock:
            memory = None if self._handle is None else self._handle()
            if memory is None:
                memory = Memory(self._require_executor())
                self._handle = weakref.ref(memory)
            return memory

    def _require_executor(self) -> Executor:
        if self.executor is None:
            raise CacheError("The model has no caches. Call set_kv_caches first.")
        return self.executor

    def _plan(
        self,
        tokens: Mapping[int, Sequence[int] | Tensor],
        tentative: bool | Collection[int],
        logits: str,
        hidden_layers: Sequence[int],
    ) -> Plan:
        """Checks the arguments of `step`, and makes a plan of them."""
        if not isinstance(tokens, Mapping):
            raise CacheError("step takes a dict from sequence to token ids, such as {0: [5, 6, 7]}.")
        check_choice("logits", logits, ("all", "last", "none"), CacheError)
        if not isinstance(hidden_layers, Sequence):
            raise CacheError(f"hidden_layers must be a list of block indices, not {hidden_layers!r}.")
        for layer in hidden_layers:
            check_integer("Each of hidden_layers", layer, 0, len(self.transformer.h) - 1, CacheError)
        if isinstance(tentative, bool):
            tentative = tokens.keys() if tentative else ()
        if not isinstance(tentative, Collection) or not all(seq in tokens for seq in tentative):
            raise CacheError(f"tentative must be a bool, or a set of this step's sequences, not {tentative!r}.")

        batch_size = self._require_executor().pool.batch_size
        appends: dict[SequenceKey, Append] = {}
        for seq, given in tokens.items():
            ids = token_list(given, self.config.vocab_size, f"Sequence {seq}")
            logit_count = {"all": len(ids), "last": 1, "none": 0}[logits]
            appends[user_key(seq, batch_size)] = Append(ids, logit_count, tentative=seq in tentative)
        return Plan(appends=appends, hidden_layers=tuple(hidden_layers))

    def __getstate__(self) -> dict[str, Any]:
        """A copy of the model has no sequences and no tokenizer, and gets a lock of its own."""
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        return state | {"executor": None, "_handle": None, "lock": None, "wording": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"lock": ModelLock(), "wording": Wording()})  # type: ignore[no-untyped-call]
