"""`LLM`: the public signatures and what they mean. `Session` does the work."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import torch

from litcache.caches.select import CacheChoice, DTypeChoice
from litcache.compression.choice import DEFAULT_KEEP, CompressorChoice, choose_compressor
from litcache.compression.selection import Keep
from litcache.errors import LitCacheError, check_choice
from litcache.files import as_path
from litcache.generate.grammar import Schema
from litcache.generate.job import Prompt
from litcache.generate.options import AdapterNames, GenerationOptions
from litcache.generate.prefixes.options import PrefixOptions, read_cache_dir
from litcache.generate.prefixes.pinned import PinnedPrefix
from litcache.generate.sampling import LogitsProcessor
from litcache.generate.scoring_job import Continuation
from litcache.gpt import GPT
from litcache.load_options import LoadOptions, Placement
from litcache.model.config import Config
from litcache.runtime.memory import Memory
from litcache.session import Session
from litcache.text.calls.tools import ToolChoice, ToolDefinitions
from litcache.text.tokenizer import Tokenizer


class LLM:
    """A language model that is ready to generate. Make one with `LLM.load`.

    It may be used from several threads, whose replies then share steps.
    """

    def __init__(self, session: Session) -> None:
        self.session = session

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
        quantize: Literal["int8", "int4", "lossless"] | None = None,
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
        revision: str | None = None,
        adapters: Mapping[str, str | Path] | None = None,
        cache_bytes: int | None = None,
        cache_dir: str | Path | None = None,
        cache_dir_bytes: int | None = None,
    ) -> "LLM":
        """Loads a model, in eval mode.

        Args:
            model: A Hugging Face id, the folder of a model or a finetune, a GGUF file, or an id with a GGUF file's
                tag, as in "org/repo:Q4_K_M". With random weights, also a config's name or YAML file.
            init: Whether the weights are the checkpoint's or random.
            tokenizer_dir: A folder or Hugging Face id to take the tokenizer from, instead of the model's.
            access_token: For a gated or private model. Defaults to HF_TOKEN.
            distribute: "auto" moves the model to a CUDA device if there is one; None leaves it on the CPU, and reads
                its weights when they are first needed, so that `distribute` can read only a share.
            precision: 32-true, bf16-true or 16-true. By default the weights keep the checkpoint's width, and keys
                and values take 16 bits.
            quantize: Round the weights to 8 or 4 bits as they are read; or, on a CPU, hold bfloat16 in 12, "lossless".
            backend: "auto" for the native kernels where they apply, or "torch" for the reference operators.
            threads: CPU threads. Defaults to PyTorch's number.
            adapter: The folder or Hugging Face id of a LoRA in PEFT's format, or of an adapter that litcache trained.
            draft: For speculative decoding, which changes no reply: ngram, mtp (the model's own head), or the folder
                or Hugging Face id of a smaller model or a trained drafter.
            draft_tokens: Draft this many in each step, up to 15. By default the number adapts, down to none.
            kv_cache: dense, recurrent, hybrid, window, h2o, snapkv, or the import path of a KVCache. Defaults to the
                exact cache, or to the one that the model was finetuned through.
            kv_budget: The tokens that a bounded cache keeps.
            kv_dtype: The type of stored keys and values: float32, float16, bfloat16, int8 or int4; or one for each,
                as in int8,int4.
            max_seq_length: The most tokens in a prompt and its reply. Defaults to the model's context, which the
                window cache may exceed.
            batch_size: The most sequences decoded together.
            prefix_reuse: Skip the tokens that an earlier prompt has already computed.
            checkpoint_bytes: A budget of their own for the checkpoints that let recurrent layers rewind. By default
                only cache_bytes bounds them.
            revision: The branch, tag or commit of a model that is given by its Hugging Face id.
            adapters: LoRAs by name, each a folder or Hugging Face id. A call chooses one, in place of `adapter`.
            cache_bytes: The bytes for all that is kept warm for later prompts, as in 2000000000. Defaults to a quarter
                of the weights, and at least 2 GiB; on a GPU, to half of the free memory.
            cache_dir: A folder in which prompts stay computed, for any later process. What it holds is as private as
                their text.
            cache_dir_bytes: The budget for that folder. Defaults to 10 GiB.
        """
        check_choice("distribute", distribute, ("auto", None))
        options = LoadOptions(
            init=init,
            tokenizer_dir=tokenizer_dir,
            access_token=access_token,
            precision=precision,
            quantize=quantize,
            backend=backend,
            threads=threads,
            adapter=adapter,
            draft=draft,
            draft_tokens=draft_tokens,
            kv_cache=kv_cache,
            kv_budget=kv_budget,
            kv_dtype=kv_dtype,
            max_seq_length=max_seq_length,
            batch_size=batch_size,
            prefixes=PrefixOptions(
                prefix_reuse=prefix_reuse,
                cache_bytes=cache_bytes,
                cache_dir=read_cache_dir(cache_dir),
                cache_dir_bytes=cache_dir_bytes,
            ),
            checkpoint_bytes=checkpoint_bytes,
            revision=revision,
            adapters=adapters,
        )
        llm = cls(Session(model, options))
        if distribute:
            llm.distribute()
        return llm

    def distribute(
        self,
        accelerator: Literal["auto", "cpu", "cuda", "mps"] = "auto",
        devices: int | Literal["auto"] = "auto",
        precision: str | int | None = None,
        quantize: Literal["int8", "int4", "lossless"] | None = None,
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
        placement = Placement(
            accelerator=accelerator,
            devices=devices,
            precision=precision,
            quantize=quantize,
            generate_strategy=generate_strategy,
            fixed_kv_cache_size=fixed_kv_cache_size,
            num_nodes=num_nodes,
        )
        self.session.distribute(placement)

    @property
    def model(self) -> GPT:
        return self.session.model

    @property
    def config(self) -> Config:
        return self.session.config

    @property
    def tokenizer(self) -> Tokenizer:
        return self.session.tokenizer

    @property
    def memory(self) -> Memory:
        """The model's current `Memory`, made on demand with the options given to `load`."""
        return self.session.memory()

    def kv_cache_initialized(self) -> bool:
        return self.session.has_caches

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
        adapter: AdapterNames = None,
        tools: ToolDefinitions | None = None,
        tool_choice: ToolChoice = "auto",
        reasoning_effort: str | None = None,
        continue_final_message: bool = False,
        truncate: bool = False,
    ) -> Any:
        """The reply's text; for a batch or several samples, a list of them. Takes the arguments of `complete`.

        Args:
            return_as_token_ids: Give a tensor of token ids in place of each text.
            stream: Give a `Stream` of the pieces of one reply's text.
        """
        options = GenerationOptions(
            sys_prompt=sys_prompt,
            max_new_tokens=max_new_tokens,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            min_p=min_p,
            repetition_penalty=repetition_penalty,
            logits_processor=logits_processor,
            stop=stop,
            seed=seed,
            num_samples=num_samples,
            raw=raw,
            ignore_eos=ignore_eos,
            template_kwargs=template_kwargs,
            logprobs=logprobs,
            json_schema=json_schema,
            adapter=adapter,
            tools=tools,
            tool_choice=tool_choice,
            reasoning_effort=reasoning_effort,
            continue_final_message=continue_final_message,
            truncate=truncate,
        )
        job = self.session.job(prompt, options)
        if not return_as_token_ids:
            job.require_tokenizers()
        if stream:
            if not job.gives_one or return_as_token_ids:
                raise LitCacheError(
                    "A stream gives the text of one reply: use one prompt, one sample and no token ids."
                )
            return self.session.stream(job)
        completions = self.session.completions(job)
        replies = [torch.tensor(reply.token_ids) if return_as_token_ids else reply.text for reply in completions]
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
        adapter: AdapterNames = None,
        tools: ToolDefinitions | None = None,
        tool_choice: ToolChoice = "auto",
        reasoning_effort: str | None = None,
        continue_final_message: bool = False,
        truncate: bool = False,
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
            adapter: The name of one of `load`'s adapters; for a batch, also a list with one for each prompt. None is
                the model's default.
            tools: Functions that the model may call, each with a name, a description and the JSON schema of its
                parameters, as in OpenAI's API: a list, its JSON text, or a file.
            tool_choice: auto, none, required, or the name of the one function to call.
            reasoning_effort: How long the model is to think, as far as its chat template can tell it: none, minimal,
                low, medium, high, xhigh or max.
            continue_final_message: The conversation ends with the beginning of the reply, which is carried on.
            truncate: When a conversation leaves too little room for a reply, drop its oldest turns. The system prompt
                stays.
        """
        options = GenerationOptions(
            sys_prompt=sys_prompt,
            max_new_tokens=max_new_tokens,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            min_p=min_p,
            repetition_penalty=repetition_penalty,
            logits_processor=logits_processor,
            stop=stop,
            seed=seed,
            num_samples=num_samples,
            raw=raw,
            ignore_eos=ignore_eos,
            template_kwargs=template_kwargs,
            logprobs=logprobs,
            json_schema=json_schema,
            adapter=adapter,
            tools=tools,
            tool_choice=tool_choice,
            reasoning_effort=reasoning_effort,
            continue_final_message=continue_final_message,
            truncate=truncate,
        )
        job = self.session.job(prompt, options)
        completions = list(self.session.completions(job))
        return completions[0] if job.gives_one else completions

    def score(
        self,
        prompt: Prompt | Sequence[Prompt],
        continuation: Continuation | Sequence[Continuation] | None = None,
        *,
        sys_prompt: str | None = None,
        raw: bool = False,
        adapter: AdapterNames = None,
    ) -> Any:
        """A `Score`: how likely the continuation is after the prompt, through the model's caches. Lists give a list.

        Args:
            prompt: As in `complete`. One prompt may go with a list of continuations, and is then computed once.
            continuation: Text or token ids; after the chat template, the beginning of the reply. With none, the
                prompt itself is scored from its second token, and a string gets no template.
            sys_prompt: As in `complete`.
            raw: As in `complete`.
            adapter: As in `complete`.
        """
        options = GenerationOptions(sys_prompt=sys_prompt, raw=raw, adapter=adapter)
        job = self.session.scoring_job(prompt, continuation, options)
        scores = list(self.session.scores(job))
        return scores[0] if job.gives_one else scores

    def prefill(
        self,
        prompt: Prompt,
        *,
        sys_prompt: str | None = None,
        raw: bool = False,
        adapter: str | None = None,
        compress: CompressorChoice | None = None,
        keep: Keep | None = None,
    ) -> PinnedPrefix:
        """Reads the beginning that later prompts will share, and keeps it until it is released.

        Args:
            prompt: A string is the start of the first user message, and a conversation is whole messages. Token ids
                are taken as they are.
            sys_prompt: As in `complete`.
            raw: As in `complete`.
            adapter: As in `complete`. Only prompts under the same adapter carry on from it.
            compress: Keep only a share of its keys and values, which is lossy: kvzip, snapkv, expected_attention,
                keydiff, best, or the import path of a Compressor. With only `keep`, it is best.
            keep: The share that stays, 0.5 by default; or a list with one for each layer of full attention.
        """
        compressor = None
        if compress is not None or keep is not None:
            compressor = choose_compressor("best" if compress is None else compress)
        options = GenerationOptions(sys_prompt=sys_prompt, raw=raw, temperature=0, adapter=adapter)
        ids = self.session.prefix_ids(prompt, options)
        return self.session.pin(ids, compressor, DEFAULT_KEEP if keep is None else keep, adapter)

    def save(self, out_dir: str | os.PathLike[str]) -> None:
        """Writes a new folder that `LLM.load` reads, and transformers too if it has the model's family.

        Of a model with an adapter, it writes the adapter. Named adapters are left out: they have their folders.
        """
        self.session.save(as_path(out_dir))

    def finetune(
        self, data: str | Path | Sequence[Any], out_dir: str | Path = "out/finetune", **options: Any
    ) -> list[dict[str, float]]:
        """Trains this model, saves the result in a folder that `load` reads, and returns the rows of the log.

        Args:
            data: A JSON, JSONL, CSV, Parquet or text file, a folder of them, or a list of records.
            out_dir: A new folder.
            options: Those of `litcache finetune`, as in method="lora", lr=1e-3, train={"max_steps": 100}.
        """
        from litcache.finetune.options import MethodArgs
        from litcache.finetune.plan import read_plan

        return self.session.finetune(read_plan(MethodArgs, data, out_dir, options))

    def save_cache(self, path: str | os.PathLike[str]) -> None:
        """Writes the conversation used last, so that another process need not compute it again."""
        self.session.save_cache(as_path(path))

    def load_cache(self, path: str | os.PathLike[str]) -> None:
        """Makes a saved conversation warm: later prompts skip whatever beginning they share with it."""
        self.session.load_cache(as_path(path))
