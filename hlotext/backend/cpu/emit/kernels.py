"""Chooses how a kernel's stages are cut into tasks and blocks, and emits them."""

from __future__ import annotations

import math
from collections.abc import Sequence

from hlotext.backend.cpu.emit.matmul import RowProduct, emit_product, product_cycles, tiled_product
from hlotext.backend.cpu.emit.nests import emit_nest
from hlotext.backend.cpu.emit.ranges import Grid, Ranges, balanced, blocks
from hlotext.backend.cpu.emit.scatter import emit_scatter
from hlotext.backend.cpu.emit.sorts import emit_sort
from hlotext.backend.cpu.emit.transposes import TILE
from hlotext.backend.cpu.emit.workers import KernelFunction, Worker
from hlotext.backend.cpu.schedule.loops import Schedule, choose_schedule
from hlotext.kernel.index import Axis
from hlotext.kernel.partials import Partials
from hlotext.kernel.products import Product
from hlotext.kernel.program import Buffer, Kernel, Nest, Role, Scatter, Sort, volume
from hlotext.rounding import ceil_div
from hlotext.target import Target

_BYTES_PER_CYCLE = 12
_BLOCK_BYTES = 24 << 10
"""A row kernel's block, which should stay in the first-level cache from stage to stage."""
_PRODUCT_BLOCK_BYTES = 256 << 10
_STREAMED_ROWS = 8
_MAX_STREAMED_BYTES = 256 << 10


def emit_kernel(function: KernelFunction, kernel: Kernel) -> None:
    nests = [stage for stage in kernel.stages if isinstance(stage, Nest)]
    if kernel.rows:
        block = _rows_per_block(nests, kernel)
        _emit_rows(function, nests, kernel.rows, block, kernel.locals)
        return
    for buffer in kernel.locals:
        function.share(buffer)
    for stage in kernel.stages:
        if isinstance(stage, Scatter):
            emit_scatter(function, stage)
        elif isinstance(stage, Sort):
            emit_sort(function, stage)
        elif product := tiled_product(stage):
            emit_product(function, product)
        else:
            _emit_alone(function, stage)


def _memory_cycles(nest: Nest) -> float:
    buffers = {x.buffer for x in nest.loads()} | {x.buffer for x in nest.stores + nest.results}
    sizes = [
        min(b.size, 2 * nest.points) * b.dtype.nbytes for b in buffers if b.role is not Role.LOCAL
    ]
    return sum(sizes) / _BYTES_PER_CYCLE


def _emit_alone(function: KernelFunction, nest: Nest) -> None:
    schedule = choose_schedule(nest, {}, function.target)
    cycles = max(schedule.cycles, _memory_cycles(nest))
    tasks = function.task_count(cycles)
    if block := _streamed_block(nest, schedule, tasks):
        longest = max(nest.reduced, key=lambda axis: axis.extent)
        _emit_rows(function, [nest], (longest,), block, [])
        return
    _emit_tasks(function, nest, schedule, cycles)


def _task_grid(schedule: Schedule, tasks: int) -> Grid:
    axes = schedule.kept
    if tasks == 1:
        return Grid({})
    multiple = max(schedule.width, 16) if schedule.vector in axes else 1
    grid = Grid.of_volume(
        axes, ceil_div(volume(axes), tasks), TILE if schedule.transposed else multiple
    )
    if (along := schedule.transposed) is None:
        return grid
    return Grid(grid.sizes | {along: balanced(along.extent, max(grid.sizes[along], TILE), TILE)})


def _streamed_block(nest: Nest, schedule: Schedule, tasks: int) -> int | None:
    """The rows to take at a time, if the reduced axis is better as the outermost loop.

    That reads a wide matrix in the order that it lies in memory, and lets threads share a sum.
    """
    if not nest.reduced or not all(reduction.kind for reduction in nest.reductions):
        return None
    longest, vector = max(axis.extent for axis in nest.reduced), schedule.vector
    results, nbytes = volume(nest.axes), nest.reductions[0].init[0].dtype.nbytes
    if vector is None or vector not in nest.axes:
        return longest if results < min(tasks, 8) and longest >= 64 else None
    is_wide = vector.extent > 2 * schedule.width and nest.points * nbytes > 64 << 10
    if longest < 32 or results * nbytes > _MAX_STREAMED_BYTES:
        return None
    is_gathered = any(
        load.index.data()
        for load in nest.loads()
        if set(nest.reduced) & {a for x in load.index.data() for a in x.depends}
    )
    if is_wide and not is_gathered and results < 8 * vector.extent:
        return _STREAMED_ROWS
    return longest if ceil_div(results, schedule.width) < min(tasks, 8) else None


