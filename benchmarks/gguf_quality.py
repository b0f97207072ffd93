"""KL divergence from F16 of our GGUF files, beside llama-quantize's with and without an importance matrix.

llama.cpp measures all of them. Its llama-quantize, llama-imatrix and llama-perplexity must be on the PATH.
"""

import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

from common import SMOL
from data import read_text
from jsonargparse import auto_cli

CALIBRATION_CHARACTERS = 70_000


def run(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    if done.returncode:
        sys.exit(done.stderr[-2000:])
    return done.stdout + done.stderr


def divergence(file: Path, *options: object) -> tuple[float, float]:
    """The mean and its standard error. On a busy machine llama.cpp may exit before it has printed them."""
    for _ in range(5):
        output = run("llama-perplexity", "-m", file, "--kl-divergence", *options)
        if found := re.search(r"Mean +KLD: +(\S+) ± +(\S+)", output):
            return float(found[1]), float(found[2])
    sys.exit(output[-2000:])


def exported(model: str, quantize: str, folder: Path, *options: object) -> Path:
    started = time.monotonic()
    flags = ["--format", "gguf", "--quantize", quantize, "--out_dir", folder, *options]
    run(sys.executable, "-m", "litcache", "export", model, *flags)
    print(f"{folder.name}: exported in {time.monotonic() - started:.0f} s", flush=True)
    return next(folder.glob("*.gguf"))


def written(path: Path, text: str) -> Path:
    path.write_text(text, encoding="utf-8")
    return path


def default_texts(folder: Path) -> list[Path]:
    """The novel's second half, and the parts of Python's language reference that `help()` shows."""
    novel = read_text(None)
    return [
        written(folder / "novel.txt", novel[len(novel) // 2 :]),
        written(folder / "manual.txt", "\n".join(topics.values())),
    ]


def main(
    calibration: Path | None = None,
    texts: list[Path] | None = None,
    model: str = SMOL,
    quantize: str = "q4_0",
    chunks: int = 10,
    threads: int = 1,
) -> None:
    """
    Args:
        calibration: The text for our calibration and for the importance matrix. By default, the novel's beginning.
        texts: What is measured, which must not overlap that. By default, the novel's second half and Python's manual.
        chunks: Of each text, the second halves of this many chunks of 512 tokens are measured.
    """
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        calibration = calibration or written(work / "calibration.txt", read_text(None)[:CALIBRATION_CHARACTERS])
        texts = texts or default_texts(work)
        common = ["-c", 512, "-b", 512, "-t", threads]
        exact = exported(model, "f16", work / "f16")
        files = {"llama-quantize": work / "plain.gguf", "llama-quantize --imatrix": work / "weighted.gguf"}
        run("llama-quantize", exact, work / "plain.gguf", quantize, threads)
        run("llama-imatrix", "-m", exact, "-f", calibration, "-o", work / "matrix.gguf", "--no-ppl", *common)
        run("llama-quantize", "--imatrix", work / "matrix.gguf", exact, work / "weighted.gguf", quantize, threads)
        files["litcache"] = exported(model, quantize, work / "nearest")
        files["litcache --calibration"] = exported(model, quantize, work / "calibrated", "--calibration", calibration)

        for text in texts:
            truth = ["--kl-divergence-base", work / "logits"]
            run("llama-perplexity", "-m", exact, "-f", text, "--chunks", chunks, *truth, *common)
            divergences = {}
            for maker, file in files.items():
                mean, error = divergence(file, *truth, *common)
                divergences[maker] = mean
                ratio = mean / divergences["llama-quantize"]
                size = file.stat().st_size / 1e6
                print(f"{text.name}, {maker}: {size:.2f} MB, KL {mean:.4f} ± {error:.4f}, {ratio:.2f}x", flush=True)


if __name__ == "__main__":
    auto_cli(main, description=__doc__)
