"""Decoding speed beside a process that keeps one core busy, as a share of the speed alone."""

import statistics
import subprocess
import sys

from common import SMOL, decode_speed
from jsonargparse import auto_cli

from litcache import LLM


def speed(llm: LLM) -> float:
    return decode_speed(llm.complete([1], max_new_tokens=65, ignore_eos=True))


def main(model: str = SMOL, runs: int = 5) -> None:
    for quantize in (None, "int4"):
        llm = LLM.load(model, distribute=None, quantize=quantize)
        shares = []
        for _ in range(runs):
            alone = speed(llm)
            with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
                try:
                    shares.append(speed(llm) / alone)
                finally:
                    busy.kill()
        print(f"{quantize or '16-bit'}: {statistics.median(shares):.0%}")


if __name__ == "__main__":
    auto_cli(main, description=__doc__)
