"""`litcache generate`."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from litcache import LLM
from litcache.cli import main
from litcache.cli.inputs import read_prompts


@pytest.fixture
def run(folder, capsys):
    def command(*flags):
        capsys.readouterr()
        model = [] if "--model" in flags else [str(folder)]
        status = main(["generate", *model, "--max_new_tokens", "6", *map(str, flags)])
        return status, *capsys.readouterr()

    return command


def replies(run, *flags):
    status, out, err = run("--json", *flags)
    assert (status, err.count("\n")) == (0, 1)
    return [json.loads(line) for line in out.splitlines()]


def expected_ids(folder, prompt, **options):
    return LLM.load(folder).complete(prompt, max_new_tokens=6, **options).token_ids


def test_text_goes_to_stdout_and_statistics_to_stderr(run, folder):
    status, out, err = run("--prompt", "Hi")
    assert (status, out) == (0, LLM.load(folder).generate("Hi", max_new_tokens=6) + "\n")
    assert err.count("\n") == 1 and "native" in err


@pytest.mark.parametrize("text", ["123", "null", "a: b", "[INST] hi", "-5 + 3", "-x", "--json", "@home", "1e3", "{a}"])
def test_a_prompt_is_always_text(run, folder, text):
    (reply,) = replies(run, "--prompt", text, "--sys_prompt", text, "--stop", text)
    assert reply["token_ids"] == expected_ids(folder, text, sys_prompt=text)


def test_flags_mean_what_the_arguments_mean(run, folder):
    flags = ["--prompt=Hi", "--raw", "--ignore-eos", "true", "--seed", -3, "--temperature", "9e-1", "--top_k", 20]
    first, second = replies(run, *flags, "--num_samples", 2, "--logprobs", 2, "--prefix_reuse", "false")
    assert first["token_ids"] == expected_ids(
        folder, "Hi", raw=True, ignore_eos=True, seed=-3, temperature=0.9, top_k=20
    )
    assert first["token_ids"] != second["token_ids"] and second["cached_tokens"] == 0
    assert len(first["logprobs"][0]["alternatives"]) == 2


def test_a_config_file(run, folder, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    lines = [
        "prompt: 1.50",
        "temperature: 2e-1",
        "seed: 1",
        "stop: 007",
        "precision: 32",
        "kv_dtype: null",
        "backend: torch",
    ]
    (tmp_path / "c.yaml").write_text("\r\n".join([*lines, "kv_cache: plain_cache.PlainCache"]), encoding="utf-8-sig")
    (reply,) = replies(run, "--seed", 2, "--config", "~/c.yaml")
    assert (reply["token_ids"], reply["backend"]) == (expected_ids(folder, "1.50", temperature=0.2, seed=2), "torch")
    (tmp_path / "c.yaml").write_text("temprature: 1")
    assert "Did you mean 'temperature'" in run("--config", "~/c.yaml")[2]


@pytest.mark.parametrize(
    "recipe", sorted(Path(__file__).parents[1].glob("config_hub/generate/*")), ids=lambda path: path.name
)
def test_each_recipe_runs(run, recipe):
    assert replies(run, "--config", recipe, "--prompt", "Hi")[0]["token_ids"]


TWO = ["[INST] é", "123"]


@pytest.mark.filterwarnings("ignore:.*read as Windows-1252")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.txt", "[INST] é\r\n\r\n123\r\n"),
        ("p.json", json.dumps(TWO, indent=2, ensure_ascii=False)),
        ("p.jsonl", json.dumps({"data": TWO})),
        ("p.json", '{"prompt": "[INST] é"}\n\n{"Prompt": 123, "id": 2}\n'),
        ("p.jsonl", '"[INST] é"\n{"instruction": "123", "input": null}'),
        ("prompts", json.dumps(TWO)),
    ],
)
def test_files_of_prompts(tmp_path, name, content, encoding):
    (tmp_path / name).write_bytes(content.encode(encoding))
    assert read_prompts(tmp_path / name) == TWO


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("p.txt", '"Hi"\n"Yo"', ['"Hi"', '"Yo"']),
        ("p", '"Hi"\n"Yo"', ["Hi", "Yo"]),
        ("p", "12\n34", ["12", "34"]),
        ("p.jsonl", "[1, 2]", [[1, 2]]),
        (
            "p.txt",
            '{"system": "s", "messages": [{"role": "user"}]}',
            [[{"role": "system", "content": "s"}, {"role": "user"}]],
        ),
    ],
)
def test_files_that_could_be_read_two_ways(tmp_path, name, content, expected):
    (tmp_path / name).write_text(content)
    assert read_prompts(tmp_path / name) == expected


@pytest.mark.parametrize(("note", "prompt", "reason"), [(b"[]", "long " * 100, "chat"), (b"", "Who?", "much longer")])
def test_a_prompt_cache_is_not_replaced_at_a_loss(run, folder, tmp_path, note, prompt, reason):
    llm, path = LLM.load(folder), tmp_path / "cache"
    llm.complete("long " * 100, max_new_tokens=1)
    llm.session.save_cache(path, note)
    before = path.read_bytes()
    status, _, err = run("--prompt", prompt, "--prompt_cache", path)
    assert (status, path.read_bytes()) == (0, before) and reason in err


def test_a_batch_keeps_its_order(run, folder, tmp_path):
    prompts = ["a", [{"role": "user", "content": "b"}], [5, 6]] * 4
    (tmp_path / "p.jsonl").write_text("\n".join(map(json.dumps, prompts)))
    printed = replies(run, "--prompts", tmp_path / "p.jsonl", "--batch_size", 2)
    assert [reply["token_ids"] for reply in printed] == [expected_ids(folder, prompt) for prompt in prompts[:3]] * 4


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "no prompt"),
        (["Hi"], "after --prompt"),
        (["--prompt"], "needs a value"),
        (["--promt", "a"], "Did you mean '--prompt'"),
        (["--prompt", "a", "--top_k", "many"], "--top_k must be a whole number"),
        (["--prompt", "a", "--backend", "gpu"], "auto or torch"),
        (["--prompt", "a", "--temperature", "-1"], "temperature"),
        (["--prompt", "a", "--threads", "0"], "threads"),
        (["--prompt", "a", "--precision", "8"], "precision"),
        (["--prompt", "a", "--kv_cache", "recurrent"], "RecurrentKVCache"),
        (["--prompt", "a", "--model", "./no/such/folder"], "no folder"),
        (["--prompt", "a" * 100, "--max_seq_length", "50"], "119 tokens"),
        (["--prompt", "a", "--prompt_cache", "bad.jsonl/cache"], "Cannot write"),
        (["--prompt_file", "missing.txt"], "missing.txt"),
        (["--prompts", "bad.jsonl"], "bad.jsonl, line 2"),
        (["--prompt", "a", "--prompt_cache", "bad.jsonl"], "not a saved cache"),
    ],
)
def test_a_mistake_ends_in_one_line(run, flags, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("bad.jsonl").write_text('{"prompt": "a"}\n{"prompt": \n')
    status, out, err = run(*flags)
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert cause in err


def test_a_piped_document_is_read_once_for_later_processes(folder, tmp_path):
    document, cached = "A long document. " * 20, []
    for question in ("Who?", "What, at much greater length, is it all about?"):
        flags = ["--prompt", question, "--prompt_cache", tmp_path / "doc", "--json", "--max_new_tokens", "6"]
        reply = json.loads(
            subprocess.check_output(
                [sys.executable, "-m", "litcache", "generate", folder, *flags], input=document, text=True
            )
        )
        assert reply["token_ids"] == expected_ids(folder, f"{document.strip()}\n\n{question}")
        cached.append(reply["cached_tokens"])
    assert cached[0] == 0 and cached[1] >= len(document)


@pytest.mark.parametrize("ending", ["interrupt", "closed pipe"])
def test_ending_early_leaves_no_traceback(folder, ending):
    flags = ["--prompt", "Hi", "--ignore_eos", "--temperature", "1", "--max_new_tokens", "4000", "--backend", "torch"]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-m", "litcache", "generate", folder, *flags], **pipes) as process:
        assert process.stdout.read(1)
        process.send_signal(signal.SIGINT) if ending == "interrupt" else process.stdout.close()
        expected = (b"litcache: Interrupted.\n", 130) if ending == "interrupt" else (b"", 141)
        assert (process.stderr.read(), process.wait()) == expected


def test_generating_imports_nothing_slow(folder):
    script = "import sys; from litcache.cli import main; main(sys.argv[1:]); print(*sys.modules, file=sys.stderr)"
    command = [sys.executable, "-c", script, "generate", folder, "--prompt", "Hi", "--max_new_tokens", "2"]
    modules = set(subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True).stderr.split())
    assert "litcache.api" in modules
    assert not modules & {"lightning", "transformers", "torch._dynamo", "sympy"}
