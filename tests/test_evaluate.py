"""`litcache evaluate` and the server against lm-eval's own transformers backend, on local tasks."""

import json
import random
import shutil
import socket
from types import SimpleNamespace

import datasets
import huggingface_hub
import lm_eval
import oracles
import peft
import pytest
import tiny
import transformers
from lm_eval.models.huggingface import HFLM
from lm_eval.models.openai_completions import LocalCompletionsAPI
from lm_eval.tasks import TaskManager
from test_peft import train_in_peft
from test_server import serving

from litcache import LLM
from litcache.cli import main
from litcache.evaluation import HarnessModel

CONTEXT = 96  # tokens; some contexts are cut to fit, and some texts take several windows
WORDS = ["sun", "é", "red", "of", "a", "llama", "7", "hill"]
METRICS = {
    "choose": ["acc", "acc_norm"],
    "read": ["word_perplexity", "byte_perplexity", "bits_per_byte"],
    "write": ["exact_match"],
}
TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_text": "Q: {{question}}\nA:",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "fewshot_split": "train",
        "num_fewshot": 2,
    },
    "read": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"},
    "write": {
        "output_type": "generate_until",
        "doc_to_text": "{{text}}",
        "doc_to_target": "question",
        "generation_kwargs": {"until": ["e", "s{"], "max_gen_toks": 12, "do_sample": False},
    },
}


@pytest.fixture(autouse=True)
def no_other_host(monkeypatch):
    """Switches lm-eval's libraries offline, and fails the test if anything but this machine is looked up anyway."""
    monkeypatch.setenv("HF_UPDATE_DOWNLOAD_COUNTS", "0")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda _: None)  # it runs pip, for seconds
    look_up = socket.getaddrinfo
    others = []

    def only_loopback(host, *arguments, **options):
        if host != "127.0.0.1":
            others.append(host)
            raise socket.gaierror(host)
        return look_up(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
    yield
    assert others == []


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    """The file of each task. JSON is YAML too."""
    folder = tmp_path_factory.mktemp("tasks")
    generator = random.Random(0)

    def phrase(most_words):
        return " ".join(generator.choices(WORDS, k=generator.randint(1, most_words)))

    data_files = {"train": str(folder / "train.jsonl"), "test": str(folder / "test.jsonl")}
    for path in data_files.values():
        with open(path, "w") as file:
            for number in range(6):
                choices = [f"{letter}{phrase(2)}" for letter in "abc"]
                row = {"question": phrase(9), "choices": choices, "answer": number % 3, "text": phrase(15 * number + 2)}
                print(json.dumps(row), file=file)
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": data_files, "cache_dir": str(folder / "cache")}}
    for name, task in TASKS.items():
        metrics = [{"metric": metric} for metric in METRICS[name]]
        config = {"task": name, "test_split": "test", "metric_list": metrics, **data, **task}
        (folder / f"{name}.yaml").write_text(json.dumps(config))
    return {name: str(folder / f"{name}.yaml") for name in TASKS}


def save_model(folder, family, style):
    config_class, settings = oracles.FAMILIES[family]
    ends = {"bos_token_id": 0, "eos_token_id": 2, "pad_token_id": None}
    oracles.randomized(getattr(transformers, f"{config_class}Config")(**settings | ends)).save_pretrained(folder)
    return tiny.write_tokenizer(folder, style, tokenizer_class="PreTrainedTokenizerFast")


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    """Its tokenizer adds a first token of its own."""
    return save_model(tmp_path_factory.mktemp("dense"), "llama", "pieces")


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("hybrid"), "qwen3_5", "bytes")


@pytest.fixture
def evaluate(tmp_path, capsys):
    """Runs the command, and gives the file that it wrote, with what it printed."""

    def command(model, files, *flags):
        capsys.readouterr()
        output = tmp_path / "out" / "results.json"
        words = ["evaluate", model, "--tasks", ",".join(files), "--output", output, "--log_samples"]
        status = main(list(map(str, [*words, "--precision", "32-true", "--max_seq_length", CONTEXT, *flags])))
        out, err = capsys.readouterr()
        assert status == 0, err
        return json.loads(output.read_text()) | {"out": out, "err": err}

    return command


def through(model, files, **options):
    return lm_eval.simple_evaluate(
        model, tasks=list(files), task_manager=TaskManager(include_defaults=False), **options
    )


def in_transformers(folder, files, max_length=CONTEXT, **options):
    return through(HFLM(str(folder), dtype="float32", device="cpu", max_length=max_length), files, **options)


def responses(results, task):
    """What the model gave for each request, in one flat list: numbers, truth values or texts."""
    given = [response for sample in results["samples"][task] for (response,) in sample["resps"]]
    return [value for each in given for value in (each if isinstance(each, list | tuple) else [each])]


