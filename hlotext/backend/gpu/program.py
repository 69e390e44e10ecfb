"""A whole module for the GPU: its CUDA C and its plan."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import replace

from hlotext.backend.gpu.emit import emit_kernel
from hlotext.backend.gpu.emit.functions import Function, Kernels, Launch, Region, source_of
from hlotext.backend.gpu.emit.persistent import emit_loop
from hlotext.backend.gpu.hardware import ALIGNMENT, BLOCK, most_parameters
from hlotext.backend.gpu.libraries import library_call
from hlotext.backend.gpu.libraries.calls import LibraryCall
from hlotext.backend.gpu.schedule import schedule_kernel
from hlotext.backend.gpu.schedule.kinds import Persistent, Schedule
from hlotext.backend.gpu.schedule.loops import may_persist, may_run_long, schedule_loop
from hlotext.ir import ops
from hlotext.ir.dtypes import U8, U32
from hlotext.ir.module import Instruction
from hlotext.ir.shapes import TupleShape
from hlotext.kernel.lower import copy_kernel, kernel_name, lower
from hlotext.kernel.nests import copy_nest
from hlotext.kernel.program import Buffer, Kernel, Role
from hlotext.libraries import is_host_call
from hlotext.libraries.collectives.world import World
from hlotext.plan.steps import (
    Branch,
    Copy,
    Loop,
    Place,
    Plan,
    Run,
    Space,
    Step,
    Stored,
    all_steps,
    blocks_of,
)
from hlotext.rounding import round_up
from hlotext.target import Target

_LEAST_JOINED = 8
"""Fewer copies take less time than compiling a kernel for them is worth."""


class Call(Kernels):
    """A library's work, between the launches that it needs before and after."""

    def __init__(self, call: LibraryCall, before: list[Launch], after: list[Launch]) -> None:
        kernel = call.before or call.after
        inputs, outputs = (kernel.inputs, kernel.outputs) if kernel else ([], [])
        super().__init__(call.name, inputs, outputs, before + after, call.scratch)
        self.call, self.position = call, len(before)

    def reads(self, operand: int) -> bool:
        return True

    def may_share(self, output: int, operand: int) -> bool:
        return False


def launches_of(step: Run) -> list[tuple[Launch, list[Region]]]:
    assert isinstance(step.routine, Kernels)
    arrays = [*step.inputs, *step.outputs]
    return step.routine.bound(arrays, step.scratch) if step.routine.launches else []


def _is_small_copy(step: Step) -> bool:
    """A block does it in one turn."""
    return isinstance(step, Copy) and step.source.nbytes <= BLOCK


def _is_passed_through(step: Step) -> bool:
    """From memory that no step writes to a result, so that such copies need no order."""
    if not isinstance(step, Copy) or step.source.storage.is_writable:
        return False
    return (
        step.target.place.space is Space.RESULT and step.source.nbytes % 4 == 0 < step.source.nbytes
    )


