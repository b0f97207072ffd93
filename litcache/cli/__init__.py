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
from litcache.ranks import LOST_RANK, is_first_process, is_lost_rank, stop_children

_COMMANDS = {
    "generate": "Reply to a prompt, or to a file of prompts.",
    "chat": "Talk with a model in the terminal.",
    "finetune": "Train a model on a file, by LoRA, adapter, adapter v2 or in full.",
    "export": "Merge a LoRA into a folder that transformers loads.",
    "train_draft": "Train a DFlash drafter for a model, to speed up its decoding.",
    "serve": "Serve a model through OpenAI's HTTP interface.",
    "bench": "Measure what each cache costs in memory, speed and quality.",
}
# LitGPT's names, and the command and flag that each stands for.
_ALIASES = {
    f"finetune_{method}": ["finetune", f"--method={method}"] for method in ("lora", "adapter", "adapter_v2", "full")
} | {
    "generate_tp": ["generate", "--generate_strategy=tensor_parallel"],
    "generate_sequentially": ["generate", "--generate_strategy=sequential"],
}


def main(argv: Sequence[str] | None = None) -> int:
    name, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    name, *arguments = (*_ALIASES.get(name, [name]), *arguments)
    if name in ("-h", "--help", "--version"):
        print(f"litcache {__version__}" if name == "--version" else _help())
        return 0
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        if name not in _COMMANDS:
            refuse_litgpt_command(name)
            raise LitCacheError(
                f"There is no command {name!r}; there are {', '.join(_COMMANDS)}.{suggestion(name, _COMMANDS)}"
            )
        with warnings.catch_warnings():
            warnings.showwarning = _warn
            import_module(f"litcache.cli.{name}").main(arguments)
    except LitCacheError as error:
        return _fail(str(error), 1)
    except KeyboardInterrupt:
        return _fail("Interrupted.", 130)
    except BrokenPipeError:  # the reader has had enough, as with `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        stop_children()
        return 141
    except OSError as error:
        return _fail(first_line(error), 1)
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and is_lost_rank(error):
            return _fail(LOST_RANK, 1)
        if not is_out_of_memory(error):
            raise
        return _fail("Out of memory. Lower the batch size or the sequence length, or use a smaller model.", 1)
    return 0


def _help() -> str:
    commands = "\n".join(f"  {name:13}{summary}" for name, summary in _COMMANDS.items())
    return f"usage: litcache COMMAND [MODEL] [options]\n\n{commands}\n\n`litcache COMMAND --help` lists its options."


def _warn(message: object, *_: object, **__: object) -> None:
    if is_first_process():
        print(f"litcache: {message}", file=sys.stderr)


def _fail(message: str, status: int) -> int:
    if not is_first_process():
        time.sleep(1)  # if the first has the same error, it says so and stops this one
    stop_children()
    print(f"litcache: {message}", file=sys.stderr)
    return status
