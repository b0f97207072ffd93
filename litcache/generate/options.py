"""How replies are to be generated, as one value."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from litcache.errors import LitCacheError, OptionError, check_integer, is_integer
from litcache.generate.grammar import Schema, read_schema
from litcache.generate.penalties import Penalties
from litcache.generate.sampling import LogitsProcessor, Sampling
from litcache.text.calls.tools import Toolbox, ToolChoice, ToolDefinitions, read_toolbox
from litcache.text.effort import EFFORTS

AdapterNames = str | Sequence[str | None] | None  # one for all prompts, or one for each; None is the default adapter


@dataclass(frozen=True, kw_only=True)
class GenerationOptions:
    """The arguments of `LLM.complete` other than the prompt, which that method describes. It checks itself."""

    sys_prompt: str | None = None
    max_new_tokens: int = 256
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    logits_processor: LogitsProcessor | None = None
    stop: str | Sequence[str] | None = None
    seed: int | None = None
    num_samples: int = 1
    raw: bool = False
    ignore_eos: bool = False
    template_kwargs: Mapping[str, Any] | None = None
    logprobs: int | None = None
    json_schema: Schema | None = None
    adapter: AdapterNames = None
    tools: ToolDefinitions | None = None
    tool_choice: ToolChoice = "auto"
    reasoning_effort: str | None = None
    continue_final_message: bool = False
    truncate: bool = False

    # Only the server sets these.
    penalties: Penalties = field(default_factory=Penalties)
    parallel_tool_calls: bool = True  # if not, a reply ends with its first call
    content_only: bool = False  # `stop` and `json_schema` apply to the content, and not to thinking or calls

    def __post_init__(self) -> None:
        self.sampling({})  # which checks the sampling options
        if self.schema is not None and self.ignore_eos:
            raise LitCacheError("json_schema cannot go with ignore_eos, since nothing may follow the JSON. Drop one.")
        check_integer("max_new_tokens", self.max_new_tokens)
        check_integer("num_samples", self.num_samples)
        if self.logprobs is not None:
            check_integer("logprobs", self.logprobs, minimum=0)
        self._require("seed", is_integer(self.seed), "a whole number")
        self._require("sys_prompt", isinstance(self.sys_prompt, str), "text")
        self._require("template_kwargs", isinstance(self.template_kwargs, dict), "a dict")
        self._require("logits_processor", callable(self.logits_processor), "a function")
        self._require("stop", _are_stop_strings(self.stops), "a string or a list of strings, none of them empty")
        self._require("adapter", _are_names(self.adapter), "an adapter's name, or a list with one for each prompt")
        if self.reasoning_effort is not None and self.reasoning_effort not in EFFORTS:
            message = f"reasoning_effort must be one of {', '.join(EFFORTS)}, not {self.reasoning_effort!r:.60}."
            raise OptionError(message, "reasoning_effort")
        self._check_tools()

    @property
    def stops(self) -> Sequence[str]:
        """`stop` as a list."""
        if isinstance(self.stop, str):
            return [self.stop]
        return self.stop or []

    @cached_property
    def schema(self) -> str | None:
        """`json_schema` as JSON text."""
        return None if self.json_schema is None else read_schema(self.json_schema)

    @cached_property
    def toolbox(self) -> Toolbox | None:
        """`tools` and `tool_choice`; None if no tool is on offer."""
        return read_toolbox(self.tools, self.tool_choice, self.parallel_tool_calls)

    @property
    def thinks_before_json(self) -> bool:
        """Whether `json_schema` is for the content. Otherwise all of `Completion.text` is the JSON."""
        return self.content_only or self.toolbox is not None or self.reasoning_effort is not None

    @property
    def chat_option(self) -> str | None:
        """The name of an option that is set, and that means something only in a conversation."""
        values = {
            "tools": self.toolbox,
            "reasoning_effort": self.reasoning_effort,
            "continue_final_message": self.continue_final_message,
            "truncate": self.truncate,
        }
        return next((name for name, value in values.items() if value), None)

    def sampling(self, generation_config: Mapping[str, Any]) -> Sampling:
        """The sampling options, with the checkpoint's in place of those left unset."""
        return Sampling.resolve(
            generation_config,
            temperature=self.temperature,
            top_k=self.top_k,
            top_p=self.top_p,
            min_p=self.min_p,
            repetition_penalty=self.repetition_penalty,
        )

    def _check_tools(self) -> None:
        toolbox = self.toolbox
        if toolbox is not None and (self.template_kwargs or {}).get("tools") is not None:
            raise OptionError("tools are given twice, also in template_kwargs. Leave those out.", "tools")
        if toolbox is not None and self.ignore_eos and (toolbox.is_required or toolbox.is_strict):
            raise OptionError("Calls that are strict or required cannot go with ignore_eos. Drop it.", "ignore_eos")
        if self.continue_final_message and (self.schema is not None or (toolbox is not None and toolbox.is_required)):
            message = "A message that has been begun cannot be kept to a schema or to calls. Leave one of them out."
            raise OptionError(message, "continue_final_message")

    def _require(self, name: str, is_right: bool, description: str) -> None:
        """Refuses an option that is set, and is not right."""
        value = getattr(self, name)
        if value is not None and not is_right:
            raise LitCacheError(f"{name} must be {description}, not {value!r}.")


def _are_names(adapter: object) -> bool:
    names = adapter if isinstance(adapter, list | tuple) else [adapter]
    return all(isinstance(name, str | None) for name in names)


def _are_stop_strings(stops: object) -> bool:
    return isinstance(stops, list | tuple) and all(isinstance(stop, str) and stop != "" for stop in stops)
