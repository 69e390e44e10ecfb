"""A module on a GPU, callable from Python."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from hlotext.backend.gpu.device import Device, Memory
from hlotext.backend.gpu.program import Program
from hlotext.backend.gpu.runner import Runner
from hlotext.ir.attributes import Array
from hlotext.libraries import host_function_into
from hlotext.plan.steps import HostCall, Space, all_steps, step_name
from hlotext.runtime.arguments import to_array
from hlotext.runtime.executable import Executable, Options, Signature
from hlotext.runtime.memory import require_memory
from hlotext.runtime.timing import Event


class GpuExecutable(Executable):
    def __init__(
        self, signature: Signature, program: Program, device: Device, options: Options
    ) -> None:
        super().__init__(signature, program.plan.temp_bytes)
        self._plan, self._device, self._uses_graphs = program.plan, device, options.graphs
        self._functions = (
            device.load(program.source(), program.functions) if program.functions else {}
        )
        calls = [step for step in all_steps(program.plan.steps) if isinstance(step, HostCall)]
        self._host_functions = {
            call: host_function_into(call.instruction, options) for call in calls
        }
        self._constants = [device.allocate(array.nbytes) for array in program.plan.constants]
        self._idle: list[Runner] = []
        with self._runner() as runner:
            for memory, array in zip(self._constants, program.plan.constants, strict=True):
                runner.queue.upload(memory, array)
        device.synchronise()

    @contextlib.contextmanager
    def _runner(self) -> Iterator[Runner]:
        """Concurrent calls each get one of their own."""
        try:
            runner = self._idle.pop()
        except IndexError:
            runner = Runner(
                self._plan,
                self._device,
                self._functions,
                self._constants,
                self._host_functions,
                self._uses_graphs,
            )
        runner.queue.begin()
        try:
            yield runner
        finally:
            runner.queue.end()
        self._idle.append(runner)

    def __call__(self, *args: Any) -> Any:
        return self.signature.nest(self.run(self.signature.leaves(args)))

    def run(self, arrays: list[Array]) -> list[Array]:
        with self._device.current():
            return self._run(arrays, None)

    def _run(self, values: Sequence[Any], events: list[Event] | None) -> list[Any]:
        device, shapes = self._device, self.signature.results
        named = zip(values, self.signature.parameters, strict=True)
        resident = [device.resident(x, f"parameter {name}", shape) for x, (name, shape) in named]
        stays, donated = any(resident), self._plan.donated
        fresh = {
            n: device.allocate(x.nbytes) for n, x in enumerate(shapes) if stays and n not in donated
        }
        with self._runner() as runner:
            arguments = [self._argument(runner, n, x, resident) for n, x in enumerate(values)]
            placed = fresh | {n: arguments[argument] for n, argument in donated.items()}
            results = [
                placed.get(n) or self._staged(runner, Space.RESULT, n, shape.nbytes)
                for n, shape in enumerate(shapes)
            ]
            runner.marks = None if events is None else []
            runner.run(arguments, results)
            if events is not None:
                events += _events_of(runner)
            if stays:
                return list(map(device.as_array, results, shapes))
            return self._downloaded(runner, results)

    def _argument(
        self, runner: Runner, number: int, value: Any, resident: Sequence[Memory | None]
    ) -> Memory:
        (name, shape), memory = self.signature.parameters[number], resident[number]
        if number not in self._plan.donated.values():
            own = memory or self._staged(runner, Space.ARGUMENT, number, shape.nbytes)
        elif memory is None or _overlaps(number, resident):
            own = self._allocate_for(runner, shape.nbytes)
        else:
            own = memory
        if memory is None:
            runner.queue.upload(own, to_array(value, f"parameter {name}", shape))
        elif own is not memory:
            runner.queue.copy(0, own, memory)
        return own

    def _downloaded(self, runner: Runner, results: Sequence[Memory]) -> list[Array]:
        require_memory(self.signature.nested_result.nbytes)
        arrays = [np.empty(shape.dims, shape.dtype.numpy) for shape in self.signature.results]
        for array, memory in zip(arrays, results, strict=True):
            runner.queue.download(array, memory)
        return arrays

    def _staged(self, runner: Runner, space: Space, number: int, nbytes: int) -> Memory:
        """The same memory in every call, so that a graph can be replayed."""
        if (space, number) not in runner.staging:
            runner.staging[space, number] = self._allocate_for(runner, nbytes)
        return runner.staging[space, number]

    def _allocate_for(self, runner: Runner, nbytes: int) -> Memory:
        memory = self._device.allocate(nbytes)
        runner.queue.begin()  # Work that another thread has just started may still be using it.
        return memory

    def repeatable(self, arrays: list[Array]) -> Callable[[], object]:
        memory = [self._device.allocate(array.nbytes) for array in arrays]
        with self._runner() as runner:
            for target, array in zip(memory, arrays, strict=True):
                runner.queue.upload(target, array)
        placed = [
            self._device.as_array(x, shape)
            for x, (_, shape) in zip(memory, self.signature.parameters, strict=True)
        ]

        def call() -> None:
            self.run(placed)
            self._device.synchronise()

        return call

    def timed_run(self, arrays: list[Array]) -> list[Event]:
        events: list[Event] = []
        with self._device.current():
            self._run(arrays, events)
        return events


def _events_of(runner: Runner) -> Iterator[Event]:
    marks = runner.marks or []
    for step, *ends in marks:
        start, end = (runner.queue.seconds_between(marks[0][1], mark) for mark in ends)
        yield Event(*step_name(step), start, end)


def _overlaps(number: int, memories: Sequence[Memory | None]) -> bool:
    own = memories[number]
    others = [x for n, x in enumerate(memories) if x and n != number]
    return own is not None and any(
        x.address < own.address + own.nbytes and own.address < x.address + x.nbytes for x in others
    )
