"""Decides which functions LLVM optimises: at once, when the program is called again, or never."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterator, Sequence

from hlotext.backend.cpu.emit.libraries import Libraries
from hlotext.backend.cpu.emit.llvm import Effort, Function, Unit
from hlotext.backend.cpu.emit.routines import CpuRoutine
from hlotext.plan.steps import HostCall, Loop, Run, Step, all_steps, blocks_of

STEP_CYCLES = 10
"""For a call and the addresses of its arrays."""
_COLD_SHARE = 0.002
"""Unoptimised code runs up to ten times as slowly, so this share of a call's cycles costs 2%."""
_COLD_CYCLES = 150
"""Ten times this is still less than a call's way through Python."""
_LINE_CYCLES = 100_000
"""What LLVM takes to optimise a line, beyond translating it."""
_KERNEL_LOSS, _HELPER_LOSS = 2, 8
"""The time that unoptimised code adds, in times its own. A kernel's values mostly stay within one
round of its loops, but a micro-kernel's sums go through memory in each."""
_MOST_PUT_OFF = 2500
"""Lines. They are optimised in a tenth of a second, so whoever times the calls sees the result."""


def mark_cold(steps: Sequence[Step], runners: Sequence[Function], cycles: float) -> None:
    """The cheapest functions, for as long as they add up to nothing. `runners` take the steps."""
    loops = [step for step in all_steps(steps) if isinstance(step, Loop)]
    in_loops = {step.routine for step in all_steps(loops) if isinstance(step, Run)}
    spent = collections.Counter[Function]()
    for routine in (step.routine for step in all_steps(steps) if isinstance(step, Run)):
        assert isinstance(routine, CpuRoutine)
        if routine not in in_loops and not routine.has_loops:
            spent[routine.function] += int(routine.serial_cycles) + STEP_CYCLES
        elif routine.serial_cycles < _COLD_SHARE * routine.cycles:
            routine.function.effort = Effort.NEVER
    if not loops:
        spent.update({f: f.size for f in runners})
    budget = max(_COLD_SHARE * cycles, _COLD_CYCLES)
    for function, own in reversed(spent.most_common()):
        budget -= own
        if budget >= 0:
            function.effort = Effort.NEVER


def put_off(
    unit: Unit, steps: Sequence[Step], runners: Sequence[Function], libraries: Libraries
) -> None:
    """Marks the functions that would take longer to optimise than that saves the first call."""
    losses, lines, chosen = _losses(unit, steps, runners, libraries), 0, []
    functions = [f for f in unit.functions if f.effort is Effort.AT_ONCE]
    for f in sorted(functions, key=lambda f: losses[f] / f.size):
        if losses[f] < f.size * _LINE_CYCLES and lines + f.size <= _MOST_PUT_OFF:
            chosen.append(f)
            lines += f.size
    # A small part of a large program saves too little to have its first calls slowed for it.
    for f in chosen if 2 * lines >= sum(f.size for f in functions) else ():
        f.effort = Effort.LATER


def _losses(
    unit: Unit, steps: Sequence[Step], runners: Sequence[Function], libraries: Libraries
) -> dict[Function, float]:
    """The cycles that a call would lose by each function. No bound if data ends a loop round it."""
    kernels: dict[Function, float] = collections.defaultdict(float)
    between = whole = 0.0
    for step, count in _counted(steps, 1):
        between += count * STEP_CYCLES
        if isinstance(step, HostCall):
            whole += count * (1 + libraries.function_for(step.instruction).cycles)
        elif isinstance(step, Run):
            assert isinstance(step.routine, CpuRoutine)
            runs = math.inf if step.routine.has_open_loops else count
            whole += runs * (1 + step.routine.cycles)
            for function, cycles in step.routine.own_cycles.items():
                kernels[function] += _KERNEL_LOSS * runs * (1 + cycles)
    helpers = dict.fromkeys(unit.functions, _HELPER_LOSS * (whole + between))
    return helpers | dict.fromkeys(runners, _HELPER_LOSS * between) | kernels


def _counted(steps: Sequence[Step], count: float) -> Iterator[tuple[Step, float]]:
    """Each step with the most times that a call takes it."""
    for step in steps:
        yield step, count
        rounds = step.trip_count if isinstance(step, Loop) else 1
        for block in blocks_of(step) if rounds != 0 else ():
            yield from _counted(block, float(count) * (rounds or math.inf))
