"""`litcache evaluate`."""

import importlib.util
import json
import os
import subprocess
import sys
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

from litcache.cli import shared
from litcache.cli.compressing import CompressionFlags
from litcache.cli.parser import Command
from litcache.errors import LitCacheError, check_integer, first_line, is_out_of_memory, suggestion
from litcache.files import as_path, check_writable, replacing
from litcache.ranks import is_first_process, is_lost_rank

if TYPE_CHECKING:
    from litcache.evaluation import EvaluationTally

_SECRET_FLAGS = ("access_token",)


@dataclass
class TaskFlags:
    """These options choose the tasks and how they are put. Most are lm-eval's own.

    Args:
        tasks: Tasks, groups or tags of lm-eval, patterns such as "mmlu_*", or YAML files; with commas between them.
        include_path: A folder with more tasks, which --tasks can then name.
        num_fewshot: Solved examples before each question. Defaults to the task's own number.
        limit: Take only so many documents of each task; below 1, that share of them.
        apply_chat_template: Put each context through the model's chat template.
        system_instruction: Text to put before each context; with the chat template, a system message.
        template_kwargs: More variables for the chat template, such as enable_thinking.
        gen_kwargs: Settings in place of a generating task's own, such as max_gen_toks.
        metadata: Settings for tasks that make their own data, such as RULER's max_seq_lengths.
        seed: For the choice of examples, and for sampling.
        confirm_run_unsafe_code: Allow tasks that run the code which the model writes.
        compress: Compress each context first, which is lossy: kvzip, snapkv, expected_attention, keydiff, best, or the
            import path of a Compressor. With only --keep, it is best.
        keep: The share of entries that stay, 0.5 by default; or one for each layer of full attention, with commas.
        output: A JSON file for lm-eval's results and the options of the run. One that exists is replaced.
        log_samples: Add each document's requests and responses to that file.
    """

    tasks: Sequence[str] | None = None
    include_path: Path | None = None
    num_fewshot: int | None = None
    limit: float | None = None
    apply_chat_template: bool = False
    system_instruction: str | None = None
    template_kwargs: dict[str, Any] | None = None
    gen_kwargs: dict[str, Any] | None = None
    metadata: dict[str, Any] | None = None
    seed: int = 1234
    confirm_run_unsafe_code: bool = False
    compress: str | None = None
    keep: str | None = None
    output: Path | None = None
    log_samples: bool = False

    def __post_init__(self) -> None:
        if not self.task_names:
            raise LitCacheError("Give --tasks, such as --tasks hellaswag,wikitext, or the YAML file of a task.")
        if self.include_path is not None and not as_path(self.include_path).is_dir():
            raise LitCacheError(f"--include_path must be a folder of tasks, and {self.include_path} is none.")
        if self.num_fewshot is not None:
            check_integer("num_fewshot", self.num_fewshot, minimum=0)
        check_integer("seed", self.seed, 0, 2**32 - 1)
        if self.limit is not None and not (0 < self.limit < 1 or (self.limit >= 1 and self.limit % 1 == 0)):
            raise LitCacheError(f"--limit must be a number of documents, or a share below 1, not {self.limit}.")
        if self.template_kwargs and not self.apply_chat_template:
            raise LitCacheError("--template_kwargs is for the chat template. Add --apply_chat_template.")
        if self.log_samples and self.output is None:
            raise LitCacheError("--log_samples writes to the file of --output. Give one.")
        if self.output is not None:
            check_writable(as_path(self.output))

    @property
    def task_names(self) -> list[str]:
        return [name.strip() for names in self.tasks or [] for name in names.split(",") if name.strip()]


def main(argv: Sequence[str]) -> None:
    command = Command("evaluate", "Score a model, with its adapter and caches, on tasks of lm-evaluation-harness.")
    command.add("Tasks", TaskFlags)
    shared.add_model_options(command, several_devices=True)
    command.parse(argv)
    shared.expect_devices(command)
    shared.warn_of_unused_adapters(command)
    flags = TaskFlags(**command.arguments(TaskFlags))
    if importlib.util.find_spec("lm_eval") is None:
        raise LitCacheError("Evaluating needs lm-eval: pip install 'litcache[evaluate]'")
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")  # or `datasets` would report even a local file's loading

    import lm_eval

    from litcache.evaluation import ContextCompression, HarnessModel

    compression_flags = CompressionFlags(flags.compress, flags.keep)
    compression = ContextCompression(*compression_flags.read()) if compression_flags.are_given else None
    manager = _task_manager(flags, command.values["tokenizer_dir"] or command.values["model"])
    tasks = _find_tasks(flags.task_names, manager)
    session = shared.load_session(command)
    model = HarnessModel(session, shared.chosen_adapter(command), compression, flags.template_kwargs)
    start = time.perf_counter()
    with (
        _blaming_the_tasks(),
        redirect_stdout(sys.stderr),  # lm-eval prints some of its progress
        patch("lm_eval.evaluator.get_git_commit_hash", _git_commit),
    ):
        results = lm_eval.simple_evaluate(
            model=model,
            tasks=tasks,
            task_manager=manager,
            num_fewshot=flags.num_fewshot,
            limit=flags.limit,
            apply_chat_template=flags.apply_chat_template,
            system_instruction=flags.system_instruction,
            gen_kwargs=flags.gen_kwargs,
            confirm_run_unsafe_code=flags.confirm_run_unsafe_code,
            log_samples=flags.log_samples,
            numpy_random_seed=flags.seed,
            torch_random_seed=flags.seed,
            fewshot_random_seed=flags.seed,
        )
    if not is_first_process():
        return
    _print_tables(results)
    _report(model.tally, model.max_length, time.perf_counter() - start)
    if flags.output is not None:
        options = {name: value for name, value in command.values.items() if name not in _SECRET_FLAGS}
        _write(as_path(flags.output), results | {"litcache": {"options": options, **asdict(model.tally)}})


