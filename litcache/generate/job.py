"""From prompts and their options to requests. Everything is checked before anything is computed."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from litcache.errors import LitCacheError, OptionError, PromptTooLongError, is_integer, token_list
from litcache.generate.options import GenerationOptions
from litcache.generate.reply_plan import ReplyPlan
from litcache.generate.request import Request
from litcache.generate.sampling import Sampler, Sampling
from litcache.text.assets import TextAssets
from litcache.text.calls.parser import Stage
from litcache.text.messages import Message
from litcache.text.prompts import Encoded, encode_prompt, shared_beginning
from litcache.text.truncation import encode_truncated

Prompt = str | Sequence[Message] | Sequence[int] | Tensor
AssetsOf = Callable[[str | None], TextAssets]  # from an adapter's name; it refuses an unknown one


def is_single(prompt: Any) -> bool:
    """Whether it is one prompt: a string, a conversation or token ids. Any other list is a batch."""
    if isinstance(prompt, str):
        return True
    if not isinstance(prompt, list | tuple):
        raise LitCacheError(
            f"A prompt is a string, a list of messages or a list of token ids, not {type(prompt).__name__}."
        )
    if not prompt:
        raise LitCacheError("The prompt is an empty list. Give at least one token, message or prompt.")
    are_messages = [isinstance(item, Mapping) for item in prompt]
    if any(are_messages) and not all(are_messages):
        place = are_messages.index(False)
        raise LitCacheError(
            f"Message {place + 1} must be a dict, not {type(prompt[place]).__name__}. "
            "Write a reply as {'role': 'assistant', 'content': reply.content, 'tool_calls': reply.tool_calls}."
        )
    return all(are_messages) or all(map(is_integer, prompt))


def is_text(prompt: Any) -> bool:
    """Whether one prompt is a string or a conversation, rather than token ids."""
    return isinstance(prompt, str) or is_conversation(prompt)


def is_conversation(prompt: Any) -> bool:
    """Whether one prompt is a list of messages."""
    return not isinstance(prompt, str) and isinstance(prompt[0], Mapping)


def as_list(value: Any) -> Any:
    """A tensor or an array as a list. Anything else stays as it is."""
    return value.tolist() if hasattr(value, "tolist") else value


def beginning_of(
    prompt: Any, options: GenerationOptions, assets_of: AssetsOf, vocab_size: int, max_seq_length: int
) -> list[int]:
    """The ids that later prompts begin with, if they carry on from this one. Ids are taken as they are."""
    prompt = as_list(prompt)
    if prompt == "" and options.sys_prompt:
        raise LitCacheError('To prefill only a system prompt, give [{"role": "system", "content": ...}].')
    if not is_single(prompt):
        raise LitCacheError("prefill takes one prompt, not a batch. Call it for each.")
    job = Job(prompt, options, assets_of, vocab_size, max_seq_length)  # checks it as any prompt
    ids = next(iter(job)).tokens
    if is_text(prompt):
        ids = shared_beginning(
            job.assets.require_tokenizer(),
            prompt,
            options.sys_prompt,
            options.raw,
            job.template_kwargs,
            max_seq_length,
        )
    if not ids:
        raise LitCacheError("The text is too short to prefill: its only token may merge with what follows.")
    return ids


class _AdapterSetup(NamedTuple):
    """What a call's options come to under one adapter, which may have its own tokenizer and defaults."""

    name: str | None
    assets: TextAssets
    sampling: Sampling
    plan: ReplyPlan | None  # None if the model has no tokenizer


class _Prepared(NamedTuple):
    """A prompt that is ready for its requests."""

    encoded: Encoded
    stage: Stage = Stage.OPEN
    dropped_messages: int = 0


