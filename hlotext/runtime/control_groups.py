"""Finds the Linux control groups whose limits hold for this process."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path


def group_folders(controller: str, root: Path) -> Iterator[tuple[Path, bool]]:
    """The process's group and each one above it, with whether that is of version 1."""
    for line in system_text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = (*line.split(":", 2), "", "")[:3]
        if controllers and controller not in controllers.split(","):
            continue
        group = Path(path.lstrip("/"))
        for part in (group, *group.parents):
            yield root / "sys/fs/cgroup" / controllers / part, bool(controllers)


def system_text(path: Path) -> str:
    """Empty where the system has no such file."""
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
