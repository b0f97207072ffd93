"""The bodies of OpenAI's requests, and what they mean as a prompt and `GenerationOptions`."""

from abc import abstractmethod
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from litcache.errors import LitCacheError
from litcache.files import parse_json
from litcache.generate.job import Job
from litcache.generate.options import GenerationOptions
from litcache.generate.penalties import Penalties
from litcache.server.parsing import CALL_TAGS
from litcache.server.refusals import Refusal
from litcache.server.replies import ChatWriter, ReplyWriter, TextWriter
from litcache.session import Session
from litcache.text.messages import THINKING_TAGS, read_messages

MAX_CHOICES = 128

_LABELS = ("user", "metadata", "safety_identifier", "prompt_cache_key")  # which change no reply
_UNTIL_THE_CONTEXT_IS_FULL = 2**31  # as max_new_tokens
_LONGEST_TOKEN_ID = 9  # in digits

_Penalty = Annotated[float, Field(ge=-2, le=2)]
_StopString = Annotated[str, Field(max_length=1024)]
_StopStrings = Annotated[list[_StopString], Field(max_length=32, fail_fast=True)]


class _Strict(BaseModel):
    """An object that has only known fields, each of exactly its type."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _refuse_an_unknown_field(cls, given: Any) -> Any:
        """Refuses the first unknown field. pydantic would make an error for each, and hold the GIL all the while."""
        if isinstance(given, dict):
            for name in given:
                if name not in cls.model_fields:
                    raise ValueError(f"{name[:60]} is not supported")
        return given


class _StreamOptions(_Strict):
    """The field `stream_options`."""

    include_usage: bool | None = None
    include_obfuscation: Literal[False] | None = None


class _ResponseFormat(_Strict):
    """The field `response_format`."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: dict[str, Any] | None = None

    def wanted_schema(self) -> dict[str, Any] | None:
        if self.type == "text":
            return None
        if self.type == "json_object":
            return {"type": "object"}
        schema = (self.json_schema or {}).get("schema")
        if not isinstance(schema, dict):
            raise Refusal("response_format.json_schema needs a schema, as an object.", "response_format")
        return schema


class Body(_Strict):
    """The fields that both of the completion routes have."""

    # Parameters that we lack, and the values with which they ask for nothing.
    neutral_values: ClassVar[dict[str, tuple[Any, ...]]] = {}

    model: Any = None  # a named adapter; anything else is the model itself
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: _Penalty = 0
    frequency_penalty: _Penalty = 0
    logit_bias: dict[str, Any] = {}  # `_biases` checks it, and stops at the first mistake
    stop: _StopString | _StopStrings | None = None
    seed: int | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    ignore_eos: bool = False
    response_format: _ResponseFormat | None = None
    stream: bool = False
    stream_options: _StreamOptions | None = None

    @classmethod
    def parse(cls, data: bytes) -> "Body":
        """Reads a body, and refuses by name whatever in it would be ignored."""
        known = {}
        for name, value in _json_object(data).items():
            if value is None or name in _LABELS:
                continue
            if name in cls.model_fields:
                known[name] = value
            elif value not in cls.neutral_values.get(name, ()):
                raise Refusal.unsupported(name[:60])
        try:
            return cls.model_validate(known)
        except ValidationError as error:
            raise _first_refusal(error) from None

    @abstractmethod
    def arguments(self, session: Session) -> tuple[Any, GenerationOptions]:
        """The prompt, or the batch of prompts, and how to reply."""

    @abstractmethod
    def writer(self, model_name: str, job: Job) -> ReplyWriter:
        """What puts the job's replies into this route's shape."""

    @property
    def wants_usage(self) -> bool:
        """Whether a stream ends with a chunk that counts the tokens."""
        return self.stream_options is not None and bool(self.stream_options.include_usage)

    def adapter(self, session: Session) -> str | None:
        """The named adapter that `model` asks for. Any other name gets the model itself."""
        return self.model if self.model in session.adapter_names else None

    def _common_options(self, session: Session) -> GenerationOptions:
        vocab_size = session.config.vocab_size
        return GenerationOptions(
            adapter=self.adapter(session),
            temperature=self.temperature,
            top_k=0 if self.top_k == -1 else self.top_k,  # vLLM's clients turn it off with -1
            top_p=self.top_p,
            min_p=self.min_p,
            repetition_penalty=self.repetition_penalty,
            stop=self.stop,
            seed=self.seed,
            num_samples=self.n,
            ignore_eos=self.ignore_eos,
            json_schema=None if self.response_format is None else self.response_format.wanted_schema(),
            penalties=Penalties(self.presence_penalty, self.frequency_penalty, self._biases(vocab_size)),
        )

    def _biases(self, vocab_size: int) -> dict[int, float]:
        for key, bias in self.logit_bias.items():
            if not key.isdecimal() or len(key) > _LONGEST_TOKEN_ID or int(key) >= vocab_size:
                raise Refusal(f"The keys of logit_bias must be token ids below {vocab_size}.", "logit_bias")
            if type(bias) not in (int, float) or not -100 <= bias <= 100:
                raise Refusal("The values of logit_bias must be numbers from -100 to 100.", "logit_bias")
        return {int(key): float(bias) for key, bias in self.logit_bias.items()}


