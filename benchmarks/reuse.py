"""Time to the first token of a new question on a long document: cold, warm, and from a saved cache."""

import tempfile
import time
from pathlib import Path

from jsonargparse import auto_cli

from litcache import LLM

QUESTIONS = [
    "Who is writing, and to whom?",
    "Where does this part of the story take place?",
    "What is the mood of the text?",
]


def main(model: str, text: Path, tokens: int = 2048) -> None:
    """
    Args:
        text: A UTF-8 file, of which the first `tokens` are the document.
    """
    llm = LLM.load(model)
    ids = llm.tokenizer.encode(text.read_text(encoding="utf-8"))
    document = llm.tokenizer.decode(ids[:tokens])

    def ask(question: str) -> tuple[float, str]:
        start = time.perf_counter()
        reply = llm.complete(f"{document}\n\n{question}", max_new_tokens=1)
        return time.perf_counter() - start, f"{reply.cached_tokens} of {reply.prompt_tokens}"

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "document.cache")
        results = {"cold": ask(QUESTIONS[0])}
        llm.save_cache(path)
        results["same process"] = ask(QUESTIONS[1])
        llm = LLM.load(model)
        start = time.perf_counter()
        llm.load_cache(path)
        loading = time.perf_counter() - start
        seconds, cached = ask(QUESTIONS[2])
        results["after load_cache"] = seconds, cached
        results[f"with load_cache itself ({path.stat().st_size / 1e6:.0f} MB)"] = loading + seconds, cached
    print("| Question | Seconds | Cached tokens | Sooner |\n" + "|---" * 4 + "|")
    for name, (seconds, cached) in results.items():
        print(f"| {name} | {seconds:.2f} | {cached} | {results['cold'][0] / seconds:.0f}x |")


if __name__ == "__main__":
    auto_cli(main)
