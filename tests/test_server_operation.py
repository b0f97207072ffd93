"""Running a server: its key, log, metrics and options, and the routes that evaluators use."""

import json
import logging
import os
import random
import re
import sys
import time

import anthropic
import pytest
import tiny
import torch
from client_types import check, checked
from prometheus_client.parser import text_string_to_metric_families
from scripted import send
from test_server import HI, serving
from transformers import AutoTokenizer

from litcache import LLM
from litcache.cli import main
from litcache.generate.options import GenerationOptions
from litcache.generate.sampling import TokenLogprob
from litcache.server import log
from litcache.server.logprobs import ShownLogprobs, TokenSpeller

KEY = {"x-api-key": "secret"}
PAGE = "http://localhost:3000"
CONTEXT = 400
END_ID = 2
GUARDED = """GET /metrics, GET /tokenizer_info, GET /v1/models, GET /v1/models/m, GET /v1/responses/r, POST /tokenize,
    DELETE /v1/responses/r, POST /v1/completions, POST /v1/chat/completions, POST /v1/responses, POST /detokenize,
    POST /v1/responses/input_tokens, POST /v1/messages, POST /v1/messages/count_tokens"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Its tokenizer puts a token and a space before a text."""
    folder = tmp_path_factory.mktemp("served")
    tokenizer_dir = tiny.write_tokenizer(folder / "tokenizer", "metaspace")
    llm = LLM.load(tiny.config("hybrid", block_size=CONTEXT), "random", tokenizer_dir, precision="32-true")
    tiny.randomize(llm.model)
    llm.save(folder / "model")
    with serving(folder / "model", "--api_key", "secret", "--truncate", "--cors_origins", PAGE) as running:
        running.llm, running.folder = llm, folder / "model"
        yield running


def answer(server, route, body=None):
    reply = send(server, route, body, KEY)
    assert reply.status == 200, reply.text
    return checked(route, reply.text) if route.startswith("/v1") else json.loads(reply.text)


def test_the_key_guards_all_but_health(server):
    for method, route in map(str.split, GUARDED.split(",")):
        for wrong in ({}, {"x-api-key": "other"}, {"Authorization": "Basic secret"}):
            assert send(server, route, {}, wrong, method).status == 401
        for right in (KEY, {"Authorization": "Bearer secret", "x-api-key": "other"}):
            assert send(server, route, {}, right, method).status in (200, 400, 404)
    assert send(server, "/health").status == 200
    check(anthropic.types.ErrorResponse, json.loads(send(server, "/v1/messages", {}).text))


def test_only_the_named_origins_are_let_in(server, folder, capsys):
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-api-key"}
    for origin, allowed in ((PAGE, PAGE), ("http://localhost:4000", None)):
        preflight = send(server, "/v1/messages", None, asking | {"Origin": origin}, "OPTIONS")
        refused = send(server, "/v1/messages", {}, {"Origin": origin})
        assert [reply.headers["Access-Control-Allow-Origin"] for reply in (preflight, refused)] == [allowed] * 2
    assert main(["serve", str(folder), "--port", "0", "--cors_origins", f"{PAGE}/"]) == 1
    assert "cors_origins takes" in capsys.readouterr().err


def test_old_turns_are_dropped_and_that_is_told(server):
    system, question = {"role": "system", "content": "be brief"}, {"role": "user", "content": "and now"}
    old = [{"role": "user", "content": "x" * CONTEXT}, {"role": "assistant", "content": "y"}]
    short = answer(server, "/v1/chat/completions", {"messages": [system, question], "max_tokens": 3})
    reply = send(server, "/v1/chat/completions", {"messages": [system, *old, question], "max_tokens": 3}, KEY)
    assert json.loads(reply.text)["choices"] == short["choices"]
    assert reply.headers["Litcache-Omitted"] == "old_messages"
    body = {"input": [system, *old, question], "max_output_tokens": 3}
    assert answer(server, "/v1/responses", body)["usage"]["input_tokens"] == short["usage"]["prompt_tokens"]
    assert send(server, "/v1/responses", body | {"truncation": "disabled"}, KEY).status == 400


