"""How many threads this process may keep busy."""

from __future__ import annotations

import functools
import math
import os
import sys
from pathlib import Path

MAX_THREADS = 256


def usable_threads(root: Path = Path("/")) -> int:
    """The processors that this process may run on, within its control group's quota."""
    count = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return max(1, min(count, MAX_THREADS, *_quotas(root)))


@functools.cache
def _quotas(root: Path) -> list[int]:
    quotas = [MAX_THREADS]
    for line in _words(root / "proc/self/cgroup"):
        _, controllers, path = (*line.split(":", 2), "", "")[:3]
        if controllers and "cpu" not in controllers.split(","):
            continue
        group = Path(path.lstrip("/"))
        for part in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / controllers / part
            files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            numbers = [word for name in files for word in _words(folder / name)]
            if len(numbers) == 2 and all(word.isdigit() and int(word) for word in numbers):
                quotas.append(math.ceil(int(numbers[0]) / int(numbers[1])))
    return quotas


def _words(path: Path) -> list[str]:
    try:
        return path.read_text(errors="replace").split()
    except OSError:
        return []
