"""`litcache chat` and the progress bar, through a real terminal."""

import os
import sys

import pexpect

STATISTICS = r"\[(\d+) prompt tokens \((\d+) cached\)"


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