def test_tokens_are_those_of_transformers(server):
    oracle, words = AutoTokenizer.from_pretrained(server.folder), "it is é<|im_end|>"
    bare = oracle.encode(words, add_special_tokens=False)
    assert answer(server, "/tokenize", {"prompt": words})["tokens"] == oracle.encode(words) != bare
    for body in ({"prompt": words, "add_special_tokens": False}, {"content": words}):
        assert answer(server, "/tokenize", body)["tokens"] == bare
    assert answer(server, "/detokenize", {"tokens": bare}) == {"prompt": words, "content": words}
    assert answer(server, "/tokenizer_info")["eos_token"] == oracle.eos_token
    for route, body in [("/tokenize", {"model": "m"}), *(("/detokenize", {"tokens": [x]}) for x in (-1, 10**30, "a"))]:
        assert send(server, route, body, KEY).status == 400


@pytest.mark.parametrize("max_tokens", [0, 1, 4])
def test_an_echo_scores_the_prompt(server, max_tokens):
    prompts = [tiny.tokens(CONTEXT - max_tokens), [7], tiny.tokens(CONTEXT - max_tokens)[:30]]
    body = {"prompt": prompts, "echo": True, "logprobs": 2, "max_tokens": max_tokens, "ignore_eos": True}
    reply = answer(server, "/v1/completions", body)
    for prompt, choice in zip(prompts, reply["choices"], strict=True):
        ids = prompt + tiny.greedy(server.llm.model, prompt, max_tokens)
        expected = tiny.uncached(server.llm.model, ids).log_softmax(-1)[:-1]
        first, *others = choice["logprobs"]["token_logprobs"]
        assert first is None and others == pytest.approx(expected[range(len(others)), ids[1:]].tolist(), abs=1e-3)
        peaks = [max(top.values()) for top in choice["logprobs"]["top_logprobs"][1:]]
        assert [a == b for a, b in zip(others, peaks, strict=True)] == (
            expected.argmax(-1) == torch.tensor(ids[1:])
        ).tolist()
    assert reply["usage"]["completion_tokens"] == 3 * max_tokens


