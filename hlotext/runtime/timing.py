"""The measured time of one step of a run."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from hlotext.ir.module import Instruction

if TYPE_CHECKING:
    from hlotext.plan.steps import Copy, HostCall, Run


class Event(NamedTuple):
    name: str
    instruction: Instruction | None
    """None for a copy."""
    copied_bytes: int
    start: float
    end: float
    """Seconds, from any origin."""


def step_name(step: Run | HostCall | Copy) -> tuple[str, Instruction | None, int]:
    from hlotext.plan.steps import Copy

    if isinstance(step, Copy):
        return f"copy of {step.source.name}", None, step.source.nbytes
    return step.instruction.name, step.instruction, 0
