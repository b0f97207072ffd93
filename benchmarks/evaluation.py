"""lm-eval through litcache, through its server and through transformers: scores and speed. See docs/performance.md.

The tasks are made from a book, by default the novel, so lm-eval downloads nothing.
"""

import json
import os
import random
import re
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

os.environ |= {"HF_HUB_OFFLINE": "1", "NO_PROXY": "127.0.0.1"}  # read while importing

import lm_eval
from common import running_server
from data import read_text
from jsonargparse import auto_cli
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from lm_eval.models.openai_completions import LocalCompletionsAPI
from lm_eval.tasks import TaskManager

from litcache import LLM
from litcache.cli import main as litcache
from litcache.evaluation import HarnessModel

TRANSFORMERS_SETTINGS = [("bfloat16", 1), ("bfloat16", 8), ("float32", 1)]  # types and batch sizes

SHOTS = 5
LETTERS = ["A", "B", "C", "D"]
ENDING_WORDS = 5
PASSAGE_SENTENCES = 12

CHOOSING = {
    "output_type": "multiple_choice",
    "doc_to_target": "answer",
    "fewshot_split": "train",
    "num_fewshot": SHOTS,
    "metric_list": [{"metric": name, "aggregation": "mean", "higher_is_better": True} for name in ("acc", "acc_norm")],
}
BY_LETTER = {"doc_to_text": "{{beginning}}\n{{listed}}\nAnswer:", "doc_to_choice": LETTERS}
BY_ENDING = {"doc_to_text": "{{beginning}}", "doc_to_choice": "endings"}
FIXED_EXAMPLES = {"fewshot_config": {"sampler": "first_n"}}
TASKS = {
    "letters": CHOOSING | BY_LETTER | FIXED_EXAMPLES,  # as MMLU is put
    "endings": CHOOSING | BY_ENDING | FIXED_EXAMPLES,
    "drawn_endings": CHOOSING | BY_ENDING,  # as HellaSwag is: each question draws its own examples
    "perplexity": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "passage",
        "metric_list": [
            {"metric": "byte_perplexity", "aggregation": "weighted_perplexity", "higher_is_better": False},
            {"metric": "bits_per_byte", "aggregation": "bits_per_byte", "higher_is_better": False},
        ],
    },
}


def documents(text: Path | None) -> list[dict[str, Any]]:
    """Sentences, each with its true ending among those of three others, and a passage that starts there."""
    sentences = re.split(r"(?<=\.) ", " ".join(read_text(text).split()))[100:-200]
    usable = [(place, words) for place, words in enumerate(map(str.split, sentences)) if 20 <= len(words) <= 40]
    all_endings = sorted({" ".join(words[-ENDING_WORDS:]) for _, words in usable})
    draw = random.Random(0)
    rows = []
    for place, words in draw.sample(usable, len(usable)):
        true_ending = " ".join(words[-ENDING_WORDS:])
        endings = [ending for ending in draw.sample(all_endings, 4) if ending != true_ending][:3]
        answer = draw.randrange(4)
        endings.insert(answer, true_ending)
        row = {"beginning": " ".join(words[:-ENDING_WORDS]), "endings": endings, "answer": answer}
        row["listed"] = "\n".join(f"{letter}. {ending}" for letter, ending in zip(LETTERS, endings, strict=True))
        row["passage"] = " ".join(sentences[place : place + PASSAGE_SENTENCES])
        rows.append(row)
    return rows


@contextmanager
def task_file(text: Path | None, task: str, questions: int) -> Iterator[Path]:
    rows = documents(text)
    with tempfile.TemporaryDirectory() as folder:
        splits = {"test": rows[:questions], "train": rows[-200:]}
        files = {split: f"{folder}/{split}.jsonl" for split in splits}
        for split, path in files.items():
            Path(path).write_text("\n".join(map(json.dumps, splits[split])))
        data = {"dataset_path": "json", "dataset_kwargs": {"data_files": files, "cache_dir": folder}}
        path = Path(folder, "task.yaml")
        path.write_text(json.dumps({"task": task, "test_split": "test", **data, **TASKS[task]}))
        yield path


