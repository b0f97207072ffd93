"""Trains a tiny GDN2 hybrid from random weights, and compares it with a unigram model on text that neither has seen."""

import tempfile
from pathlib import Path

import torch
from common import SMOL
from data import read_text
from jsonargparse import auto_cli

from litcache import LLM


def unigram_loss(seen: list[int], unseen: list[int], vocab_size: int) -> float:
    """The loss of predicting each token by its frequency, with the best of several amounts of smoothing."""
    counts = torch.tensor(seen).bincount(minlength=vocab_size)
    losses = []
    for smoothing in (0.01, 0.03, 0.1, 0.3, 1):
        probabilities = (counts + smoothing) / (counts + smoothing).sum()
        losses.append(-float(probabilities[unseen].log().mean()))
    return min(losses)


def main(text: Path | None = None, steps: int = 150, tokenizer: str = SMOL) -> None:
    """The last twentieth of the text, which by default is the novel, is held out."""
    whole = read_text(text)
    split = len(whole) * 19 // 20
    seen, unseen = whole[:split], whole[split:]
    torch.manual_seed(0)
    llm = LLM.load("gdn2-hybrid-tiny", "random", tokenizer, precision="32-true")
    with tempfile.TemporaryDirectory() as folder:
        held = Path(folder, "held.txt")
        held.write_text(unseen, encoding="utf-8")
        options = {"max_steps": steps, "max_seq_length": 64}
        log = llm.finetune([seen], Path(folder, "out"), val_data=held, train=options, eval={"interval": steps})
    ids = llm.tokenizer.encode(unseen)
    unigram = unigram_loss(llm.tokenizer.encode(seen), ids, llm.config.vocab_size)
    print(f"Held-out loss: {log[-1]['val_loss']:.2f}; the best smoothed unigram model's: {unigram:.2f}")
    reply = llm.complete(ids[:8], max_new_tokens=32, ignore_eos=True).token_ids
    uncached = llm.model(torch.tensor([ids[:8] + reply]))[0, 7:-1].argmax(-1).tolist()
    print(f"Cached and uncached decoding {'agree' if reply == uncached else 'differ'}.")


if __name__ == "__main__":
    auto_cli(main)
