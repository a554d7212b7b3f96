"""What the host offers this process: its CPU's features, its cores and its memory."""

import contextlib
import functools
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIPS = Path("/proc/self/cgroup")


def cpu_features() -> str:
    with Path("/proc/cpuinfo").open(encoding="utf-8") as lines:
        return next(line for line in lines if line.startswith("flags"))


def usable_cores() -> int:
    """The cores of the affinity mask, or fewer under a cgroup's quota. A part counts as one."""
    limits = [len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1]
    for folder in _cgroup_folders("cpu"):
        # Version 2 has one file, and version 1 two. Without a quota they say "max" and -1.
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError):
                words = b" ".join((folder / name).read_bytes() for name in names).split()
                quota, period = map(int, words)
                if quota > 0:
                    limits.append(math.ceil(quota / period))
    return min(limits)


@functools.cache
def memory_bytes() -> int:
    """The machine's memory, or a cgroup's limit if that is lower."""
    limits = [sys.maxsize]
    if hasattr(os, "sysconf"):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for folder in _cgroup_folders("memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):
            with contextlib.suppress(OSError, ValueError):  # it says "max" where there is none
                limits.append(int((folder / name).read_bytes()))
    return min(limits)


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """This process's cgroups and all those above them, whose limits hold for it too."""
    try:
        lines = _MEMBERSHIPS.read_text(encoding="utf-8", errors="surrogateescape").splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):  # version 2 names none
            root = _CGROUPS / controller if controllers else _CGROUPS
            group = Path(path.lstrip("/"))
            yield from (root / part for part in (group, *group.parents))