def _git_commit() -> str | None:
    """The current folder's commit, for the results. lm-eval's own function lets git complain if there is none."""
    status, output = subprocess.getstatusoutput("git describe --always")
    return output.splitlines()[-1] if status == 0 else None


def _is_file(task: str) -> bool:
    return task.endswith((".yaml", ".yml"))


def _task_manager(flags: TaskFlags, tokenizer: str) -> Any:
    """lm-eval's index of tasks. Its own thousands take long to read, so they are left out if only files are given."""
    from lm_eval.tasks import TaskManager

    with _blaming_the_tasks():
        return TaskManager(
            include_path=None if flags.include_path is None else as_path(flags.include_path),
            include_defaults=not all(map(_is_file, flags.task_names)),
            metadata={"pretrained": tokenizer, **(flags.metadata or {})},
        )


def _find_tasks(names: Sequence[str], manager: Any) -> list[str]:
    """The files and the names that the patterns match. One that matches nothing is refused."""
    found = []
    for name in names:
        if _is_file(name):
            if not as_path(name).is_file():
                raise LitCacheError(f"There is no task file {name}. Check the path.")
            found.append(str(as_path(name)))
        elif matches := manager.match_tasks([name]):
            found += matches
        else:
            hint = suggestion(name, manager.all_tasks)
            raise LitCacheError(f"lm-eval has no task {name[:100]!r}.{hint} `lm-eval ls tasks` lists them.")
    found = list(dict.fromkeys(found))
    _check_names_differ(found)
    return found


def _check_names_differ(tasks: Sequence[str]) -> None:
    """Refuses two tasks with one name, as when a file has been copied, since lm-eval would run only the last."""
    from lm_eval.tasks.manager import TaskIndex

    sources: dict[str, str] = {}
    for task in tasks:
        with _blaming_the_tasks():
            entry = TaskIndex.entry_from_path(Path(task)) if _is_file(task) else None
        name = task if entry is None else entry.name
        if sources.setdefault(name, task) != task:
            raise LitCacheError(f"{sources[name]} and {task} are both named {name!r}. Give each its own `task:`.")


@contextmanager
def _blaming_the_tasks() -> Iterator[None]:
    """lm-eval raises errors of any type for a faulty task, or for data that it cannot fetch."""
    try:
        yield
    except LitCacheError:
        raise
    except Exception as error:
        if is_out_of_memory(error) or (isinstance(error, RuntimeError) and is_lost_rank(error)):
            raise
        cause = f"{type(error).__name__}: {first_line(error)}"
        raise LitCacheError(f"lm-eval stopped ({cause}). Check the task, and that its data can be reached.") from error


def _print_tables(results: dict[str, Any]) -> None:
    from lm_eval.utils import make_table

    shared.write(make_table(results))
    if results.get("groups"):
        shared.write("\n" + make_table(results, "groups"))


def _report(tally: "EvaluationTally", max_length: int, seconds: float) -> None:
    if tally.cut_contexts:
        warnings.warn(
            f"{tally.cut_contexts} of {tally.requests} requests lost the beginning of their context, to fit in "
            f"{max_length} tokens (max_seq_length).",
            stacklevel=2,
        )
    reuse = f"{tally.cached_tokens} cached"
    if tally.compressed_tokens:
        reuse += f", {tally.compressed_tokens} of them lossy"
    shared.report(f"[{tally.requests} requests in {seconds:.1f} s | {tally.context_tokens} context tokens ({reuse})]")


def _write(path: Path, results: dict[str, Any]) -> None:
    from lm_eval.utils import handle_non_serializable

    with replacing(path) as temporary:
        temporary.write_text(json.dumps(results, indent=2, default=handle_non_serializable) + "\n")
