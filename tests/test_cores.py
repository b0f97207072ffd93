"""The default number of threads, on made-up machines: 8 cores with two logical CPUs each, n and n + 8."""

import os
import subprocess
import sys

import pytest
import torch

from litcache import cores, threads

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has these limits")

V1 = "5:cpuset:/other\n4:cpu,cpuacct:/jobs/one\n0::/\n"
V2 = "0::/jobs/one\n"


def v1_quota(folder, time):
    return {f"cpu/{folder}/cpu.cfs_quota_us": f"{time}\n", f"cpu/{folder}/cpu.cfs_period_us": "100000\n"}


@pytest.fixture
def threads_on(tmp_path, monkeypatch):
    """Gives the number that PyTorch is left with, if it began with `before`."""

    def threads_on(own_cgroups="", cgroup_files=(), affinity=range(16), before=8):
        files = {f"cpus/cpu{n}/topology/thread_siblings_list": f"{n % 8},{n % 8 + 8}\n" for n in range(16)}
        files |= {f"cgroups/{name}": text for name, text in dict(cgroup_files).items()} | {"own": own_cgroups}
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        numbers = [before]
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(affinity))
        monkeypatch.setattr(torch, "get_num_threads", lambda: numbers[-1])
        monkeypatch.setattr(torch, "set_num_threads", numbers.append)
        threads.fit_default_threads()
        return numbers[-1]

    for name, path in {"_CPUS": "cpus", "_CGROUPS": "cgroups", "_OWN_CGROUPS": "own"}.items():
        monkeypatch.setattr(cores, name, tmp_path / path)
    for name in threads._THREAD_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    return threads_on


@pytest.mark.parametrize(("affinity", "expected"), [(range(16), 8), (range(3), 3), ([0, 8, 1, 9], 2), ([40, 41], 2)])
def test_it_counts_the_physical_cores_in_the_affinity(threads_on, affinity, expected):
    assert threads_on(affinity=affinity) == expected


@pytest.mark.parametrize(
    ("own_cgroups", "files", "expected"),
    [
        (V2, {"jobs/one/cpu.max": "200000 100000\n"}, 2),
        (V2, {"jobs/one/cpu.max": "max 100000\n"}, 8),
        (V2, {"jobs/one/cpu.max": "500000 100000\n", "jobs/cpu.max": "125000 50000\n"}, 3),
        (V2, {"jobs/one/cpu.max": "1000 100000\n"}, 1),
        (V2, {"jobs/one/cpu.max": "6400000 100000\n", "jobs/two/cpu.max": "100000 100000\n"}, 8),
        ("0::/\n", {"cpu.max": "400000 100000\n"}, 4),
        (V1, v1_quota("jobs/one", 300000) | v1_quota(".", -1) | v1_quota("other", 100000), 3),
        (V1, v1_quota(".", 150000), 2),  # a container that sees its own group as the root
        (V1, v1_quota("jobs/one", -1), 8),
        (V1, {}, 8),
    ],
)
def test_it_stays_within_a_quota(threads_on, own_cgroups, files, expected):
    assert threads_on(own_cgroups, files) == expected


def test_a_quota_also_lowers_a_number_that_follows_the_affinity(threads_on):
    assert threads_on(V2, {"cpu.max": "200000 100000"}, affinity=range(5), before=5) == 2


@pytest.mark.parametrize("before", [1, 6, 16])
def test_a_number_that_the_program_set_stays(threads_on, before):
    assert threads_on(V2, {"cpu.max": "200000 100000"}, before=before) == before


@pytest.mark.parametrize("name", ["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OMP_PROC_BIND"])
def test_the_environment_decides_if_it_speaks(threads_on, monkeypatch, name):
    monkeypatch.setenv(name, "8")
    assert threads_on(V2, {"cpu.max": "200000 100000"}, affinity=[0]) == 8


def test_importing_applies_it_to_the_real_affinity():
    program = """
import os, torch
torch.get_num_threads()  # it has now counted the cores
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
from litcache import GPT
print(torch.get_num_threads())
"""
    environment = {name: value for name, value in os.environ.items() if name not in threads._THREAD_VARIABLES}
    assert subprocess.check_output([sys.executable, "-c", program], env=environment, text=True) == "1\n"
