"""From prompts and their options to requests. Everything is checked before anything is computed."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from litcache.errors import LitCacheError, PromptTooLongError, is_integer, token_list
from litcache.generate.grammar import Grammar
from litcache.generate.options import GenerationOptions
from litcache.generate.request import Request
from litcache.generate.sampling import Sampler, Sampling
from litcache.text.assets import TextAssets
from litcache.text.messages import Message
from litcache.text.openings import shared_beginning
from litcache.text.prompts import Encoded, encode_prompt
from litcache.text.streaming import TextStream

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
    return all(isinstance(item, Mapping) for item in prompt) or all(map(is_integer, prompt))


def _as_list(prompt: Any) -> Any:
    return prompt.tolist() if hasattr(prompt, "tolist") else prompt


def beginning_of(
    prompt: Any, options: GenerationOptions, assets_of: AssetsOf, vocab_size: int, max_seq_length: int
) -> list[int]:
    """The ids that later prompts begin with, if they carry on from this one. Ids are taken as they are."""
    prompt = _as_list(prompt)
    if prompt == "" and options.sys_prompt:
        raise LitCacheError('To prefill only a system prompt, give [{"role": "system", "content": ...}].')
    if not is_single(prompt):
        raise LitCacheError("prefill takes one prompt, not a batch. Call it for each.")
    job = Job(prompt, options, assets_of, vocab_size, max_seq_length)  # checks it as any prompt
    ids = next(iter(job)).tokens
    if isinstance(prompt, str) or isinstance(prompt[0], Mapping):
        ids = shared_beginning(
            job.assets.require_tokenizer(),
            prompt,
            options.sys_prompt,
            options.raw,
            options.template_kwargs,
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
    grammar: Grammar | None


class Job:
    """The prompts of one call, with their options. Iterating makes the requests: each prompt's samples in turn.

    Attributes:
        assets: Those of the first prompt's adapter.
    """

    def __init__(
        self, prompt: Any, options: GenerationOptions, assets_of: AssetsOf, vocab_size: int, max_seq_length: int
    ) -> None:
        self.options = options
        self.vocab_size = vocab_size
        self.max_seq_length = max_seq_length
        prompt = _as_list(prompt)
        self._batched = not is_single(prompt)
        self._prompts: Sequence[Any] = prompt if self._batched else [prompt]
        names = self._adapter_names()
        setups = {name: self._set_up(name, assets_of(name)) for name in dict.fromkeys(names)}
        self._setups = [setups[name] for name in names]
        self.assets = self._setups[0].assets

        # Every prompt is checked now. The ids of a batch are not kept but made again when needed: it may be very long.
        self._only_prompt: Encoded | None = None
        if self._batched:
            for index in range(len(self._prompts)):
                self._encode(index)
        else:
            self._only_prompt = self._encode(0)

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
            encoded = self._only_prompt or self._encode(index)
            for sample in range(self.options.num_samples):
                yield self._request(encoded, sample, self._setups[index])

    def _adapter_names(self) -> Sequence[str | None]:
        """One for each prompt."""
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
        if options.stops:
            assets.require_tokenizer()
        grammar = Grammar.of(options.schema, assets, self.vocab_size) if options.schema else None
        return _AdapterSetup(name, assets, sampling, grammar)

    def _request(self, prompt: Encoded, sample: int, setup: _AdapterSetup) -> Request:
        options = self.options
        grammar = None if setup.grammar is None else setup.grammar.copy()
        seed = self._seed(setup.sampling)
        return Request(
            tokens=list(prompt.ids),
            boundaries=prompt.boundaries,
            max_length=min(len(prompt.ids) + options.max_new_tokens, self.max_seq_length),
            adapter=setup.name,
            stop_ids=() if options.ignore_eos else setup.assets.stop_ids,
            sampler=Sampler(setup.sampling, seed, sample, options.logits_processor, grammar, options.penalties),
            text=self._text_stream(prompt, setup.assets),
            alternatives=options.logprobs,
        )

    def _text_stream(self, prompt: Encoded, assets: TextAssets) -> TextStream | None:
        if assets.tokenizer is None:
            return None
        context = prompt.ids if prompt.continued else ()
        return TextStream(assets.tokenizer, self.options.stops, context, self.options.keep_special)

    def _seed(self, sampling: Sampling) -> int:
        """Without a seed, a sampled reply draws one from PyTorch's generator."""
        if self.options.seed is None and sampling.temperature > 0:
            return int(torch.randint(2**62, (), device="cpu"))
        return int(self.options.seed or 0)

    def _encode(self, index: int) -> Encoded:
        try:
            return self._encode_one(_as_list(self._prompts[index]), self._setups[index].assets)
        except LitCacheError as error:
            error_type = PromptTooLongError if isinstance(error, PromptTooLongError) else LitCacheError
            raise error_type(f"Prompt {index + 1}: {error}" if self._batched else str(error)) from error

    def _encode_one(self, prompt: Any, assets: TextAssets) -> Encoded:
        if not is_single(prompt):
            raise LitCacheError("A prompt's items must be all messages or all token ids; batches do not nest.")
        if isinstance(prompt, str) or isinstance(prompt[0], Mapping):
            encoded = encode_prompt(
                assets.require_tokenizer(),
                prompt,
                self.options.sys_prompt,
                self.options.raw,
                self.options.template_kwargs,
                self.max_seq_length,
            )
        elif self.options.sys_prompt is not None or self.options.template_kwargs:
            raise LitCacheError("sys_prompt and template_kwargs cannot be added to token ids. Give the prompt as text.")
        else:
            encoded = Encoded(prompt)
        if len(encoded.ids) >= self.max_seq_length:
            raise PromptTooLongError(
                f"The prompt has {len(encoded.ids)} tokens, which leaves no room for a reply in a context of "
                f"{self.max_seq_length} (max_seq_length). Shorten it."
            )
        return encoded._replace(ids=token_list(encoded.ids, self.vocab_size, "The prompt"))
