"""The `litcache` command."""

import io
import os
import sys
import time
import warnings
from collections.abc import Sequence
from importlib import import_module

from litcache import __version__
from litcache.cli.litgpt import refuse_litgpt_command
from litcache.errors import LitCacheError, first_line, is_out_of_memory, suggestion
from litcache.ranks import INTERRUPTED, LOST_RANK, expect_processes, is_first_process, is_lost_rank, stop_children

_COMMANDS = {
    "generate": "Reply to a prompt, or to a file of prompts.",
    "chat": "Talk with a model in the terminal.",
    "finetune": "Train a model on a file, by LoRA, adapter, adapter v2 or in full.",
    "export": "Write a model or a merged LoRA for transformers, or as a GGUF file.",
    "train_draft": "Train a drafter for a model, to speed up its decoding.",
    "serve": "Serve a model through OpenAI's and Anthropic's HTTP interfaces.",
    "evaluate": "Score a model, with its adapter and caches, on tasks of lm-evaluation-harness.",
    "bench": "Measure what each cache costs in memory, speed and quality.",
}
# LitGPT's names, and the command and flag that each stands for.
_ALIASES = {
    "finetune_lora": ["finetune", "--method=lora"],
    "finetune_adapter": ["finetune", "--method=adapter"],
    "finetune_adapter_v2": ["finetune", "--method=adapter_v2"],
    "finetune_full": ["finetune", "--method=full"],
    "generate_tp": ["generate", "--generate_strategy=tensor_parallel"],
    "generate_sequentially": ["generate", "--generate_strategy=sequential"],
}

_BROKEN_PIPE = 141  # the exit status that a shell gives to a program which SIGPIPE has ended


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command, and returns the exit status. An error that a user can cause is one line, with no traceback."""
    words = list(sys.argv[1:] if argv is None else argv)
    if not words or words[0] in ("-h", "--help"):
        print(_help())
        return 0
    if words[0] == "--version":
        print(f"litcache {__version__}")
        return 0
    if words[0] in _ALIASES:
        words = _ALIASES[words[0]] + words[1:]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        _run(words[0], words[1:])
    except LitCacheError as error:
        return _fail(str(error))
    except KeyboardInterrupt:
        return _fail("Interrupted.", INTERRUPTED)
    except BrokenPipeError:  # the reader has had enough, as with `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        stop_children()
        return _BROKEN_PIPE
    except OSError as error:
        return _fail(first_line(error))
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and is_lost_rank(error):
            return _fail(LOST_RANK)
        if not is_out_of_memory(error):
            raise
        return _fail("Out of memory. Lower the batch size or the sequence length, or use a smaller model.")
    return 0


def _run(name: str, arguments: Sequence[str]) -> None:
    expect_processes(1)  # until a command has read options that ask for more
    if name not in _COMMANDS:
        refuse_litgpt_command(name)
        hint = suggestion(name, _COMMANDS)
        raise LitCacheError(f"There is no command {name!r}; there are {', '.join(_COMMANDS)}.{hint}")
    with warnings.catch_warnings():
        warnings.showwarning = _warn
        import_module(f"litcache.cli.{name}").main(arguments)  # only now, so that --help need not wait for PyTorch


def _help() -> str:
    commands = "\n".join(f"  {name:13}{summary}" for name, summary in _COMMANDS.items())
    return f"usage: litcache COMMAND [MODEL] [options]\n\n{commands}\n\n`litcache COMMAND --help` lists its options."


def _warn(message: object, *_: object, **__: object) -> None:
    if is_first_process():
        print(f"litcache: {message}", file=sys.stderr)


def _fail(message: str, status: int = 1) -> int:
    if not is_first_process():
        time.sleep(1)  # if the first has the same error, it says so and stops this one
    stop_children()
    print(f"litcache: {message}", file=sys.stderr)
    return status