class Job:
    """The prompts of one call, with their options. Iterating makes the requests: each prompt's samples in turn.

    Attributes:
        assets: Those of the first prompt's adapter.
        template_kwargs: The variables that its chat template gets, apart from the tools.
        unenforced: What its schemas ask for and the grammar cannot enforce, by field.
        leaves_calls_unparsed: Whether it offers tools to a model whose calls we cannot read.
        hides_thinking_tags: Whether its thinking and content run together in a reply's text.
    """

    def __init__(
        self, prompt: Any, options: GenerationOptions, assets_of: AssetsOf, vocab_size: int, max_seq_length: int
    ) -> None:
        self.options = options
        self.vocab_size = vocab_size
        self.max_seq_length = max_seq_length
        prompt = as_list(prompt)
        self._batched = not is_single(prompt)
        self._prompts: Sequence[Any] = prompt if self._batched else [prompt]
        names = self._adapter_names()
        setups = {name: self._set_up(name, assets_of(name)) for name in dict.fromkeys(names)}
        self._setups = [setups[name] for name in names]
        self.assets = self._setups[0].assets
        plan = self._setups[0].plan
        self.template_kwargs = None if plan is None else plan.template_kwargs
        self.hides_thinking_tags = plan is not None and plan.hides_thinking_tags
        self.leaves_calls_unparsed = plan is not None and plan.leaves_calls_unparsed
        self.unenforced = [] if plan is None else plan.unenforced

        # Every prompt is checked now. The ids of a batch are not kept but made again when needed: it may be very long.
        self._only_prompt: _Prepared | None = None
        if self._batched:
            for index in range(len(self._prompts)):
                self._prepare(index)
        else:
            self._only_prompt = self._prepare(0)

    def __len__(self) -> int:
        return len(self._prompts) * self.options.num_samples

    @property
    def gives_one(self) -> bool:
        """Whether the caller expects one reply, rather than a list."""
        return not self._batched and self.options.num_samples == 1

    def require_tokenizers(self) -> None:
        """Refuses a job some of whose replies would have no text."""
        for setup in self._setups:
            setup.assets.require_tokenizer()

    def __iter__(self) -> Iterator[Request]:
        for index in range(len(self._prompts)):
            prepared = self._only_prompt or self._prepare(index)
            for sample in range(self.options.num_samples):
                yield self._request(prepared, sample, self._setups[index])

    def _adapter_names(self) -> Sequence[str | None]:
        """The adapter of each prompt."""
        given = self.options.adapter
        if given is None or isinstance(given, str):
            return [given] * len(self._prompts)
        if not self._batched:
            raise LitCacheError("A list of adapters goes with a list of prompts. For one prompt, give one name.")
        if len(given) != len(self._prompts):
            raise LitCacheError(
                f"adapter has {len(given)} names for {len(self._prompts)} prompts. Give one name, or one for each."
            )
        return given

    def _set_up(self, name: str | None, assets: TextAssets) -> _AdapterSetup:
        options = self.options
        sampling = options.sampling(assets.generation_config)
        if options.stops or options.schema or options.chat_option:
            assets.require_tokenizer()
        plan = None if assets.tokenizer is None else ReplyPlan(options, assets, self.vocab_size)
        return _AdapterSetup(name, assets, sampling, plan)

    def _request(self, prepared: _Prepared, sample: int, setup: _AdapterSetup) -> Request:
        options = self.options
        prompt, stage, dropped_messages = prepared
        plan = setup.plan
        grammar = None if plan is None else plan.grammar(stage)
        stop_ids = setup.assets.stop_ids if plan is None else plan.stop_ids
        seed = self._seed(setup.sampling)
        return Request(
            tokens=list(prompt.ids),
            boundaries=prompt.boundaries,
            max_length=min(len(prompt.ids) + options.max_new_tokens, self.max_seq_length),
            adapter=setup.name,
            stop_ids=() if options.ignore_eos else stop_ids,
            sampler=Sampler(setup.sampling, seed, sample, options.logits_processor, grammar, options.penalties),
            text=None if plan is None else plan.stream(prompt, stage),
            alternatives=options.logprobs,
            dropped_messages=dropped_messages,
        )

    def _seed(self, sampling: Sampling) -> int:
        """A reply's seed. If the options have none, a sampled reply draws one from PyTorch's generator."""
        if self.options.seed is None and sampling.temperature > 0:
            return int(torch.randint(2**62, (), device="cpu"))
        return int(self.options.seed or 0)

    def _prepare(self, index: int) -> _Prepared:
        """Encodes and checks one prompt. In a batch, an error says which it was."""
        try:
            return self._prepare_one(as_list(self._prompts[index]), self._setups[index])
        except LitCacheError as error:
            if self._batched:
                error.args = (f"Prompt {index + 1}: {error}",)
            raise

    def _prepare_one(self, prompt: Any, setup: _AdapterSetup) -> _Prepared:
        options = self.options
        if not is_single(prompt):
            raise LitCacheError("A prompt's items must be all messages or all token ids; batches do not nest.")
        encode = partial(self._encode, setup=setup)
        if options.truncate and is_conversation(prompt):
            tokenizer = setup.assets.require_tokenizer()
            encoded, dropped = encode_truncated(tokenizer, prompt, encode, self.max_seq_length, options.max_new_tokens)
        else:
            encoded, dropped = encode(prompt), 0
        if setup.plan is None:
            return _Prepared(encoded)
        stage = setup.plan.stage_after(encoded)
        setup.plan.grammar(stage)  # so that one which fails is refused before anything is computed
        return _Prepared(encoded, stage, dropped)

    def _encode(self, prompt: Any, setup: _AdapterSetup) -> Encoded:
        options = self.options
        is_ids = not is_text(prompt)
        if options.chat_option and (is_ids or options.raw or not setup.assets.require_tokenizer().chat_template):
            raise OptionError(
                f"{options.chat_option} needs a prompt that goes through a chat template: text or messages, for a "
                "model that has one, without raw. Leave it out.",
                options.chat_option,
            )
        if not is_ids:
            encoded = encode_prompt(
                setup.assets.require_tokenizer(),
                prompt,
                options.sys_prompt,
                options.raw,
                None if setup.plan is None else setup.plan.template_kwargs,
                self.max_seq_length,
                tools=[] if options.toolbox is None else options.toolbox.definitions,
                continues=options.continue_final_message,
            )
        elif options.sys_prompt is not None or options.template_kwargs:
            raise LitCacheError("sys_prompt and template_kwargs cannot be added to token ids. Give the prompt as text.")
        else:
            encoded = Encoded(prompt)
        if len(encoded.ids) >= self.max_seq_length:
            raise PromptTooLongError(
                f"The prompt has {len(encoded.ids)} tokens, which leaves no room for a reply in a context of "
                f"{self.max_seq_length} (max_seq_length). Shorten it."
            )
        return encoded._replace(ids=token_list(encoded.ids, self.vocab_size, "The prompt"))
