"""Emits a nest's loops over given ranges of its axes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from hlotext.backend.cpu.emit import llvm
from hlotext.backend.cpu.emit.evaluator import Evaluator, Lanes
from hlotext.backend.cpu.emit.llvm import Int, Value, scalar_type
from hlotext.backend.cpu.emit.ranges import Range, Ranges, blocks, whole
from hlotext.backend.cpu.emit.transposes import TILE, block_size, transposer
from hlotext.backend.cpu.schedule.loops import Schedule, choose_schedule, is_transposable
from hlotext.ir.dtypes import DType
from hlotext.kernel.expr import Expr, Load, Substitution, is_op
from hlotext.kernel.index import Axis
from hlotext.kernel.program import Buffer, Nest, Reduction, Role


def emit_nest(e: Evaluator, nest: Nest, ranges: Ranges, schedule: Schedule | None = None) -> None:
    counts = {axis: max(part.sizes) for axis, part in ranges.items()}
    schedule = schedule or choose_schedule(nest, counts, e.target)
    with e.scope():
        if schedule.transposed:
            _emit_in_tiles(e, nest, ranges, schedule)
        else:
            _NestEmitter(e, nest, ranges, schedule).emit()


def loops(
    e: Evaluator,
    axes: Sequence[Axis],
    ranges: Ranges,
    hoisted: Sequence[Expr] = (),
    schedule: Schedule | None = None,
) -> Iterator[None]:
    """Emits loops around the caller's loop body, which it runs again for each vector tail."""
    if not axes:
        yield
        return
    e.hoist(hoisted)
    axis = axes[0]
    part = ranges.get(axis) or whole(axis)
    width = schedule.width if schedule and axis is schedule.vector else 1
    for counter, live in _steps(e.f, part, width, axis.name):
        with e.scope():
            e.bind_axis(axis, counter)
            if schedule and width > 1:
                count = max(2, 1 << (live - 1).bit_length())
                e.lanes = Lanes(axis, count, live, schedule.prefetches)
            yield from loops(e, axes[1:], ranges, hoisted, schedule)


def _steps(f: llvm.Function, part: Range, width: int, hint: str) -> Iterator[tuple[Int, int]]:
    tails = sorted({size % width for size in part.sizes} - {0})
    rest = f.remainder(part.length, width) if tails else 0
    full = f.subtract(part.length, rest)
    if max(part.sizes) >= width:
        with f.loop(part.start, full, width, hint, may_be_empty=min(part.sizes) < width) as counter:
            yield counter, width
    for tail in tails:
        with f.when(None if isinstance(rest, int) else f.compare("eq", rest, tail)):
            yield f.add(part.start, full), tail


class _NestEmitter:
    def __init__(self, e: Evaluator, nest: Nest, ranges: Ranges, schedule: Schedule) -> None:
        self.e, self.nest, self.ranges, self.schedule = e, nest, ranges, schedule
        self.reduces_lanes = schedule.vector in schedule.reduced

    def emit(self) -> None:
        e, nest = self.e, self.nest
        # A product that only feeds a sum is left to the fma.
        fused = {r.inputs[0] for r in nest.reductions if _is_sum_of_products(r)}
        read = {arg for node in nest.point_nodes for arg in node.args}
        hoisted = [n for n in nest.point_nodes if n not in fused or n in read]
        for _ in loops(
            e, self.schedule.kept, self.ranges, hoisted + nest.result_nodes, self.schedule
        ):
            totals = [[self._start(x) for x in r.init] for r in nest.reductions]
            for _ in loops(e, self.schedule.reduced, self.ranges, hoisted, self.schedule):
                for reduction, variables in zip(nest.reductions, totals, strict=True):
                    self._accumulate(reduction, variables)
                e.store_all(nest.stores)
            for reduction, variables in zip(nest.reductions, totals, strict=True):
                for accumulator, variable in zip(reduction.accumulators, variables, strict=True):
                    e.bind(accumulator, self._finish(reduction, variable.get()))
            e.store_all(nest.results)

    def _start(self, init: Expr) -> llvm.Variable:
        value = self.e.in_lanes(init)
        if self.reduces_lanes:
            value = self.e.operations.widened(value, self.schedule.width)
        return self.e.f.variable(value, "total")

    def _accumulate(self, reduction: Reduction, totals: list[llvm.Variable]) -> None:
        e, first = self.e, reduction.inputs[0]
        if reduction.kind is None:
            elements = [e.in_lanes(value) for value in reduction.inputs]
            with e.scope():
                old = [total.get() for total in totals]
                variables = (*reduction.accumulators, *reduction.elements)
                for variable, value in zip(variables, old + elements, strict=True):
                    e.bind(variable, value)
                for total, combined in zip(totals, reduction.combined, strict=True):
                    total.set(e.in_lanes(combined))
            return
        is_tail = self.reduces_lanes and e.lanes and e.lanes.live < self.schedule.width
        if _is_sum_of_products(reduction) and not is_tail:
            op, args = "fma", [e.in_lanes(factor) for factor in first.args]
        else:
            op, args = reduction.kind, [e.in_lanes(first)]
        if is_tail and e.lanes:
            lanes = [n if n < e.lanes.live else e.lanes.width for n in range(self.schedule.width)]
            args = [e.f.shuffle(args[0], e.in_lanes(reduction.init[0]), lanes)]
        totals[0].set(e.operations.plain(op, first.dtype, [*args, totals[0].get()]))

    def _finish(self, reduction: Reduction, total: Value) -> Value:
        if not self.reduces_lanes:
            return total
        assert reduction.kind
        name = _across_lanes(reduction.kind, reduction.init[0].dtype)
        start = [self.e.value(reduction.init[0])] if name in ("fadd", "fmul") else []
        return self.e.operations.across_lanes(name, total, *start)


