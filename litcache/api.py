"""`LLM`: a model with its tokenizer and its decode loop."""

import contextlib
import inspect
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import torch

from litcache.caches import saved
from litcache.caches.select import CacheChoice, DTypeChoice
from litcache.checkpoint.quantizing import BITS
from litcache.devices import choose_device, weight_dtype
from litcache.drafters.base import MAX_DRAFT, Drafter
from litcache.drafters.load import load_drafter
from litcache.errors import LitCacheError, check_choice, check_integer
from litcache.files import as_path
from litcache.generate.engine import Engine
from litcache.generate.grammar import Schema
from litcache.generate.job import Job, Prompt
from litcache.generate.request import Completion
from litcache.generate.sampling import LogitsProcessor
from litcache.generate.stream import Stream
from litcache.gpt import GPT
from litcache.kvcache import Memory
from litcache.loading import LoadedModel
from litcache.model.caches import choose_strategies
from litcache.model.config import Config
from litcache.parallel.spread import STRATEGIES, spread
from litcache.parallel.world import count_devices
from litcache.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from litcache.finetune.options import MethodArgs
    from litcache.finetune.plan import TrainingPlan


class LLM:
    """Make one with `LLM.load`. It may be used from several threads, whose replies then share steps."""

    def __init__(self, loaded: LoadedModel, cache_options: dict[str, Any], prefix_reuse: bool) -> None:
        self._loaded = loaded
        self._cache_options, self._prefix_reuse = cache_options, prefix_reuse
        self._precision: str | int | None = None
        self._unapplied_quantize: str | None = None
        self._endless_length: int | None = None
        self._drafter: Drafter | None = None
        self._draft_tokens: int | None = None
        self._current_engine: Engine | None = None
        self._lock = threading.RLock()

    @classmethod
    def load(
        cls,
        model: str | Path | Config,
        init: Literal["pretrained", "random"] = "pretrained",
        tokenizer_dir: str | Path | None = None,
        access_token: str | None = None,
        distribute: Literal["auto"] | None = "auto",
        *,
        precision: str | int | None = None,
        quantize: Literal["int8", "int4"] | None = None,
        backend: Literal["auto", "torch"] = "auto",
        threads: int | None = None,
        adapter: str | Path | None = None,
        draft: str | Path | None = None,
        draft_tokens: int | None = None,
        kv_cache: CacheChoice = None,
        kv_budget: int | None = None,
        kv_dtype: DTypeChoice = None,
        max_seq_length: int | None = None,
        batch_size: int = 8,
        prefix_reuse: bool = True,
        checkpoint_bytes: int | None = None,
    ) -> "LLM":
        """Loads a model, in eval mode.

        Args:
            model: A Hugging Face id, or the folder of a model or a finetune. With random weights, also a config's
                name or YAML file.
            init: Whether the weights are the checkpoint's or random.
            tokenizer_dir: A folder or Hugging Face id to take the tokenizer from, instead of the model's.
            access_token: For a gated or private model. Defaults to HF_TOKEN.
            distribute: "auto" moves the model to a CUDA device if there is one; None leaves it on the CPU, and reads
                its weights when they are first needed, so that `distribute` can read only a share.
            precision: 32-true, bf16-true or 16-true. By default the weights keep the checkpoint's width, and keys
                and values take 16 bits.
            quantize: Round the weights to 8 or 4 bits as they are read.
            backend: "auto" for the native kernels where they apply, or "torch" for the reference operators.
            threads: CPU threads. Defaults to PyTorch's number.
            adapter: The folder or Hugging Face id of a LoRA in PEFT's format, or of an adapter that litcache trained.
            draft: For speculative decoding, which changes no reply: ngram, or the folder or Hugging Face id of a
                smaller model or a DFlash drafter.
            draft_tokens: Draft this many in each step, up to 15. By default the number adapts, down to none.
            kv_cache: dense, recurrent, hybrid, window, h2o, snapkv, or the import path of a KVCache. Defaults to the
                exact cache.
            kv_budget: The tokens that a bounded cache keeps.
            kv_dtype: The type of stored keys and values: float32, float16, bfloat16, int8 or int4; or one for each,
                as in int8,int4.
            max_seq_length: The most tokens in a prompt and its reply. Defaults to the model's context, which the
                window cache may exceed.
            batch_size: The most sequences decoded together, or kept warm.
            prefix_reuse: Skip the tokens that an earlier prompt has already computed.
            checkpoint_bytes: The budget for the checkpoints that let recurrent layers rewind. Defaults to an eighth
                of the weights, and at least 192 MiB.
        """
        check_choice("init", init, ("pretrained", "random"))
        check_choice("distribute", distribute, ("auto", None))
        check_choice("backend", backend, ("auto", "torch"))
        check_choice("quantize", quantize, (*BITS, None))
        check_integer("batch_size", batch_size)
        if max_seq_length is not None:
            check_integer("max_seq_length", max_seq_length)
        if draft_tokens is not None:
            check_integer("draft_tokens", draft_tokens, 0, MAX_DRAFT)
            if draft is None and draft_tokens:
                raise LitCacheError("draft_tokens needs a drafter. Give draft too, such as 'ngram'.")
        loaded = LoadedModel.open(
            model, init == "random", tokenizer_dir, access_token, weight_dtype(precision), adapter
        )
        loaded.model.backend, loaded.model.threads = backend, threads
        loaded.model.max_seq_length = min(filter(None, (max_seq_length, loaded.model.config.block_size)))
        options = {
            "batch_size": batch_size,
            "kv_cache": kv_cache,
            "kv_budget": kv_budget,
            "kv_dtype": kv_dtype,
            "checkpoint_bytes": checkpoint_bytes,
        }
        llm = cls(loaded, options, prefix_reuse)
        llm._precision = precision
        llm._endless_length = max_seq_length if (max_seq_length or 0) > llm.config.block_size else None
        llm._unapplied_quantize = quantize
        llm._cache_options |= {"max_seq_length": llm._endless_length, "fixed": False}
        llm._check_cache_options()
        if draft is not None:
            llm._drafter = load_drafter(draft, loaded, access_token, weight_dtype(precision), quantize)
            llm._draft_tokens = draft_tokens
        if distribute:
            llm.distribute()
        return llm

    def distribute(
        self,
        accelerator: Literal["auto", "cpu", "cuda", "mps"] = "auto",
        devices: int | Literal["auto"] = "auto",
        precision: str | int | None = None,
        quantize: Literal["int8", "int4"] | None = None,
        generate_strategy: Literal["sequential", "tensor_parallel"] | None = None,
        fixed_kv_cache_size: int | Literal["max_model_supported"] | None = None,
        *,
        num_nodes: int | None = None,
    ) -> None:
        """Moves the model to one device or spreads it over several, and starts with empty caches.

        With several, Lightning Fabric starts the program again for each, and all must make the same calls.

        Args:
            accelerator: "auto" is CUDA if there is such a device, and otherwise the CPU.
            devices: How many on each node. "auto" is one, or with a generate_strategy all that there are.
            precision: As in `load`; None leaves the weights as they are.
            quantize: As in `load`. Neither this nor `precision` changes a drafter.
            generate_strategy: "sequential", the default for several devices, gives each some of the blocks, and
                "tensor_parallel" a part of every block.
            fixed_kv_cache_size: Allocate this many tokens for each of `batch_size` sequences now, and never more.
            num_nodes: How many machines. Defaults to as many as torchrun or SLURM has started, or one.
        """
        device, dtype, loaded = choose_device(accelerator), weight_dtype(precision), self._loaded
        check_choice("generate_strategy", generate_strategy, (*STRATEGIES, None))
        check_choice("quantize", quantize, (loaded.quantize, None) if loaded.quantize else (*BITS, None))
        alone = devices == "auto" and generate_strategy is None and num_nodes is None
        count, nodes = (1, 1) if alone else count_devices(device, devices, num_nodes)
        length = self.config.block_size if fixed_kv_cache_size == "max_model_supported" else fixed_kv_cache_size
        if length is not None:
            check_integer("fixed_kv_cache_size", length, maximum=self.config.block_size)
        with self._lock, torch.inference_mode(False):
            loaded.require_whole("distribute", floats=False)
            loaded.model.clear_kv_caches()
            loaded.model.to(dtype=dtype)
            self._unapplied_quantize = None if loaded.quantize else quantize or self._unapplied_quantize
            if count * nodes > 1:
                strategy = generate_strategy or "sequential"
                device = spread(loaded, device.type, count, nodes, strategy, self._unapplied_quantize)
                self._unapplied_quantize = None
            self.model.to(device)
            if self._drafter is not None:
                self._drafter.move(device)
            self._precision = precision or self._precision
            self._cache_options |= {"max_seq_length": length or self._endless_length, "fixed": length is not None}
            self._check_cache_options()
            if length is not None:
                self._engine()

    @property
    def model(self) -> GPT:
        return self._realized().model

    @property
    def config(self) -> Config:
        return self._loaded.model.config

    @property
    def tokenizer(self) -> Tokenizer:
        return self._loaded.assets.require_tokenizer()

    @property
    def memory(self) -> Memory:
        """The model's current `Memory`, made on demand with the options given to `load`."""
        with self._lock:
            if self.model._memory is not None:
                return self.model._memory
            options = dict(self._cache_options)
            weight = next(self.model.parameters())
            if options["kv_dtype"] is None and self._precision is None and weight.is_cpu:
                options["kv_dtype"] = torch.float16
            return self.model._open_memory(**options)

    def kv_cache_initialized(self) -> bool:
        return self._loaded.model._memory is not None

    def generate(
        self,
        prompt: Prompt | Sequence[Prompt],
        sys_prompt: str | None = None,
        max_new_tokens: int = 256,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        return_as_token_ids: bool = False,
        stream: bool = False,
        *,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        logits_processor: LogitsProcessor | None = None,
        stop: str | Sequence[str] | None = None,
        seed: int | None = None,
        num_samples: int = 1,
        raw: bool = False,
        ignore_eos: bool = False,
        template_kwargs: Mapping[str, Any] | None = None,
        logprobs: int | None = None,
        json_schema: Schema | None = None,
    ) -> Any:
        """The reply's text; for a batch or several samples, a list of them. Takes the arguments of `complete`.

        Args:
            return_as_token_ids: Give a tensor of token ids in place of each text.
            stream: Give a `Stream` of the pieces of one reply's text.
        """
        job = self._job(locals())
        if not return_as_token_ids:
            self._loaded.assets.require_tokenizer()
        if stream:
            if not job.gives_one or return_as_token_ids:
                raise LitCacheError(
                    "A stream gives the text of one reply: use one prompt, one sample and no token ids."
                )
            return self._stream(job)
        replies = [torch.tensor(c.token_ids) if return_as_token_ids else c.text for c in self._completions(job)]
        return replies[0] if job.gives_one else replies

    def complete(
        self,
        prompt: Prompt | Sequence[Prompt],
        sys_prompt: str | None = None,
        max_new_tokens: int = 256,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        *,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        logits_processor: LogitsProcessor | None = None,
        stop: str | Sequence[str] | None = None,
        seed: int | None = None,
        num_samples: int = 1,
        raw: bool = False,
        ignore_eos: bool = False,
        template_kwargs: Mapping[str, Any] | None = None,
        logprobs: int | None = None,
        json_schema: Schema | None = None,
    ) -> Any:
        """A `Completion`; for a batch or several samples, one list of them, with each prompt's samples together.

        Args:
            prompt: A string, a conversation (a list of dicts) or a list of token ids; or a list of prompts.
            sys_prompt: A system message to put first.
            max_new_tokens: The longest reply. It also ends when the context is full.
            temperature: 0 is greedy. Sampling options left unset come from the checkpoint, else decoding is greedy;
                giving this, top_k, top_p or min_p turns sampling on.
            top_k: Sample from this many of the likeliest tokens; 0 is all.
            top_p: Sample from the fewest tokens whose probabilities add up to this; 0 is greedy.
            min_p: Leave out tokens less than this fraction as likely as the likeliest.
            repetition_penalty: Above 1, makes the tokens of the prompt and the reply so far less likely.
            logits_processor: A function from the token ids so far and the next token's logits to new logits.
            stop: Text that ends the reply, and is left out of it.
            seed: Makes sampling repeatable, in any batch.
            num_samples: Replies for each prompt.
            raw: Skip the chat template, and continue the text as it is.
            ignore_eos: Go on past end-of-sequence tokens.
            template_kwargs: More variables for the chat template, such as enable_thinking.
            logprobs: Report each token's log-probability, and this many alternatives.
            json_schema: The reply is JSON that follows this schema: a dict, its JSON text, or a file.
        """
        job = self._job(locals())
        completions = list(self._completions(job))
        return completions[0] if job.gives_one else completions

    def save(self, out_dir: str | os.PathLike[str]) -> None:
        """Writes a new folder that `LLM.load` reads, and transformers too if it has the model's family.

        Of a model with an adapter, it writes the adapter.
        """
        self._realized().save(as_path(out_dir))

    def finetune(
        self, data: str | Path | Sequence[Any], out_dir: str | Path = "out/finetune", **options: Any
    ) -> list[dict[str, float]]:
        """Trains this model, saves the result in a folder that `load` reads, and returns the rows of the log.

        Args:
            data: A JSON, JSONL, CSV or text file, a folder of them, or a list of records.
            out_dir: A new folder.
            options: Those of `litcache finetune`, as in method="lora", lr=1e-3, train={"max_steps": 100}.
        """
        from litcache.finetune.options import MethodArgs
        from litcache.finetune.plan import read_plan

        return self._finetune(read_plan(MethodArgs, data, out_dir, options))

    def save_cache(self, path: str | os.PathLike[str]) -> None:
        """Writes the conversation used last, so that another process need not compute it again."""
        self._save_cache(as_path(path), note=b"")

    def load_cache(self, path: str | os.PathLike[str]) -> None:
        """Makes a saved conversation warm: later prompts skip whatever beginning they share with it."""
        self._load_cache(as_path(path))

    def _realized(self) -> LoadedModel:
        with self._lock:
            if self._loaded.stored is not None or self._unapplied_quantize:
                self._loaded.model.clear_kv_caches()
                self._loaded.realize(self._unapplied_quantize)
                self._unapplied_quantize = None
            return self._loaded

    def _check_cache_options(self) -> None:
        """Refuses impossible ones before the weights are read, rather than at the first prompt."""
        _, make_layout = choose_strategies(self._loaded.model, **self._cache_options)
        make_layout()

    def _finetune(self, plan: "TrainingPlan[MethodArgs]") -> list[dict[str, float]]:
        from litcache.finetune.finetuning import finetune  # Fabric is slow to import

        with self._lock:
            return finetune(self._realized(), plan, self._sample_reply)

    def _sample_reply(self, ids: list[int], length: int) -> str:
        text: str = self.generate(ids[1 - self.memory.max_seq_length :], max_new_tokens=length, temperature=0)
        return text

    def _save_cache(self, path: Path, note: bytes) -> None:
        engine = self._engine()
        with engine.pool.access(thorough=True):
            engine.prefixes.save(path, note)

    def _load_cache(self, path: Path) -> saved.Loaded:
        engine = self._engine()
        with engine.pool.access(thorough=True):
            return engine.prefixes.load(path)

    def _engine(self) -> Engine:
        with self._lock:
            pool = self.memory._pool
            if self._current_engine is None or self._current_engine.pool is not pool:
                self._current_engine = Engine(pool, self._prefix_reuse, self._drafter, self._draft_tokens)
            return self._current_engine

    def _job(self, arguments: Mapping[str, Any], check_weights: bool = True) -> Job:
        """From the arguments of `complete`, by name. Any others are passed over, and missing ones take defaults."""
        memory = self.memory
        with memory._pool.access(thorough=True) if check_weights else contextlib.nullcontext():
            length, limit = memory.max_seq_length, self.model.max_seq_length
            length = min(length, limit) if limit < self.config.block_size else length
        return Job(self._loaded.assets, self.config.vocab_size, length, DEFAULTS | dict(arguments))

    def _completions(self, job: Job) -> Iterator[Completion]:
        return self._engine().completions(job)

    def _stream(self, job: Job) -> Stream:
        return Stream(self._engine(), next(iter(job)))


DEFAULTS = {
    name: x.default for name, x in inspect.signature(LLM.complete).parameters.items() if x.default is not x.empty
}
