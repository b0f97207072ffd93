"""From prompts and their options to requests. Everything is checked before anything is computed."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from litcache.errors import LitCacheError, PromptTooLongError, is_integer, token_list
from litcache.generate.grammar import Grammar
from litcache.generate.options import GenerationOptions
from litcache.generate.request import Request
from litcache.generate.sampling import Sampler
from litcache.text.assets import TextAssets
from litcache.text.messages import Message
from litcache.text.openings import shared_beginning
from litcache.text.prompts import Encoded, encode_prompt
from litcache.text.streaming import TextStream

Prompt = str | Sequence[Message] | Sequence[int] | Tensor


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
    prompt: Any, options: GenerationOptions, assets: TextAssets, vocab_size: int, max_seq_length: int
) -> list[int]:
    """The ids that later prompts begin with, if they carry on from this one. Ids are taken as they are."""
    prompt = _as_list(prompt)
    if not is_single(prompt):
        raise LitCacheError("prefill takes one prompt, not a batch. Call it for each.")
    ids = next(iter(Job(prompt, options, assets, vocab_size, max_seq_length))).tokens  # checks it as any prompt
    if isinstance(prompt, str) or isinstance(prompt[0], Mapping):
        ids = shared_beginning(
            assets.require_tokenizer(), prompt, options.sys_prompt, options.raw, options.template_kwargs, max_seq_length
        )
    if not ids:
        raise LitCacheError("The text is too short to prefill: its only token may merge with what follows.")
    return ids


class Job:
    """The prompts of one call, with their options. Iterating makes the requests: each prompt's samples in turn."""

    def __init__(
        self, prompt: Any, options: GenerationOptions, assets: TextAssets, vocab_size: int, max_seq_length: int
    ) -> None:
        self.options = options
        self.assets = assets
        self.vocab_size = vocab_size
        self.max_seq_length = max_seq_length
        self._sampling = options.sampling(assets.generation_config)
        if options.stops:
            assets.require_tokenizer()
        self._grammar = Grammar.of(options.schema, assets, vocab_size) if options.schema else None

        prompt = _as_list(prompt)
        self._batched = not is_single(prompt)
        self._prompts: Sequence[Any] = prompt if self._batched else [prompt]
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

    def __iter__(self) -> Iterator[Request]:
        for index in range(len(self._prompts)):
            encoded = self._only_prompt or self._encode(index)
            for sample in range(self.options.num_samples):
                yield self._request(encoded, sample)

    def _request(self, prompt: Encoded, sample: int) -> Request:
        options = self.options
        grammar = None if self._grammar is None else self._grammar.copy()
        return Request(
            tokens=list(prompt.ids),
            boundaries=prompt.boundaries,
            max_length=min(len(prompt.ids) + options.max_new_tokens, self.max_seq_length),
            stop_ids=() if options.ignore_eos else self.assets.stop_ids,
            sampler=Sampler(self._sampling, self._seed(), sample, options.logits_processor, grammar, options.penalties),
            text=self._text_stream(prompt),
            alternatives=options.logprobs,
        )

    def _text_stream(self, prompt: Encoded) -> TextStream | None:
        if self.assets.tokenizer is None:
            return None
        context = prompt.ids if prompt.continued else ()
        return TextStream(self.assets.tokenizer, self.options.stops, context, self.options.keep_special)

    def _seed(self) -> int:
        """Without a seed, a sampled reply draws one from PyTorch's generator."""
        if self.options.seed is None and self._sampling.temperature > 0:
            return int(torch.randint(2**62, (), device="cpu"))
        return int(self.options.seed or 0)

    def _encode(self, index: int) -> Encoded:
        try:
            return self._encode_one(_as_list(self._prompts[index]))
        except LitCacheError as error:
            error_type = PromptTooLongError if isinstance(error, PromptTooLongError) else LitCacheError
            raise error_type(f"Prompt {index + 1}: {error}" if self._batched else str(error)) from error

    def _encode_one(self, prompt: Any) -> Encoded:
        if not is_single(prompt):
            raise LitCacheError("A prompt's items must be all messages or all token ids; batches do not nest.")
        if isinstance(prompt, str) or isinstance(prompt[0], Mapping):
            encoded = encode_prompt(
                self.assets.require_tokenizer(),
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
