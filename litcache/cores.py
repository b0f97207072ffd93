"""How many cores this process can keep busy on Linux: physical ones, within its affinity and its cgroup's quota."""

import math
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

_CPUS = Path("/sys/devices/system/cpu")
_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")


def online_cpus() -> list[int]:
    """The numbers of the machine's logical CPUs."""
    return [int(folder.parent.name.removeprefix("cpu")) for folder in _CPUS.glob("cpu[0-9]*/topology")]


def physical_cores(cpus: Iterable[int]) -> int:
    """How many cores these logical CPUs lie on. A CPU whose siblings are not known counts as a core."""
    return len({_read(_CPUS / f"cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in cpus})


def quota_cores() -> int | None:
    """The tightest quota of this process's cgroup and those above it, in cores, rounded up. None if there is none."""
    quotas = []
    for line in _read(_OWN_CGROUPS).splitlines():
        _, controllers, group = line.split(":", 2)
        # In a container the group's own folder may be mounted as the root, so that only that one exists.
        path = PurePosixPath(group.lstrip("/"))
        for folder in (path, *path.parents):
            if not controllers:  # cgroup v2
                quotas.append(_read(_CGROUPS / folder / "cpu.max").split())
            elif "cpu" in controllers.split(","):
                quotas.append([_read(_CGROUPS / "cpu" / folder / f"cpu.cfs_{name}_us") for name in ("quota", "period")])
    # Without a limit, the time is "max" or -1.
    limits = [quota for quota in quotas if len(quota) == 2 and all(map(str.isdigit, quota))]
    return min((math.ceil(int(time) / int(period)) for time, period in limits), default=None)


def _read(path: Path) -> str:
    """The text of one of the kernel's files, which is empty if this system does not show it."""
    try:
        return path.read_text(errors="surrogateescape").strip()
    except OSError:
        return ""
