"""benchmarks/gpu.sh works on a machine that has PyTorch, but was not set up for litcache."""

import importlib
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from litcache import GPT

ROOT = Path(__file__).parents[1]

# Python runs this in each process. None in sys.modules makes a package unimportable.
SITECUSTOMIZE = """
import sys
for name in "docstring_parser fastapi fla jsonargparse lightning_fabric llguidance prompt_toolkit uvicorn".split():
    sys.modules[name] = None
# An editable install would lead back to the real checkout, and its compiled kernels.
sys.meta_path[:] = [finder for finder in sys.meta_path if "litcache" not in type(finder).__module__]
"""


@pytest.fixture
def checkout(tmp_path):
    """A copy of the sources, with nothing built."""
    copy = tmp_path / "checkout"
    for name in ("benchmarks", "config_hub", "litcache", "tests"):
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("*.so", "__pycache__", "fixtures"))
    shutil.copy(ROOT / "pyproject.toml", copy)
    (tmp_path / "sitecustomize.py").write_text(SITECUSTOMIZE)
    return copy


def run_script(checkout, flags=""):
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": str(checkout.parent),
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
    }
    command = [checkout / "benchmarks/gpu.sh", *flags.split()]
    return subprocess.run(command, cwd=checkout.parent, env=environment, capture_output=True, text=True)


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("gpu")


def test_it_refuses_without_a_gpu(checkout):
    result = run_script(checkout)
    assert (result.returncode, result.stdout) == (1, "")
    assert "no CUDA device" in result.stderr and "Traceback" not in result.stderr


def test_a_failed_test_sets_the_status_and_every_row_is_still_measured(checkout):
    with (checkout / "tests/test_gpu.py").open("a") as tests:
        tests.write("\n\n@pytest.mark.gpu\ndef test_that_fails():\n    raise AssertionError\n")
    result = run_script(checkout, "--device cpu --narrow --batches 2 --context 4 --steps 2 --row_seconds 300")
    output = result.stdout + result.stderr
    assert result.returncode == 1 and "1 failed, 1 passed" in result.stdout, output
    rows = re.findall(
        r"^\| (\S+) \| 2 \| [\d,.]+ \| [\d,.]+ \|  \| [\d,]+ \| [\d.]+% \| 2 \| torch \|$", result.stdout, re.MULTILINE
    )
    assert rows == ["0.8B", "8B", "35B-A3B"], output
    assert re.search(r"beside transformers: [\d.]+x", result.stdout), output
    assert "leaked semaphore" not in result.stderr


def run_out_of_memory():
    raise torch.OutOfMemoryError


def test_a_row_that_fails_harms_no_other(script):
    with pytest.raises(script.NotMeasured, match="out of memory"):
        script.in_own_process(300, run_out_of_memory)
    with pytest.raises(script.NotMeasured, match=r"over 0\.1 s"):
        script.in_own_process(0.1, time.sleep, 3600)
    with pytest.raises(script.NotMeasured, match="process failed"):
        script.in_own_process(300, os._exit, 1)
    assert script.in_own_process(300, abs, -2) == 2


@pytest.mark.parametrize(("shape", "billions", "active"), [("0.8B", 0.75, 0.75), ("8B", 8, 7.5), ("35B-A3B", 35, 3)])
def test_each_shape_has_the_size_in_its_name(script, shape, billions, active):
    with torch.device("meta"):
        model = GPT(script.gpu_rows.make_config(shape, narrow=False)).bfloat16()
    assert sum(weight.numel() for weight in model.parameters()) == pytest.approx(billions * 1e9, rel=0.02)
    assert script.gpu_rows.weight_bytes_read(model, batch=1) == pytest.approx(2 * active * 1e9, rel=0.02)
