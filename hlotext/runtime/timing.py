"""The measured time of one step of a run."""

from __future__ import annotations

from typing import NamedTuple

from hlotext.ir.module import Instruction


class Event(NamedTuple):
    name: str
    instruction: Instruction | None
    """None for a copy."""
    copied_bytes: int
    start: float
    end: float
    """Seconds, from any origin."""


class Sample(NamedTuple):
    """All runs of one step in one call."""

    name: str
    instruction: Instruction | None
    copied_bytes: int
    calls: int
    share: float
    """Of the call's time."""