class TextBody(Body):
    """The body of /v1/completions."""

    neutral_values = {"best_of": (1,), "suffix": ("",), "echo": (False,)}

    prompt: str | list[Any]
    logprobs: Annotated[int, Field(ge=0, le=20)] | None = None

    def arguments(self, session: Session) -> tuple[Any, GenerationOptions]:
        is_batch = isinstance(self.prompt, list) and not all(isinstance(item, int) for item in self.prompt)
        if is_batch and len(self.prompt) * self.n > MAX_CHOICES:
            raise Refusal(f"A request may ask for up to {MAX_CHOICES} replies in all. Split it.", "prompt")
        common = self._common_options(session)
        max_new_tokens = self.max_tokens or common.max_new_tokens
        return self.prompt, replace(common, raw=True, logprobs=self.logprobs, max_new_tokens=max_new_tokens)

    def writer(self, model_name: str, job: Job) -> ReplyWriter:
        return TextWriter(model_name, job)


class ChatBody(Body):
    """The body of /v1/chat/completions."""

    neutral_values = {"store": (False,), "service_tier": ("auto", "default"), "modalities": (["text"],)}

    messages: Annotated[list[dict[str, Any]], Field(min_length=1, fail_fast=True)]
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=20)] = 0
    tools: Annotated[list[dict[str, Any]], Field(fail_fast=True)] = []
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}

    def arguments(self, session: Session) -> tuple[Any, GenerationOptions]:
        common = self._common_options(session)
        if self.top_logprobs and not self.logprobs:
            raise Refusal("top_logprobs needs logprobs to be true.", "top_logprobs")
        self._check_tools()

        variables = dict(self.chat_template_kwargs)
        if self._offers_tools:
            variables["tools"] = self.tools
            if "tools" not in session.assets_of(self.adapter(session)).require_tokenizer().template_for(variables):
                raise Refusal.unsupported("tools", "This model's chat template has no place for them.")
            if common.json_schema is not None:
                remedy = "It would rule out calling the tools: send one or the other."
                raise Refusal.unsupported("response_format", remedy)
        if common.json_schema is not None:
            variables.setdefault("enable_thinking", False)  # the schema binds from the first token

        options = replace(
            common,
            template_kwargs=variables,
            logprobs=self.top_logprobs if self.logprobs else None,
            max_new_tokens=self.max_completion_tokens or self.max_tokens or _UNTIL_THE_CONTEXT_IS_FULL,
            # A tokenizer may have these as special tokens, which the text must then keep for the parser.
            keep_special=THINKING_TAGS + CALL_TAGS if self._offers_tools else THINKING_TAGS,
        )
        return self._read_messages(), options

    def writer(self, model_name: str, job: Job) -> ReplyWriter:
        offered = self.tools if self._offers_tools else []
        functions = {tool["function"]["name"]: tool["function"].get("parameters") for tool in offered}
        return ChatWriter(model_name, job, functions, self.parallel_tool_calls)

    @property
    def _offers_tools(self) -> bool:
        return bool(self.tools) and self.tool_choice == "auto"

    def _read_messages(self) -> list[dict[str, Any]]:
        try:
            return read_messages(self.messages)
        except LitCacheError as error:
            raise Refusal(str(error), "messages") from error

    def _check_tools(self) -> None:
        if self.tool_choice not in ("auto", "none"):
            raise Refusal.unsupported("tool_choice", "Use auto or none; to force a form, use response_format.")
        for tool in self.tools:
            function = tool.get("function")
            if not isinstance(function, dict) or not isinstance(function.get("name"), str):
                raise Refusal("Each of tools needs a function with a name.", "tools")
            if function.get("strict") and self._offers_tools:
                raise Refusal.unsupported("tools", "Arguments are not constrained, so leave out strict.")


def _json_object(data: bytes) -> dict[str, Any]:
    try:
        value = parse_json(data.decode("utf-8-sig"), "The body")
    except UnicodeDecodeError:
        raise Refusal("The body is not UTF-8.") from None
    if not isinstance(value, dict):
        raise Refusal("The body must be a JSON object.")
    return value


def _first_refusal(error: ValidationError) -> Refusal:
    first = error.errors(include_url=False, include_context=False, include_input=False)[0]
    path = [str(step) for step in first["loc"]]
    return Refusal(f"{'.'.join(path)[:100]}: {first['msg']}.", path[0] if path else None)
