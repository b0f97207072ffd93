"""`litcache chat` and the progress bar, through a real terminal."""

import io
import os
import re
import sys

import pexpect
import pytest
import tiny
from safetensors.torch import load_file

from litcache import LLM
from litcache.cli import main

STATISTICS = r"\[(\d+) prompt tokens \((\d+) cached[,)]"


def start(command, folder, *flags):
    environment = os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
    arguments = ["-m", "litcache", command, str(folder), *map(str, flags)]
    return pexpect.spawn(sys.executable, arguments, env=environment, encoding="utf-8", timeout=60, dimensions=(40, 200))


def say(chat, keys, expected=STATISTICS):
    chat.expect_exact("\x1b[?2004h")  # the line editor is ready
    chat.send(keys + "\r")
    chat.expect(expected)
    return tuple(map(int, chat.match.groups()))


def test_a_conversation(folder, tmp_path):
    chat = start("chat", folder, "--max_new_tokens", 5, "--ignore_eos")
    say(chat, "/undo", "nothing to undo")
    first, cached = say(chat, "ellox\x7f\x01H")  # backspace, then Ctrl-A
    assert (first, cached) == (len("Hello") + 19, 0)
    second, cached = say(chat, "More")
    assert second > first and cached >= first - 1
    assert say(chat, "/retry") == (second, second - 1)
    say(chat, "/undo", "Took back")
    say(chat, f"/save {tmp_path}/talk", "Saved 2 messages")
    assert say(chat, "More")[0] == second
    say(chat, "/clear", "new conversation")
    assert say(chat, "Hello")[0] == first
    say(chat, "/lod", "Did you mean '/load'")
    say(chat, "/load nowhere", "no saved cache")
    say(chat, "/exit", "exit")
    chat.expect(pexpect.EOF)
    assert chat.wait() == 0

    chat = start("chat", folder, "--max_new_tokens", 5)
    say(chat, f"/load {tmp_path}/talk", "Loaded 2 messages")
    length, cached = say(chat, "More")
    assert length == second and cached >= first
    chat.expect_exact("\x1b[?2004h")
    chat.sendeof()
    chat.expect(pexpect.EOF)
    assert chat.wait() == 0


def test_ctrl_c_stops_the_reply_and_keeps_the_conversation(folder):
    chat = start("chat", folder, "--max_new_tokens", 3000, "--ignore_eos", "--temperature", 1, "--backend", "torch")
    for message in ("Hello", "More"):
        say(chat, message, r"\x1b\[\?2004l[\s\S]{40}")
        chat.sendintr()
        chat.expect_exact("[stopped]")
    say(chat, "/undo", "Took back")
    say(chat, "/undo", "Took back")
    say(chat, "/undo", "nothing to undo")
    assert chat.isalive()
    chat.close(force=True)


def test_a_file_of_prompts_shows_progress(folder, tmp_path):
    (tmp_path / "prompts.txt").write_text("a\nb\nc\n")
    terminal = start("generate", folder, "--prompts", tmp_path / "prompts.txt", "--max_new_tokens", 2)
    assert "0/3" in terminal.read()


@pytest.fixture
def talk(tmp_path, tokenizer_dir, capsys, monkeypatch):
    """Pipes lines to a chat with a context of 128 tokens, and returns what it printed to standard error."""
    LLM.load(tiny.config("hybrid", block_size=128), "random", tokenizer_dir).save(tmp_path / "short")

    def run(lines, *flags):
        capsys.readouterr()
        monkeypatch.setattr(sys, "stdin", io.StringIO("\n".join(lines)))
        assert main(["chat", str(tmp_path / "short"), "--max_new_tokens", "1", "--ignore_eos", *flags]) == 0
        return capsys.readouterr().err.splitlines()

    return run


def test_a_piped_line_that_is_not_utf_8_is_refused_and_the_chat_goes_on(folder, capsys, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"caf\xe9\nHi\n"), "utf-8"))
    assert main(["chat", str(folder), "--max_new_tokens", "1"]) == 0
    refusal, statistics = capsys.readouterr().err.splitlines()
    assert "not valid Unicode" in refusal and "prompt tokens" in statistics


