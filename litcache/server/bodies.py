"""What the bodies of all routes have in common: how they are read, and the fields that steer sampling."""

from abc import abstractmethod
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from litcache.files import parse_json
from litcache.generate.options import GenerationOptions
from litcache.generate.penalties import Penalties
from litcache.server.refusals import Refusal
from litcache.server.served import ServedModel
from litcache.server.writers import ReplyWriter

MAX_CHOICES = 128
MAX_ITEMS = 100_000  # in a list, such as the messages, or the tokens to decode, which is done holding the GIL
UNTIL_THE_CONTEXT_IS_FULL = 2**31  # as max_new_tokens

_LONGEST_TOKEN_ID = 9  # in digits

# Each row has the names of one field in the different APIs, so that an error can name the right one.
_SYNONYMS = (
    ("max_tokens", "max_completion_tokens", "max_output_tokens", "max_new_tokens"),
    ("messages", "input", "prompt"),
    ("system", "instructions"),
    ("stop", "stop_sequences"),
    ("tools", "functions"),
    ("tool_choice", "function_call"),
    ("reasoning_effort", "reasoning", "thinking"),
)

_Item = TypeVar("_Item")
_OwnBody = TypeVar("_OwnBody", bound="Body")

# Without fail_fast, pydantic would make an error for each wrong item.
ListOf = Annotated[list[_Item], Field(max_length=MAX_ITEMS, fail_fast=True)]
TokenCount = Annotated[int, Field(ge=1)]
StopString = Annotated[str, Field(max_length=1024)]
StopStrings = Annotated[ListOf[StopString], Field(max_length=32)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]


class OpenObject(BaseModel):
    """An object in a conversation. Clients add fields of their own to those, such as ids and marks for caching."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _leave_out_nulls(cls, given: Any) -> Any:
        """Makes null mean the default. This call into Python also lets other threads run during a long list."""
        if isinstance(given, dict):
            return {name: value for name, value in given.items() if value is not None}
        return given


class ClosedObject(OpenObject):
    """An object of settings, which may have no field but those that we know."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_an_unknown_field(cls, given: Any) -> Any:
        """Refuses the first unknown field. pydantic would make an error for each, and hold the GIL all the while."""
        if isinstance(given, dict):
            known = {field.alias or name for name, field in cls.model_fields.items()}
            for name, value in given.items():
                if name not in known and value is not None:
                    raise ValueError(f"{name[:60]} is not supported")
        return given


def text_as_list(key: str, **fields: str) -> BeforeValidator:
    """Lets a string stand for a list of one object, which has it under this key beside the other `fields`."""
    return BeforeValidator(lambda given: [{key: given, **fields}] if isinstance(given, str) else given)


class Body(ClosedObject):
    """The body of a call."""

    # Parameters that cannot change a reply, whatever their values.
    hints: ClassVar[tuple[str, ...]] = (
        "metadata",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "safety_identifier",
        "service_tier",
        "user",
    )
    # Parameters that we lack, and the values with which they ask for nothing.
    neutral_values: ClassVar[dict[str, tuple[Any, ...]]] = {}

    model: Any = None  # a named adapter; anything else is the model itself

    @classmethod
    def parse(cls: type[_OwnBody], data: bytes) -> _OwnBody:
        """Reads a body, and refuses by name whatever in it would be ignored."""
        known = {}
        for name, value in _json_object(data).items():
            if value is None:
                continue
            if name in cls.model_fields:
                known[name] = value
            elif name not in cls.hints and value not in cls.neutral_values.get(name, ()):
                raise cls._refusal_of(name)
        try:
            return cls.model_validate(known)
        except ValidationError as error:
            raise _first_refusal(error) from None

    @classmethod
    def _refusal_of(cls, unknown: str) -> Refusal:
        ours = [name for names in _SYNONYMS if unknown in names for name in names if name in cls.model_fields]
        if ours:
            return Refusal.unsupported(unknown, f"This route has {ours[0]} for that.")
        return Refusal.unsupported(unknown[:60])


class GeneratingBody(Body):
    """The body of a call that the model replies to. Every route takes these fields, even if its API lacks them."""

    temperature: Annotated[float, Field(ge=0)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: _Penalty = 0
    frequency_penalty: _Penalty = 0
    logit_bias: dict[str, Any] = {}  # `_biases` checks it, and stops at the first mistake
    seed: int | None = None
    ignore_eos: bool = False
    stream: bool = False

    @abstractmethod
    def writer(self, served: ServedModel) -> ReplyWriter:
        """Makes the call's requests, and returns what puts their replies into this route's shape."""

    def options(self, served: ServedModel, **others: Any) -> GenerationOptions:
        """The call's options: those for sampling, and the `others` that its route gives.

        They are made at once, since they check themselves, and some may be right only beside others.
        """
        biases = self._biases(served.session.config.vocab_size)
        return GenerationOptions(
            adapter=served.adapter(self.model),
            temperature=self.temperature,
            top_k=0 if self.top_k == -1 else self.top_k,  # vLLM's clients turn it off with -1
            top_p=self.top_p,
            min_p=self.min_p,
            repetition_penalty=self.repetition_penalty,
            seed=self.seed,
            ignore_eos=self.ignore_eos,
            penalties=Penalties(self.presence_penalty, self.frequency_penalty, biases),
            **others,
        )

    def _biases(self, vocab_size: int) -> dict[int, float]:
        for key, bias in self.logit_bias.items():
            if not key.isdecimal() or len(key) > _LONGEST_TOKEN_ID or int(key) >= vocab_size:
                raise Refusal(f"The keys of logit_bias must be token ids below {vocab_size}.", "logit_bias")
            if type(bias) not in (int, float) or not -100 <= bias <= 100:
                raise Refusal("The values of logit_bias must be numbers from -100 to 100.", "logit_bias")
        return {int(key): float(bias) for key, bias in self.logit_bias.items()}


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
    problem = "Input should be an object" if first["type"] == "model_type" else first["msg"]  # that would name a class
    return Refusal(f"{'.'.join(path)[:100]}: {problem[:300]}.", path[0] if path else None)
