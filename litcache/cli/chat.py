"""`litcache chat`."""

import io
import itertools
import json
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import WordCompleter

from litcache.cli import shared
from litcache.cli.parser import Command
from litcache.cli.pinning import SystemPromptPin
from litcache.errors import LitCacheError, PromptTooLongError, suggestion
from litcache.files import as_path, parse_json
from litcache.generate.options import GenerationOptions
from litcache.generate.stream import Stream
from litcache.session import Session
from litcache.text.messages import END_THINK, THINK
from litcache.text.parts import ContentPart, ThinkingPart, join_parts

_HELP = """\
/undo          Take back your last message and its reply.
/retry         Reply to your last message again.
/clear         Start a new conversation.
/adapter NAME  Go on with one of --adapters; with no name, with the default.
/save FILE     Write the conversation, with its cache.
/load FILE     Go on with a saved conversation.
/exit          Leave; so does Ctrl-D. Ctrl-C stops a reply.
Begin a message with // to send one that begins with /."""

_ONLY_FOR_PROGRAMS = ("tools", "tool_choice", "continue_final_message")


class Chat:
    """A conversation, and the commands that change it."""

    def __init__(self, session: Session, options: GenerationOptions) -> None:
        self._session = session
        self._options = replace(options, sys_prompt=None)  # it is the first message instead
        system = options.sys_prompt
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self._messages = list(self._opening)
        self._pin = SystemPromptPin(session, self._options)
        self._pin.cover(self._opening)
        self._retries = 0
        self.commands: dict[str, Callable[[str], None]] = {
            "/undo": self._undo,
            "/retry": self._retry,
            "/clear": self._clear,
            "/adapter": self._adapter,
            "/save": self._save,
            "/load": self._load,
            "/help": lambda _: shared.report(_HELP),
        }

    def handle(self, line: str) -> None:
        """Carries out a command, or replies to a message."""
        name, _, argument = line.strip().partition(" ")
        if name in self.commands:
            if argument and name not in ("/adapter", "/save", "/load"):
                raise LitCacheError(f"{name} takes nothing after it.")
            self.commands[name](argument.strip())
        elif name.startswith("/") and name[1:].isalpha():
            hint = suggestion(name, self.commands)
            raise LitCacheError(f"There is no command {name}.{hint} To send it as a message, begin with //.")
        elif name:
            self._retries = 0
            self._send(line[1:] if line.startswith("//") else line)

    def _send(self, text: str) -> None:
        message = {"role": "user", "content": text}
        try:
            self._reply([*self._messages, message])
        except PromptTooLongError:
            self._session.job([*self._opening, message], self._options)  # raises if the message alone is too long
            raise LitCacheError(f"That message was not sent. {self._full_context_advice()}") from None

    def _reply(self, messages: list[dict[str, str]]) -> None:
        options = self._options
        if options.seed is not None:
            options = replace(options, seed=options.seed + self._retries)
        job = self._session.job(messages, options)
        stream = self._session.stream(job)
        if dropped := stream.dropped_messages:
            system = [message for message in messages if message["role"] == "system"]
            messages = system + [message for message in messages if message["role"] != "system"][dropped:]
            shared.report(f"[To make room, the {dropped} oldest messages are forgotten.]")
        pieces = []
        try:
            for piece in _with_thinking_tags(stream) if job.hides_thinking_tags else stream:
                pieces.append(piece)
                shared.write(piece)
        except KeyboardInterrupt:
            stream.close()
        message = {"role": "assistant", "content": "".join(pieces)}
        if job.hides_thinking_tags:
            message["content"], message["reasoning_content"], _ = join_parts(stream.parts)
        self._messages = [*messages, message]
        shared.write("\n")
        reply = stream.completion
        if reply is None:
            shared.report("[stopped]")
            return
        shared.report(shared.statistics(reply, self._session.is_drafting))
        if reply.finish_reason == "length" and reply.prompt_tokens + len(reply.token_ids) >= job.max_seq_length:
            shared.report(f"The reply was cut off. {self._full_context_advice()}")

    def _full_context_advice(self) -> str:
        limit = self._session.max_seq_length()
        context = self._session.config.block_size
        if limit == context:
            way_on = (
                f"For a longer chat that forgets its oldest text, start with --kv_cache window --kv_budget "
                f"{context // 2} --max_seq_length {context * 4}."
            )
        else:
            way_on = "To go on, /save FILE, start again with a larger --max_seq_length, and /load FILE."
        if not self._options.truncate:
            way_on = f"A chat with --truncate drops its oldest turns instead. {way_on}"
        return (
            f"The conversation fills the context of {limit} tokens. /undo takes back the last turn, and /clear starts "
            f"a new conversation. {way_on}"
        )

    def _require_turn(self, action: str) -> None:
        if not self._messages or self._messages[-1]["role"] != "assistant":
            raise LitCacheError(f"There is nothing to {action} yet.")

    def _undo(self, _: str) -> None:
        self._require_turn("undo")
        del self._messages[-2:]
        shared.report("Took back the last turn.")

    def _retry(self, _: str) -> None:
        self._require_turn("retry")
        self._retries += 1
        before = self._messages[-1]
        self._reply(self._messages[:-1])
        if self._messages[-1] == before:
            shared.report("The same reply. For varied ones, start the chat with a --temperature, such as 0.7.")

    def _clear(self, _: str) -> None:
        self._messages = list(self._opening)
        self._pin.cover(self._opening)  # a loaded conversation may have had another system prompt
        shared.report("Started a new conversation.")

    def _adapter(self, name: str) -> None:
        """Changes the adapter. The next reply reads the whole conversation again, since the cache is the old one's."""
        earlier = self._options
        self._use_adapter(name or None)
        try:
            self._pin.cover([message for message in self._messages[:1] if message["role"] == "system"])
        except LitCacheError:
            self._options = self._pin.options = earlier
            raise
        self._report_adapter()

    def _use_adapter(self, name: str | None) -> None:
        _require_template(self._session, name)
        self._options = self._pin.options = replace(self._options, adapter=name)

    def _report_adapter(self) -> None:
        name = self._options.adapter
        shared.report("Going on with no named adapter." if name is None else f"Going on with the adapter {name}.")

    def _save(self, name: str) -> None:
        if not name:
            raise LitCacheError("Name the file: /save FILE")
        self._require_turn("save")
        # The cache may still hold a turn that was undone. This makes one of all that the next turn will begin with.
        try:
            ids = self._session.prefix_ids(self._messages, self._options)
        except PromptTooLongError:  # it has filled the context, so the last reply is left out of the cache
            ids = self._session.prefix_ids(self._messages[:-1], self._options)
        self._session.complete(ids, GenerationOptions(max_new_tokens=1, temperature=0, adapter=self._options.adapter))
        self._session.save_cache(_typed_path(name), json.dumps(self._messages).encode())
        shared.report(f"Saved {len(self._messages)} messages to {name}.")

    def _load(self, name: str) -> None:
        if not name:
            raise LitCacheError("Name the file: /load FILE")
        with self._pin.as_saved_in(_typed_path(name)):
            loaded = self._session.load_cache(_typed_path(name))
            if not loaded.note:
                raise LitCacheError(f"{name} has a cache but no messages. Only files from /save hold a conversation.")
        self._messages = parse_json(loaded.note.decode(), name)
        if loaded.adapter != self._options.adapter:
            self._use_adapter(loaded.adapter)
            self._report_adapter()
        shared.report(f"Loaded {len(self._messages)} messages. The last was:\n{self._messages[-1]['content']}")
        self._pin.report_if_uncovered(self._messages)


