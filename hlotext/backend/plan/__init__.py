"""A fused module as a list of steps, and a place in memory for every array that they touch."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from hlotext.backend.plan.allocation import allocate
from hlotext.backend.plan.builder import PlanBuilder
from hlotext.backend.plan.coalescing import coalesce
from hlotext.backend.plan.steps import Plan, Routine
from hlotext.ir.module import Instruction, Module
from hlotext.syntax.header import Alias


def make_plan(
    module: Module,
    routine_for: Callable[[Instruction], Routine],
    is_on_host: Callable[[Instruction], bool],
    alignment: int,
    donated: Sequence[Alias] = (),
) -> Plan:
    builder = PlanBuilder(routine_for, is_on_host)
    plan = builder.build(module.entry, donated)
    coalesce(plan)
    plan.temp_bytes = allocate(plan.arrays, alignment)
    return plan
