"""From the arguments of `LLM.complete` to requests. Everything is checked before anything is computed."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields
from typing import Any

import torch
from torch import Tensor

from litcache.caches.memory import token_list
from litcache.errors import LitCacheError, check_integer, is_integer
from litcache.generate.grammar import Grammar, read_schema
from litcache.generate.request import Request
from litcache.generate.sampling import LogitsProcessor, Sampler, Sampling
from litcache.text.assets import TextAssets
from litcache.text.messages import Message
from litcache.text.prompts import Encoded, encode_prompt
from litcache.text.streaming import TextStream

Prompt = str | Sequence[Message] | Sequence[int] | Tensor


def is_single(prompt: Any) -> bool:
    """A string, a conversation or token ids; any other list is a batch."""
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


class Options:
    """The arguments of `LLM.complete` other than the prompt, checked."""

    def __init__(self, arguments: Mapping[str, Any], generation_config: Mapping[str, Any]) -> None:
        self.sys_prompt: str | None = arguments["sys_prompt"]
        self.max_new_tokens: int = arguments["max_new_tokens"]
        self.logits_processor: LogitsProcessor | None = arguments["logits_processor"]
        self.stop: str | Sequence[str] | None = arguments["stop"]
        self.seed: int | None = arguments["seed"]
        self.num_samples: int = arguments["num_samples"]
        self.raw: bool = arguments["raw"]
        self.ignore_eos: bool = arguments["ignore_eos"]
        self.template_kwargs: Mapping[str, Any] | None = arguments["template_kwargs"]
        self.logprobs: int | None = arguments["logprobs"]
        self.sampling = Sampling.resolve(generation_config, **{f.name: arguments[f.name] for f in fields(Sampling)})
        self.schema = None if arguments["json_schema"] is None else read_schema(arguments["json_schema"])
        if self.schema and self.ignore_eos:
            raise LitCacheError("json_schema cannot go with ignore_eos, since nothing may follow the JSON. Drop one.")
        check_integer("max_new_tokens", self.max_new_tokens)
        check_integer("num_samples", self.num_samples)
        if self.logprobs is not None:
            check_integer("logprobs", self.logprobs, minimum=0)
        expected = {
            "seed": (self.seed is None or is_integer(self.seed), "a whole number"),
            "sys_prompt": (isinstance(self.sys_prompt, str | None), "text"),
            "template_kwargs": (isinstance(self.template_kwargs, dict | None), "a dict"),
            "logits_processor": (self.logits_processor is None or callable(self.logits_processor), "a function"),
        }
        for name, (right, description) in expected.items():
            if not right:
                raise LitCacheError(f"{name} must be {description}, not {getattr(self, name)!r}.")
        self.stops = [self.stop] if isinstance(self.stop, str) else self.stop or []
        if not isinstance(self.stops, list | tuple) or not all(isinstance(stop, str) and stop for stop in self.stops):
            raise LitCacheError(f"stop must be a string or a list of strings, none of them empty, not {self.stop!r}.")


class Job:
    """Iterating over it makes the requests: each prompt's samples in turn."""

    def __init__(self, assets: TextAssets, vocab_size: int, max_seq_length: int, arguments: Mapping[str, Any]) -> None:
        self.assets, self.vocab_size, self.max_seq_length = assets, vocab_size, max_seq_length
        self.options = Options(arguments, assets.generation_config)
        if self.options.stops:
            assets.require_tokenizer()

        self._grammar = Grammar.of(self.options.schema, assets, vocab_size) if self.options.schema else None
        prompt = _as_list(arguments["prompt"])
        self._batched = not is_single(prompt)
        self._prompts: Sequence[Any] = prompt if self._batched else [prompt]
        # The ids of a batch are not kept, but made again as they are needed: it may be very long.
        for index in range(len(self._prompts)):
            encoded = self._encode(index)
        self._only = None if self._batched else encoded

    def __len__(self) -> int:
        return len(self._prompts) * self.options.num_samples

    @property
    def gives_one(self) -> bool:
        return not self._batched and self.options.num_samples == 1

    def __iter__(self) -> Iterator[Request]:
        tokenizer, options = self.assets.tokenizer, self.options
        for index in range(len(self._prompts)):
            ids, boundaries, continued = self._only or self._encode(index)
            for sample in range(options.num_samples):
                unseeded = options.seed is None and options.sampling.temperature > 0
                seed = int(torch.randint(2**62, (), device="cpu")) if unseeded else int(options.seed or 0)
                yield Request(
                    tokens=list(ids),
                    boundaries=boundaries,
                    max_length=min(len(ids) + options.max_new_tokens, self.max_seq_length),
                    stop_ids=() if options.ignore_eos else self.assets.stop_ids,
                    sampler=Sampler(
                        options.sampling, seed, sample, options.logits_processor, self._grammar and self._grammar.copy()
                    ),
                    text=TextStream(tokenizer, options.stops, ids if continued else ()) if tokenizer else None,
                    alternatives=options.logprobs,
                )

    def _encode(self, index: int) -> Encoded:
        try:
            return self._encode_one(_as_list(self._prompts[index]))
        except LitCacheError as error:
            raise LitCacheError(f"Prompt {index + 1}: {error}" if self._batched else str(error)) from error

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
            raise LitCacheError(
                f"The prompt has {len(encoded.ids)} tokens, which leaves no room for a reply in a context of "
                f"{self.max_seq_length} (max_seq_length). Shorten it."
            )
        return encoded._replace(ids=token_list(encoded.ids, self.vocab_size, "The prompt"))
