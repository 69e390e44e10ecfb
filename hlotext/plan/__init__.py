"""A fused module as a list of steps, and a place in memory for every array that they touch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeGuard

from hlotext.ir.aliases import Alias
from hlotext.ir.module import Instruction, Module
from hlotext.plan.allocation import allocate
from hlotext.plan.builder import PlanBuilder
from hlotext.plan.coalescing import coalesce
from hlotext.plan.steps import Copy, Loop, Plan, Routines, Step, all_steps

_LARGE_COPY = 4096
_LEAST_ROUNDS = 4
"""Below these, the copies cost less than compiling a loop's body twice."""


def make_plan(module: Module, routines: Routines, donated: Sequence[Alias] = ()) -> Plan:
    def build(doubled: set[Instruction]) -> Plan:
        plan = PlanBuilder(routines, doubled).build(module.entry, donated)
        coalesce(plan)
        return plan

    plan = build(set())
    # With two rounds at a time, state that cannot be updated in place goes there and back again.
    if copying := {step.instruction for step in all_steps(plan.steps) if _is_copying_loop(step)}:
        plan = build(copying)
    plan.temp_bytes = allocate(plan.arrays, routines.alignment)
    return plan


def _is_copying_loop(step: Step) -> TypeGuard[Loop]:
    return (
        isinstance(step, Loop)
        and (step.trip_count or 0) >= _LEAST_ROUNDS
        and not any(isinstance(x, Loop) for x in all_steps(step.body))
        and any(isinstance(x, Copy) and x.source.nbytes >= _LARGE_COPY for x in step.body)
    )
