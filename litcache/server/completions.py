"""OpenAI's /v1/completions, which continues a text, and with `echo` scores it."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any

from pydantic import Field

from litcache.generate.job import Job
from litcache.generate.request import Request
from litcache.generate.sampling import TokenLogprob
from litcache.generate.scoring import ScoringRequest
from litcache.server.bodies import MAX_CHOICES
from litcache.server.choices import ChoicesBody, ChoicesWriter
from litcache.server.logprobs import TokenSpeller, finite
from litcache.server.refusals import Refusal
from litcache.server.served import ServedModel
from litcache.server.worker import ChoiceProgress
from litcache.server.writers import JsonObject, ReplyWriter


class TextBody(ChoicesBody):
    """The body of /v1/completions."""

    neutral_values = {"best_of": (1,), "suffix": ("",)}

    prompt: str | list[Any]
    max_tokens: Annotated[int, Field(ge=0)] = 256
    logprobs: Annotated[int, Field(ge=0, le=20)] | None = None
    echo: bool = False

    def writer(self, served: ServedModel) -> ReplyWriter:
        is_batch = isinstance(self.prompt, list) and not all(isinstance(item, int) for item in self.prompt)
        prompts = list(self.prompt) if is_batch else [self.prompt]
        if len(prompts) * self.n > MAX_CHOICES:
            raise Refusal(f"A request may ask for up to {MAX_CHOICES} replies in all. Split it.", "prompt")

        wants_reply = self.max_tokens > 0
        options = self.options(
            served,
            **self.choice_options(),
            raw=True,
            logprobs=self.logprobs if wants_reply or self.echo else None,
            max_new_tokens=max(1, self.max_tokens),
        )
        # A job keeps room for a reply, but a prompt that gets none may fill the context.
        max_seq_length = served.max_seq_length if wants_reply else served.max_seq_length + 1
        job = served.session.job(self.prompt, options, max_seq_length)
        is_scored = self.echo and self.logprobs is not None
        requests = served.session.echo_requests(job, wants_reply) if is_scored or not wants_reply else list(job)

        echoes = None
        if self.echo:
            decode = served.tokenizer(self.model).decode
            texts = [each if isinstance(each, str) else decode(each, skip_special_tokens=False) for each in prompts]
            echoes = [text for text in texts for _ in range(self.n)]
        return TextWriter(served.name_of(self.model), job, requests, self.wants_usage, echoes)


class TextWriter(ChoicesWriter):
    """Writes the response of /v1/completions. With `echoes`, each choice begins with that text of its prompt."""

    id_prefix = "cmpl"
    whole_object = "text_completion"
    chunk_object = "text_completion"

    def __init__(
        self, model_name: str, job: Job, requests: Sequence[Request], with_usage: bool, echoes: list[str] | None
    ) -> None:
        super().__init__(model_name, job, requests, with_usage)
        self._has_echo = echoes is not None
        self._unsent_echoes = dict(enumerate(echoes or ()))
        self._text_offsets = [0] * len(requests)

    def choices(self, progress: ChoiceProgress) -> Iterator[JsonObject]:
        index = progress.choice
        if (echo := self._unsent_echoes.pop(index, None)) is not None:
            logprobs = self.speller and self._prompt_columns(index, echo, self.speller)
            yield {"index": index, "text": echo, "logprobs": logprobs, "finish_reason": None}
        logprobs = self.speller and self._reply_columns(progress, self.speller)
        yield {"index": index, "text": progress.text, "logprobs": logprobs, "finish_reason": progress.finish_reason}

    def is_slow(self, progress: ChoiceProgress) -> bool:
        return progress.choice in self._unsent_echoes

    def joined(self, index: int, chunks: Sequence[JsonObject]) -> JsonObject:
        return {"text": "".join(chunk["text"] for chunk in chunks)}

    def _prompt_columns(self, index: int, echo: str, speller: TokenSpeller) -> JsonObject:
        """The `logprobs` of an echoed prompt. Its first token has none."""
        request = self.requests[index]
        assert isinstance(request, ScoringRequest)
        first, *others = request.tokens[: request.prompt_length]
        # Counted from the end, since the tokenizer may have put a token or a space before the text.
        self._text_offsets[index] = len(echo) - sum(map(speller.character_count, others))
        columns = self._columns(index, request.scored, speller)
        unscored = {"tokens": speller.as_text(first), "token_logprobs": None, "top_logprobs": None, "text_offset": 0}
        return {name: [unscored[name], *values] for name, values in columns.items()}

    def _reply_columns(self, progress: ChoiceProgress, speller: TokenSpeller) -> JsonObject:
        # Evaluators find where the prompt ends by counting back, so after an echo even an end token has its entry.
        entries = progress.logprobs if self._has_echo else self.shown_logprobs(progress)
        return self._columns(progress.choice, entries, speller)

    def _columns(self, index: int, entries: Sequence[TokenLogprob], speller: TokenSpeller) -> JsonObject:
        """Log-probabilities as this route has them: four lists, with an item for each token."""
        columns: JsonObject = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for entry in entries:
            top: dict[str, float] = {}
            for token, logprob in entry.alternatives.items():  # the likeliest first, and two may be spelled alike
                top.setdefault(speller.as_text(token), finite(logprob))
            columns["tokens"].append(speller.as_text(entry.token_id))
            columns["token_logprobs"].append(finite(entry.logprob))
            columns["top_logprobs"].append(top)
            columns["text_offset"].append(max(0, self._text_offsets[index]))
            self._text_offsets[index] += speller.character_count(entry.token_id)
        return columns
