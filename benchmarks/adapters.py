"""Decoding a batch under four named LoRAs, beside the same batch under one."""

import operator
import statistics
import tempfile
from pathlib import Path
from typing import Literal

import peft
import torch
import transformers
from common import SMOL, decode_speed, print_header
from jsonargparse import auto_cli

from litcache import LLM

NAMES = ["a", "b", "c", "d"]
PROMPTS = [f"Tell me about the number {number}." for number in range(8)]


def write_loras(model: str, root: Path, rank: int, targets: str) -> dict[str, Path]:
    """Random LoRAs in PEFT's files, each large enough to change the replies."""
    base = transformers.AutoModelForCausalLM.from_pretrained(model)
    config = peft.LoraConfig(r=rank, lora_alpha=rank, target_modules=targets.split(",") if "," in targets else targets)
    adapted = peft.get_peft_model(base, config)
    torch.manual_seed(0)
    for name in NAMES:
        for key, weight in adapted.named_parameters():
            if "lora_" in key:
                torch.nn.init.normal_(weight, std=0.03)
        adapted.save_pretrained(root / name)
    return {name: root / name for name in NAMES}


def main(
    model: str = SMOL,
    rank: int = 16,
    targets: str = "all-linear",
    quantize: Literal["int8", "int4"] | None = None,
    tokens: int = 32,
    rounds: int = 7,
) -> None:
    """
    Args:
        targets: PEFT's all-linear, or names with commas between them.
        rounds: Each runs every case in turn. The figures are medians over them.
    """
    options = {"max_new_tokens": tokens, "temperature": 0, "ignore_eos": True}
    mix = NAMES * 2
    with tempfile.TemporaryDirectory() as root:
        folders = write_loras(model, Path(root), rank, targets)
        named = LLM.load(model, adapters=folders, quantize=quantize)
        alone = {name: LLM.load(model, adapter=folder, quantize=quantize) for name, folder in folders.items()}

    def speed(llm: LLM, adapter: str | list[str] | None) -> float:
        """Tokens a second in the steps that decode. A first call warms the prompts, so all rows start at once."""
        llm.complete(PROMPTS, adapter=adapter, **options | {"max_new_tokens": 1})
        replies = llm.complete(PROMPTS, adapter=adapter, **options)
        return sum(map(decode_speed, replies))

    cases = {
        "No adapter": (named, None),
        "One, as the default": (alone["a"], None),
        "One, by name": (named, "a"),
        "Four, by name": (named, mix),
    }
    results = [{label: speed(*case) for label, case in cases.items()} for _ in range(rounds)]
    print_header("Adapters in a batch of 8", "Tokens a second", "Four's speed over it")
    for label in cases:
        median = statistics.median(result[label] for result in results)
        ratio = statistics.median(result["Four, by name"] / result[label] for result in results)
        print(f"| {label} | {median:.0f} | {ratio:.2f} |")

    mixed = [reply.token_ids for reply in named.complete(PROMPTS, adapter=mix, **options)]
    solo = [alone[name].complete(prompt, **options).token_ids for name, prompt in zip(mix, PROMPTS, strict=True)]
    plain = [reply.token_ids for reply in named.complete(PROMPTS, **options)]
    print(f"\nReplies that equal their solo runs: {sum(map(operator.eq, mixed, solo))} of {len(PROMPTS)}")
    print(f"Replies that equal the base model's: {sum(map(operator.eq, mixed, plain))} of {len(PROMPTS)}")


if __name__ == "__main__":
    auto_cli(main, description=__doc__)
