"""What may go wrong as the ranks start and meet, or before a server listens."""

import os
import signal
import socket
import subprocess
import sys

import pytest
import torch

from litcache import LitCacheError
from litcache.cli import main
from litcache.parallel.joining import count_devices

# The second rank never comes to the rendezvous, so the first is waiting there when both get Ctrl-C.
INTERRUPTED_WHILE_MEETING = """
import os, signal, sys, time
from litcache.ranks import is_child_rank
signal.signal(signal.SIGINT, signal.default_int_handler)
if is_child_rank():
    try:
        time.sleep(1)
        os.killpg(0, signal.SIGINT)
        time.sleep(60)
    except KeyboardInterrupt:
        sys.exit(130)
from litcache.launching import launch_fabric
launch_fabric(accelerator="cpu", devices=2, num_nodes=1, strategy="ddp")
"""

TAKEN_WHILE_LOADING = """
import socket, sys
from litcache.cli import main, shared
other = socket.socket()
other.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
other.bind(("127.0.0.1", 0))
load = shared.load_session
shared.load_session = lambda command: other.listen() or load(command)
sys.exit(main(["serve", sys.argv[1], "--port", str(other.getsockname()[1])]))
"""


@pytest.fixture
def no_launcher(monkeypatch):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("MASTER_")}
    monkeypatch.setattr(os, "environ", environment)
    monkeypatch.setattr(sys.modules["__main__"], "__file__", __file__, raising=False)  # xdist's workers have none
    monkeypatch.setattr("litcache.launching._launch", lambda _: pytest.fail("It would start ranks, and wait."))


def test_nodes_that_could_never_meet_are_refused(no_launcher, folder, capsys):
    assert main(["chat", str(folder), "--devices", "1", "--num_nodes", "2"]) == 1
    assert "set MASTER_ADDR, MASTER_PORT and NODE_RANK" in capsys.readouterr().err


def test_a_busy_meeting_port_is_named(no_launcher, folder, capsys):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        os.environ["MASTER_PORT"] = str(listener.getsockname()[1])
        assert main(["chat", str(folder), "--devices", "2"]) == 1
    assert "Set MASTER_PORT to a free one" in capsys.readouterr().err


def test_ctrl_c_while_the_ranks_meet_is_not_taken_for_a_dead_rank(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(INTERRUPTED_WHILE_MEETING)
    run = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=200, start_new_session=True)
    assert run.returncode in (130, -signal.SIGINT) and "has died" not in run.stderr, run.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="others never let two sockets bind one port")
def test_a_port_that_is_taken_while_the_model_loads_is_named(folder):
    command = [sys.executable, "-c", TAKEN_WHILE_LOADING, folder]
    run = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert run.returncode == 1 and "Choose another --port" in run.stderr, run.stderr


def test_a_random_model_is_the_same_on_every_rank(folder, capsys):
    command = ["generate", str(folder), "--init", "random", "--precision", "32-true", "--prompt", "Hi"]
    command += ["--max_new_tokens", "8", "--ignore_eos"]
    assert main(command) == 0
    on_two = [sys.executable, "-m", "litcache", *command, "--devices", "2"]
    run = subprocess.run(on_two, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=200)
    assert run.returncode == 0 and run.stdout == capsys.readouterr().out, run.stderr


def test_a_launchers_variable_that_is_no_number_is_named(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "two")
    with pytest.raises(LitCacheError, match="WORLD_SIZE must be a whole number"):
        count_devices(torch.device("cpu"), 2, None)
