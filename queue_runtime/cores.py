"""How many cores this process can keep busy. In a container, that is fewer than the host has."""

import contextlib
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def usable_cores(root: Path = Path("/")) -> int:
    """`root` is the folder that has `proc` and `sys`."""
    chosen = str(sys._xoptions.get("cpu_count") or os.environ.get("PYTHON_CPU_COUNT", ""))
    if chosen.isdecimal() and int(chosen) > 0:  # Python itself reads these from 3.13
        return int(chosen)
    allowed = getattr(os, "sched_getaffinity", None)
    cores = len(allowed(0)) if allowed else os.cpu_count() or 1
    return min([cores, *(math.ceil(quota) for quota in _quotas(root))])


def _quotas(root: Path) -> Iterator[float]:
    """In cores, that of each control group that this process is in. Most have none."""
    for folder, is_version_2 in _control_groups(root):
        files = ["cpu.max"] if is_version_2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        with contextlib.suppress(OSError, ValueError):  # no limit is "max", or -1
            quota, period = map(int, " ".join((folder / f).read_text() for f in files).split())
            if quota > 0 and period > 0:
                yield quota / period


def _control_groups(root: Path) -> Iterator[tuple[Path, bool]]:
    """A container may have its own group mounted at the top, and yet be told the host's path."""
    try:
        lines = (root / "proc/self/cgroup").read_text(errors="replace").splitlines()
    except OSError:
        return
    for line in lines:
        controllers, _, name = line.partition(":")[2].partition(":")
        if not controllers or "cpu" in controllers.split(","):
            mount = root / "sys/fs/cgroup" / ("cpu" if controllers else "")
            group = PurePosixPath(name.lstrip("/"))
            for path in (group, *group.parents):
                yield mount / path, not controllers