class Program:
    alignment = ALIGNMENT

    def __init__(
        self,
        kernels: Mapping[Instruction, Kernel],
        schedules: Mapping[Kernel, Schedule],
        target: Target,
        world: World | None,
    ) -> None:
        self._world = world
        self.target, self._numbers = target, itertools.count(len(schedules))
        emitted = {kernel: emit_kernel(kernel, own, target) for kernel, own in schedules.items()}
        self._routines = {instruction: emitted[kernel] for instruction, kernel in kernels.items()}
        self._copies: dict[int, Kernels] = {}
        self.loops: dict[Run, list[Step]] = {}
        """Each persistent kernel, with the steps that it does."""
        self.stoppable: set[Run] = set()
        """The persistent kernels that may run long. Their last parameter is the stop word."""
        self.loop_schedules: list[Persistent] = []
        self.counter: Stored | None = None
        """The grid barrier's, which must start at zero. Sharing it keeps such kernels apart."""

    def is_on_host(self, instruction: Instruction) -> bool:
        return is_host_call(instruction) and not library_call(instruction, self.target, self._world)

    def host_overwrites(self, instruction: Instruction) -> None:
        return None

    def host_scratch(self, instruction: Instruction) -> int:
        return 0

    def routine_for(self, instruction: Instruction) -> Kernels:
        if instruction not in self._routines:
            call = library_call(instruction, self.target, self._world)
            assert call
            before, after = (self._helpers(kernel) for kernel in (call.before, call.after))
            self._routines[instruction] = Call(call, before, after)
        return self._routines[instruction]

    def _helpers(self, kernel: Kernel | None) -> list[Launch]:
        if kernel is None:
            return []
        return list(
            self._emit(replace(kernel, name=f"k{next(self._numbers)}_{kernel.name}")).launches
        )

    def _emit(self, kernel: Kernel) -> Kernels:
        return emit_kernel(kernel, schedule_kernel(kernel, self.target), self.target)

    def link(self, plan: Plan) -> None:
        self.plan = plan
        self._fuse_loops(plan.steps)
        self._join_copies(plan.steps)
        steps = [x for x in all_steps(plan.steps) if isinstance(x, Run)]
        self.calls_libraries = any(isinstance(x.routine, Call) for x in steps)
        self.functions: list[Function] = list(
            dict.fromkeys(launch.function for x in steps for launch, _ in launches_of(x))
        )

    def _fuse_loops(self, steps: list[Step]) -> None:
        """Outer loops come first, since they take their inner ones along."""
        done: list[Step] = []
        for step in steps:
            if isinstance(step, Loop):
                starts = list(itertools.takewhile(_is_small_copy, reversed(done)))[::-1]
                if fused := self._as_one_kernel(starts, step):
                    done[len(done) - len(starts) :] = [fused]
                    continue
            for block in blocks_of(step):
                self._fuse_loops(block)
            done.append(step)
        steps[:] = done

    def _as_one_kernel(self, starts: list[Step], loop: Loop) -> Run | None:
        """`starts` are the copies that set its state."""
        if not may_persist(loop):
            return None
        before = self.plan.temp_bytes, self.counter
        steps = [*starts, self._without_libraries(loop)]
        launches = [x for step in all_steps(steps) for x, _ in self._launches(step)]
        if schedule := schedule_loop([x.function for x in launches], self.target):
            if schedule.blocks > 1:
                self.counter = self.counter or self._reserve("grid barrier", U32.nbytes)
            name = kernel_name(loop.instruction, next(self._numbers))
            verdict = self._reserve("whether to stop", U8.nbytes) if may_run_long(loop) else None
            fused = emit_loop(name, steps, schedule, self._launches, self.counter, verdict)
            parameters = len(fused.inputs + fused.outputs) + bool(verdict)
            if parameters <= most_parameters(self.target.capability):
                if verdict:
                    self.stoppable.add(fused)
                self.loops[fused] = steps
                self.loop_schedules.append(schedule)
                return fused
        self.plan.temp_bytes, self.counter = before
        return None

    def _join_copies(self, steps: list[Step]) -> None:
        """A model that returns its state unchanged has hundreds, each much like a launch."""
        done: list[Step] = []
        for is_copy, found in itertools.groupby(steps, _is_passed_through):
            run = list(found)
            done += [self._side_by_side(run)] if is_copy and len(run) >= _LEAST_JOINED else run
        steps[:] = done

    def _side_by_side(self, steps: list[Step]) -> Run:
        copies = [x for x in steps if isinstance(x, Copy)]
        sources, targets = (
            [
                Buffer(f"{role.value}{n}", U32, x.source.nbytes // U32.nbytes, role)
                for n, x in enumerate(copies)
            ]
            for role in (Role.INPUT, Role.OUTPUT)
        )
        name = f"k{next(self._numbers)}_copies"
        routine = self._emit(Kernel(name, sources, targets, [*map(copy_nest, sources, targets)]))
        label = Instruction("copies", TupleShape(()), ops.Tuple())
        return Run(label, routine, [x.source for x in copies], [x.target for x in copies], None)

    def _without_libraries(self, loop: Loop) -> Loop:
        def changed(step: Step) -> Step:
            if isinstance(step, Run) and isinstance(step.routine, Call):
                name = kernel_name(step.instruction, next(self._numbers))
                own = self._emit(lower(step.instruction, name, self.target))
                scratch = self._reserve(name, own.scratch_bytes) if own.scratch_bytes else None
                return replace(step, routine=own, scratch=scratch)
            blocks = [list(map(changed, block)) for block in blocks_of(step)]
            if isinstance(step, Loop):
                return replace(step, condition=blocks[0], body=blocks[1])
            return replace(step, branches=blocks) if isinstance(step, Branch) else step

        result = changed(loop)
        assert isinstance(result, Loop)
        return result

    def _reserve(self, name: str, nbytes: int) -> Stored:
        """At the end of the arena, for the whole call."""
        offset = round_up(self.plan.temp_bytes, ALIGNMENT)
        self.plan.temp_bytes = offset + nbytes
        return Stored(name, nbytes, 0, Place(Space.ARENA, 0, offset))

    def _launches(self, step: Step) -> list[tuple[Launch, list[Region]]]:
        """Inside a persistent kernel, where a copy is a kernel too."""
        if not isinstance(step, Copy):
            return launches_of(step) if isinstance(step, Run) else []
        nbytes = step.source.nbytes
        if nbytes and nbytes not in self._copies:
            self._copies[nbytes] = self._emit(copy_kernel(nbytes))
        return self._copies[nbytes].bound([step.source, step.target], None) if nbytes else []

    def kernel_sources(self) -> dict[str, str]:
        return {
            routine.name: "\n".join(
                x.as_kernel() for x in dict.fromkeys(y.function for y in routine.launches)
            )
            for routine in self._routines.values()
        }

    def source(self) -> str:
        return source_of(self.functions)
