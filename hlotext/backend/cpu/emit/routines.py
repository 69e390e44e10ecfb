"""A kernel's function, and what the plan needs to know of it."""

from __future__ import annotations

import functools

from hlotext.backend.cpu.emit.kernels import emit_kernel
from hlotext.backend.cpu.emit.llvm import Unit
from hlotext.backend.cpu.schedule import Schedule
from hlotext.target import Target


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
        self._may_share = functools.cache(kernel.may_share)

    def reads(self, operand: int) -> bool:
        return self._kernel.inputs[operand] in self._kernel.read

    def may_share(self, output: int, operand: int) -> bool:
        return self._may_share(self._kernel.outputs[output], self._kernel.inputs[operand])
