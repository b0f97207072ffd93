"""An MTP head beside a DFlash drafter, on open-ended prompts that neither was trained on."""

import itertools
import json
from pathlib import Path

from common import SMOL, print_header
from jsonargparse import auto_cli
from speculation import COLUMNS, compare

REQUESTS = [
    "Tell a short story about {}.",
    "What should a child know about {}?",
    "Write a poem about {}.",
    "Explain {} in simple words.",
    "What is the history of {}?",
    "List five facts about {}.",
    "Why do people care about {}?",
    "Write a letter to a friend about {}.",
    "What are the good and bad sides of {}?",
    "How can I learn more about {}?",
    "Describe {} to someone who has never heard of it.",
    "Give me some advice on {}.",
]
TOPICS = """
    bees, bread, chess, climate, coffee, computers, dancing, democracy, deserts, dogs, electricity, farming, football,
    forests, friendship, gardening, geometry, gravity, hospitals, jazz, languages, libraries, maps, memory, money,
    mountains, painting, photography, poetry, programming, recycling, rivers, robots, running, sailing, schools, sleep,
    the internet, the moon, the Roman Empire, theatre, trains, travel, vaccines, vegetables, volcanoes, weather, whales,
    winter, work
"""
# Neither their wording nor their topics are above.
HELD_OUT = [
    "Why is the sky blue?",
    "I have a job interview tomorrow. How do I prepare?",
    "Imagine a day in the life of a lighthouse keeper.",
    "How does a bicycle stay upright?",
    "Plan a birthday party for a six-year-old.",
    "Is it better to rent or to buy a house?",
    "What would happen if all the clocks stopped?",
    "Suggest a dinner that I can cook in twenty minutes.",
    "Who were the Vikings?",
    "Compare living in a city with living in a village.",
    "My neighbour is too loud. What can I do?",
    "Persuade me to take up knitting.",
]


def prompts(out: Path) -> None:
    """Writes the prompts for `litcache train_draft`, as JSONL."""
    pairs = itertools.product(REQUESTS, TOPICS.split(","))
    rows = [{"messages": [{"role": "user", "content": request.format(topic.strip())}]} for request, topic in pairs]
    out.write_text("".join(json.dumps(row) + "\n" for row in rows))


def measure(head: Path, dflash: Path, tokens: int = 128) -> None:
    """Prints a table of the two drafters' folders beside plain decoding."""
    print_header(*COLUMNS)
    for draft_tokens in (None, 1, 3):
        title = f"Held out, drafts of {draft_tokens or 'adaptive length'}"
        compare(title, SMOL, {"MTP": head, "DFlash": dflash}, HELD_OUT, tokens, draft_tokens)


if __name__ == "__main__":
    auto_cli([prompts, measure])
