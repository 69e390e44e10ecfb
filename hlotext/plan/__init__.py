"""A fused module as a list of steps, and a place in memory for every array that they touch."""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import TypeGuard

from hlotext.ir.aliases import Alias
from hlotext.ir.module import Instruction, Module
from hlotext.plan.allocation import allocate
from hlotext.plan.builder import Operand, PlanBuilder
from hlotext.plan.coalescing import coalesce
from hlotext.plan.steps import Copy, Loop, Plan, Routines, Step, all_steps

_LARGE_COPY = 4096
"""Bytes. A smaller copy costs no more than the call of a kernel."""
_LEAST_ROUNDS = 4
"""With fewer, the copies cost less than compiling a loop's body twice."""


def make_plan(module: Module, routines: Routines, donated: Sequence[Alias] = ()) -> Plan:
    def build(doubled: set[Instruction], lent: Container[Operand] | None = None) -> Plan:
        builder = PlanBuilder(routines, doubled, lent or ())
        plan = builder.build(module.entry, donated)
        coalesce(plan)
        # Where handing an array to a conditional took a real copy, its branches only borrow it.
        copied = {key for key, x, copy in builder.handed_over if x.storage is not copy.storage}
        return build(doubled, copied) if copied and lent is None else plan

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
