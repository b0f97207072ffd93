"""What finetuning through a bounded cache gains on held-out text, and how its memory grows."""

import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from common import SMOL, peak_bytes
from data import read_text
from jsonargparse import auto_cli

from litcache import LLM

LENGTH = 256  # of an example, and of a held-out passage
PLAIN = {"val_split_fraction": 0, "eval": {"max_new_tokens": 0}, "precision": "32-true"}


def passage_losses(llm: LLM, passages: torch.Tensor, **cache) -> torch.Tensor:
    """The mean loss of each passage, read through the real cache."""
    memory = llm.model.set_kv_caches(**cache)
    losses = []
    for ids in passages:
        memory.reset()
        losses.append(F.cross_entropy(llm.model.step({0: ids[:-1]})[0], ids[1:]))
    return torch.stack(losses)


def split(text: Path | None) -> tuple[str, str]:
    """A file's text, by default the novel, as nine tenths to train on and a last tenth to hold out."""
    book = read_text(text)
    end = len(book) * 9 // 10
    return book[:end], book[end:]


def train(
    out_dir: Path,
    text: Path | None = None,
    model: str = SMOL,
    kv_cache: str | None = None,
    kv_budget: int | None = None,
    steps: int = 20,
    seed: int = 1337,
) -> None:
    """Trains a LoRA. With one seed, every cache gets the same first weights and the same batches.

    Args:
        steps: Each has two examples.
    """
    batches = {"max_steps": steps, "global_batch_size": 2, "max_seq_length": LENGTH}
    rows = [{"text": split(text)[0]}]
    llm = LLM.load(model, precision="32-true")
    llm.finetune(rows, out_dir, kv_cache=kv_cache, kv_budget=kv_budget, seed=seed, train=batches, **PLAIN)


def score(
    plain: Path, bounded: Path, kv_cache: str, kv_budget: int, text: Path | None = None, passages: int = 24
) -> None:
    """Compares two results of `train` on held-out passages.

    Args:
        plain: The one that was trained with no cache.
        bounded: The one that was trained through this cache.
    """
    under_budget = []
    for folder in (plain, bounded):
        llm = LLM.load(folder, precision="32-true")
        held_out = torch.tensor(llm.tokenizer.encode(split(text)[1])).unfold(0, LENGTH, LENGTH)[:passages]
        under_budget.append(passage_losses(llm, held_out, kv_cache=kv_cache, kv_budget=kv_budget))
        exact = passage_losses(llm, held_out, kv_cache="dense")
        print(f"{folder}: loss {under_budget[-1].mean():.4f} under the budget, {exact.mean():.4f} with the exact cache")
    gains = under_budget[0] - under_budget[1]
    error = gains.std() / len(gains) ** 0.5
    print(f"Gain under the budget: {gains.mean():.4f} ± {error:.4f}; better on {(gains > 0).sum()} of {len(gains)}")


def memory(
    length: int, text: Path | None = None, model: str = SMOL, kv_cache: str | None = None, kv_budget: int | None = None
) -> None:
    """The peak memory of this process, over one step of LoRA on one example of this length."""
    llm = LLM.load(model, precision="32-true")
    rows = [{"text": llm.tokenizer.decode(llm.tokenizer.encode(split(text)[0])[: length - 1])}]
    one_step = {"max_steps": 1, "max_seq_length": length}
    with tempfile.TemporaryDirectory() as folder:
        log = llm.finetune(rows, folder, kv_cache=kv_cache, kv_budget=kv_budget, train=one_step, **PLAIN)
    print(f"{log[0]['tokens']} tokens: {peak_bytes() / 2**30:.2f} GiB at the peak")


if __name__ == "__main__":
    auto_cli([train, score, memory])