def assert_same(ours, theirs):
    assert ours["results"].keys() == theirs["results"].keys()
    for task, scores in theirs["results"].items():
        assert responses(ours, task) == pytest.approx(responses(theirs, task), abs=1e-3)
        for metric in METRICS[task]:
            assert ours["results"][task][f"{metric},none"] == pytest.approx(scores[f"{metric},none"], rel=1e-3)


@pytest.mark.parametrize("model", ["dense", "hybrid"])
def test_all_three_kinds_of_request_equal_the_transformers_backend(model, tasks, evaluate, request):
    folder = request.getfixturevalue(model)
    ours = evaluate(folder, tasks.values(), "--access_token", "secret")
    assert_same(ours, in_transformers(folder, tasks.values()))
    assert len(set(map(len, responses(ours, "write")))) > 1  # so some replies did stop early
    assert "bits_per_byte" in ours["out"] and "acc_norm" in ours["out"]
    assert f"{ours['litcache']['cut_contexts']} of {ours['litcache']['requests']} requests lost the" in ours["err"]
    assert ours["litcache"]["options"]["max_seq_length"] == CONTEXT and "secret" not in json.dumps(ours)


def test_the_server_equals_the_transformers_backend(dense, tasks):
    files = [tasks["choose"], tasks["read"]]
    with serving(dense) as server:
        client = LocalCompletionsAPI(
            base_url=f"{server.url}/v1/completions",
            model=str(dense),
            tokenizer_backend="huggingface",
            add_bos_token=True,
            max_length=256,
            batch_size=4,
        )
        served = through(client, files)
    assert_same(served, in_transformers(dense, files, max_length=256))


def test_the_chat_template_with_a_reply_that_has_begun(dense, tasks, evaluate, tmp_path):
    begun = tmp_path / "begun.yaml"
    begun.write_text(json.dumps({"include": tasks["write"], "gen_prefix": "It is"}))
    files = [tasks["choose"], str(begun)]
    options = {"apply_chat_template": True, "system_instruction": "be", "num_fewshot": 1, "limit": 3}
    ours = evaluate(dense, files, *(f"--{name}={value}" for name, value in options.items()))
    theirs = in_transformers(dense, files, **options)
    assert_same(ours, theirs)
    context = ours["samples"]["write"][0]["arguments"][0][0]
    assert context == theirs["samples"]["write"][0]["arguments"][0][0] and context.endswith("assistant\nIt is")


@pytest.mark.parametrize("trimming", ["", " | trim"])
def test_a_reply_may_begin_with_text_that_the_template_writes_after_it(tmp_path, trimming):
    template = "{% for m in messages %}{{ m.role }}: {{ m.content" + trimming + " }}<|im_end|>\n{% endfor %}"
    folder = tiny.write_tokenizer(tmp_path, "bytes", template, tokenizer_class="PreTrainedTokenizerFast")
    model = HarnessModel(tiny.llm("dense", folder).session)
    oracle = transformers.AutoTokenizer.from_pretrained(folder)
    for beginning in ("end", "<", "It is ", "\n"):
        chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": beginning}]
        expected = oracle.apply_chat_template(chat, tokenize=False, continue_final_message=True)
        assert model.apply_chat_template(chat, add_generation_prompt=False) == expected


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_a_named_adapter(dense, tasks, evaluate, tmp_path):
    lora = train_in_peft(dense, tmp_path / "lora", target_modules="all-linear")
    ours = evaluate(dense, tasks.values(), "--adapters", f"mine={lora}", "--adapter", "mine", "--limit", 2)
    # The backend's own `peft` option would cut the vocabulary down to the tokenizer's.
    tuned = peft.PeftModel.from_pretrained(oracles.load(dense), lora).merge_and_unload()
    assert_same(ours, through(HFLM(tuned, tokenizer=str(dense), max_length=CONTEXT), tasks.values(), limit=2))


def test_a_special_token_can_be_a_stop_string(tokenizer_dir):
    llm = tiny.llm("dense", tokenizer_dir)
    first, second = llm.complete("Hi", raw=True, max_new_tokens=2).token_ids
    weight = llm.model.lm_head.weight.data
    weight[[1, second]] = weight[[second, 1]]  # so the second token of the reply is now <|im_start|>
    requests = [SimpleNamespace(args=("Hi", {"until": [stop], "max_gen_toks": 9})) for stop in ("<|im_start|>", "<s>")]
    stopped, whole = HarnessModel(llm.session).generate_until(requests)
    assert stopped == llm.tokenizer.decode([first]) and len(whole) > len(stopped)


