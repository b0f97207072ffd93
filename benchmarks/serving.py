"""The server under eight clients beside one, and under a mixed load. It starts a server of its own, on loopback."""

import json
import random
import re
import statistics
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import psutil
from common import SMOL, running_server
from jsonargparse import auto_cli

TOPICS = ["rivers", "bread", "the moon", "chess", "trains", "bees", "winter", "maps"]
CHAT = "/v1/chat/completions"
MAX_BODY_BYTES = 4 * 2**20

# For each route that the model replies on, where a whole response has its text.
TEXT_OF = {
    "/v1/completions": lambda body: body["choices"][0]["text"],
    CHAT: lambda body: body["choices"][0]["message"]["content"],
    "/v1/responses": lambda body: body["output"][0]["content"][0]["text"],
    "/v1/messages": lambda body: body["content"][0]["text"],
}
POSTED = [*TEXT_OF, "/v1/responses/input_tokens", "/v1/messages/count_tokens", "/tokenize", "/detokenize"]
FETCHED = ["/v1/models", "/tokenizer_info"]
# Each kind of request is a method of `MixedLoad`, and has a weight.
KINDS = {"valid": 8, "streamed": 4, "malformed": 2, "oversized": 2, "stalled": 2, "cancelled": 2, "too_long": 0.2}


def connect(port: int) -> HTTPConnection:
    return HTTPConnection("127.0.0.1", port, timeout=300)


def send(port: int, route: str, body: bytes | dict | None = None, abandon: bool = False) -> tuple[int, bytes]:
    """The status and the reply. To abandon a request is to hang up after the reply's first byte."""
    with closing(connect(port)) as connection:
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", route, data)
        response = connection.getresponse()
        return response.status, response.read(1 if abandon else None)


def asking(route: str, topic: str, tokens: int = 4, **options: object) -> dict | None:
    """A body for the route."""
    question = f"Tell me about {topic}."
    if route in FETCHED:
        return None
    if route == "/tokenize":
        return {"prompt": question}
    if route == "/detokenize":
        return {"tokens": list(topic.encode())}
    options["ignore_eos"] = True
    if route == "/v1/completions":
        return {"prompt": question, "max_tokens": tokens, **options}
    if route.startswith("/v1/responses"):
        return {"input": question, "max_output_tokens": tokens, **options}
    return {"messages": [{"role": "user", "content": question}], "max_tokens": tokens, **options}


def speed(port: int, clients: int, tokens: int = 96) -> float:
    """The total tokens a second of this many streaming clients."""
    bodies = [asking(CHAT, topic, tokens, stream=True) for topic in TOPICS[:clients]]
    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        replies = list(pool.map(lambda body: send(port, CHAT, body), bodies))
    assert all(body.endswith(b"[DONE]\n\n") and b'"length"' in body for _, body in replies)
    return clients * tokens / (time.perf_counter() - start)


def answer(port: int, route: str, topic: str) -> object:
    """What must be the same whenever this is asked; None if it is refused."""
    status, body = send(port, route, asking(route, topic))
    return TEXT_OF.get(route, lambda whole: whole)(json.loads(body)) if status == 200 else None


def streamed_text(port: int, route: str, topic: str) -> str:
    _, body = send(port, route, asking(route, topic, stream=True))
    pieces = []
    for event in map(json.loads, re.findall(rb"^data: (\{.*)$", body, re.MULTILINE)):
        holder = event["choices"][0] if event.get("choices") else event
        delta = holder.get("delta", holder)
        if event.get("type") == "response.output_text.delta":
            pieces.append(delta)
        elif not route.startswith("/v1/responses"):
            pieces.append(delta.get("text") or delta.get("content") or "")
    return "".join(pieces)


