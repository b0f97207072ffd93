"""A loaded model at work. `LLM`, the command line and the server are all written on this."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from litcache.caches.remembered import with_remembered
from litcache.caches.saved import LoadedCache
from litcache.caches.select import CacheChoice
from litcache.checkpoint.quantizing import WIDTHS
from litcache.compression.base import Compressor
from litcache.compression.probes import Wording
from litcache.compression.selection import Keep
from litcache.devices import choose_device, weight_dtype
from litcache.drafters.load import load_drafter
from litcache.errors import LitCacheError, check_choice
from litcache.files.bounded_folder import make_private
from litcache.generate.engine import Engine
from litcache.generate.followers import on_every_rank
from litcache.generate.job import Job, beginning_of
from litcache.generate.loop import DecodeLoop
from litcache.generate.options import GenerationOptions
from litcache.generate.prefixes.disk import FOLDER_NAME
from litcache.generate.prefixes.pinned import PinnedPrefix
from litcache.generate.request import Completion
from litcache.generate.scoring import ScoringRequest, echoing
from litcache.generate.scoring_job import Score, ScoringJob, scores_of
from litcache.generate.speculation import Speculation
from litcache.generate.stream import Stream
from litcache.gpt import GPT
from litcache.load_options import LoadOptions, Placement
from litcache.loading import LoadedModel
from litcache.model.config import Config
from litcache.parallel.joining import own_device
from litcache.parallel.serving import lead_to_the_end
from litcache.parallel.spread import spread
from litcache.runtime.executor import Executor
from litcache.runtime.memory import Memory
from litcache.runtime.setup import CacheOptions, CacheSetup
from litcache.text.assets import TextAssets
from litcache.text.prompts import reply_opening
from litcache.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from litcache.finetune.options import MethodArgs
    from litcache.finetune.plan import TrainingPlan


class Session:
    """Loads a model, places it on devices, and runs its decode loop.

    All that changes the model or its caches does so under one lock, the model's own. Generating holds it for a step at
    a time, and `distribute`, `finetune` and `save` from start to end.
    """

    def __init__(self, name: str | Path | Config, options: LoadOptions) -> None:
        if options.prefixes.cache_dir is not None:
            make_private(options.prefixes.cache_dir / FOLDER_NAME)  # now, so that a mistake shows before a download
        dtype = weight_dtype(options.precision)
        loaded = LoadedModel.open(
            name,
            random=options.init == "random",
            tokenizer_dir=options.tokenizer_dir,
            token=options.access_token,
            dtype=dtype,
            adapter=options.adapter,
            revision=options.revision,
            adapters=options.adapters,
        )
        self._loaded = loaded
        self._lock = loaded.model.lock
        self._unapplied_quantize = options.quantize

        of_adapters = {name: _wording(assets) for name, assets in loaded.named_assets.items()}
        loaded.model.wording = _wording(loaded.assets)._replace(of_adapters=of_adapters)
        loaded.model.backend = options.backend
        loaded.model.threads = options.threads

        context = self.config.block_size
        length = options.max_seq_length or context
        loaded.model.max_seq_length = min(length, context)
        self._endless_length = length if length > context else None  # for the window cache
        cache_options = self._first_cache_options(options)

        speculation = None
        if options.draft is not None:
            drafter = load_drafter(options.draft, loaded, options.access_token, dtype, options.quantize)
            speculation = Speculation(drafter, options.draft_tokens)
        self.loop = DecodeLoop(loaded.model, cache_options, options.prefixes, speculation)

    @property
    def config(self) -> Config:
        return self._loaded.model.config

    @property
    def assets(self) -> TextAssets:
        return self._loaded.assets

    @property
    def adapter_names(self) -> list[str]:
        return list(self._loaded.named_assets)

    def assets_of(self, adapter: str | None) -> TextAssets:
        """The tokenizer, template and defaults that go with an adapter. An unknown name is refused."""
        return self._loaded.assets_of(adapter)

    @property
    def tokenizer(self) -> Tokenizer:
        return self.assets.require_tokenizer()

    @property
    def batch_size(self) -> int:
        return self.loop.cache_options.batch_size

    @property
    def has_caches(self) -> bool:
        return self._loaded.model.executor is not None

    @property
    def is_drafting(self) -> bool:
        return self.loop.speculation is not None

    @property
    def loaded(self) -> LoadedModel:
        """The model with all that came with it. Its matrices are read now, if they have not been."""
        self._read_weights()
        return self._loaded

    @property
    def model(self) -> GPT:
        return self.loaded.model

    def executor(self) -> Executor:
        """The executor of the model's caches, which are set now if it has none."""
        return self.model.open_caches(self.loop.cache_options)

    def memory(self) -> Memory:
        with self._lock:
            self.executor()
            return self.model.memory_handle()

    def set_cache_options(self, options: CacheOptions) -> None:
        """Starts again with empty caches of another kind. If it refuses them, nothing has changed."""
        with self._lock:
            self._check_cache_options(options)
            self.loop.clear_caches()
            self.loop.cache_options = options

    def distribute(self, placement: Placement) -> None:
        """Moves the model to one device, or keeps this rank's share of it."""
        loaded = self._loaded
        device = choose_device(placement.accelerator)
        dtype = weight_dtype(placement.precision)
        check_choice("quantize", placement.quantize, (loaded.quantize, None) if loaded.quantize else (*WIDTHS, None))
        devices, nodes = placement.device_counts(device)
        if devices * nodes > 1 and self.loop.prefix_options.cache_dir is not None:
            raise LitCacheError("cache_dir needs the whole model on one device. Leave it out, or use one device.")
        fixed_length = placement.fixed_length(self.config.block_size)

        with self._lock, torch.inference_mode(False):
            loaded.require_whole("distribute", floats=False)
            self.loop.clear_caches()
            loaded.model.to(dtype=dtype)
            if not loaded.quantize:
                self._unapplied_quantize = placement.quantize or self._unapplied_quantize
            if devices * nodes > 1:
                strategy = placement.generate_strategy or "sequential"
                # A drafter that reads hidden states also borrows the head, and it runs on the first rank alone.
                shards_head = self.loop.speculation is None or not self.loop.speculation.drafter.hidden_layers
                device = spread(loaded, device.type, devices, nodes, strategy, self._unapplied_quantize, shards_head)
                self._unapplied_quantize = None
            else:
                device = own_device(device)
            self._read_weights(device)
            loaded.model.to(device)
            if self.loop.speculation is not None:
                self.loop.speculation.drafter.move(device)

            options = replace(
                self.loop.cache_options,
                max_seq_length=fixed_length or self._endless_length,
                fixed=fixed_length is not None,
                float16_on_cpu=self.loop.cache_options.float16_on_cpu and placement.precision is None,
            )
            self._check_cache_options(options)
            if options.fixed:
                self.model.open_caches(options)
            self.loop.cache_options = options  # only now, so that a size that is refused does not stay in force

    def lead(self, work: Callable[[], None]) -> None:
        """Does the work on the first rank alone, while any others follow its plans. Call it on every rank."""
        lead_to_the_end(self.model, work)

    def max_seq_length(self) -> int:
        """The most tokens in a prompt and its reply. It first makes sure that nothing cached is stale."""
        with self._engine() as engine:
            length = engine.executor.setup.max_length
        limit = self._loaded.model.max_seq_length
        return min(length, limit) if limit < self.config.block_size else length

    def job(self, prompt: Any, options: GenerationOptions, max_seq_length: int | None = None) -> Job:
        """The checked requests for a prompt or a batch. Given the `max_seq_length`, it does not wait for the lock."""
        return Job(prompt, options, self.assets_of, self.config.vocab_size, max_seq_length or self.max_seq_length())

    def echo_requests(self, job: Job, wants_reply: bool) -> list[ScoringRequest]:
        """The job's requests, made to score their prompts if it asks for `logprobs`. It does not wait for the lock."""
        long_rope_after = self._loaded.model.long_rope_after
        return [echoing(request, wants_reply=wants_reply, long_rope_after=long_rope_after) for request in job]

    def completions(self, job: Job) -> Iterator[Completion]:
        return self.loop.completions(job)

    def stream(self, job: Job) -> Stream:
        """The text of a job's one reply."""
        return Stream(self.loop, next(iter(job)))

    def complete(self, prompt: Any, options: GenerationOptions) -> Completion:
        """The one reply to one prompt."""
        (completion,) = self.completions(self.job(prompt, options))
        return completion

    def scoring_job(self, prompt: Any, continuation: Any, options: GenerationOptions) -> ScoringJob:
        vocab_size = self.config.vocab_size
        long_rope_after = self._loaded.model.long_rope_after
        return ScoringJob(
            prompt, continuation, options, self.assets_of, vocab_size, self.max_seq_length(), long_rope_after
        )

    def scores(self, job: ScoringJob) -> Iterator[Score]:
        return scores_of(self.loop.completions(job))

    def prefix_ids(self, prompt: Any, options: GenerationOptions) -> list[int]:
        """The token ids that later prompts will begin with, if they carry on from this one."""
        return beginning_of(prompt, options, self.assets_of, self.config.vocab_size, self.max_seq_length())

    def pin(self, ids: list[int], compressor: Compressor | None, keep: Keep, adapter: str | None) -> PinnedPrefix:
        with self._engine() as engine:
            return PinnedPrefix(engine.prefixes, engine.prefixes.pin(ids, compressor, keep, adapter))

    def save(self, folder: Path) -> None:
        with self._lock:
            self.loaded.save(folder)

    def finetune(self, plan: "TrainingPlan[MethodArgs]") -> list[dict[str, float]]:
        from litcache.finetune.finetuning import finetune  # Fabric is slow to import

        with self._lock:
            earlier_assets = self.assets
            earlier_options = self.loop.cache_options
            plan = plan.with_remembered_cache(earlier_assets.generation_config)
            cache = plan.options.cache
            if cache.kv_cache is not None or cache.kv_budget is not None:  # for the samples, and from then on
                self.set_cache_options(replace(earlier_options, kv_cache=cache.kv_cache, kv_budget=cache.kv_budget))
            try:
                return finetune(self.loaded, plan, self.sample_reply)
            except BaseException:
                is_as_it_was = self.assets is earlier_assets
                if is_as_it_was and self.loop.cache_options is not earlier_options:
                    self.set_cache_options(earlier_options)
                raise
            finally:
                self.loop.expect_new_weights()

    def sample_reply(self, ids: list[int], length: int) -> str:
        """A greedy reply to show during training, to as much of the prompt's end as fits."""
        fitting = ids[1 - self.max_seq_length() :]
        return self.complete(fitting, GenerationOptions(max_new_tokens=length, temperature=0)).text

    def save_cache(self, path: Path, note: bytes = b"") -> None:
        with self._engine() as engine:
            engine.prefixes.save(path, note)

    def load_cache(self, path: Path) -> LoadedCache:
        with self._engine() as engine:
            return engine.prefixes.load(path)

    @contextmanager
    def _engine(self) -> Iterator[Engine]:
        """The decode loop's engine, once the weights have been read and nothing cached is stale."""
        with self._lock:
            self._read_weights()
            with self.loop.engine(check="thoroughly") as engine:
                yield engine

    def _read_weights(self, device: torch.device | None = None) -> None:
        """Reads the weights, if that is still to do. They go to the device in pieces, so the host never holds all."""
        with self._lock:
            if self._loaded.stored is not None or self._unapplied_quantize:
                self.loop.clear_caches()
                self._loaded.realize(self._unapplied_quantize, device=device or torch.device("cpu"))
                self._unapplied_quantize = None

    def _first_cache_options(self, options: LoadOptions) -> CacheOptions:
        """The caches to start with. Where the options name none, it is the one that the model was finetuned through."""
        kv_cache, kv_budget = with_remembered(self.assets.generation_config, options.kv_cache, options.kv_budget)
        _warn_of_other_caches(self._loaded, options, shared=(kv_cache, kv_budget))
        cache_options = CacheOptions(
            batch_size=options.batch_size,
            max_seq_length=self._endless_length,
            kv_cache=kv_cache,
            kv_budget=kv_budget,
            kv_dtype=options.kv_dtype,
            checkpoint_bytes=options.checkpoint_bytes,
            float16_on_cpu=options.precision is None,
        )
        self._check_cache_options(cache_options)
        return cache_options

    def _check_cache_options(self, options: CacheOptions) -> None:
        """Refuses impossible options before the weights are read, rather than at the first prompt."""
        on_every_rank(self._loaded.model, _try_layout, options, has_collectives=True)


def _try_layout(model: GPT, options: CacheOptions) -> None:
    CacheSetup(model, options).layout(model)


def _warn_of_other_caches(loaded: LoadedModel, options: LoadOptions, shared: tuple[CacheChoice, int | None]) -> None:
    """Names each adapter that alone would get another cache, because of the one that it was finetuned through."""
    for name, assets in loaded.named_assets.items():
        kv_cache, kv_budget = with_remembered(assets.generation_config, options.kv_cache, options.kv_budget)
        if (kv_cache, kv_budget) != shared:
            own = "the exact cache" if kv_cache is None else f"kv_cache={kv_cache!r} and kv_budget={kv_budget}"
            warnings.warn(
                f"The adapter {name!r} was finetuned with {own}, but all adapters share one kind of cache, and it is "
                "another. Choose it with kv_cache and kv_budget.",
                stacklevel=4,
            )


def _wording(assets: TextAssets) -> Wording:
    if assets.tokenizer is None:
        return Wording()
    encode = partial(assets.tokenizer.encode, add_special_tokens=False)
    return Wording(encode, partial(reply_opening, assets.tokenizer))