@pytest.mark.parametrize("model", ["dense", "hybrid"])
def test_each_context_is_compressed_before_what_follows_it(model, tasks, evaluate, request):
    folder = request.getfixturevalue(model)
    roomy = ["--max_seq_length", 256, "--limit", 3]
    results = evaluate(folder, tasks.values(), "--compress", "keydiff", "--keep", 0.3, *roomy)
    assert "none of it is compressed" in results["err"] and "of them lossy" in results["err"]

    llm = LLM.load(folder, precision="32-true")
    memory = llm.memory

    def logits_by_hand(context, following):
        memory.free(0)
        llm.model.step({0: context[:-1]})
        memory.compress(0, "keydiff", keep=0.3)
        return llm.model.step({0: context[-1:] + following})[0]

    for sample in results["samples"]["choose"]:
        for (text, choice), [(logprob, _)] in zip(sample["arguments"], sample["resps"], strict=True):
            context = llm.tokenizer.encode(text)
            targets = llm.tokenizer.encode(text + choice)[len(context) :]
            logprobs = logits_by_hand(context, targets[:-1]).log_softmax(-1)
            assert logprob == pytest.approx(float(logprobs[range(len(targets)), targets].sum()), abs=1e-3)
    exact = evaluate(folder, tasks.values(), *roomy)
    assert responses(results, "read") == pytest.approx(responses(exact, "read"), abs=1e-3)
    assert responses(results, "choose") != pytest.approx(responses(exact, "choose"), abs=1e-2)
    assert responses(results, "write") != responses(exact, "write")


def test_a_bounded_cache_changes_only_what_outgrows_it(hybrid, tasks, evaluate):
    exact = responses(evaluate(hybrid, [tasks["read"]]), "read")
    bounded = responses(evaluate(hybrid, [tasks["read"]], "--kv_cache", "window", "--kv_budget", 32), "read")
    assert bounded[0] == pytest.approx(exact[0], abs=1e-3) and bounded[-1] != pytest.approx(exact[-1], abs=1e-2)


def test_sampling_follows_the_seed_and_unknown_settings_are_named(dense, tasks, evaluate):
    flags = ["--gen_kwargs", '{"do_sample": true, "temperature": 1.5, "top_k": 50, "num_beams": 4}', "--seed"]
    first, again, other = (evaluate(dense, [tasks["write"]], *flags, seed) for seed in (1, 1, 2))
    assert responses(first, "write") == responses(again, "write") != responses(other, "write")
    assert "not used: num_beams" in first["err"]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("", "Give --tasks"),
        ("--tasks missing.yaml", "no task file"),
        ("--tasks CHOOSE --include_path missing", "must be a folder"),
        ("--tasks CHOOSE --limit 1.5", "--limit must be"),
        ("--tasks CHOOSE --num_fewshot -1", "num_fewshot"),
        ("--tasks CHOOSE --log_samples", "--output"),
        ("--tasks CHOOSE --output .", "Cannot write"),
        ("--tasks CHOOSE --keep 2", "share of entries"),
        ("--tasks CHOOSE --compress keydiff --prefix_reuse false", "prefix_reuse is off"),
        ("--tasks CHOOSE --max_seq_length 3", "leaves no room"),
        ("--tasks CHOOSE --num_fewshot 50", "lm-eval stopped"),
    ],
)
def test_bad_input_is_one_line(flags, words, dense, tasks, capsys):
    assert main(["evaluate", str(dense), *flags.replace("CHOOSE", tasks["choose"]).split()]) == 1
    out, err = capsys.readouterr()
    assert not out and words in err.splitlines()[-1]


def test_git_is_silent_outside_a_checkout(dense, tasks, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    assert main(["evaluate", str(dense), "--tasks", tasks["choose"], "--limit", "1", "--output", "out.json"]) == 0
    assert "fatal" not in capfd.readouterr().err
    assert json.loads((tmp_path / "out.json").read_text())["git_hash"] is None


def test_adapters_of_which_none_is_chosen_are_named(dense, capsys):
    assert main(["evaluate", str(dense), "--tasks", "missing.yaml", "--adapters", "sql=out/sql"]) == 1
    assert "None of --adapters is used" in capsys.readouterr().err


@pytest.mark.parametrize("tasks", ["[{task: hellaswag}]", "[[a, b]]", "{task: hellaswag}"])
def test_tasks_in_a_config_file_must_be_names(tasks, dense, tmp_path, capsys):
    (tmp_path / "config.yaml").write_text(f"tasks: {tasks}")
    assert main(["evaluate", str(dense), "--config", str(tmp_path / "config.yaml")]) == 1
    assert "tasks must be text" in capsys.readouterr().err


def test_two_tasks_with_one_name_are_refused(dense, tasks, tmp_path, capsys):
    copy = shutil.copy(tasks["choose"], tmp_path / "copy.yaml")
    assert main(["evaluate", str(dense), "--tasks", f"{tasks['choose']},{copy}"]) == 1
    assert "are both named 'choose'" in capsys.readouterr().err
