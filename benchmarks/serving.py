"""The server under eight clients beside one, and under a mixed load. It starts a server of its own, on loopback."""

import http.client
import json
import random
import re
import statistics
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil
from jsonargparse import auto_cli

TOPICS = ["rivers", "bread", "the moon", "chess", "trains", "bees", "winter", "maps"]


def post(port: int, body: bytes | dict, abandon: bool = False) -> tuple[int, bytes]:
    """The status and the reply. To abandon a request is to hang up after the reply's first byte."""
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=120)
    try:
        connection.request("POST", "/v1/chat/completions", body if isinstance(body, bytes) else json.dumps(body))
        response = connection.getresponse()
        return response.status, response.read(1 if abandon else None)
    finally:
        connection.close()


def asking(topic: str, tokens: int, **options: object) -> dict:
    messages = [{"role": "user", "content": f"Tell me about {topic}."}]
    return {"messages": messages, "max_tokens": tokens, "ignore_eos": True, **options}


def speed(port: int, clients: int, tokens: int = 96) -> float:
    """The total tokens a second of this many streaming clients."""
    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        replies = list(pool.map(lambda topic: post(port, asking(topic, tokens, stream=True)), TOPICS[:clients]))
    assert all(body.endswith(b"[DONE]\n\n") and b'"length"' in body for _, body in replies)
    return clients * tokens / (time.perf_counter() - start)


def content(reply: tuple[int, bytes]) -> str | None:
    status, body = reply
    return json.loads(body)["choices"][0]["message"]["content"] if status == 200 else None


def mixed_load(port: int, process: psutil.Process, requests: int) -> None:
    """Sends good and bad requests from twelve clients, and counts those that get the right answer."""
    expected = {topic: content(post(port, asking(topic, 4))) for topic in TOPICS}

    def one(seed: int) -> tuple[str, bool]:
        draw = random.Random(seed)
        kind = draw.choice(["valid", "valid", "malformed", "oversized", "cancelled"])
        topic = draw.choice(TOPICS)
        if kind == "valid":
            return kind, content(post(port, asking(topic, 4))) == expected[topic]
        if kind == "cancelled":
            return kind, post(port, asking(f"{topic} {seed}", 4000, stream=True), abandon=True)[0] == 200
        if kind == "oversized":
            return kind, post(port, b" " * (4 * 2**20 + 1))[0] == 413
        return kind, post(port, draw.choice([b"{", b"[]", b'{"messages": 3}', asking(topic, -1)]))[0] == 400

    outcomes = Counter()
    sizes = []
    with ThreadPoolExecutor(12) as pool:
        for first in range(0, requests, requests // 5):
            outcomes.update(pool.map(one, range(first, first + requests // 5)))
            sizes.append(f"{process.memory_info().rss / 2**20:.0f}")
    for kind in sorted({kind for kind, _ in outcomes}):
        print(f"{kind}: {outcomes[kind, True]} right, {outcomes[kind, False]} wrong")
    print(f"Resident MiB after each fifth: {', '.join(sizes)}")


def announced_port(server: subprocess.Popen) -> int:
    for line in server.stderr:
        if found := re.search(r":(\d+)/v1", line):
            return int(found[1])
    sys.exit("The server did not start.")


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct", runs: int = 5, requests: int = 1000) -> None:
    command = [sys.executable, "-m", "litcache", "serve", model, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            port = announced_port(server)
            pairs = [(speed(port, 1), speed(port, 8)) for _ in range(runs)]
            one, eight = map(statistics.median, zip(*pairs, strict=True))
            print(f"Tokens a second: {one:.0f} for one client, {eight:.0f} for eight, {eight / one:.2f}x", flush=True)
            mixed_load(port, psutil.Process(server.pid), requests)
        finally:
            server.terminate()


if __name__ == "__main__":
    auto_cli(main)