def evaluate(model: Any, path: Path) -> dict[str, Any]:
    return lm_eval.simple_evaluate(model, tasks=[str(path)], task_manager=TaskManager(include_defaults=False))


def through_the_command(model: str, path: Path, flags: list[str]) -> dict[str, Any]:
    output = path.with_name("results.json")
    litcache(["evaluate", model, "--tasks", str(path), "--output", str(output), "--log_samples", *flags])
    return json.loads(output.read_text())


def through_the_server(model: str, path: Path, flags: list[str]) -> dict[str, Any]:
    with running_server(model, *flags) as server:
        address = f"http://127.0.0.1:{server.port}/v1/completions"
        return evaluate(LocalCompletionsAPI(address, "huggingface", model=model, batch_size=8), path)


def logprobs(results: dict[str, Any], task: str) -> list[float]:
    responses = [response for sample in results["samples"][task] for (response,) in sample["resps"]]
    return [response if isinstance(response, float) else response[0] for response in responses]


def agree(model: str, text: Path | None = None, task: str = "endings", questions: int = 16) -> None:
    """Prints a task's scores by each way, and how far its log-probabilities are from those of transformers.

    Args:
        model: A folder.
        text: A long UTF-8 file.
        task: letters, endings, drawn_endings or perplexity.
        questions: How many documents the task has.
    """
    exact = ["--precision", "32-true"]
    with task_file(text, task, questions) as path:
        runs = {
            "transformers, float32": evaluate(HFLM(model, dtype="float32", device="cpu"), path),
            "evaluate, float32": through_the_command(model, path, exact),
            "serve, float32": through_the_server(model, path, exact),
            "evaluate, default": through_the_command(model, path, []),
            "transformers, default": evaluate(HFLM(model, device="cpu"), path),
        }
    reference = logprobs(runs["transformers, float32"], task)
    for name, results in runs.items():
        metrics = [entry["metric"] for entry in TASKS[task]["metric_list"]]
        scores = ", ".join(f"{metric} {results['results'][task][f'{metric},none']:.6f}" for metric in metrics)
        furthest = max(abs(a - b) for a, b in zip(logprobs(results, task), reference, strict=True))
        print(f"{task}, {name}: {scores}; log-probabilities within {furthest:.1e}")


def speed(model: str, text: Path | None = None, task: str = "letters", questions: int = 48) -> None:
    """Times each backend on the same requests, from their text to their results, with empty caches.

    Args:
        model: A folder.
        text: A long UTF-8 file.
        task: letters, endings or drawn_endings.
        questions: How many documents the task has.
    """
    with task_file(text, task, questions) as path:
        (loaded,) = TaskManager(include_defaults=False).load([str(path)])["tasks"].values()
        loaded.set_fewshot_seed(1234)
        loaded.build_all_requests()
    warming = [Instance("loglikelihood", {}, ("Something else entirely, " * 20, " and so on"), 0)]

    def seconds(backend: Any) -> float:
        backend.loglikelihood(warming)
        start = time.perf_counter()
        backend.loglikelihood(loaded.instances)
        return time.perf_counter() - start

    ours = seconds(HarnessModel(LLM.load(model).session))
    print(f"{task}, litcache: {ours:.2f} s", flush=True)
    for dtype, batch_size in TRANSFORMERS_SETTINGS:
        theirs = seconds(HFLM(model, dtype=dtype, device="cpu", batch_size=batch_size))
        print(f"{task}, transformers, {dtype}, batch {batch_size}: {theirs:.2f} s, {theirs / ours:.1f}x", flush=True)


if __name__ == "__main__":
    auto_cli([agree, speed])
