"""Decoding speed beside a process that keeps one core busy, as a share of the speed alone."""

import statistics
import subprocess
import sys

from jsonargparse import auto_cli

from litcache import LLM


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct", runs: int = 5) -> None:
    def speed() -> float:
        reply = llm.complete([1], max_new_tokens=65, ignore_eos=True)
        return reply.steps / reply.decode_seconds

    for quantize in (None, "int4"):
        llm, shares = LLM.load(model, distribute=None, quantize=quantize), []
        for _ in range(runs):
            alone = speed()
            with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
                try:
                    shares.append(speed() / alone)
                finally:
                    busy.kill()
        print(f"{quantize or '16-bit'}: {statistics.median(shares):.0%}")


if __name__ == "__main__":
    auto_cli(main)
