"""How one call's replies are prompted, constrained and parsed, which depends on the model's formats."""

import json
import warnings
from dataclasses import replace

from litcache.errors import LitCacheError, OptionError, UnenforcedWarning
from litcache.generate.argument_grammar import closed
from litcache.generate.enforceable import enforceable, schema_problem
from litcache.generate.grammar import Grammar, vocabulary
from litcache.generate.options import GenerationOptions
from litcache.generate.reply_grammar import ReplyGrammar
from litcache.text.assets import TextAssets
from litcache.text.calls.detection import formats_of
from litcache.text.calls.parser import ReplyFormat, ReplyRules, Stage, new_parser
from litcache.text.calls.schemas import JsonSchema
from litcache.text.calls.tools import Toolbox
from litcache.text.effort import with_effort
from litcache.text.prompts import Encoded
from litcache.text.reply_stream import ReplyStream

_PROMPT_ENDING_TOKENS = 32  # enough to hold a spelled-out tag, and white space after it


class ReplyPlan:
    """What a call's options come to under one tokenizer. Making it checks them against the model.

    Attributes:
        template_kwargs: The chat template's variables, apart from the tools.
        leaves_calls_unparsed: Whether tools are offered to a model whose calls we cannot read.
        stop_ids: The tokens that end a reply.
        unenforced: What the schemas ask for and the grammar cannot enforce, by field.
    """

    def __init__(self, options: GenerationOptions, assets: TextAssets, vocab_size: int) -> None:
        self.unenforced: list[str] = []
        self._options = options
        self._assets = assets
        self._vocab_size = vocab_size
        self._tokenizer = assets.require_tokenizer()
        self._grammars: dict[Stage, Grammar] = {}

        toolbox = options.toolbox
        tools_variable = {} if toolbox is None else {"tools": toolbox.definitions}
        template = self._tokenizer.template_for({**(options.template_kwargs or {}), **tools_variable})
        self.template_kwargs = with_effort(options.template_kwargs, options.reasoning_effort, template)
        self.leaves_calls_unparsed = toolbox is not None and formats_of(self._tokenizer, template).with_tools is None
        if toolbox is not None and self.leaves_calls_unparsed:
            _warn_of_unparsed_calls(toolbox, options.schema)
            toolbox = None  # the template still shows them
        self._format = self._reply_format(template, toolbox)
        self.stop_ids = assets.stop_ids | self._ids_that_end_calls()

        schema = None
        if options.schema is not None:
            schema = self._enforceable(json.loads(options.schema), "json_schema", "json_schema")
        is_enforced = schema is not None or (toolbox is not None and (toolbox.is_required or toolbox.is_strict))
        if toolbox is not None and is_enforced:
            functions = {
                name: closed(self._enforceable(each, name, "tools")) for name, each in toolbox.functions.items()
            }
            toolbox = replace(toolbox, functions=functions)
        self._rules = ReplyRules(is_json=schema is not None)
        if toolbox is not None:
            self._rules = replace(
                self._rules, functions=toolbox.functions, several_calls=toolbox.several_calls, is_enforced=is_enforced
            )
        self._grammar = self._reply_grammar(toolbox, schema) if is_enforced else None
        if self.unenforced:
            message = f"These are not enforced, so check them yourself: {'; '.join(self.unenforced)}."
            warnings.warn(message, UnenforcedWarning, stacklevel=2)

    @property
    def hides_thinking_tags(self) -> bool:
        """Whether the tags are special tokens, so that thinking and content run together in a reply's text."""
        return any(token in self._tokenizer.special_tokens for token in self._format.marks.by_id)

    def stage_after(self, prompt: Encoded) -> Stage:
        """Where the prompt leaves the reply."""
        options = self._options
        if options.schema is not None and not options.thinks_before_json:
            return Stage.CONTENT
        if options.continue_final_message:
            message = prompt.ids[max(prompt.boundaries, default=0) :]
            return self._format.stage_within(self._tokenizer.decode(message, skip_special_tokens=False))
        ending = self._tokenizer.decode(prompt.ids[-_PROMPT_ENDING_TOKENS:], skip_special_tokens=False)
        return self._format.stage_after(ending)

    def grammar(self, stage: Stage) -> Grammar | None:
        """A new grammar, at the start of a reply; None if nothing is enforced."""
        if self._grammar is None:
            return None
        if stage not in self._grammars:
            option = "json_schema" if self._options.toolbox is None else "tools"
            self._grammars[stage] = Grammar.of(self._grammar.definition(stage), option, self._assets, self._vocab_size)
        return self._grammars[stage].copy()

    def stream(self, prompt: Encoded, stage: Stage) -> ReplyStream:
        options = self._options
        parser = new_parser(self._format, self._rules, stage)
        context = prompt.ids if prompt.continued else ()
        return ReplyStream(self._tokenizer, parser, options.stops, options.content_only, context)

    def _reply_format(self, template: str, toolbox: Toolbox | None) -> ReplyFormat:
        formats = formats_of(self._tokenizer, template)
        reply_format = formats.without_tools if toolbox is None else formats.with_tools
        assert reply_format is not None
        if toolbox is not None:
            toolbox.check_names(reply_format.calls[0])
        if (self.template_kwargs or {}).get("enable_thinking") is False and not reply_format.is_harmony:
            return replace(reply_format, can_think=False)
        return reply_format

    def _ids_that_end_calls(self) -> frozenset[int]:
        tags = {call.end_token for call in self._format.calls}
        if not tags:
            return frozenset()
        return frozenset(token for token, text in self._tokenizer.added_tokens.items() if text in tags)

    def _enforceable(self, schema: JsonSchema, owner: str, option: str) -> JsonSchema:
        schema, dropped = enforceable(schema, owner)
        if reason := schema_problem(schema):
            what = owner if owner == option else f"The schema of the tool {owner!r:.60}"
            raise OptionError(f"{what} cannot be followed: {reason}. Simplify or repair it.", option)
        self.unenforced += dropped
        return schema

    def _reply_grammar(self, toolbox: Toolbox | None, schema: JsonSchema | None) -> ReplyGrammar:
        if not self._assets.stop_ids:
            raise LitCacheError("A schema needs an end-of-sequence token, and this model names none. Set one.")
        grammar = ReplyGrammar(
            self._format, toolbox, schema, vocabulary(self._assets, self._vocab_size).is_special_token
        )
        self.unenforced += grammar.unenforced
        return grammar


def _warn_of_unparsed_calls(toolbox: Toolbox, schema: str | None) -> None:
    """Warns that calls stay in the content, or refuses if they would have to be enforced."""
    cause = "This model's chat template writes tool calls in a format that litcache cannot parse"
    if toolbox.is_required or toolbox.is_strict or schema is not None:
        raise OptionError(f"{cause}, or enforce. Use tool_choice auto, with no strict tool and no schema.", "tools")
    warnings.warn(f"{cause}, so they stay in the content.", stacklevel=2)
