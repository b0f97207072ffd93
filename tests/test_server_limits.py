"""A real server process under stalled and oversized calls, and with a model that writes special tokens."""

import json
import socket
from contextlib import ExitStack, closing
from http.client import HTTPConnection

import pytest
import scripted
import tiny
from client_types import checked
from scripted import CALL, END, TEMPLATE, save_model, send
from test_server import HI, TOOLS, endless, serving, wait_for

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of /v1/completions

SCRIPT = ["<think>", "a", "<s>", "</think>", "b", "<|im_start|>", *CALL, END]
CALL_TEXT = "".join(CALL[1:-1])
# Its time limits are short. When it tokenises a huge prompt, it connects to the test, and waits until that hangs up.
SERVER = """
import socket
from litcache.cli import main
from litcache.server import admission, worker
from litcache.text.tokenizer import Tokenizer

admission.TIMEOUT_LAG_SECONDS = 3
worker._SILENCE_SECONDS = 0.05
encode = Tokenizer.encode_escaped

def encode_when_let(tokenizer, text, *others):
    if len(text) > 10**6:
        with socket.create_connection({gate}) as connection:
            connection.recv(1)
    return encode(tokenizer, text, *others)

Tokenizer.encode_escaped = encode_when_let
main()
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder, core = save_model(tmp_path_factory.mktemp("served"), template=TEMPLATE + "{{ '<think>' if open }}")
    with socket.create_server(("127.0.0.1", 0)) as gate:
        gate.settimeout(60)
        program = ["-c", SERVER.format(gate=gate.getsockname())]
        with serving(folder, "--batch_size", 2, "--max_queue", 2, program=program) as running:
            running.core, running.gate = core, gate
            yield running


def saying(server, script):
    return {"model": "m", "max_tokens": 20, **scripted.saying(server, script)}


def test_special_tags_are_parsed_and_other_special_tokens_do_not_leak(server):
    options = saying(server, SCRIPT) | {"messages": HI, "tools": TOOLS}
    (choice,) = server.chat(**options).choices
    message = choice.message
    assert (message.reasoning_content, message.content, choice.finish_reason) == ("a", "b", "tool_calls")
    assert message.tool_calls[0].function.arguments == '{"city": "XY"}'

    deltas = [chunk.choices[0].delta for chunk in server.chat(**options, stream=True)]
    assert "".join(delta.content or "" for delta in deltas) == "b"
    assert [call.function.name for delta in deltas for call in delta.tool_calls or () if call.id] == ["f"]


def test_a_prompt_may_open_the_thinking_with_a_special_token(server):
    opening = {"chat_template_kwargs": {"open": True}}
    message = server.chat(**saying(server, SCRIPT[1:]), messages=HI, extra_body=opening).choices[0].message
    assert message.reasoning_content == "a"
    assert message.content == f"b{CALL_TEXT}"  # with no tools, their tags are left out


def test_text_completions_show_no_special_token(server):
    assert server.text(**saying(server, SCRIPT), prompt="Hi").choices[0].text == f"ab{CALL_TEXT}"


@pytest.mark.parametrize("stop", ["<|im_start|>", "<tool_call>"])
def test_a_stop_sees_a_special_token(server, stop):
    options = saying(server, SCRIPT) | {"stop": stop}
    assert server.text(**options, prompt="Hi").choices[0].text == "ab"
    message = server.chat(**options, messages=HI, tools=TOOLS).choices[0].message
    assert (message.content, message.tool_calls) == ("b", None)


def test_the_tokens_of_a_stop_string_have_no_logprobs(server):
    options = saying(server, [*"abcde", END]) | {"stop": ["bx", "de"]}
    assert server.text(**options, prompt="Hi", logprobs=0).choices[0].logprobs.tokens == [*"abc"]
    choices = [chunk.choices[0] for chunk in server.chat(**options, messages=HI, logprobs=True, stream=True)]
    assert [entry.token for choice in choices if choice.logprobs for entry in choice.logprobs.content] == [*"abc"]


@pytest.mark.parametrize(
    ("route", "body", "sign"),
    [
        ("/v1/completions", {"prompt": "a", "max_tokens": 1}, b": keep-alive"),
        ("/v1/responses", {"input": "a", "max_output_tokens": 1}, b"event: response.in_progress"),
        ("/v1/messages", {"messages": HI, "max_tokens": 1}, b"event: ping"),
    ],
)
def test_a_stream_that_waits_for_its_turn_is_kept_alive(server, route, body, sign):
    wait_for(server, requests=0)
    data = json.dumps(body | {"stream": True}).encode()
    with endless(server) as first, endless(server), upload(server, data, len(data), route) as connection:
        response, received = connection.getresponse(), b""
        while received.count(sign) < 3:
            received += response.readline() or pytest.fail("The stream ended.")
        first.close()
        assert checked(route, (received + response.read()).decode())


def upload(server, sent, length, path="/v1/completions"):
    """A connection that has promised a body of this length, and sent the beginning."""
    connection = HTTPConnection(server.url.removeprefix("http://"), timeout=60)
    connection.request("POST", path, sent, {"Content-Length": str(length)})
    return closing(connection)


def test_stalled_uploads_are_refused_or_time_out(server):
    wait_for(server, requests=0)
    with ExitStack() as stack:
        stalled = [stack.enter_context(upload(server, b" " * 1000, 10**6)) for _ in range(100)]
        statuses = [connection.getresponse().status for connection in stalled]
        assert set(statuses) == {408, 429}
        wait_for(server, requests=0)


def test_others_are_served_while_a_huge_prompt_is_tokenised(server):
    wait_for(server, requests=0)
    body = json.dumps({"messages": [{"role": "user", "content": "some words " * 345_000}]}).encode()
    with upload(server, body, len(body), "/v1/chat/completions") as huge:
        with server.gate.accept()[0]:
            assert server.chat(**saying(server, ["a", END]), messages=HI).choices[0].message.content == "a"
            assert send(server, "/health").status == 200
        assert json.load(huge.getresponse())["error"]["code"] == "context_length_exceeded"


def test_more_conversations_stay_warm_than_run_together(server):
    def cached_tokens(seed):
        reply = server.text(model="m", prompt=tiny.tokens(50, seed), max_tokens=1)
        return reply.usage.prompt_tokens_details.cached_tokens

    wait_for(server, requests=0)
    assert [cached_tokens(seed) for seed in (1, 2, 1, 3, 1, 2)] == [0, 0, 49, 0, 49, 49]
