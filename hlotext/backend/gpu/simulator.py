"""gpu-sim: the GPU's source and launch plan, run on the host for testing."""

from __future__ import annotations

import collections
import contextlib
import ctypes
import functools
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hlotext.backend.gpu import simulator_build
from hlotext.backend.gpu.device import Memory
from hlotext.backend.gpu.fft import transform
from hlotext.backend.gpu.launches import ALIGNMENT, Launch
from hlotext.backend.gpu.routines import DATA_TYPES
from hlotext.backend.gpu.streams import STREAMS
from hlotext.ir import ops
from hlotext.ir.attributes import Array
from hlotext.ir.errors import HloError
from hlotext.ir.module import Instruction
from hlotext.ir.shapes import Shape
from hlotext.runtime.memory import require_memory
from hlotext.target import gpu_target

_ONE_LAUNCH_AT_A_TIME = threading.Lock()
_TYPES = {code: dtype for dtype, code in DATA_TYPES.items()}
_Work = Callable[[], object] | tuple[int, int]
"""Something to do, or a stream and how much of its work must be over first."""


class SimulatedDevice:
    target = gpu_target()

    def __init__(self, is_checked: bool = False) -> None:
        self.is_checked = is_checked

    def load(self, source: str, functions: Sequence[Launch]) -> dict[str, Any]:
        library = simulator_build.build_kernels(source, functions, self.is_checked)
        return {
            x.name: (library[f"call_{x.name}"], library.simulator_shared_edge) for x in functions
        }

    def allocate(self, nbytes: int) -> Memory:
        require_memory(nbytes)
        # A GPU's memory is not clean either.
        block = np.full(nbytes + 2 * ALIGNMENT, 0xFF, np.uint8)
        return Memory(block.ctypes.data + -block.ctypes.data % ALIGNMENT, nbytes, block)

    def new_queue(self) -> SimulatedQueue:
        return SimulatedQueue(self.is_checked)

    def resident(self, value: Any, what: str, shape: Shape) -> Memory | None:
        return None

    def as_array(self, memory: Memory, shape: Shape) -> Array:
        start = memory.address - memory.owner.ctypes.data
        return np.ndarray(shape.dims, shape.dtype.numpy, memory.owner, start)

    def current(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def synchronise(self) -> None:
        """A queue has run all its work by the time its call ends."""


class SimulatedQueue:
    """Streams run late and in the least expected order, so that a missing wait shows."""

    def __init__(self, is_checked: bool) -> None:
        self._is_checked = is_checked
        self._waiting = [collections.deque[_Work]() for _ in range(STREAMS)]
        self._done = [0] * STREAMS
        self._recording: list[Callable[[], None]] | None = None

    def _enqueue(self, stream: int, work: _Work) -> None:
        if self._recording is None:
            self._waiting[stream].append(work)
        else:
            self._recording.append(functools.partial(self._enqueue, stream, work))

    def wait(self, waiter: int, other: int) -> None:
        if self._recording is None:
            self._enqueue(waiter, (other, self._done[other] + len(self._waiting[other])))
        else:
            self._recording.append(functools.partial(self.wait, waiter, other))

    def end(self) -> None:
        assert self._recording is None, "a capture may not wait for the host"
        while ready := [
            s for s, queue in enumerate(self._waiting) if queue and self._may_start(queue[0])
        ]:
            work = self._waiting[ready[-1]].popleft()
            self._done[ready[-1]] += 1
            if callable(work):
                work()

    begin = end

    def _may_start(self, work: _Work) -> bool:
        return callable(work) or self._done[work[0]] >= work[1]

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        recorded: list[Callable[[], None]] = []
        self._recording = recorded
        work()
        self._recording = None

        def replay() -> None:
            for step in recorded:
                step()
            self.end()

        return replay

    def upload(self, target: Memory, array: Array) -> None:
        self.end()
        ctypes.memmove(target.address, array.ctypes.data, array.nbytes)

    def download(self, array: Array, source: Memory) -> None:
        self.end()
        ctypes.memmove(array.ctypes.data, source.address, array.nbytes)

    def copy(self, stream: int, target: Memory, source: Memory) -> None:
        self._enqueue(stream, lambda: ctypes.memmove(target.address, source.address, source.nbytes))

    def launch(self, stream: int, function: Any, launch: Launch, buffers: Sequence[Memory]) -> None:
        self._enqueue(stream, functools.partial(self._launch, function, launch, buffers))

    def _launch(self, function: Any, launch: Launch, buffers: Sequence[Memory]) -> None:
        values = np.array([*(x.address for x in buffers), *launch.numbers], np.int64)
        spans = np.array([x[:2] for x in buffers], np.int64)
        tables = (
            values.ctypes.data_as(ctypes.c_void_p),
            spans.ctypes.data_as(ctypes.c_void_p),
            len(buffers),
        )
        needs_fibers = launch.synchronises or self._is_checked
        with _ONE_LAUNCH_AT_A_TIME:
            run = simulator_build.scheduler().simulator_launch
            problem = run(
                function[0], *tables, launch.blocks, launch.threads, function[1], needs_fibers
            )
        if problem:
            raise HloError(f"gpu-sim found a fault in {launch.name}: {problem.decode()}")

    def gemm(self, stream: int, arguments: Sequence[Any]) -> None:
        self._enqueue(stream, lambda: _gemm(*arguments))

    def fft(self, instruction: Instruction, target: Memory, source: Memory) -> None:
        assert isinstance(instruction.op, ops.Fft)
        x = np.empty(instruction.operands[0].dims, instruction.operands[0].dtype.numpy)
        self.download(x, source)
        with np.errstate(all="ignore"):
            result = transform(np.fft, instruction.op, x)
        self.upload(target, np.ascontiguousarray(result, instruction.dtype.numpy))

    def mark(self) -> float:
        self.end()
        return time.perf_counter()

    def seconds_between(self, first: float, second: float) -> float:
        return second - first


def _gemm(flip_a: int, flip_b: int, m: int, n: int, k: int, alpha: Any, *rest: Any) -> None:
    """A model of cublasGemmStridedBatchedEx, on its raw arguments."""
    (*a,), (*b,), beta, (*c,), batch = rest[:4], rest[4:8], rest[8], rest[9:13], rest[13]

    def matrices(
        rows: int, columns: int, address: int, code: int, leading: int, stride: int
    ) -> Array:
        if leading < rows:
            raise HloError("cuBLAS would refuse this product: a leading dimension is too small")
        dtype, count = _TYPES[code], (batch - 1) * stride + (columns - 1) * leading + rows
        memory = (ctypes.c_char * (count * dtype.nbytes)).from_address(address)
        steps = [step * dtype.nbytes for step in (stride, 1, leading)]
        return np.ndarray((batch, rows, columns), dtype.numpy, memory, 0, steps)

    left = matrices(k, m, *a).mT if flip_a else matrices(m, k, *a)
    right = matrices(n, k, *b).mT if flip_b else matrices(k, n, *b)
    assert (alpha[0], beta[0]) == (1, 0)
    wide = np.float32 if left.itemsize == 2 else left.dtype
    with np.errstate(all="ignore"):
        matrices(m, n, *c)[...] = left.astype(wide) @ right.astype(wide)