def _rows_per_block(nests: Sequence[Nest], kernel: Kernel) -> int:
    count, row = volume(kernel.rows), kernel.rows[-1]
    arrays = [b for b in (*kernel.read, *kernel.outputs) if b.size % count == 0]
    if any(tiled_product(nest, row) for nest in nests):
        fitting = _PRODUCT_BLOCK_BYTES * count // max(1, sum(b.nbytes for b in kernel.locals))
        return balanced(row.extent, min(max(fitting, 12), 48), 6)
    fitting = _BLOCK_BYTES * count // max(1, sum(b.nbytes for b in set(arrays)))
    is_summed = any(row in nest.reduced for nest in nests)
    return min(row.extent, 1 << max(fitting, 4 if is_summed else 1).bit_length() - 1)


def _emit_rows(
    function: KernelFunction,
    nests: Sequence[Nest],
    rows: tuple[Axis, ...],
    block: int,
    locals_: Sequence[Buffer],
) -> None:
    *outer, row = rows
    products = {nest: product for nest in nests if (product := _row_product(nest, rows))}
    cycles = sum(_stage_cycles(nest, products.get(nest), function.target) for nest in nests)
    is_summed = any(row in nest.reduced for nest in nests)
    tasks = function.task_count(cycles, 2) if is_summed else function.task_count(cycles)
    multiple = block if products else math.gcd(block, 64) if block < row.extent else 64
    span = balanced(row.extent, ceil_div(volume(rows), tasks), multiple)
    grid = Grid(dict.fromkeys(outer, 1) | {row: span})
    part = Axis("part", grid.count)
    partials = {
        n: Partials(n, part, f"partial{k}") for k, n in enumerate(nests) if row in n.reduced
    }
    for buffer in (buffer for found in partials.values() for buffer in found.buffers):
        function.share(buffer)
    with function.worker(grid.count, cycles) as worker:
        stages = [products.get(n) or (partials[n].add if n in partials else n) for n in nests]
        emitter = _BlockEmitter(worker, stages, rows, min(block, span), locals_)
        for task in worker.tasks():
            worker.e.bind_axis(part, task)
            for found in partials.values():
                emit_nest(worker.e, found.clear, {})
            emitter.emit(grid.cell(worker.f, task))
    for found in partials.values():
        schedule = choose_schedule(found.finish, {}, function.target)
        _emit_tasks(function, found.finish, schedule, schedule.cycles)


class _BlockEmitter:
    """Takes a task's rows through all the stages, a block of them at a time."""

    def __init__(
        self,
        worker: Worker,
        stages: Sequence[Nest | Product],
        rows: tuple[Axis, ...],
        block: int,
        locals_: Sequence[Buffer],
    ) -> None:
        self._worker, self._rows, self._block = worker, rows, block
        self._memory = {b: worker.private(b.nbytes // volume(rows) * block) for b in locals_}
        count, arrays = volume(rows), worker.e.pointers
        worker.e.block_bytes = {b: b.nbytes // count * block for b in arrays if b.size % count == 0}
        cell = Grid(dict.fromkeys(rows[:-1], 1) | {rows[-1]: block})
        self._stages = [x if isinstance(x, Nest) else RowProduct(worker, x, cell) for x in stages]

    def emit(self, task: Ranges) -> None:
        worker, f, rows = self._worker, self._worker.f, self._rows
        for block in blocks(f, task[rows[-1]], self._block, "block"):
            ranges = task | {rows[-1]: block}
            first = Grid({axis: axis.extent for axis in rows}).origin(f, ranges)
            for buffer, memory in self._memory.items():
                worker.place(buffer, memory, f.multiply(first, buffer.size // volume(rows)))
            for stage in self._stages:
                if isinstance(stage, Nest):
                    emit_nest(worker.e, stage, ranges)
                else:
                    stage.emit(ranges)


def _row_product(nest: Nest, rows: tuple[Axis, ...]) -> Product | None:
    """The nest as a product whose rows are the kernel's."""
    product = tiled_product(nest, rows[-1]) if rows[-1] in nest.axes else None
    if product and {*product.batch, *product.rows} == set(rows) and rows[-1] in product.rows:
        return product
    return None


def _stage_cycles(nest: Nest, product: Product | None, target: Target) -> float:
    if product:
        return product_cycles(product, target)
    return max(choose_schedule(nest, {}, target).cycles, _memory_cycles(nest))


def _emit_tasks(function: KernelFunction, nest: Nest, schedule: Schedule, cycles: float) -> None:
    grid = _task_grid(schedule, function.task_count(cycles))
    with function.worker(grid.count, cycles) as worker:
        for task in worker.tasks():
            emit_nest(worker.e, nest, grid.cell(worker.f, task), schedule)
