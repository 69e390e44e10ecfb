"""A whole module as one LLVM unit: its kernels, and the entry that runs the plan.

    i32 entry(ptr arguments, ptr results, ptr constants, ptr arena, ptr context)

The first three are tables of pointers. The status is 0, or that of a poll or a library call.
"""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence

from hlotext.backend.cpu.emit.fourier import Transform, is_generated_transform
from hlotext.backend.cpu.emit.kernels import emit_kernel
from hlotext.backend.cpu.emit.libraries import Libraries
from hlotext.backend.cpu.emit.llvm import NULL, Function, Unit, Value, constant, parameters
from hlotext.backend.cpu.emit.workers import ALIGNMENT, KernelFunction
from hlotext.backend.cpu.runtime.system import System
from hlotext.ir.module import Instruction
from hlotext.kernel.lower import copy_kernel, kernel_name, structure_of
from hlotext.kernel.program import Kernel
from hlotext.libraries import is_host_call
from hlotext.plan.steps import (
    Branch,
    Copy,
    HostCall,
    Loop,
    Plan,
    Run,
    Space,
    Step,
    Storage,
    Stored,
    all_steps,
    arrays_of,
)
from hlotext.rounding import ceil_div
from hlotext.target import Target

ENTRY = "hlotext_entry"
_STEPS_PER_FUNCTION = 100
"""LLVM's time grows faster than a function's length."""
_POLL_CYCLES = 50_000_000
_STEP_CYCLES = 10
_TINY_CYCLES = 300
_REGISTER_BYTES = 64
_LARGEST_PLAIN_COPY = 256 << 10


class Context(enum.IntEnum):
    """The 8-byte fields of a call's context."""

    POLL = 0
    """i32 (): nonzero if the call is to stop. May be null."""
    TIMER = 1
    """Memory for the times of steps."""
    SPENT = 2
    """The cycles since the last poll."""


class CpuRoutine:
    def __init__(
        self,
        kernel: Kernel,
        unit: Unit,
        target: Target,
        threads: int,
        emit: Callable[[KernelFunction], None] | None = None,
    ) -> None:
        self.name, self.updates, self._kernel = kernel.name, kernel.updates, kernel
        buffers = [buffer for buffer in kernel.inputs if buffer in kernel.read] + kernel.outputs
        function = KernelFunction(unit, kernel.name, buffers, target, threads)
        if emit:
            emit(function)
        else:
            emit_kernel(function, kernel)
        function.finish()
        self.scratch_bytes, self.cycles = function.scratch_bytes, function.cycles
        self.function = function.f
        self._shares: dict[tuple[int, int], bool] = {}

    def reads(self, operand: int) -> bool:
        return self._kernel.inputs[operand] in self._kernel.read

    def may_share(self, output: int, operand: int) -> bool:
        if (output, operand) not in self._shares:
            kernel = self._kernel
            self._shares[output, operand] = kernel.may_share(
                kernel.outputs[output], kernel.inputs[operand]
            )
        return self._shares[output, operand]


