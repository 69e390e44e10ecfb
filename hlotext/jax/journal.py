"""What the user is told: a line for each program, and a warning for each reason."""

from __future__ import annotations

import os
import sys
import warnings
from typing import NamedTuple

_LIBRARIES = ("jax", "jaxlib", "hlotext", "contextlib", "functools")
"""A warning points at the innermost frame of any other package."""


class Entry(NamedTuple):
    name: str
    seconds: float
    reason: str | None = None
    """Why XLA compiled it."""


class Journal:
    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self._reasons: set[str] = set()

    def warn_once(self, reason: str, message: str) -> None:
        if reason not in self._reasons:
            self._reasons.add(reason)
            warn(message)

    def table(self) -> str:
        entries = list(self.entries)
        width = max([len("program"), *(len(entry.name) for entry in entries)])
        lines = [f"{'program':{width}}  compiler  seconds"]
        for name, seconds, reason in entries:
            compiler, why = ("XLA", " ".join(reason.split())) if reason else ("hlotext", "")
            lines.append(f"{name:{width}}  {compiler:8}  {seconds:7.3f}  {why}".rstrip())
        ours, seconds = sum(not x.reason for x in entries), sum(x.seconds for x in entries)
        return "\n".join([*lines, f"hlotext compiled {ours} of {len(entries)}; {seconds:.2f} s"])


def warn(message: str) -> None:
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, RuntimeWarning, level)


def is_set(variable: str) -> bool:
    return os.environ.get(variable, "").lower() not in ("", "0", "false", "no", "off")


JOURNAL = Journal()
