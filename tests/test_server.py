"""A real server process, driven by the official client."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import jsonschema
import openai
import pytest
import tiny
from scripted import send
from test_docs import examples_of

from litcache import LLM, LitCacheError
from litcache.cli import main
from litcache.generate.options import GenerationOptions
from litcache.kvcache import DenseKVCache

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of /v1/completions

HI = [{"role": "user", "content": "Hi there"}]
SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}, "n": {"type": "integer", "minimum": 3, "maximum": 70}},
    "required": ["ok", "n"],
    "additionalProperties": False,
}
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": PARAMETERS}}]


class Fragile(DenseKVCache):
    """Fails on any sequence that grows long enough."""

    def attend(self, q, k, v, state, positions):
        if positions[-1] >= 500:
            raise ZeroDivisionError
        return super().attend(q, k, v, state, positions)


@contextmanager
def serving(folder, *flags, program=("-m", "litcache")):
    command = [sys.executable, *program, "serve", folder, "--port", 0, "--precision", "32-true", *flags]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(Path(__file__).parent)}
    with subprocess.Popen(list(map(str, command)), stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            url = re.search(r"http://127\.0\.0\.1:\d+", process.stderr.readline())[0]
            with openai.OpenAI(base_url=f"{url}/v1", api_key="secret", max_retries=0, timeout=60) as client:
                chat, text = client.chat.completions.create, client.completions.create
                yield SimpleNamespace(process=process, url=url, client=client, chat=chat, text=text)
        finally:
            process.kill()


def wait_for(server, **expected):
    deadline = time.monotonic() + 20
    while not expected.items() <= (health := json.loads(send(server, "/health").text)).items():
        assert time.monotonic() < deadline, health
        time.sleep(0.01)


def endless(server):
    return server.text(model="m", prompt="a", max_tokens=10**6, stream=True, extra_body={"ignore_eos": True})


@pytest.fixture(scope="module", params=["dense", "hybrid"])
def server(request, tmp_path_factory, tokenizer_dir):
    folder = tmp_path_factory.mktemp("served") / "model"
    llm = LLM.load(tiny.config(request.param, block_size=10**6), "random", tokenizer_dir, precision="32-true")
    tiny.randomize(llm.model)
    llm.save(folder)
    flags = ["--api_key", "secret", "--batch_size", 3, "--max_queue", 2, "--max_body_bytes", 9000]
    with serving(folder, *flags) as running:
        running.llm = llm
        yield running


def test_replies_equal_generate(server):
    options = {"temperature": 0.9, "seed": 3, "stop": ["e", "Q"]}
    expected = server.llm.complete(HI, max_new_tokens=20, num_samples=2, logprobs=2, **options)
    options |= {"model": "m", "messages": HI, "max_completion_tokens": 20, "n": 2, "logprobs": True, "top_logprobs": 2}
    reply = server.chat(**options)
    *chunks, last = server.chat(**options, stream=True, stream_options={"include_usage": True})
    for choice, wanted in zip(reply.choices, expected, strict=True):
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert choice.message.content == "".join(x.delta.content or "" for x in own) == wanted.text
        assert choice.finish_reason == own[-1].finish_reason == wanted.finish_reason
        shown = [x.logprob for x in wanted.logprobs[: -1 if wanted.finish_reason == "stop" else None]]
        assert [x.logprob for x in choice.logprobs.content] == pytest.approx(shown, abs=1e-4)
        assert [y.logprob for x in own if x.logprobs for y in x.logprobs.content] == pytest.approx(shown, abs=1e-4)
        assert len(choice.logprobs.content[0].top_logprobs) == 2
    assert reply.usage.completion_tokens == sum(len(x.token_ids) for x in expected)
    assert last.usage.prompt_tokens_details.cached_tokens == expected[0].prompt_tokens - 1
    assert server.client.models.retrieve(reply.model).id == server.client.models.list().data[0].id


def test_the_manuals_example(server):
    example, names = examples_of("docs/serving.md").replace("http://127.0.0.1:8000", server.url), {}
    exec(example.replace('"none"', '"secret"').replace('model="any"', 'model="any", max_tokens=5'), names)
    assert names["reply"].choices[0].message.content == server.llm.generate("Hi", max_new_tokens=5)


def test_text_completions(server):
    prompts = ["Once upon", [5, 6, 7]]
    reply = server.text(model="m", prompt=prompts, max_tokens=9, logprobs=1)
    assert [choice.text for choice in reply.choices] == server.llm.generate(prompts, max_new_tokens=9, raw=True)
    assert reply.usage.prompt_tokens == 12 and len(reply.choices[0].logprobs.top_logprobs[0]) == 1
    stream = server.text(model="m", prompt=prompts[0], max_tokens=9, stream=True)
    assert "".join(chunk.choices[0].text for chunk in stream) == reply.choices[0].text
    (z,), options = server.llm.tokenizer.encode("z"), {"model": "m", "prompt": "a", "max_tokens": 60}
    assert server.text(**options, logit_bias={str(z): 40}).choices[0].text == "z" * 60
    assert 10 < server.text(**options, logit_bias={str(z): 40}, frequency_penalty=2).choices[0].text.count("z") < 30


def test_a_schema_is_followed(server):
    wanted = {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA, "strict": True}}
    for choice in server.chat(model="m", messages=HI, response_format=wanted, n=3, temperature=1.5).choices:
        jsonschema.validate(json.loads(choice.message.content), SCHEMA)
        assert choice.finish_reason == "stop"


def test_a_schema_in_python_and_on_the_command_line(folder, tmp_path, capsys):
    options = {"json_schema": SCHEMA, "temperature": 1, "seed": 0, "num_samples": 4}
    replies = LLM.load(folder).generate("Hi", **options)
    assert LLM.load(folder, draft=folder, draft_tokens=3).generate("Hi", **options) == replies
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA))
    for schema in (json.dumps(SCHEMA), str(tmp_path / "schema.json")):
        assert main(["generate", str(folder), "--prompt", "Hi", "--json_schema", schema]) == 0
        replies.append(capsys.readouterr().out)
    for reply in replies:
        jsonschema.validate(json.loads(reply), SCHEMA)
    assert LLM.load(folder).generate("Hi", json_schema={"const": "a <|im_end|>"}) == '"a <|im_end|>"'
    with pytest.raises(LitCacheError, match="json_schema"):
        LLM.load(folder).generate("Hi", json_schema={"type": "colour"})


@pytest.mark.parametrize(
    "given",
    [
        {"audio": {"voice": "x"}},
        {"tool_choice": "required"},
        {"tools": [{"type": "function"}]},
        {"temperature": "hot"},
        {"n": 0},
        {"top_logprobs": 3},
        {"logit_bias": {"9999": 1}},
        {"logit_bias": {"5": True}},
        {"logit_bias": {"5": 101}},
        {"stream_options": {"colour": True}},
        {"messages": [{"role": "wizard", "content": "x"}]},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": "/etc/schema.json"}}},
    ],
    ids=lambda given: next(iter(given)),
)
def test_what_cannot_be_honoured_is_refused_by_name(server, given):
    with pytest.raises(openai.BadRequestError) as raised:
        server.chat(model="m", messages=HI, max_tokens=2, extra_body=given)
    assert raised.value.param == next(iter(given)) and raised.value.type == "invalid_request_error"


def test_guards(server):
    cases = [
        (401, "/v1/models", None, "wrong"),
        (401, "/v1/completions", b"{}", ""),
        (404, "/v1/embeddings", b"{}", "secret"),
        (405, "/v1/completions", None, "secret"),
        (413, "/v1/completions", b" " * 9001, "secret"),
        (413, "/v1/completions", iter([b" " * 5000] * 2), "secret"),
        *((400, "/v1/completions", x, "secret") for x in (b"{", b"[]", b"\xff", b"[" * 5000, b'{"prompt": [null]}')),
        (400, "/v1/completions", b'{"prompt": "\\ud800"}', "secret"),
    ]
    for status, route, data, key in cases:
        reply = send(server, route, data, {"Authorization": f"Bearer {key}"})
        assert (reply.status, set(json.loads(reply.text)["error"])) == (status, {"message", "type", "param", "code"})


def test_a_full_queue_refuses_and_a_leaving_client_frees_its_slot(server):
    wait_for(server, requests=0)
    streams = [endless(server) for _ in range(5)]
    wait_for(server, running=3, requests=5)
    with pytest.raises(openai.RateLimitError):
        endless(server)
    for stream in reversed(streams):
        stream.close()
    with pytest.raises(openai.APITimeoutError):
        wait_for(server, requests=0)
        server.text(model="m", prompt="a", max_tokens=10**6, extra_body={"ignore_eos": True}, timeout=0.2)
    wait_for(server, running=0, requests=0)


def test_concurrent_clients_get_their_own_replies(server):
    prompts = [tiny.tokens(length, length) for length in (700, 3, 90, 1, 30, 8, 300, 5)]
    wait_for(server, requests=0)
    with ThreadPoolExecutor(4) as pool:
        replies = pool.map(lambda prompt: server.text(model="m", prompt=prompt, max_tokens=12), prompts)
    assert [reply.choices[0].text for reply in replies] == server.llm.generate(prompts, max_new_tokens=12)


def test_a_long_prompt_lets_other_replies_go_on():
    llm = tiny.llm("dense")
    session, options = llm.session, GenerationOptions(max_new_tokens=5)
    (long,), (short,) = (session.job(tiny.tokens(n, n), options) for n in (900, 3))
    session.loop.submit([long, short])
    for _ in range(5):
        session.loop.step([long, short], budget=48)
    assert short.done and len(session.executor().pool.tokens(long.key)) == 5 * 48 - 3


def test_a_failure_harms_no_other_and_sigterm_drains(folder):
    with serving(folder, "--kv_cache", "test_server.Fragile") as server:
        options = {"model": "m", "stream": True, "extra_body": {"ignore_eos": True}}
        survivor = server.text(prompt=tiny.tokens(40), max_tokens=400, **options)
        pieces = [next(survivor).choices[0].text]
        with pytest.raises(openai.InternalServerError):
            server.text(prompt=tiny.tokens(495, 1), max_tokens=9, **options | {"stream": False})
        server.process.send_signal(signal.SIGTERM)
        pieces += [chunk.choices[0].text for chunk in survivor]
        assert server.process.wait(20) == 0
    llm = LLM.load(folder, precision="32-true")
    assert "".join(pieces) == llm.generate(tiny.tokens(40), max_new_tokens=400, ignore_eos=True)


def test_a_busy_port_is_named(folder, capsys):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert main(["serve", str(folder), "--port", str(listener.getsockname()[1])]) == 1
    assert "Choose another --port" in capsys.readouterr().err


def test_tools_and_thinking_go_there_and_back(tmp_path):
    template = (
        "{% for t in tools or [] %}{{ t.function.name }}{% endfor %}{% for m in messages %}{{ m.content }}"
        "{% for c in m.tool_calls %}{{ c.function.arguments.city }}{% endfor %}"
        "{{ '<|im_end|>' if m.role == 'assistant' else ':' }}{% endfor %}"
    )
    tokenizer_dir, call = (
        tiny.write_tokenizer(tmp_path, template=template),
        '<tool_call>{"name":"f","arguments":{"city":"X"}}</tool_call>',
    )
    llm = LLM.load(tiny.config("dense", n_embd=64, n_layer=2), "random", tokenizer_dir)
    rows = [{"messages": [HI[0], {"role": "assistant", "content": f"<think>hm</think>{call}"}], "tools": TOOLS}]
    llm.finetune(rows, tmp_path / "model", lr=0.01, train={"max_steps": 90}, eval={"max_new_tokens": 0})
    with serving(tmp_path / "model") as server:
        first = server.chat(model="m", messages=HI, tools=TOOLS, max_tokens=99)
        message, reason = first.choices[0].message, first.choices[0].finish_reason
        assert (message.reasoning_content, message.content, reason) == ("hm", None, "tool_calls")
        assert message.tool_calls[0].function.arguments == '{"city": "X"}'
        with server.client.chat.completions.stream(
            model="m", messages=HI, tools=[{**TOOLS[0]}], max_tokens=99
        ) as stream:
            assert stream.get_final_completion().choices[0].message.tool_calls[0].function.name == "f"
        result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "ok"}
        second = server.chat(model="m", messages=[*HI, message, result], tools=TOOLS, max_tokens=1)
        assert second.usage.prompt_tokens == len("fHi there:X") + 1 + len("ok:")
