"""The function of one kernel, its scratch memory, and the spreading of its tasks over threads."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from hlotext.backend.cpu.emit.evaluator import Evaluator
from hlotext.backend.cpu.emit.llvm import (
    Function,
    Int,
    Unit,
    Value,
    as_value,
    parameters,
    scalar_type,
)
from hlotext.backend.cpu.runtime import pool
from hlotext.kernel.program import Buffer
from hlotext.rounding import round_up
from hlotext.target import Target

ALIGNMENT = 64
_PARALLEL_CYCLES = 40_000
"""Less work than this is done sooner than other threads would join in."""
_TASK_CYCLES = 15_000
_TASKS_PER_THREAD = 16


class Worker:
    """The code that each thread runs."""

    def __init__(self, e: Evaluator, scratch: Value, count: int, job: list[Value]) -> None:
        self.e, self.f = e, e.f
        self.scratch_bytes = 0
        self._scratch, self._count, self._job = scratch, count, job

    def private(self, nbytes: int) -> Value:
        """Memory of this thread's own."""
        start = self.scratch_bytes
        self.scratch_bytes += round_up(nbytes, ALIGNMENT)
        return self.f.offset(self._scratch, start)

    def place(self, buffer: Buffer, memory: Value, origin: Int) -> None:
        """Make the buffer's element `origin` the first in this memory."""
        shift = self.f.subtract(0, origin)
        self.e.pointers[buffer] = self.f.offset(memory, shift, scalar_type(buffer.dtype))

    def tasks(self) -> Iterator[Int]:
        """Emits a loop around the caller's loop body."""
        if not self._job:
            with self.f.loop(0, self._count, hint="task") as task, self.e.scope():
                yield task
            return
        with self.f.repeat("task") as only_while, self.e.scope():
            claimed = pool.claim(self.e.unit, self.f, *self._job)
            only_while(self.f.compare("sge", claimed, 0))
            yield claimed


class KernelFunction:
    def __init__(
        self, unit: Unit, name: str, buffers: list[Buffer], target: Target, threads: int
    ) -> None:
        self.unit, self.target, self.threads = unit, target, threads
        self._pointers = {buffer: Value("ptr", f"%{buffer.name}") for buffer in buffers}
        self.f = unit.function(name, list(self._pointers.values()))
        self.cycles = 0.0
        self._scratch = Value("ptr", "%scratch")
        self._shared_bytes = self.scratch_bytes = self._launches = 0

    def finish(self) -> None:
        self.f.give()
        self.f.parameters += [self._scratch] * bool(self.scratch_bytes)

    def task_count(self, cycles: float, per_thread: int = _TASKS_PER_THREAD) -> int:
        """Into how many tasks work of this size is best cut."""
        if self.threads == 1 or cycles < _PARALLEL_CYCLES:
            return 1
        count = min(int(cycles / _TASK_CYCLES), self.threads * per_thread)
        return count - count % self.threads if count > self.threads else count

    def share(self, buffer: Buffer) -> None:
        """Give the buffer scratch memory that all threads see, until the kernel ends."""
        self._pointers[buffer] = self.f.offset(self._scratch, self._shared_bytes)
        self._shared_bytes += round_up(buffer.nbytes, ALIGNMENT)
        self.scratch_bytes = max(self.scratch_bytes, self._shared_bytes)

    @contextlib.contextmanager
    def worker(self, tasks: int, cycles: float) -> Iterator[Worker]:
        self.cycles += cycles
        threads = min(self.threads, tasks, self.task_count(cycles))
        if threads == 1:
            own = self.f.offset(self._scratch, self._shared_bytes)
            worker = Worker(self._evaluator(self.f, dict(self._pointers)), own, tasks, [])
            yield worker
        else:
            f, worker = self._task_function(tasks)
            yield worker
            f.give()
            self._launch(f, tasks, threads, worker.scratch_bytes)
        if worker.scratch_bytes:
            needed = self._shared_bytes + threads * worker.scratch_bytes
            self.scratch_bytes = max(self.scratch_bytes, needed)

    def _evaluator(self, f: Function, pointers: dict[Buffer, Value]) -> Evaluator:
        return Evaluator(self.unit, f, self.target, pointers)

    def _task_function(self, tasks: int) -> tuple[Function, Worker]:
        self._launches += 1
        name = f"{self.f.name}.tasks{self._launches if self._launches > 1 else ''}"
        f = self.unit.function(name, parameters(frame="ptr", job="ptr", slot="i64"))
        frame, job, slot = f.parameters
        pointers = {
            buffer: f.op("ptr", f"load ptr, {f.field(frame, number).pointer}", buffer.name)
            for number, buffer in enumerate(self._pointers, 2)
        }
        own = f.offset(f.field(frame, 0, "ptr").get(), f.multiply(slot, f.field(frame, 1).get()))
        return f, Worker(self._evaluator(f, pointers), own, tasks, [job, slot])

    def _launch(self, tasks_function: Function, tasks: int, threads: int, stride: int) -> None:
        f = self.f
        first = f.offset(self._scratch, self._shared_bytes) if stride else Value("ptr", "null")
        fields = [first, as_value(stride), *self._pointers.values()]
        frame = f.stack(f"[{len(fields)} x ptr]", "frame", 8)
        for number, value in enumerate(fields):
            f.field(frame, number, value.type).set(value)
        pool.launch(self.unit, f, tasks_function.pointer, frame, tasks, threads)
