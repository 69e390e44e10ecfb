"""Fourier transforms, an axis at a time. A task copies a block of lines in, and the result out."""

from __future__ import annotations

import itertools
import math

from hlotext.backend.cpu.emit.nests import emit_nest
from hlotext.backend.cpu.emit.ranges import Grid, Ranges
from hlotext.backend.cpu.emit.workers import ALIGNMENT, KernelFunction, Worker
from hlotext.ir import ops
from hlotext.ir.attributes import Dims
from hlotext.ir.module import Instruction
from hlotext.kernel.expr import Load
from hlotext.kernel.fourier import (
    BlockTransform,
    radices_of,
    roots_of_unity,
    work_elements,
)
from hlotext.kernel.index import Axis, Index
from hlotext.kernel.lower import buffer_for
from hlotext.kernel.program import Buffer, Kernel, Nest, Role, Store
from hlotext.rounding import ceil_div
from hlotext.target import Target

_LONGEST = 1 << 16
"""The roots of unity are constants in the code, and a line should stay in the cache."""
_BLOCK_BYTES = 1 << 20


def is_generated_transform(instruction: Instruction) -> bool:
    op = instruction.op
    return (
        isinstance(op, ops.Fft)
        and instruction.array.size > 0
        and all(n <= _LONGEST and radices_of(n) is not None for n in op.fft_length)
    )


class Transform:
    def __init__(self, fft: Instruction, name: str, target: Target) -> None:
        assert isinstance(fft.op, ops.Fft)
        (x,), kind, lengths = fft.operands, fft.op.fft_type, fft.op.fft_length
        source = buffer_for("in0", x.array, Role.INPUT)
        result = buffer_for("out0", fft.array, Role.OUTPUT)
        # Only the last axis can be real. It comes first on the way there, and last on the way back.
        axes, dims = list(range(-len(lengths), 0)), x.dims if kind == "IRFFT" else fft.dims
        axes = axes if kind == "IRFFT" else axes[::-1]
        self._shared, between = list[Buffer](), result
        if kind == "IRFFT" and len(axes) > 1:  # A real result has no room for the spectrum.
            between = Buffer("spectrum", source.dtype, source.size, Role.LOCAL)
            self._shared.append(between)
        buffers = [source, *[between] * (len(axes) - 1), result]
        sign, is_real = 1 if kind.startswith("I") else -1, kind.endswith("RFFT")
        self._steps = [
            _OneAxis(dims, axis, lengths[axis], sign, is_real and axis == -1, pair, target)
            for axis, pair in zip(axes, itertools.pairwise(buffers), strict=True)
        ]
        self.kernel = Kernel(name, [source], [result], [n for x in self._steps for n in x.copies])

    def emit(self, function: KernelFunction) -> None:
        for buffer in self._shared:
            function.share(buffer)
        for step in self._steps:
            step.emit(function)


def _lines_per_block(lines: int, line_bytes: int, lanes: int) -> int:
    """A vector of them, unless half its lanes would be empty or the block would leave the cache."""
    count = lanes
    while count > 1 and (count >= 2 * lines or count * line_bytes > _BLOCK_BYTES):
        count //= 2
    return count


class _OneAxis:
    def __init__(
        self,
        dims: Dims,
        axis: int,
        length: int,
        sign: int,
        is_real: bool,
        buffers: tuple[Buffer, Buffer],
        target: Target,
    ) -> None:
        outer, self._inner = math.prod(dims[:axis]), math.prod(dims[axis:][1:])
        counts = (outer, self._inner) if self._inner > 1 else (1, outer)
        self._outer, self._line = Axis("outer", counts[0]), Axis("line", counts[1])
        dtype = buffers[0].dtype
        line_bytes = 2 * work_elements(length, is_real) * dtype.nbytes
        self._lines = _lines_per_block(self._line.extent, line_bytes, target.lanes(dtype))
        self._block = block = BlockTransform(length, sign, is_real, dtype, self._lines)
        self._ends = [Buffer(name, dtype, block.result.size, Role.LOCAL) for name in ("in", "out")]
        """The block's first and last buffer, indexed by a line's number in the whole array."""
        time = (length, 1) if is_real else (length, 2)
        spectrum = (length // 2 + 1 if is_real else length, 2)
        taken, given = (time, spectrum) if sign < 0 else (spectrum, time)
        self.copies = self._copy_in(buffers[0], *taken), self._copy_out(buffers[1], *given)

    def _places(self, count: int, parts: int) -> tuple[tuple[Axis, ...], list[tuple[Index, Index]]]:
        """Loops over lines of `count` elements, and pairs of places in the array and the block."""
        line, inner = self._line.index, self._inner
        if inner > 1:
            n = Axis("element", count)
            first = ((self._outer.index * count + n.index) * inner + line) * 2
            pairs = [(first + part, (n.index * 2 + part) * self._lines + line) for part in (0, 1)]
            return (self._outer, n, self._line), pairs
        n = Axis("number", count * parts)
        step = self._lines * (1 if parts == 2 or self._block.is_halved else 2)
        return (self._line, n), [(line * n.extent + n.index, n.index * step + line)]

    def _copy_in(self, source: Buffer, count: int, parts: int) -> Nest:
        axes, pairs = self._places(count, parts)
        stores = [Store(self._ends[0], inside, Load(source, outside)) for outside, inside in pairs]
        if parts == 1 and not self._block.is_halved:
            stores.append(Store(self._ends[0], pairs[0][1] + self._lines, stores[0].value.like(0)))
        return Nest(axes, tuple(stores))

    def _copy_out(self, result: Buffer, count: int, parts: int) -> Nest:
        (axes, pairs), scale = self._places(count, parts), self._block.scale
        loads = [(outside, Load(self._ends[1], inside)) for outside, inside in pairs]
        return Nest(
            axes, tuple(Store(result, at, x if scale == 1 else x * scale) for at, x in loads)
        )

    def emit(self, function: KernelFunction) -> None:
        grid, block = Grid({self._outer: 1, self._line: self._lines}), self._block
        vectors = ceil_div(block.result.size, function.target.lanes(block.result.dtype))
        cycles = 2 * grid.count * vectors * (len(block.nests) + 4)
        with function.worker(grid.count, cycles) as worker:
            self._place_buffers(worker)
            for task in worker.tasks():
                self._emit_block(worker, grid.cell(worker.f, task))

    def _place_buffers(self, worker: Worker) -> None:
        block, pointers = self._block, worker.e.pointers
        worker.private(ALIGNMENT)  # The transposer of a ragged block starts before its first line.
        pointers.update({buffer: worker.private(buffer.nbytes) for buffer in block.buffers})
        dtype = block.roots.dtype
        roots = roots_of_unity(block.length, block.sign).view(float).astype(dtype.numpy)
        name = f"roots.{dtype}.{block.length}{'.inverse' * (block.sign > 0)}"
        pointers[block.roots] = worker.e.unit.constant_bytes(
            name, roots.tobytes(), f"align {ALIGNMENT}"
        )

    def _emit_block(self, worker: Worker, ranges: Ranges) -> None:
        e, block = worker.e, self._block
        for end, buffer in zip(self._ends, (block.buffers[0], block.result), strict=True):
            worker.place(end, e.pointers[buffer], ranges[self._line].start)
        emit_nest(e, self.copies[0], ranges)
        for nest in block.nests:
            emit_nest(e, nest, {})
        emit_nest(e, self.copies[1], ranges)