def test_a_full_context_names_the_ways_on(talk):
    _, full, _, after_undo, too_long = talk(["x" * 100, "Hi", "/undo", "Hi", "x" * 200])
    assert "not sent" in full and "/undo" in full and "/clear" in full and "Shorten" not in full
    assert re.match(STATISTICS, after_undo)
    assert "Shorten it" in too_long and "/clear" not in too_long

    advised_flags = re.search(r"start with (.*)\.", full)[1].split()
    _, second = talk(["x" * 100, "Hi"], *advised_flags)
    assert int(re.match(STATISTICS, second)[1]) > 128


@pytest.mark.parametrize(("limit", "cache"), [(64, []), (160, ["--kv_cache", "window", "--kv_budget", "64"])])
def test_a_chat_that_reaches_max_seq_length_goes_on_with_a_larger_one(talk, tmp_path, limit, cache):
    filling = "x" * (limit - 20)
    _, cut, full, _ = talk([filling, "Hi", f"/save {tmp_path}/talk"], "--max_seq_length", str(limit), *cache)
    assert "cut off" in cut and "larger --max_seq_length" in cut and "larger --max_seq_length" in full
    *_, last = talk([f"/load {tmp_path}/talk", "Hi"], "--max_seq_length", str(2 * limit), *cache)
    assert int(re.match(STATISTICS, last)[1]) > limit


WINDOW = ["--kv_budget", "64", "--max_seq_length", "600"]
SYSTEM_TOKENS = len("_system\nBe brief._\n_user\n")  # _ is a special token


def first_kept(path):
    """How many tokens from the very beginning a saved window holds."""
    positions = load_file(path)["layers.2.positions"][0].tolist()
    return sum(position == index for index, position in enumerate(positions))


def test_a_window_keeps_the_system_prompt(talk, tmp_path):
    turns = ["x" * 150, "y" * 150]
    talk([*turns, f"/save {tmp_path}/pinned"], "--kv_cache", "window", *WINDOW, "--sys_prompt", "Be brief.")
    talk([*turns, f"/save {tmp_path}/plain"], "--kv_cache", "window(pinned=4)", *WINDOW, "--sys_prompt", "Be brief.")
    assert (first_kept(tmp_path / "pinned"), first_kept(tmp_path / "plain")) == (SYSTEM_TOKENS, 4)

    lines = []
    for name in ("pinned", "plain"):
        lines += [f"/load {tmp_path}/{name}", "Hi", f"/save {tmp_path}/{name}"]
    lines += ["/clear", f"/load {tmp_path}/missing", *turns, f"/save {tmp_path}/own"]
    printed = "\n".join(talk(lines, "--kv_cache", "window", *WINDOW, "--sys_prompt", "Be brief!!"))
    assert [first_kept(tmp_path / name) for name in ("pinned", "plain", "own")] == [SYSTEM_TOKENS, 4, SYSTEM_TOKENS + 1]
    assert all(int(cached) > 200 for _, cached in re.findall(STATISTICS, printed)[:2])
    assert printed.count("was not pinned") == 1


def test_a_system_prompt_that_does_not_fit_the_window_is_refused(folder, capsys):
    assert main(["chat", str(folder), "--kv_cache", "window", *WINDOW, "--sys_prompt", "x" * 40]) != 0
    assert "takes 56 tokens" in capsys.readouterr().err


def test_saving_does_not_cost_a_bounded_chat_its_cache(talk, tmp_path):
    lines = ["x" * 100, f"/save {tmp_path}/chat", "Hi", f"/load {tmp_path}/chat", "Hi"]
    printed = "\n".join(talk(lines, "--kv_cache", "window", *WINDOW))
    assert [int(cached) > 100 for _, cached in re.findall(STATISTICS, printed)] == [False, True, True]
