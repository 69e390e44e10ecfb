"""Carries out a plan on a device, for one call at a time."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from hlotext.backend.gpu.device import Device, Memory
from hlotext.backend.gpu.routines import Gemm, Kernels
from hlotext.backend.gpu.streams import Queued, Wait, on_streams
from hlotext.ir import ops
from hlotext.libraries import HostFunctionInto
from hlotext.plan.steps import Branch, Copy, HostCall, Loop, Plan, Run, Space, Step, Stored

_MOST_GRAPH_STEPS = 4096
_MOST_GRAPHS = 64


class Segment:
    """Steps that never need the host, so that a graph can hold them."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self.size = sum(_graph_size(step) or 0 for step in steps)
        self.parts: list[Wait | Queued | tuple[int, Segment]] = []
        for is_loop, run in itertools.groupby(steps, lambda step: isinstance(step, Loop)):
            found = list(run)
            loops = [(x.trip_count or 0, Segment(x.body)) for x in found if isinstance(x, Loop)]
            self.parts += loops if is_loop else on_streams(found)


def _graph_size(step: Step) -> int | None:
    """How many steps it unrolls to; None if it cannot be in a graph."""
    if isinstance(step, Run | Copy):
        return 1
    if not isinstance(step, Loop) or step.trip_count is None:
        return None
    sizes = [_graph_size(inner) for inner in step.body]
    total = max(sum(filter(None, sizes)), 1) * step.trip_count
    return None if None in sizes or total > _MOST_GRAPH_STEPS else total


class Runner:
    """Owns an arena, streams and graphs."""

    def __init__(
        self,
        plan: Plan,
        device: Device,
        functions: Mapping[str, Any],
        constants: Sequence[Memory],
        host_functions: Mapping[HostCall, HostFunctionInto],
        uses_graphs: bool,
    ) -> None:
        self.queue, self._plan, self._functions = device.new_queue(), plan, functions
        self._host_functions, self._uses_graphs = host_functions, uses_graphs
        self._spaces = {Space.CONSTANT: constants, Space.ARENA: [device.allocate(plan.temp_bytes)]}
        self._blocks: dict[int, list[Segment | Step]] = {}
        self._graphs: dict[tuple[object, ...], Callable[[], None] | None] = {}
        self._addresses: tuple[int, ...] = ()
        self.staging: dict[tuple[Space, int], Memory] = {}
        """Device memory for arguments and results that live on the host."""
        self.marks: list[tuple[Run | Copy | HostCall, Any, Any]] | None = None
        """Set to a list to time each step, on one stream."""

    def run(self, arguments: Sequence[Memory], results: Sequence[Memory]) -> None:
        self._spaces |= {Space.ARGUMENT: arguments, Space.RESULT: results}
        self._addresses = tuple([memory.address for memory in (*arguments, *results)])
        try:
            self._block(self._plan.steps)
        finally:
            self._spaces |= {Space.ARGUMENT: [], Space.RESULT: []}

    def _memory(self, array: Stored) -> Memory:
        space, number, offset = array.place
        return self._spaces[space][number].part(offset, array.nbytes)

    def _block(self, steps: list[Step]) -> None:
        if id(steps) not in self._blocks:
            runs = itertools.groupby(steps, lambda step: _graph_size(step) is None)
            self._blocks[id(steps)] = [
                x for alone, run in runs for x in (run if alone else [Segment(list(run))])
            ]
        for part in self._blocks[id(steps)] if self.marks is None else steps:
            if isinstance(part, Segment):
                self._segment(part)
            elif isinstance(part, Loop):
                self._loop(part)
            elif isinstance(part, Branch):
                self._block(self._chosen(part))
            else:
                start = None if self.marks is None else self.queue.mark()
                self._step(0, part)
                if self.marks is not None:
                    self.marks.append((part, start, self.queue.mark()))

    def _loop(self, loop: Loop) -> None:
        for _ in itertools.count() if loop.trip_count is None else range(loop.trip_count):
            self._block(loop.condition)
            if loop.trip_count is None and not self._read(loop.goes_on):
                break
            self._block(loop.body)

    def _chosen(self, branch: Branch) -> list[Step]:
        value, last = self._read(branch.selector), len(branch.branches) - 1
        return branch.branches[int(not value) if branch.selector.nbytes == 1 else min(value, last)]

    def _read(self, scalar: Stored) -> int:
        value = np.zeros((), f"u{scalar.nbytes}")
        self.queue.download(value, self._memory(scalar))
        return int(value)

    def _segment(self, segment: Segment) -> None:
        """A graph freezes addresses, so one is made when the same ones come a second time.

        The plain first run also lets cuBLAS set itself up, which it cannot do during a capture.
        """
        key = (segment, *self._addresses)
        if not self._uses_graphs or segment.size < 2 or key not in self._graphs:
            self._issue(segment)
            if len(self._graphs) >= _MOST_GRAPHS + len(self._blocks):
                del self._graphs[next(iter(self._graphs))]
            self._graphs[key] = None
            return
        replay = self._graphs.pop(key) or self.queue.capture(
            functools.partial(self._issue, segment)
        )
        self._graphs[key] = replay
        replay()

    def _issue(self, segment: Segment) -> None:
        for part in segment.parts:
            if isinstance(part, Wait):
                self.queue.wait(*part)
            elif isinstance(part, Queued):
                self._step(*part)
            else:
                for _ in range(part[0]):
                    self._issue(part[1])

    def _step(self, stream: int, step: Step) -> None:
        if isinstance(step, Copy):
            self.queue.copy(stream, self._memory(step.target), self._memory(step.source))
        elif isinstance(step, HostCall):
            self._host_call(step)
        elif isinstance(step, Run) and isinstance(step.routine, Gemm):
            addresses = [self._memory(x).address for x in (*step.inputs, *step.outputs) if x]
            self.queue.gemm(stream, step.routine.arguments(*addresses))
        else:
            assert isinstance(step, Run) and isinstance(step.routine, Kernels)
            kernel, launches = step.routine.kernel, step.routine.launches
            pairs = zip(kernel.inputs + kernel.outputs, [*step.inputs, *step.outputs], strict=True)
            memory = {buffer: self._memory(array) for buffer, array in pairs if array}
            if step.scratch:
                memory |= {
                    b: self._memory(step.scratch).part(at, b.nbytes)
                    for b, at in launches.scratch.items()
                }
            for launch in (x for x in launches.all if x.blocks):
                self.queue.launch(
                    stream,
                    self._functions[launch.name],
                    launch,
                    [memory[b] for b in launch.buffers],
                )

    def _host_call(self, call: HostCall) -> None:
        if (
            isinstance(call.instruction.op, ops.Fft)
            and call.inputs[0].nbytes
            and call.outputs[0].nbytes
        ):
            self.queue.fft(
                call.instruction, self._memory(call.outputs[0]), self._memory(call.inputs[0])
            )
            return
        arrays = [np.zeros(shape.dims, shape.dtype.numpy) for shape in call.shapes]
        arguments, results = arrays[: len(call.inputs)], arrays[len(call.inputs) :]
        for array, source in zip(arguments, call.inputs, strict=True):
            self.queue.download(array, self._memory(source))
        self._host_functions[call](arguments, results)
        for array, target in zip(results, call.outputs, strict=True):
            self.queue.upload(self._memory(target), array)
