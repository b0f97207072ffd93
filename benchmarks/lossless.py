"""Greedy decoding with quantize="lossless", with and without the screened head, beside our own 16 bits."""

import json
import statistics

from jsonargparse import auto_cli

from litcache import LLM

PROMPTS = [
    "Write a long story about a lighthouse keeper.",
    "Explain how vaccines work.",
    "Write a Python function that sorts a list.",
    "What caused the fall of Rome?",
    "Give me a recipe for soup.",
    "Translate to French: good morning, my friend.",
    "Why is the sky blue?",
    "List some rivers of Europe.",
]


def decode(llm: LLM, prompts: list[str], steps: int) -> tuple[float, list[list[int]]]:
    """Steps a second, and the replies."""
    replies = llm.complete(prompts, max_new_tokens=steps + 1, temperature=0, ignore_eos=True)
    return replies[0].steps / replies[0].decode_seconds, [reply.token_ids for reply in replies]


def main(model: str) -> None:
    """Prints a line of JSON for one sequence and one for eight, with the median ratio of runs that take turns.

    Args:
        model: A Hugging Face id or folder, with trained bfloat16 weights. Random ones would defeat the screen.
    """
    floats, lossless = (LLM.load(model, quantize=width, prefix_reuse=False) for width in (None, "lossless"))
    decode(lossless, PROMPTS[:1], steps=1)  # makes the caches, and the screen
    for batches, steps in (([[prompt] for prompt in PROMPTS], 40), ([PROMPTS] * 3, 12)):
        ratios = {"unscreened": [], "screened": []}
        same_tokens = True
        for prompts in batches:
            baseline, expected = decode(floats, prompts, steps)
            for side, own_ratios in ratios.items():
                lossless.model.executor.runner.screens_head = side == "screened"
                speed, tokens = decode(lossless, prompts, steps)
                own_ratios.append(speed / baseline)
                same_tokens &= tokens == expected
        medians = {side: round(statistics.median(values), 2) for side, values in ratios.items()}
        print(json.dumps({"sequences": len(batches[0]), "same_tokens": same_tokens} | medians))


if __name__ == "__main__":
    auto_cli(main)
