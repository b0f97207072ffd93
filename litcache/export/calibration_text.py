"""The pieces of a text file that a model is calibrated on."""

import warnings
from pathlib import Path

import torch
from torch import Tensor

from litcache.errors import LitCacheError
from litcache.files import read_text
from litcache.files.records import JSON_SUFFIXES
from litcache.text.tokenizer import Tokenizer

WINDOW_TOKENS = 512
MOST_TOKENS = 2**16
FEWEST_TOKENS = 2**8


def read_windows(path: Path, tokenizer: Tokenizer, vocab_size: int, context: int) -> list[Tensor]:
    """Cuts a text file into windows of token ids, each of which begins as the model's inputs do.

    Of a long text only some windows are used, which are spread evenly from its start to its end.
    """
    ids = torch.from_numpy(tokenizer.encode_array(read_text(path), add_special_tokens=False).copy())
    if len(ids) < FEWEST_TOKENS:
        raise LitCacheError(
            f"{path} has {len(ids)} tokens, and calibration needs at least {FEWEST_TOKENS}. "
            f"Give a text like those that the model will see, best of about {MOST_TOKENS:,} tokens."
        )
    if ids.max() >= vocab_size:
        raise LitCacheError(f"{path} has tokens that the model has no embedding for. Use the model's own tokenizer.")

    if path.suffix.lower() in (*JSON_SUFFIXES, ".csv", ".tsv"):
        warnings.warn(
            f"{path} is read as plain text, with its field names, quotes and escapes. "
            "Calibration does better on the texts alone, in a .txt file.",
            stacklevel=1,
        )

    is_framed = tokenizer.bos_id is not None and tokenizer.encode("a")[0] == tokenizer.bos_id
    start = torch.tensor([tokenizer.bos_id] if is_framed else [], dtype=torch.int64)
    length = min(WINDOW_TOKENS, context)
    windows = list(ids.split(max(1, length - len(start))))
    count = MOST_TOKENS // length
    if len(windows) > count:
        windows = [windows[index * len(windows) // count] for index in range(count)]
        used = sum(map(len, windows))
        warnings.warn(f"Calibration uses {used:,} of the {len(ids):,} tokens in {path}, evenly spread.", stacklevel=1)
    return [torch.cat([start, window]) for window in windows]
