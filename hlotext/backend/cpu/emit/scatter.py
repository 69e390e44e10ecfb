"""Scatter. Threads share it by destination, so updates of one element keep their order."""

from __future__ import annotations

from hlotext.backend.cpu.emit.nests import emit_nest, loops
from hlotext.backend.cpu.emit.ranges import Grid
from hlotext.backend.cpu.emit.workers import KernelFunction
from hlotext.kernel.axes import simplify_axes
from hlotext.kernel.expr import Expr, Load, Substitution
from hlotext.kernel.program import Nest, Scatter, volume
from hlotext.rounding import ceil_div

_WINDOW_CYCLES = 10
_LEAST_SHARED_WINDOW = 16
"""Every thread reads all the indices, which pays only if a window is more work than that."""


def emit_scatter(function: KernelFunction, scatter: Scatter) -> None:
    pairs = zip(scatter.current, scatter.targets, strict=True)
    old: dict[Expr, Expr] = {x: Load(store.buffer, store.index) for x, store in pairs}
    change = Substitution({}, old)
    nest = simplify_axes(Nest(scatter.window, tuple(s.substitute(change) for s in scatter.targets)))
    cycles = volume(scatter.axes) * (_WINDOW_CYCLES + volume(scatter.window) / 2)
    grid, owners, corner = Grid({}), 1, scatter.corner
    if scatter.unique:
        grid = Grid.of_volume(
            scatter.axes, ceil_div(volume(scatter.axes), function.task_count(cycles))
        )
    elif corner is not None and volume(scatter.window) >= _LEAST_SHARED_WINDOW:
        owners = min(function.task_count(cycles, 1), volume(scatter.window) // 8)
    with function.worker(grid.count * owners, cycles) as worker:
        e, f = worker.e, worker.f
        for task in worker.tasks():
            for _ in loops(e, scatter.axes, grid.cell(f, task)):
                applies = e.value(scatter.guard)
                if corner is not None and owners > 1:
                    owner = f.divide(e.offset(corner), corner.high // owners + 1)
                    applies = f.binary("and", applies, f.compare("eq", owner, task))
                with f.when(applies):
                    emit_nest(e, nest, {})
