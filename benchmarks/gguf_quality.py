"""KL divergence from F16 of our GGUF files, beside llama-quantize's with and without an importance matrix.

llama.cpp measures all of them. Its llama-quantize, llama-imatrix and llama-perplexity must be on the PATH.
"""

import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from jsonargparse import auto_cli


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


def main(
    calibration: Path,
    texts: list[Path],
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    quantize: str = "q4_0",
    chunks: int = 10,
    threads: int = 1,
) -> None:
    """`texts` must not overlap the calibration. Of each, the second halves of `chunks` x 512 tokens are measured."""
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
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
    auto_cli(main)
