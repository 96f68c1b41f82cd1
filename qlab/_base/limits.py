"""How much memory and how many cores this process may use, which on a shared server is less than it sees."""

from contextlib import suppress
from functools import cache
from math import ceil, inf
from pathlib import Path

import psutil

MEMBERSHIPS, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def available_memory() -> int:
    """Bytes that this process may still take, within the limits of its control groups and of `ulimit -v`."""
    process = psutil.Process()
    used = process.memory_info()
    available = psutil.virtual_memory().available
    for folder in _control_groups("memory"):
        for limit in _numbers(folder / "memory.max") + _numbers(folder / "memory.limit_in_bytes"):
            available = min(available, limit - used.rss)
    if hasattr(process, "rlimit") and (address_space := process.rlimit(psutil.RLIMIT_AS)[0]) > 0:
        available = min(available, address_space - used.vms)
    return max(int(available), 0)


@cache
def allowed_cores() -> int:
    """The cores that this process may keep busy. joblib sees only the root control group's quota."""
    import joblib  # slow to load, and every command checks its input first

    cores = joblib.cpu_count()
    for folder in _control_groups("cpu"):
        older = _numbers(folder / "cpu.cfs_quota_us") + _numbers(folder / "cpu.cfs_period_us")
        quota, period = _numbers(folder / "cpu.max") or older or (inf, inf)
        if 0 < quota < inf:
            cores = min(cores, ceil(quota / period))
    return int(cores)


def _control_groups(controller: str) -> list[Path]:
    """The folders of this process's groups and of all above them, in both versions of Linux's cgroups."""
    folders: list[Path] = []
    with suppress(OSError):
        for line in MEMBERSHIPS.read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                path = Path(group.lstrip("/"))
                folders += [CGROUPS / controllers / level for level in (path, *path.parents)]
    return folders


def _numbers(path: Path) -> list[float]:
    """The numbers in a group's file, or none if it has no such file."""
    try:
        return [float(word.replace("max", "inf")) for word in path.read_text().split()]
    except OSError:
        return []