def _is_sum_of_products(reduction: Reduction) -> bool:
    value = reduction.inputs[0]
    return reduction.kind == "add" and value.dtype.is_float and is_op(value, "mul")


def _across_lanes(kind: str, dtype: DType) -> str:
    if dtype.is_float:
        return {"max": "fmaximum", "min": "fminimum"}.get(kind, "f" + kind)
    return ("s" if dtype.is_signed else "u") + kind if kind in ("min", "max") else kind


def _emit_in_tiles(e: Evaluator, nest: Nest, ranges: Ranges, schedule: Schedule) -> None:
    f, along, vector = e.f, schedule.transposed, schedule.vector
    assert along and vector
    tiles = {
        load: Buffer("tile", load.dtype, TILE * TILE, Role.LOCAL)
        for load in nest.loads()
        if is_transposable(load, along, vector)
        if min(along.extent, vector.extent) >= block_size(load.dtype, e.target)
    }
    tiles = dict(list(tiles.items())[:4])  # They live on the stack.
    place = along.index * TILE + vector.index
    change = Substitution({}, {load: Load(tile, place) for load, tile in tiles.items()})
    tiled = nest.substitute(change, (along, vector), ())
    inner = schedule._replace(kept=[along, vector], transposed=None)
    memory = {tile: f.stack(f"[{tile.nbytes} x i8]", "tile") for tile in tiles.values()}
    for _ in loops(e, [axis for axis in schedule.kept if axis not in (along, vector)], ranges):
        for columns in blocks(f, ranges.get(along) or whole(along), TILE, along.name):
            for rows in blocks(f, ranges.get(vector) or whole(vector), TILE, vector.name):
                parts = {vector: rows, along: columns}
                for load, tile in tiles.items():
                    e.pointers[tile] = _fill_tile(e, load, memory[tile], parts)
                with e.scope():
                    _NestEmitter(e, tiled, parts, inner).emit()


def _fill_tile(e: Evaluator, load: Load, memory: Value, parts: Ranges) -> Value:
    """Gives the tile's address, moved so that the axes' own counters index it."""
    f, least = e.f, block_size(load.dtype, e.target)
    (vector, _), (along, _) = parts.items()
    with e.scope():
        counts = []
        for axis, part in parts.items():
            is_short = min(part.sizes) < least
            start = f.least(part.start, axis.extent - least) if is_short else part.start
            e.bind_axis(axis, start)
            counts.append(f.greatest(part.length, least) if is_short else part.length)
        source, stride = e.address(load.buffer, load.index), load.index.terms[vector]
        f.call("void", transposer(e.unit, load.dtype, e.target), memory, source, stride, *counts)
        return f.offset(
            memory, e.offset(along.index * -TILE - vector.index), scalar_type(load.dtype)
        )