class MixedLoad:
    """Good and bad requests on every route. Each is right if it gets the answer that it would get alone."""

    def __init__(self, port: int) -> None:
        self.port = port
        self.expected = {(route, topic): answer(port, route, topic) for route in POSTED + FETCHED for topic in TOPICS}
        assert all(self.expected.values())
        self.left_open: list[HTTPConnection] = []

    def one(self, seed: int) -> tuple[str, bool]:
        draw = random.Random(seed)
        (kind,) = draw.choices(list(KINDS), list(KINDS.values()))
        return kind, getattr(self, kind)(draw, draw.choice(TOPICS))

    def valid(self, draw: random.Random, topic: str) -> bool:
        route = draw.choice([*TEXT_OF, *POSTED, *FETCHED, "/metrics"])
        if route == "/metrics":
            return b"litcache_requests_total" in send(self.port, route)[1]
        return answer(self.port, route, topic) == self.expected[route, topic]

    def streamed(self, draw: random.Random, topic: str) -> bool:
        route = draw.choice(list(TEXT_OF))
        return streamed_text(self.port, route, topic) == self.expected[route, topic]

    def cancelled(self, draw: random.Random, topic: str) -> bool:
        route = draw.choice(list(TEXT_OF))
        body = asking(route, f"{topic} {draw.random()}", 4000, stream=True)
        return send(self.port, route, body, abandon=True)[0] == 200

    def malformed(self, draw: random.Random, topic: str) -> bool:
        body = draw.choice([b"{", b"[]", b'{"messages": 3}', b'{"input": [{"type": "x"}]}', b"[" * 5000])
        return send(self.port, draw.choice(POSTED), body)[0] == 400

    def oversized(self, draw: random.Random, topic: str) -> bool:
        return send(self.port, draw.choice(POSTED), b" " * (MAX_BODY_BYTES + 1))[0] == 413

    def too_long(self, draw: random.Random, topic: str) -> bool:
        """A prompt that nearly fills the largest body. It is refused where it needs a reply, and counted elsewhere."""
        route = draw.choice([route for route in POSTED if route != "/detokenize"])
        status, _ = send(self.port, route, asking(route, "some words " * 345_000))
        return status == (400 if route in TEXT_OF else 200)

    def stalled(self, draw: random.Random, topic: str) -> bool:
        """Sends a part of a body, and leaves the connection open. `stalled_statuses` judges it later."""
        connection = connect(self.port)
        connection.request("POST", draw.choice(POSTED), b" " * 10**5, {"Content-Length": str(10**6)})
        self.left_open.append(connection)
        return True

    def stalled_statuses(self) -> Counter:
        return Counter(connection.getresponse().status for connection in self.left_open)


def watch_health(port: int, done: threading.Event) -> list[float]:
    """How long each call of /health took, ten a second until it is done."""
    waits = []
    while not waits or not done.wait(0.1):
        start = time.perf_counter()
        assert send(port, "/health")[0] == 200
        waits.append(time.perf_counter() - start)
    return waits


def mixed_load(port: int, process: psutil.Process, requests: int) -> None:
    """Sends the load from twelve clients, while a thirteenth times /health."""
    load = MixedLoad(port)
    outcomes = Counter()
    sizes = []
    done = threading.Event()
    with ThreadPoolExecutor(12) as pool, ThreadPoolExecutor(1) as watcher:
        health = watcher.submit(watch_health, port, done)
        try:
            for first in range(0, requests, requests // 5):
                outcomes.update(pool.map(load.one, range(first, first + requests // 5)))
                sizes.append(f"{process.memory_info().rss / 2**20:.0f}")
        finally:
            done.set()
    for kind in sorted(KINDS.keys() - {"stalled"}):
        print(f"{kind}: {outcomes[kind, True]} right, {outcomes[kind, False]} wrong")
    waits = health.result()
    print(f"/health: {len(waits)} calls, median {statistics.median(waits):.3f} s, longest {max(waits):.3f} s")
    print(f"Resident MiB after each fifth: {', '.join(sizes)}", flush=True)
    print(f"stalled, by status: {dict(load.stalled_statuses())}")


def main(model: str = SMOL, runs: int = 5, requests: int = 1000) -> None:
    """Measures the server.

    Args:
        runs: How many times to compare eight clients with one.
        requests: The size of the mixed load.
    """
    with running_server(model) as server:
        if runs:
            pairs = [(speed(server.port, 1), speed(server.port, 8)) for _ in range(runs)]
            one, eight = map(statistics.median, zip(*pairs, strict=True))
            print(f"Tokens a second: {one:.0f} for one client, {eight:.0f} for eight, {eight / one:.2f}x")
        mixed_load(server.port, psutil.Process(server.pid), requests)


if __name__ == "__main__":
    auto_cli(main)
