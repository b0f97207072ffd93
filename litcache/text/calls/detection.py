"""Finds the formats in which a model writes: its template renders a sample call, and each format tries to parse it."""

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import TypeVar
from weakref import WeakKeyDictionary

from litcache.text.calls.formats import (
    CALL_FORMATS,
    HARMONY_CALL,
    HERMES,
    QWEN_XML,
    TAG,
    THINK_TAGS,
    THINKING_FORMATS,
    CallFormat,
    ThinkingFormat,
)
from litcache.text.calls.marks import TagMarks
from litcache.text.calls.parser import ReplyFormat, ReplyRules, Stage, new_parser
from litcache.text.calls.probes import SAMPLE_CALL, SAMPLE_PARAMETERS, probe
from litcache.text.calls.response_template import declared_calls, declared_thinking
from litcache.text.parts import join_parts
from litcache.text.tokenizer import Tokenizer

_EitherFormat = TypeVar("_EitherFormat", ThinkingFormat, CallFormat)

_KNOWN: WeakKeyDictionary[Tokenizer, dict[str, "ModelFormats"]] = WeakKeyDictionary()


def formats_of(tokenizer: Tokenizer, template: str) -> "ModelFormats":
    """The formats of a tokenizer under one of its templates. They are found once, and kept as long as the tokenizer."""
    by_template = _KNOWN.setdefault(tokenizer, {})
    if template not in by_template:
        by_template[template] = ModelFormats(template, tokenizer.added_tokens, tokenizer.response_template)
    return by_template[template]


class ModelFormats:
    """The formats of one tokenizer under one chat template.

    Attributes:
        without_tools: The format of a reply that may make no calls.
    """

    def __init__(self, template: str, added_tokens: Mapping[int, str], response_template: object) -> None:
        self._template = template
        self._added_tokens = added_tokens
        self._response_template = response_template
        thinking = self._thinking_format()
        marks = TagMarks(added_tokens, (thinking or THINK_TAGS).text)
        self.without_tools = ReplyFormat(thinking or THINK_TAGS, can_think=thinking is not None, calls=(), marks=marks)

    @functools.cached_property
    def with_tools(self) -> ReplyFormat | None:
        """The format of a reply that may make calls. It is None if the template writes them in one that we lack."""
        found = self._call_format()
        if found == HERMES:  # Qwen's models know both, and slip from one into the other
            return self._reply_format(HERMES, QWEN_XML)
        if found == QWEN_XML:
            return self._reply_format(QWEN_XML, HERMES)
        return None if found is None else self._reply_format(found)

    def _call_format(self) -> CallFormat | None:
        declared = declared_calls(self._response_template)
        candidates = [each for each in CALL_FORMATS.values() if each != HARMONY_CALL]
        if self.without_tools.is_harmony:
            candidates = [HARMONY_CALL]
        elif declared is not None:  # ours go first if they have its tag, since they know the white space too
            candidates = [*(each for each in candidates if each.opening == declared.opening), declared, *candidates]

        sample = probe(self._template).sample_reply
        if sample is None:  # the template writes no calls, so only tags can tell
            return declared or self._first_known(candidates, lambda each: each.opening + each.closing) or HERMES
        parsing = [each for each in candidates if self._parses(sample, each)]
        # A list parses without its closing tag, which some templates forget. A format whose tag is there goes first.
        closed = [each for each in parsing if all(tag in sample for tag in TAG.findall(each.closing))]
        return next(iter(closed or parsing), None)

    def _thinking_format(self) -> ThinkingFormat | None:
        known = self._first_known(THINKING_FORMATS, lambda each: each.text)
        declared = declared_thinking(self._response_template)
        if declared is None or (known is not None and known.opening == declared.opening):
            return known
        return declared

    def _first_known(
        self, formats: Iterable[_EitherFormat], text_of: Callable[[_EitherFormat], str]
    ) -> _EitherFormat | None:
        """The first format whose tags are all in the template, or else the first whose tags are all tokens."""
        tags = {each: TAG.findall(text_of(each)) for each in formats}
        for known in (self._template, set(self._added_tokens.values())):
            for each, own in tags.items():
                if own and all(tag in known for tag in own):
                    return each
        return None

    def _reply_format(self, *calls: CallFormat) -> ReplyFormat:
        text = " ".join([self.without_tools.thinking.text, *(each.text for each in calls)])
        return replace(self.without_tools, calls=calls, marks=TagMarks(self._added_tokens, text))

    def _parses(self, sample: str, call_format: CallFormat) -> bool:
        reply_format = self._reply_format(call_format)
        parser = new_parser(reply_format, ReplyRules({SAMPLE_CALL.name: SAMPLE_PARAMETERS}), Stage.OPEN)
        return join_parts(parser.push(reply_format.marks.marked(sample), last=True)).tool_calls == [SAMPLE_CALL]