def _with_thinking_tags(stream: Stream) -> Iterator[str]:
    """A reply's parts as text, for a model whose own tags do not show."""
    shown = 0
    was_thinking = False
    for _ in itertools.chain(stream, [""]):  # the end may settle parts without adding text
        for part in stream.parts[shown:]:
            shown += 1
            if isinstance(part, ThinkingPart | ContentPart):
                if isinstance(part, ThinkingPart) != was_thinking:
                    yield f"{END_THINK}\n\n" if was_thinking else THINK
                    was_thinking = not was_thinking
                yield part.text


def _require_template(session: Session, adapter: str | None) -> None:
    if not session.assets_of(adapter).require_tokenizer().chat_template:
        raise LitCacheError("This model has no chat template. Choose an instruction model, or use `litcache generate`.")


def _typed_path(name: str) -> Path:
    """The path without the quotes that a terminal puts around the name of a file that is dropped on it."""
    return as_path(name.strip("'\""))


def _lines(commands: list[str]) -> Iterator[str]:
    """What the user types, with line editing on a terminal."""
    if not sys.stdin.isatty():
        if isinstance(sys.stdin, io.TextIOWrapper):
            sys.stdin.reconfigure(errors="surrogateescape")  # a line with a bad byte is then refused like any other
        yield from (line.rstrip("\r\n") for line in sys.stdin)
        return
    shared.report("/help lists the commands. Ctrl-C stops a reply; Ctrl-D leaves.")
    editor = PromptSession[str](completer=WordCompleter(commands, sentence=True), complete_while_typing=False)
    while True:
        try:
            yield editor.prompt(">>> ")
        except KeyboardInterrupt:
            continue
        except EOFError:
            return


def main(argv: Sequence[str]) -> None:
    command = Command("chat", "Talk with a model in the terminal.")
    shared.add_decoding_options(command, skip={"num_samples", "raw", "logprobs", *_ONLY_FOR_PROGRAMS})
    shared.add_model_options(command, several_devices=True)
    command.parse(argv)
    shared.expect_devices(command)
    options = shared.generation_options(command)
    session = shared.load_session(command)
    _require_template(session, shared.chosen_adapter(command))
    session.lead(lambda: _converse(Chat(session, options)))


def _converse(chat: Chat) -> None:
    for line in _lines([*chat.commands, "/exit"]):
        if line.strip() in ("/exit", "/quit"):
            return
        try:
            chat.handle(line)
        except LitCacheError as error:
            shared.report(str(error))
        except KeyboardInterrupt:
            shared.report("[stopped]")
