"""A kernel's function, and what the plan needs to know of it."""

from __future__ import annotations

import functools

from hlotext.backend.cpu.emit.kernels import emit_kernel
from hlotext.backend.cpu.emit.llvm import Unit
from hlotext.backend.cpu.schedule import Phase, Schedule
from hlotext.backend.cpu.schedule.products import ProductTasks
from hlotext.backend.cpu.schedule.rows import RowBlocks
from hlotext.kernel.program import Loop, all_stages
from hlotext.target import Target

_AROUND_PRODUCT, _AROUND_ROW_PRODUCTS = 0.1, 0.3
"""The shares of their time that products commonly spend outside the micro-kernel."""


def _own_share(phase: Phase) -> float:
    if isinstance(phase, RowBlocks) and phase.has_products:
        return _AROUND_ROW_PRODUCTS
    return _AROUND_PRODUCT if isinstance(phase, ProductTasks) else 1


class CpuRoutine:
    def __init__(self, schedule: Schedule, unit: Unit, target: Target) -> None:
        self._kernel = kernel = schedule.kernel
        self.name, self.updates, self.has_loops = kernel.name, kernel.updates, kernel.has_loops
        function = emit_kernel(unit, schedule, target)
        self.function, self.scratch_bytes, self.cycles = (
            function.f,
            function.scratch_bytes,
            schedule.cycles,
        )
        self.serial_cycles = sum(x.tasks.cycles for x in schedule.phases if x.tasks.threads == 1)
        """Those of the function itself, which leaves the rest to its tasks."""
        self.own_cycles = dict.fromkeys([function.f, *function.phase_functions], 0.0)
        """What a call waits for each of its functions, without the micro-kernels."""
        for f, phase in zip(function.phase_functions, schedule.phases, strict=True):
            self.own_cycles[f] += phase.tasks.cycles * _own_share(phase) / phase.tasks.threads
        loops = [stage for stage in all_stages(kernel.stages) if isinstance(stage, Loop)]
        self.has_open_loops = any(not isinstance(loop.goes_on, int) for loop in loops)
        self._may_share = functools.cache(kernel.may_share)

    def reads(self, operand: int) -> bool:
        return self._kernel.inputs[operand] in self._kernel.read

    def may_share(self, output: int, operand: int) -> bool:
        return self._may_share(self._kernel.outputs[output], self._kernel.inputs[operand])
