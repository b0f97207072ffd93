"""Replays an agent's trace, and counts the prompt tokens that litcache or llama.cpp's server computes for it.

Conversations on one system prompt take turns, with small unrelated requests between. Each engine is made to write the
trace's own replies, so that all see the same prompts whatever the weights. Nothing is timed.
"""

import contextlib
import http.client
import json
import random
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from common import in_new_process, print_header
from data import read_text
from jsonargparse import auto_cli
from transformers import AutoTokenizer

from litcache import LLM

USER_TOKENS = (24, 48)  # the least and the most in a message
UNRELATED_TOKENS = (8, 24)
REPLY_TOKENS = (1, 3)  # and then the end of the turn
UNRELATED_CHANCE = 0.5  # of such a request after each turn
ROWS = 6  # of the table of progress


class Call(NamedTuple):
    """One request of the trace."""

    messages: list[dict[str, str]]
    prompt: list[int]
    reply: list[int]
    system_length: int  # how much of the prompt is the shared system prompt; 0 for an unrelated request


class Outcome(NamedTuple):
    """What a request cost, and what the engine held after it. Only litcache reports bytes."""

    computed: int
    memory_bytes: int = 0
    disk_bytes: int = 0


class TraceWriter:
    """Makes messages of successive passages of a text. The tokenizer is transformers', so it is neither engine's."""

    def __init__(self, model: str, text: str, seed: int) -> None:
        self._tokenizer = AutoTokenizer.from_pretrained(model)
        self._unread = self._encode(" ".join(text.split()))
        self._draw = random.Random(seed)

    def trace(self, conversations: int, turns: int, system_tokens: int) -> list[Call]:
        """The turns of all conversations, in a random order."""
        system = {"role": "system", "content": self._passage(system_tokens, system_tokens)}
        system_length = len(self._encode(self._tokenizer.apply_chat_template([system], tokenize=False)))
        histories = [[system] for _ in range(conversations)]
        order = histories * turns
        self._draw.shuffle(order)

        calls = []
        for history in order:
            calls.append(self._next_turn(history, USER_TOKENS, system_length))
            if self._draw.random() < UNRELATED_CHANCE:
                calls.append(self._next_turn([], UNRELATED_TOKENS, 0))
        return calls

    def _next_turn(self, history: list[dict[str, str]], lengths: tuple[int, int], system_length: int) -> Call:
        """Adds a message and its reply to the history."""
        history.append({"role": "user", "content": self._passage(*lengths)})
        messages = list(history)
        prompt = self._tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        reply = self._passage(*REPLY_TOKENS)
        history.append({"role": "assistant", "content": reply})
        reply_ids = [*self._encode(reply), self._tokenizer.eos_token_id]
        return Call(messages, self._encode(prompt), reply_ids, system_length)

    def _passage(self, least: int, most: int) -> str:
        count = self._draw.randint(least, most)
        if count > len(self._unread):
            sys.exit("The text is too short for this trace. Give a longer one.")
        passage = self._tokenizer.decode(self._unread[:count])
        del self._unread[:count]
        return passage.strip()

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False, verbose=False)


def count_new(calls: list[Call]) -> list[int]:
    """For each prompt, the tokens beyond the longest beginning that it shares with any earlier prompt and its reply."""
    trie: dict = {}
    counts = []
    for call in calls:
        node = trie
        new = 0
        for position, token in enumerate(call.prompt + call.reply):
            if token not in node and position < len(call.prompt):
                new += 1
            node = node.setdefault(token, {})
        counts.append(new)
    return counts


def expect(what: str, actual: object, expected: object) -> None:
    if actual != expected:
        raise RuntimeError(f"The engine has left the trace: {what} is {actual}, not {expected}.")


def show_progress(call: Call, outcome: Outcome) -> None:
    print(f"computed {outcome.computed} of {len(call.prompt)}", file=sys.stderr, flush=True)


# litcache


def forcing(reply: list[int]) -> Callable[[list[int], torch.Tensor], torch.Tensor]:
    """A logits processor that leaves only the reply's next token."""
    remaining = iter(reply)

    def process(tokens: list[int], logits: torch.Tensor) -> torch.Tensor:
        forced = torch.full_like(logits, -torch.inf)
        forced[..., next(remaining)] = 0
        return forced

    return process


def folder_bytes(folder: Path) -> int:
    total = 0
    for path in folder.rglob("*"):
        with contextlib.suppress(FileNotFoundError):  # the writer may have just removed it
            total += path.stat().st_size
    return total


def replay_here(calls: list[Call], model: str, cache_dir: Path | None) -> list[Outcome]:
    llm = LLM.load(model, cache_dir=cache_dir)
    outcomes = []
    for call in calls:
        reply = llm.complete(call.messages, logits_processor=forcing(call.reply))
        expect("the prompt's length", reply.prompt_tokens, len(call.prompt))
        expect("the reply", reply.token_ids, call.reply)
        disk_bytes = 0 if cache_dir is None else folder_bytes(cache_dir)
        outcomes.append(Outcome(reply.prompt_tokens - reply.cached_tokens, llm.memory.nbytes, disk_bytes))
        show_progress(call, outcomes[-1])
    return outcomes


