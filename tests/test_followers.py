"""The first rank schedules and the others follow: in a script, a server and a chat, on two CPU processes."""

import contextlib
import json
import os
import re
import select
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import takewhile
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import psutil
import tiny

from litcache import LLM

TESTS = Path(__file__).parent
TWO_RANKS = ["--devices", "2", "--generate_strategy", "tensor_parallel", "--precision", "32-true"]


@contextlib.contextmanager
def running(script, *arguments):
    """In a process group of its own, so that it can be signalled as a terminal would."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [sys.executable, TESTS / script, *arguments]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    with subprocess.Popen(command, text=True, env=environment, start_new_session=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def test_a_script_on_every_rank_outlives_failures_unless_they_fall_out_of_step(folder):
    with running("on_two_ranks.py", folder.parent) as process:
        out, err = process.communicate(timeout=400)
    assert out.count("passed") == 2, err[-4000:]
    assert process.returncode == 1 and "went on" not in out and "KeyError: 'only the second'" in err


def test_a_server_gives_one_ranks_replies_and_ends_well(folder):
    shared = tiny.tokens(40)
    prompts = [shared[: 8 * (number % 6)] + tiny.tokens(3 + number, seed=number + 1) for number in range(12)]
    options = {"temperature": 0.8, "top_p": 0.9, "seed": 3}
    expected = LLM.load(folder, precision="32-true").generate(prompts, max_new_tokens=16, **options)

    flags = [*TWO_RANKS, "--port", "0", "--batch_size", "4", "--cache_bytes", "80000", "--draft", "ngram"]
    with running("collective_teardown.py", "serve", folder, *flags) as server:
        url = re.search(r"http://127\.0\.0\.1:\d+/v1", server.stderr.readline())[0]
        first = psutil.Process(server.pid)
        sockets = [each for rank in (first, *first.children()) for each in rank.net_connections()]
        assert {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN} == {"127.0.0.1"}

        def post(**body):
            data = json.dumps({"model": "m", **options, **body}).encode()
            request = Request(f"{url}/completions", data, {"Content-Type": "application/json"})
            return build_opener(ProxyHandler({})).open(request, timeout=300)

        def cancel_one_and_ask(prompt):
            with post(prompt=prompt, max_tokens=2000, stream=True, logit_bias={"2": -100}) as stream:
                assert stream.readline().startswith(b"data: ")
            with post(prompt=prompt, max_tokens=16) as response:
                return json.load(response)["choices"][0]["text"]

        with ThreadPoolExecutor(6) as clients:
            assert list(clients.map(cancel_one_and_ask, prompts)) == expected

        with post(prompt=shared, max_tokens=60, stream=True, logit_bias={"2": -100}) as stream:
            stream.readline()
            os.killpg(server.pid, signal.SIGTERM)
            assert stream.read().endswith(b"data: [DONE]\n\n")
        _, err = server.communicate(timeout=300)
    assert server.returncode == 0 and err.count("torn down") == 2 and "Traceback" not in err, err[-4000:]


def test_a_chat_outlives_ctrl_c_and_a_bad_file(folder, tmp_path):
    expected = LLM.load(folder, precision="32-true").generate("Hi", max_new_tokens=40, ignore_eos=True).encode()
    flags = [*TWO_RANKS, "--max_new_tokens", "4000", "--ignore_eos"]
    with running("collective_teardown.py", "chat", folder, *flags) as chat:

        def interrupted_reply(lines):
            """Returns its first bytes, and what the chat reported up to then."""
            chat.stdin.write(lines)
            chat.stdin.flush()
            beginning = b"".join(os.read(chat.stdout.fileno(), 1) for _ in range(20))
            os.killpg(chat.pid, signal.SIGINT)
            reported = "".join(takewhile("[stopped]\n".__ne__, chat.stderr))
            while select.select([chat.stdout], [], [], 0)[0]:
                os.read(chat.stdout.fileno(), 2**16)
            return beginning, reported

        interrupted_reply("Tell me all\n")
        saved = tmp_path / "chat"
        beginning, reported = interrupted_reply(f"/save {saved}\n/load {saved}\n/load {tmp_path}\n/clear\nHi\n")
        _, err = chat.communicate(timeout=300)
    assert "Loaded 2 messages" in reported and "no saved cache" in reported
    assert beginning == expected[:20]
    assert chat.returncode == 0 and err.count("torn down") == 2 and "Traceback" not in err, err[-4000:]
