"""Reading text as people save it, flags as they type them, and writing that survives a kill."""

import errno
import io
import json
import os
import random
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import tiny

from litcache import LLM, LitCacheError
from litcache.cli import main
from litcache.cli.inputs import read_prompts
from litcache.cli.parser import Command
from litcache.files import decode_text, parse_json, parse_yaml, replacing, staging
from litcache.files.records import each_json_record

WESTERN = ["Café?", "Größe ändern", "¿Qué tal?", "Price: 5€", "não, ação, coração", "“quoted” …", "Þórður", "£5 each"]
OTHERS = ["你好", "Привет", "👩‍👩‍👧", "│ ├── a", "\u200bé", "Ã© as mojibake", "\x1b[31m", "Ġthe", "# coding: cp1252 é"]
FOREIGN = {"gbk": "请解释一下什么是机器学习", "cp1251": "Что такое машинное обучение?"}


def as_files(text):
    return [text, json.dumps({"prompt": text}, ensure_ascii=False), "prompt,completion\n" + f"{text},{text}\n" * 5]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_unicode_is_always_read_as_itself(encoding):
    draw = random.Random(0)
    mixed = ["".join(draw.choices(WESTERN + OTHERS, k=2)) for _ in range(50)]
    for text in ["", *WESTERN, *OTHERS, *mixed]:
        for content in as_files(text):
            assert decode_text(content.encode(encoding), "f") == content


@pytest.mark.parametrize("text", WESTERN)
def test_windows_1252_is_read_with_a_notice(text):
    for content in as_files(text):
        with pytest.warns(UserWarning, match="f is not Unicode.*--encoding"):
            assert decode_text(content.encode("cp1252"), "f") == content


@pytest.mark.parametrize(
    "content",
    [
        "£5",
        "€",
        "Hyvää päivää",
        "item,price\n" + "Tea,£2\nScones,£5\n" * 20,
        "Hyvää päivää, mitä tänään kuuluu? Sää on hyvä, mutta jää pysyy järvellä. Älä jää tänne, lähdetään kylään.\n"
        * 9,
    ],
    ids=["pounds", "euro", "greeting", "prices", "Finnish"],
)
def test_windows_1252_that_is_short_or_full_of_signs_is_read(content):
    with pytest.warns(UserWarning, match="Windows-1252"):
        assert decode_text(content.encode("cp1252"), "f") == content


@pytest.mark.parametrize("encoding", FOREIGN)
def test_other_encodings_must_be_named(encoding):
    for content in as_files(FOREIGN[encoding]):
        with pytest.raises(LitCacheError, match="--encoding"):
            decode_text(content.encode(encoding), "f")
        assert decode_text(content.encode(encoding), "f", encoding) == content


@pytest.mark.parametrize(
    ("data", "encoding", "message"),
    [(b"a\0b\0", None, "has a NUL"), (b"\xff", "utf-8", "not in utf-8"), (b"a", "hex", "no encoding 'hex'")],
)
def test_what_is_not_text_is_refused(data, encoding, message):
    with pytest.raises(LitCacheError, match=message):
        decode_text(data, "f", encoding)


@pytest.mark.parametrize("flag", ["--prompts", "--prompt_file"])
def test_generate_takes_an_encoding(folder, tmp_path, capsys, flag):
    (tmp_path / "p.txt").write_bytes(FOREIGN["gbk"].encode("gbk"))
    arguments = ["generate", str(folder), flag, str(tmp_path / "p.txt"), "--raw", "--json", "--max_new_tokens", "1"]
    assert main(arguments) == 1 and "--encoding" in capsys.readouterr().err
    assert main([*arguments, "--encoding", "gbk"]) == 0
    assert json.loads(capsys.readouterr().out)["prompt_tokens"] == len(FOREIGN["gbk"].encode())


