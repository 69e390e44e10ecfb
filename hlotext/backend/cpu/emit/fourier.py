"""A Fourier transform along one axis. A task copies a block of lines in, and the result out."""

from __future__ import annotations

from hlotext.backend.cpu.emit.nests import emit_nest
from hlotext.backend.cpu.emit.ranges import cell
from hlotext.backend.cpu.emit.workers import ALIGNMENT, Worker
from hlotext.backend.cpu.schedule.fourier import LineBlocks
from hlotext.kernel.fourier import BlockTransform


def emit_fourier(worker: Worker, phase: LineBlocks) -> None:
    e, block, copies = worker.e, phase.block, phase.copies
    _place_buffers(worker, block)
    for task in worker.tasks():
        ranges = cell(worker.f, phase.grid, task)
        for end, buffer in zip(copies.ends, (block.buffers[0], block.result), strict=True):
            worker.place(end, e.pointers[buffer], ranges[copies.line].start)
        for loops in phase.stages:
            emit_nest(e, loops, ranges)


def _place_buffers(worker: Worker, block: BlockTransform) -> None:
    pointers, unit = worker.e.pointers, worker.e.unit
    worker.private(ALIGNMENT)  # The transposer of a ragged block starts before its first line.
    pointers.update({buffer: worker.private(buffer.nbytes) for buffer in block.buffers})
    for table, values in block.tables.items():
        data = values.view(float).astype(table.dtype.numpy).tobytes()
        pointers[table] = unit.constant_bytes(table.name, data, f"align {ALIGNMENT}")