def replay_in_litcache(calls: list[Call], model: str, cache_dir: Path | None) -> list[Outcome]:
    """Replays the calls in a new process, and takes the last size of the folder once that has ended."""
    outcomes = in_new_process(replay_here, calls, model, cache_dir)
    if cache_dir is not None:
        outcomes[-1] = outcomes[-1]._replace(disk_bytes=folder_bytes(cache_dir))
    return outcomes


# llama.cpp


def ask(port: int, path: str, body: dict | None = None) -> tuple[int, dict]:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET" if body is None else "POST", path, None if body is None else json.dumps(body))
        response = connection.getresponse()
        return response.status, json.load(response)


def is_ready(port: int) -> bool:
    try:
        return ask(port, "/health")[0] == 200
    except ConnectionError:
        return False


@contextlib.contextmanager
def serving(llama_server: Path, gguf: Path) -> Iterator[int]:
    """A new server with its default options, on a free port of the loopback address."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [llama_server, "--model", gguf, "--host", "127.0.0.1", "--port", str(port), "--offline"]
    with subprocess.Popen(command, stdout=sys.stderr) as server:
        try:
            while not is_ready(port):
                if server.poll() is not None:
                    sys.exit("llama-server did not start. Its log is above.")
                time.sleep(0.5)
            yield port
        finally:
            server.terminate()


def replay_in_llama_cpp(calls: list[Call], llama_server: Path, gguf: Path) -> list[Outcome]:
    """Replays the calls through the chat route, so that llama.cpp too knows where messages end."""
    outcomes = []
    with serving(llama_server, gguf) as port:
        for call in calls:
            grammar = "root ::= " + " ".join(f"<[{token}]>" for token in call.reply[:-1])  # then it can only stop
            status, reply = ask(port, "/v1/chat/completions", {"messages": call.messages, "grammar": grammar})
            expect(f"the status of {reply}", status, 200)
            expect("the prompt's length", reply["usage"]["prompt_tokens"], len(call.prompt))
            expect("the reply's length", reply["usage"]["completion_tokens"], len(call.reply))
            outcomes.append(Outcome(reply["timings"]["prompt_n"]))
            show_progress(call, outcomes[-1])
    return outcomes


def split(calls: list[Call], parts: int) -> list[list[Call]]:
    return [calls[len(calls) * part // parts : len(calls) * (part + 1) // parts] for part in range(parts)]


def report(calls: list[Call], outcomes: list[Outcome]) -> None:
    new = count_new(calls)
    computed = [outcome.computed for outcome in outcomes]
    print_header("Requests", "New tokens", "Computed", "In memory, MB", "On disk, MB")
    for row in range(1, ROWS + 1):
        stop = len(calls) * row // ROWS
        last = outcomes[stop - 1]
        sizes = [f"{nbytes / 1e6:,.0f}" if nbytes else "" for nbytes in (last.memory_bytes, last.disk_bytes)]
        print(f"| {stop} | {sum(new[:stop]):,} | {sum(computed[:stop]):,} | {' | '.join(sizes)} |")

    system_length = calls[0].system_length
    reused = [len(call.prompt) - count for call, count in zip(calls, computed, strict=True)]
    of_system = [max(0, call.system_length - length) for call, length in zip(calls, reused, strict=True)]
    print(f"\nPrompt tokens: {sum(len(call.prompt) for call in calls):,}")
    print(f"Computed: {sum(computed) / sum(new):.3f} times as many as are new")
    print(f"The system prompt: {sum(of_system):,} tokens computed, {sum(of_system) / system_length:.2f} times its own")
    print(f"Requests that computed some of it: {sum(count > 0 for count in of_system)}")
    if peak := max(outcome.memory_bytes for outcome in outcomes):
        print(f"Most in memory after a request: {peak / 1e6:,.0f} MB")


def main(
    model: str,
    text: Path | None = None,
    restarts: int = 0,
    disk: bool = False,
    llama_server: Path | None = None,
    gguf: Path | None = None,
    conversations: int = 40,
    turns: int = 6,
    system_tokens: int = 1500,
    seed: int = 0,
) -> None:
    """
    Args:
        model: Its chat template must leave earlier turns as they were written.
        text: A UTF-8 file, from which all messages are taken. By default it is the novel.
        restarts: So many times, at even intervals, the engine's process ends and a new one carries on.
        disk: Gives litcache a temporary folder as its `cache_dir`.
        llama_server: This program replays the trace instead of litcache, on the same model as a `gguf` file.
    """
    if (llama_server is None) != (gguf is None) or (disk and llama_server is not None):
        sys.exit("Give --llama_server and --gguf together, and without --disk.")
    calls = TraceWriter(model, read_text(text), seed).trace(conversations, turns, system_tokens)
    outcomes = []
    with tempfile.TemporaryDirectory() as folder:
        for part in split(calls, restarts + 1):
            if llama_server is not None and gguf is not None:
                outcomes += replay_in_llama_cpp(part, llama_server, gguf)
            else:
                outcomes += replay_in_litcache(part, model, Path(folder) if disk else None)
    report(calls, outcomes)


if __name__ == "__main__":
    auto_cli(main, description=__doc__)
