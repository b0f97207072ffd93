"""The `litcache` command."""

import io
import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module

from litcache import __version__
from litcache.errors import LitCacheError, first_line, suggestion

_COMMANDS = {
    "generate": "Reply to a prompt, or to a file of prompts.",
    "chat": "Talk with a model in the terminal.",
    "bench": "Measure what each cache costs in memory, speed and quality.",
}


def main(argv: Sequence[str] | None = None) -> int:
    name, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if name in ("-h", "--help", "--version"):
        print(f"litcache {__version__}" if name == "--version" else _help())
        return 0
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    try:
        if name not in _COMMANDS:
            raise LitCacheError(
                f"There is no command {name!r}; there are {', '.join(_COMMANDS)}.{suggestion(name, _COMMANDS)}"
            )
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(f"litcache: {message}", file=sys.stderr)
            import_module(f"litcache.cli.{name}").main(arguments)
    except LitCacheError as error:
        return _fail(str(error), 1)
    except KeyboardInterrupt:
        return _fail("Interrupted.", 130)
    except BrokenPipeError:  # the reader has had enough, as with `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:
        return _fail(first_line(error), 1)
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and "memory" not in str(error):  # PyTorch's allocators raise these
            raise
        return _fail("Out of memory. Lower --batch_size or --max_seq_length, or use a smaller model.", 1)
    return 0


def _help() -> str:
    commands = "\n".join(f"  {name:10}{summary}" for name, summary in _COMMANDS.items())
    return f"usage: litcache COMMAND [MODEL] [options]\n\n{commands}\n\n`litcache COMMAND --help` lists its options."


def _fail(message: str, status: int) -> int:
    print(f"litcache: {message}", file=sys.stderr)
    return status
