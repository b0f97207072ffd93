"""The bodies of requests, and what they mean as arguments of `LLM.complete`."""

from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from litcache.errors import LitCacheError
from litcache.files import parse_json
from litcache.generate.penalties import Penalties
from litcache.text.messages import read_messages

MAX_CHOICES = 128

Penalty = Annotated[float, Field(ge=-2, le=2)]
Kind = TypeVar("Kind", bound="Body")

_LABELS = ("model", "user", "metadata", "safety_identifier", "prompt_cache_key")  # which change no reply


class Refusal(Exception):
    """An error as OpenAI gives one."""

    def __init__(self, message: str, param: str | None = None, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        kinds = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}
        self.status = status
        self.body = {
            "error": {
                "message": message,
                "type": kinds.get(status, "invalid_request_error"),
                "param": param,
                "code": code,
            }
        }

    @classmethod
    def of(cls, error: BaseException) -> "Refusal":
        if isinstance(error, LitCacheError):
            return cls(str(error), code="context_length_exceeded" if "max_seq_length" in str(error) else None)
        return error if isinstance(error, Refusal) else cls(f"The server failed ({type(error).__name__}).", status=500)


def _unsupported(param: str, remedy: str = "Leave it out.") -> Refusal:
    return Refusal(f"{param} is not supported as given. {remedy}", param, code="unsupported_parameter")


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class _StreamOptions(_Strict):
    include_usage: bool | None = None
    include_obfuscation: Literal[False] | None = None


class _ResponseFormat(_Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: dict[str, Any] | None = None

    def wanted_schema(self) -> dict[str, Any] | None:
        if self.type != "json_schema":
            return {"type": "object"} if self.type == "json_object" else None
        if not isinstance(schema := (self.json_schema or {}).get("schema"), dict):
            raise Refusal("response_format.json_schema needs a schema, as an object.", "response_format")
        return schema


class Body(_Strict):
    _neutral: ClassVar[dict[str, tuple[Any, ...]]] = {}  # parameters that we lack, and the values that ask nothing

    max_tokens: Annotated[int, Field(ge=1)] | None = None
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    logit_bias: dict[str, Annotated[float, Field(ge=-100, le=100)]] = {}
    stop: (
        Annotated[str, Field(max_length=1024)]
        | Annotated[list[Annotated[str, Field(max_length=1024)]], Field(max_length=32)]
        | None
    ) = None
    seed: int | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    ignore_eos: bool = False
    response_format: _ResponseFormat | None = None
    stream: bool = False
    stream_options: _StreamOptions | None = None

    @classmethod
    def parse(cls: type[Kind], data: bytes) -> Kind:
        try:
            given = parse_json(data.decode("utf-8-sig"), "The body")
        except UnicodeDecodeError:
            raise Refusal("The body is not UTF-8.") from None
        if not isinstance(given, dict):
            raise Refusal("The body must be a JSON object.")
        given = {name: value for name, value in given.items() if value is not None and name not in _LABELS}
        for name in given.keys() - cls.model_fields.keys():
            if given.pop(name) not in cls._neutral.get(name, ()):
                raise _unsupported(name[:60])
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            first = error.errors()[0]
            name = str(first["loc"][0]) if first["loc"] else None
            raise Refusal(f"{'.'.join(map(str, first['loc']))[:100]}: {first['msg']}.", name) from None

    def arguments(self, template: str) -> dict[str, Any]:
        shared = ("temperature", "top_p", "min_p", "repetition_penalty", "stop", "seed", "ignore_eos")
        return {name: getattr(self, name) for name in shared} | {
            "top_k": 0 if self.top_k == -1 else self.top_k,
            "num_samples": self.n,
            "json_schema": self.response_format and self.response_format.wanted_schema(),
        }

    def penalties(self, vocab_size: int) -> Penalties:
        if not all(key.isdecimal() and len(key) < 10 and int(key) < vocab_size for key in self.logit_bias):
            raise Refusal(f"The keys of logit_bias must be token ids below {vocab_size}.", "logit_bias")
        biases = {int(key): bias for key, bias in self.logit_bias.items()}
        return Penalties(self.presence_penalty, self.frequency_penalty, biases)


class TextBody(Body):
    _neutral = {"best_of": (1,), "suffix": ("",), "echo": (False,)}

    prompt: str | list[Any]
    logprobs: Annotated[int, Field(ge=0, le=20)] | None = None

    def arguments(self, template: str) -> dict[str, Any]:
        batch = isinstance(self.prompt, list) and not all(isinstance(item, int) for item in self.prompt)
        if batch and len(self.prompt) * self.n > MAX_CHOICES:
            raise Refusal(f"A request may ask for up to {MAX_CHOICES} replies in all. Split it.", "prompt")
        own = {"prompt": self.prompt, "raw": True, "logprobs": self.logprobs, "max_new_tokens": self.max_tokens or 256}
        return super().arguments(template) | own


class ChatBody(Body):
    _neutral = {"store": (False,), "service_tier": ("auto", "default"), "modalities": (["text"],)}

    messages: Annotated[list[dict[str, Any]], Field(min_length=1)]
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=20)] = 0
    tools: list[dict[str, Any]] = []
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}

    @property
    def functions(self) -> dict[str, Any]:
        """The parameters of each function that the model may call."""
        return {
            x["function"]["name"]: x["function"].get("parameters") for x in self.tools if self.tool_choice == "auto"
        }

    def arguments(self, template: str) -> dict[str, Any]:
        arguments, variables = super().arguments(template), dict(self.chat_template_kwargs)
        if self.top_logprobs and not self.logprobs:
            raise Refusal("top_logprobs needs logprobs to be true.", "top_logprobs")
        self._check_tools(template)
        if self.functions:
            variables["tools"] = self.tools
            if arguments["json_schema"] is not None:
                raise _unsupported("response_format", "It would rule out calling the tools: send one or the other.")
        if arguments["json_schema"] is not None:
            variables.setdefault("enable_thinking", False)  # the schema binds from the first token
        return arguments | {
            "prompt": self._read_messages(),
            "template_kwargs": variables,
            "logprobs": self.top_logprobs if self.logprobs else None,
            "max_new_tokens": self.max_completion_tokens or self.max_tokens or 2**31,
        }

    def _read_messages(self) -> list[dict[str, Any]]:
        try:
            return read_messages(self.messages)
        except LitCacheError as error:
            raise Refusal(str(error), "messages") from error

    def _check_tools(self, template: str) -> None:
        if self.tool_choice not in ("auto", "none"):
            raise _unsupported("tool_choice", "Use auto or none; to force a form, use response_format.")
        for tool in self.tools:
            function = tool.get("function")
            if not isinstance(function, dict) or not isinstance(function.get("name"), str):
                raise Refusal("Each of tools needs a function with a name.", "tools")
            if function.get("strict") and self.tool_choice == "auto":
                raise _unsupported("tools", "Arguments are not constrained, so leave out strict.")
        if self.functions and "tools" not in template:
            raise _unsupported("tools", "This model's chat template has no place for them.")