class Program:
    alignment = ALIGNMENT

    def __init__(
        self, kernels: Mapping[Instruction, Kernel], target: Target, is_timed: bool = False
    ) -> None:
        self.unit, self.target, self._is_timed = Unit(), target, is_timed
        self._kernels, self._threads = kernels, target.threads
        self._routines: dict[Hashable, CpuRoutine] = {}
        self.libraries = Libraries(self.unit, target)
        self.timed_steps: list[Run | HostCall | Copy] = []
        self.has_loops = False
        self._parts = 0
        self._on_stack: dict[Storage, Value] = {}
        for instruction, kernel in kernels.items():
            if kernel not in self._routines:
                self._routines[kernel] = CpuRoutine(kernel, self.unit, target, target.threads)
                self._routines[kernel].function.comment = str(instruction.shape)[:200]

    def link(self, plan: Plan) -> None:
        self.plan, self.entry = plan, self._function(ENTRY, "")
        self.cycles = self._steps(self.entry, plan.steps)
        self.entry.give(0)

    def is_on_host(self, instruction: Instruction) -> bool:
        return is_host_call(instruction) and not is_generated_transform(instruction)

    def host_scratch(self, instruction: Instruction) -> int:
        return self.libraries.function_for(instruction).scratch_bytes

    def routine_for(self, instruction: Instruction) -> CpuRoutine:
        if instruction in self._kernels:
            return self._routines[self._kernels[instruction]]
        key = structure_of(instruction)
        if key not in self._routines:
            fft = Transform(instruction, kernel_name(instruction, len(self._routines)), self.target)
            self._routines[key] = CpuRoutine(
                fft.kernel, self.unit, self.target, self._threads, fft.emit
            )
        return self._routines[key]

    def _function(self, name: str, linkage: str) -> Function:
        takes = parameters(
            arguments="ptr", results="ptr", constants="ptr", arena="ptr", context="ptr"
        )
        return self.unit.function(name, takes, "i32", linkage)

    def _steps(self, f: Function, steps: Sequence[Step]) -> float:
        """Gives an estimate of the cycles. A loop that polls counts for one round."""
        if len(steps) <= _STEPS_PER_FUNCTION:
            return sum(self._step(f, step) + _STEP_CYCLES for step in steps)
        cycles, size = 0.0, max(_STEPS_PER_FUNCTION, ceil_div(len(steps), _STEPS_PER_FUNCTION))
        for start in range(0, len(steps), size):
            self._parts += 1
            part = self._function(f"steps.{self._parts}", "internal")
            cycles += self._steps(part, steps[start : start + size])
            part.give(0)
            _stop_on_failure(f, f.call("i32", part.name, *f.parameters))
        return cycles

    def _step(self, f: Function, step: Step) -> float:
        if isinstance(step, Loop):
            with self._small_state_in_registers(f, step):
                return self._loop(f, step)
        if isinstance(step, Branch):
            return self._branch(f, step)
        start = f.call("i64", self._clock()) if self._is_timed else None
        if isinstance(step, Run):
            assert isinstance(step.routine, CpuRoutine)
            arrays = [x for x in (*step.inputs, *step.outputs, step.scratch) if x]
            f.call("void", step.routine.name, *[self._address(f, x) for x in arrays])
            cycles = step.routine.cycles
        else:
            cycles = self._copy(f, step) if isinstance(step, Copy) else self._host_call(f, step)
        if start:
            timer = f.field(f.parameters[-1], Context.TIMER, "ptr").get()
            f.call("void", self._recorder(), timer, len(self.timed_steps), start)
            self.timed_steps.append(step)
        return cycles

    def _copy(self, f: Function, copy: Copy) -> float:
        nbytes = copy.source.nbytes
        source = self._address(f, copy.source)
        target = self._address(f, copy.target)
        if nbytes <= _LARGEST_PLAIN_COPY or self._threads == 1:
            f.copy_bytes(target, source, nbytes)
            return nbytes / 16
        if nbytes not in self._routines:
            self._routines[nbytes] = CpuRoutine(
                copy_kernel(nbytes), self.unit, self.target, self._threads
            )
        f.call("void", self._routines[nbytes].name, source, target)
        return self._routines[nbytes].cycles

    def _host_call(self, f: Function, call: HostCall) -> float:
        function = self.libraries.function_for(call.instruction)
        arrays = [x for group in arrays_of(call) for x in group]
        table = f.stack(f"[{len(arrays)} x ptr]", "buffers", 8)
        for number, array in enumerate(arrays):
            f.field(table, number, "ptr").set(self._address(f, array))
        _stop_on_failure(f, f.call("i32", function.name, table))
        return function.cycles

    @contextlib.contextmanager
    def _small_state_in_registers(self, f: Function, loop: Loop) -> Iterator[None]:
        """In a loop of tiny kernels, calls and trips through memory would be most of the time."""
        steps = list(all_steps([loop]))
        routines = [
            s.routine for s in steps if isinstance(s, Run) and isinstance(s.routine, CpuRoutine)
        ]
        if (
            self._on_stack
            or len(steps) > _STEPS_PER_FUNCTION
            or any(r.cycles > _TINY_CYCLES for r in routines)
        ):
            yield
            return
        for routine in routines:
            routine.function.attributes = "nounwind alwaysinline"
        arrays = [x for step in steps for group in arrays_of(step) for x in group]
        small = {x.storage: x for x in arrays if 0 < x.nbytes <= _REGISTER_BYTES}
        homes = {storage: self._address(f, x) for storage, x in small.items()}
        self._on_stack = {s: f.stack(f"[{x.nbytes} x i8]", "state") for s, x in small.items()}
        for storage, x in small.items():
            f.copy_bytes(self._on_stack[storage], homes[storage], x.nbytes)
        yield
        for storage, x in small.items():
            if storage.is_writable and storage.arrays[-1].end > loop.end:
                f.copy_bytes(homes[storage], self._on_stack[storage], x.nbytes)
        self._on_stack = {}

    def _loop(self, f: Function, loop: Loop) -> float:
        self.has_loops = True
        if loop.trip_count is not None and loop.trip_count < 1 << 62:
            if not loop.trip_count:
                return 0
            with f.loop(0, loop.trip_count, hint="round"):
                cycles = self._steps(f, loop.body)
                is_long = cycles * loop.trip_count > _POLL_CYCLES
                if is_long:
                    _poll(f, cycles)
            return cycles if is_long else cycles * loop.trip_count
        with f.repeat("while") as only_while:
            cycles = self._steps(f, loop.condition)
            if loop.trip_count is None:
                only_while(f.compare("ne", f.load("i8", self._address(f, loop.goes_on)), 0))
            cycles += self._steps(f, loop.body)
            _poll(f, cycles)
        return cycles

    def _branch(self, f: Function, branch: Branch) -> float:
        pointer, last = self._address(f, branch.selector), len(branch.branches) - 1
        if branch.selector.nbytes == 1:
            chosen = f.cast("zext", f.compare("eq", f.load("i8", pointer), 0), "i32")
        else:
            chosen = f.intrinsic("umin", f.load("i32", pointer), constant(last, "i32"))
        cycles = 0.0
        for number, steps in enumerate(branch.branches):
            with f.when(f.compare("eq", chosen, number)):
                cycles = max(cycles, self._steps(f, steps))
        return cycles

    def _clock(self) -> str:
        if "clock" not in self.unit:
            f = self.unit.function("clock", [], "i64")
            f.give(System(self.unit, f, self.target).nanoseconds())
        return "clock"

    def _recorder(self) -> str:
        """A timer is a count, a capacity, the thread to time, then rows of (step, start, end)."""
        if "record" not in self.unit:
            f = self.unit.function("record", parameters(timer="ptr", step="i64", start="i64"))
            timer, step, start = f.parameters
            end, count = f.call("i64", self._clock()), f.field(timer, 0).get()
            thread = System(self.unit, f, self.target).this_thread()
            f.give_if(f.compare("ne", thread, f.field(timer, 2).get()))
            f.field(timer, 0).set(f.add(count, 1))
            f.give_if(f.compare("sge", count, f.field(timer, 1).get()))
            for number, value in enumerate((step, start, end), 3):
                f.field(timer, f.add(f.multiply(count, 3), number)).set(value)
            f.give()
        return "record"

    def _address(self, f: Function, array: Stored) -> Value:
        if array.storage in self._on_stack:
            return self._on_stack[array.storage]
        arguments, results, constants, arena, _ = f.parameters
        space, number, offset = array.place
        tables = {Space.ARGUMENT: arguments, Space.RESULT: results, Space.CONSTANT: constants}
        return f.offset(
            f.field(tables[space], number, "ptr").get() if space in tables else arena, offset
        )


def _stop_on_failure(f: Function, status: Value) -> None:
    f.give_if(f.compare("ne", status, 0), status)


def _poll(f: Function, cycles: float) -> None:
    context = f.parameters[-1]
    budget = f.field(context, Context.SPENT)
    spent = f.add(budget.get(), int(min(cycles, _POLL_CYCLES)) + 1)
    budget.set(spent)
    with f.when(f.compare("sgt", spent, _POLL_CYCLES)):
        budget.set(0)
        poll = f.field(context, Context.POLL, "ptr").get()
        with f.when(f.compare("ne", poll, NULL)):
            _stop_on_failure(f, f.call("i32", poll.ref))