def test_ascii_output_has_escapes(folder, tmp_path, monkeypatch):
    (tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": "Hi", "completion": "Café"}))
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    assert main(["finetune", str(folder), "--data", str(tmp_path / "rows.jsonl"), "--dry_run"]) == 0
    assert any(escaped in sys.stdout.buffer.getvalue() for escaped in (rb"Caf\xe9", rb"Caf\u00e9"))


def test_fields_of_a_prompt_are_used_or_named(tmp_path):
    (tmp_path / "p.jsonl").write_text('{"prompt": "a", "input": 0}\n{"prompt": "b", "input": NaN, "context": "c"}')
    with pytest.warns(UserWarning, match="does not see 'context'"):
        assert read_prompts(tmp_path / "p.jsonl") == ["a\n\n0", "b"]


def test_nesting_is_bounded():
    assert parse_json("[" * 64 + "]" * 64, "f")
    with pytest.raises(LitCacheError, match="nested"):
        parse_json("[" * 65 + "]" * 65, "f")


def test_yaml_is_read_as_it_looks():
    assert parse_yaml("a: 010\nb: 09\nc: 0x10\nd: 2e-5\ne: '010'", "f") == {
        "a": 10,
        "b": 9,
        "c": 16,
        "d": 2e-5,
        "e": "010",
    }
    with pytest.warns(UserWarning, match="f sets 'rank' more than once"):
        assert parse_yaml("lora:\n  rank: 1\n  rank: 2", "f") == {"lora": {"rank": 2}}


@pytest.mark.parametrize("value", ["!!int ''", "!!bool x", "!!timestamp x", "1" + ":1" * 200 + ".5"], ids=range(4))
def test_a_yaml_value_that_does_not_fit_its_type_is_refused(value):
    with pytest.raises(LitCacheError, match="f is not valid YAML"):
        parse_yaml(f"a: {value}", "f")


@pytest.mark.parametrize("name", ["a" * 300, "a\0b"], ids=["too long", "NUL"])
def test_an_impossible_path_is_refused(name, folder, tmp_path):
    with pytest.raises(LitCacheError, match="Cannot use the path"):
        LLM.load(folder).save(tmp_path / name)
    with pytest.raises(LitCacheError, match="There is no folder"):
        LLM.load(tmp_path / name)


@pytest.mark.parametrize(
    ("argv", "name", "value", "warns"),
    [
        ("--sys_prompt a --sys-prompt=b", "sys_prompt", "b", True),
        ("--seed 1 --seed 010", "seed", 10, True),
        ("a --model b", "model", "b", True),
        ("--stop a --stop b", "stop", ["a", "b"], False),
    ],
)
def test_a_flag_given_twice(argv, name, value, warns):
    command = Command("generate", "")
    command.add("Decoding", LLM.complete, only=("sys_prompt", "seed", "stop"))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        command.parse(argv.split())
    assert command.values[name] == value
    assert any(f"--{name} takes one value" in str(warning.message) for warning in caught) == warns


WRITER = """
import pathlib, sys
from litcache.files import replacing
with replacing(pathlib.Path(sys.argv[1])) as temporary:
    temporary.write_text("half")
    temporary.with_name(".tmpOfALibrary").touch()
    print(flush=True)
    input()
"""


def start_writer(path):
    writer = subprocess.Popen([sys.executable, "-c", WRITER, path], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert writer.stdout.readline()
    return writer


def write(path, text):
    with replacing(path) as temporary:
        temporary.write_text(text)


def test_the_next_write_removes_what_a_kill_left_and_nothing_else(tmp_path):
    old, recent, own = (tmp_path / f".{name}.tmp" for name in ("a.0123abcd", "a.4567abcd", "b.0123abcd"))
    for path in (old, recent, own):
        path.touch()
    for path in (old, own):
        os.utime(path, (0, 0))
    with start_writer(tmp_path / "live") as live, start_writer(tmp_path / "killed") as killed:
        killed.kill()
        killed.wait()
        write(tmp_path / "a", "whole")
        assert len(list(tmp_path.rglob(".tmpOfALibrary"))) == 1
        live.communicate(b"\n")
    assert set(tmp_path.iterdir()) == {tmp_path / "a", tmp_path / "live", recent, own}


def test_writers_in_one_process_leave_each_other_alone(tmp_path):
    with staging(tmp_path, last=()) as staged:
        staged.mkdir()
        (staged / "a").write_text("a")
        write(tmp_path / "b", "b")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a": "a", "b": "b"}


def test_saving_into_an_empty_folder_keeps_the_folder(tmp_path, tokenizer_dir, monkeypatch):
    llm = tiny.llm("dense", tokenizer_dir)
    with start_writer(tmp_path) as killed:
        killed.kill()
    assert any(tmp_path.iterdir())
    monkeypatch.chdir(tmp_path)
    llm.save(".")
    assert Path("config.json").exists() and not list(Path().glob(".*"))
    assert LLM.load(".").generate("Hi", max_new_tokens=3) == llm.generate("Hi", max_new_tokens=3)


def test_saving_into_a_mount_point_moves_nothing_across_it(tmp_path, tokenizer_dir, monkeypatch):
    mounted, replace = tmp_path / "mounted", Path.replace
    mounted.mkdir()

    def as_on_a_mount(source, target):
        if mounted not in source.parents or mounted not in Path(target).parents:
            raise OSError(errno.EXDEV, os.strerror(errno.EXDEV))
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", as_on_a_mount)
    tiny.llm("dense", tokenizer_dir).save(mounted)
    assert LLM.load(mounted).complete("Hi", max_new_tokens=1).token_ids


def test_a_failed_write_changes_nothing(tmp_path):
    write(tmp_path / "a", "before")
    with pytest.raises(KeyboardInterrupt), replacing(tmp_path / "a") as temporary:
        temporary.write_text("after")
        raise KeyboardInterrupt
    with pytest.raises(LitCacheError, match="not empty"), replacing(tmp_path) as temporary:
        temporary.mkdir()
        (temporary / "a").write_text("after")
    with pytest.raises(LitCacheError, match="Cannot write"):
        write(tmp_path, "a file in the folder's place")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("a", "before")]


def test_what_a_wrapper_holds_beside_its_records_is_named():
    with pytest.warns(UserWarning, match=r"only 'train' is read, and not \['system', 'validation'\]"):
        records = each_json_record('{"system": "s", "train": [1, 2], "validation": [3]}', "a.json", lambda items: False)
    assert [record for _, record in records] == [1, 2]