def test_an_echo_has_offsets_into_its_text_and_an_entry_for_an_end_token(server):
    body = {"prompt": "to be", "echo": True, "logprobs": 0, "max_tokens": 1, "logit_bias": {str(END_ID): 100}}
    (choice,) = answer(server, "/v1/completions", body)["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("to be", "stop")
    assert choice["logprobs"]["tokens"] == ["<s>", " ", *"to be", "<|im_end|>"]
    assert choice["logprobs"]["text_offset"] == [0, 0, 0, 1, 2, 3, 4, 5]
    chunks = [event["choices"][0] for event in answer(server, "/v1/completions", body | {"stream": True})]
    assert [token for chunk in chunks for token in chunk["logprobs"]["tokens"]] == choice["logprobs"]["tokens"]
    for echo in (True, False):
        (choice,) = answer(server, "/v1/completions", {"prompt": "to be", "echo": echo, "max_tokens": 0})["choices"]
        assert (choice["text"], choice["logprobs"]) == ("to be" if echo else "", None)


def test_the_tokens_of_a_stop_string_have_no_logprobs(tokenizer_dir):
    speller = TokenSpeller(tiny.llm("dense", tokenizer_dir).session.job("a", GenerationOptions()))
    spellings = dict(enumerate([b"a", b"b", b"ab", b"ba", b"aab", b"\xc3", b"\xa9"], start=10))
    speller.as_bytes = spellings.__getitem__
    draw = random.Random(0)
    for _ in range(500):
        stop = "".join(draw.choices("abé", [3, 3, 1], k=draw.randint(1, 3)))
        shown, written, starts, passed = ShownLogprobs(speller, [stop], ()), b"", [], []
        while stop.encode() not in written and len(starts) < 9:
            token = draw.choice(list(spellings))
            starts.append(len(written))
            written += spellings[token]
            stopped = stop.encode() in written
            passed += shown.push([TokenLogprob(token, 0, {})], stopped or len(starts) == 9, stop if stopped else None)
        assert len(passed) == len([start for start in starts if start < len(written.partition(stop.encode())[0])])


def samples(server):
    families = text_string_to_metric_families(send(server, "/metrics", None, KEY).text)
    return {(x.name, *x.labels.values()): x.value for family in families for x in family.samples}


def test_the_log_and_the_metrics_tell_of_reuse_and_hold_no_text(tmp_path, tokenizer_dir):
    tiny.llm("dense", tokenizer_dir).save(folder := tmp_path / "model")
    with serving(folder, "--cache_bytes", 1) as server:
        body = {"model": "hush", "messages": [{"role": "user", "content": "hush " * 9}], "max_tokens": 2}
        schema = {"type": "object", "properties": {"hush": {"type": "array", "uniqueItems": True}}}
        wanted = {"type": "json_schema", "json_schema": {"schema": schema}}
        length = answer(server, "/v1/chat/completions", body | {"ignore_eos": True})["usage"]["prompt_tokens"]
        other = send(server, "/v1/completions", {"prompt": "hush", "max_tokens": 1, "response_format": wanted})
        answer(server, "/v1/messages", body | {"thinking": {"type": "adaptive"}, "ignore_eos": True})
        assert send(server, "/health", None, {"Origin": PAGE}).headers["Access-Control-Allow-Origin"] is None
        for route in ("/v1/messages", "/hush", "/v1/responses/hush?hush"):
            send(server, route, body | {"hush": 1} if route == "/v1/messages" else None)
        figures = samples(server)
        server.process.terminate()
        written = server.process.stderr.read()

    assert "hush" not in written + repr(figures) and "hush" in other.headers["Litcache-Unenforced"]
    lines = re.findall("route=.*", written)
    first, second, third, *refused = (dict(re.findall(r"(\w+)=(\S+)", line)) for line in lines)
    assert first.items() >= {"status": "200", "prompt_tokens": str(length), "new_tokens": "2"}.items()
    assert second["omitted"] == "schema_keywords"
    assert (third["miss_reason"], third["missed_tokens"]) == ("evicted", str(length - 1))
    expected = [("/v1/messages", "400"), ("other", "404"), ("/v1/responses/{response_id}", "404")]
    assert [(fields["route"], fields["status"]) for fields in refused] == expected

    assert [figures["litcache_requests_total", "/v1/messages", status] for status in ("200", "400")] == [1, 1]
    assert figures["litcache_prompt_tokens_total", str(folder)] == 2 * length + len("hush")
    assert figures["litcache_generated_tokens_total", str(folder)] == 5
    assert [figures["litcache_prefix_misses_total", reason] for reason in ("new_text", "evicted")] == [2, 1]
    assert figures["litcache_missed_tokens_total", "evicted"] == length - 1


def test_cached_tokens_are_counted(server):
    key = "litcache_cached_tokens_total", str(server.folder)
    body = {"messages": HI, "max_tokens": 1}
    answer(server, "/v1/messages", body)
    before = samples(server)[key]
    cached = answer(server, "/v1/messages", body)["usage"]["cache_read_input_tokens"]
    assert samples(server)[key] - before == cached > 0


def test_a_log_that_nobody_reads_holds_nothing_up(monkeypatch):
    reading, writing = os.pipe()
    with open(reading) as reader, open(writing, "w") as writer:
        monkeypatch.setattr(sys, "stderr", writer)
        monkeypatch.setattr(log, "_WAITING_LINES", 10)
        handler = log.BackgroundLog()
        for _ in range(1000):  # far more than a pipe holds
            handler.handle(logging.makeLogRecord({"msg": "x" * 1000}))
        seen = 0
        while not (line := reader.readline()).startswith("dropped_lines="):
            seen += 1
            handler.handle(logging.makeLogRecord({"msg": "y"}))
            time.sleep(0.001)
        assert seen > 0 and int(line.partition("=")[2]) > 0
        os.set_blocking(writing, False)
        handler.close()
