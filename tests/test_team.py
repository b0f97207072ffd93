"""The lasting threads of a build without OpenMP. The checks are in csrc/team.cpp."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = Path(__file__).parent


@pytest.mark.compiles
@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("g++"), reason="needs GCC on Linux")
@pytest.mark.parametrize("sanitizer", ["thread", "undefined"])
def test_the_team(sanitizer, tmp_path):
    program, headers = tmp_path / "team", TESTS.parent / "litcache/ops/csrc"
    flags = ["-std=c++17", "-pthread", f"-fsanitize={sanitizer}", "-fno-sanitize-recover", f"-I{headers}"]
    subprocess.run(["g++", *flags, TESTS / "csrc/team.cpp", "-o", program], check=True)
    # GCC 12's ThreadSanitizer cannot start where Linux randomises addresses widely.
    subprocess.run(["setarch", "--addr-no-randomize", program], check=True, timeout=240)
