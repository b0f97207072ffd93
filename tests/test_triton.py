"""The Triton kernels without a GPU: in Triton's interpreter, and compiled."""

import json
import os
import subprocess
import sys
from pathlib import Path

import kernel_cases
import pytest

pytest.importorskip("triton")

import triton_checks

# Whether kernels are interpreted is settled when Triton is imported, so this takes a process of its own.
INTERPRETED = """
import functools, json, traceback, gpu_cases, kernel_cases, pretend_gpu

checks = {name: functools.partial(kernel_cases.check, name, "cpu") for name in kernel_cases.CASES}
on_gpu = functools.partial(pretend_gpu.as_device, interprets=True)
checks["in graphs"] = functools.partial(gpu_cases.check_case, "hybrid", on_gpu, layers=1, prompt_length=2)
failures = {}
for name, check in checks.items():
    try:
        check()
    except Exception:
        failures[name] = traceback.format_exc()
print(json.dumps(failures))
"""


def test_every_kernel_equals_the_reference_in_the_interpreter():
    tests = Path(__file__).parent
    environment = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join(map(str, [tests, *sys.path]))}
    result = subprocess.run([sys.executable, "-c", INTERPRETED], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    assert kernel_cases.CASES and json.loads(result.stdout) == {}


@pytest.mark.compiles
@pytest.mark.parametrize("capability", [80, 90])
def test_every_kernel_compiles_well_at_real_shapes(capability):
    launches = triton_checks.one_of_each()
    assert {launch.kernel for launch in launches} == triton_checks.all_kernels()
    assert [fault for launch in launches for fault in triton_checks.faults_of(launch, capability)] == []
