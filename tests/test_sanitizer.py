"""The kernel tests again, on builds with AddressSanitizer."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from litcache.ops.library import runnable_libraries

TESTS = Path(__file__).parent
BUILDS = {
    "avx2": ["-DLITCACHE_AVX2", "-mavx2", "-mfma", "-mf16c", "-fopenmp"],
    "wide": ["-DLITCACHE_WIDE", "-Wno-psabi", "-pthread"],  # AVX-512's blocking, and threads without OpenMP
}


@pytest.mark.compiles
@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("g++"), reason="needs GCC on Linux")
@pytest.mark.parametrize("build", BUILDS)
def test_no_kernel_leaves_its_buffers(build, tmp_path):
    if build == "avx2" and build not in runnable_libraries():
        pytest.skip("this processor has no AVX2")
    library, source = tmp_path / "kernels.so", TESTS.parent / "litcache/ops/csrc/library.cpp"
    flags = ["-std=c++17", "-O0", "-fsanitize=address", "-fno-strict-aliasing", "-shared", "-fPIC", *BUILDS[build]]
    subprocess.run(["g++", *flags, source, "-o", library], check=True)
    runtimes = [
        subprocess.check_output(["g++", f"-print-file-name={name}.so"], text=True).strip()
        for name in ("libasan", "libstdc++")
    ]
    environment = {
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0",
        "LITCACHE_TEST_LIBRARY": str(library),
    }
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-qxs",
        "-p",
        "no:cacheprovider",
        TESTS / "test_kernels.py",
        "-k",
        "threads3",
    ]
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[:3000]
