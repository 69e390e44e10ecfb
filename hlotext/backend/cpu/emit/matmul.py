"""The loops of a tiled product: packing, calls of the micro-kernel, and the epilogue."""

from __future__ import annotations

from collections.abc import Iterator

from hlotext.backend.cpu.emit import llvm
from hlotext.backend.cpu.emit.llvm import Int, Value, as_value, scalar_type
from hlotext.backend.cpu.emit.micro_kernel import micro_kernel
from hlotext.backend.cpu.emit.nests import emit_nest
from hlotext.backend.cpu.emit.ranges import Ranges, blocks, cell, origin, points
from hlotext.backend.cpu.emit.workers import Worker
from hlotext.backend.cpu.schedule.grid import Grid
from hlotext.backend.cpu.schedule.loops import LoopNest
from hlotext.backend.cpu.schedule.products import ProductTasks, TiledProduct
from hlotext.kernel.expr import Expr, Load
from hlotext.rounding import ceil_div


def emit_product(worker: Worker, phase: ProductTasks) -> None:
    """A task's number counts tiles, then panels, then matrices, then parts of the sum."""
    f, t, emitter = worker.f, phase.tiled.tiling, _ProductEmitter(worker, phase.tiled, 1)
    batches = Grid(dict.fromkeys(phase.tiled.product.batch, 1))
    per_part = ceil_div(t.depths.count, phase.part.extent)
    for task in worker.tasks():
        panel = f.divide(task, t.tiles.count)
        matrix = f.divide(panel, t.panels.count)
        part = f.divide(matrix, batches.count) if phase.partials else 0
        matrix = f.subtract(matrix, f.multiply(part, batches.count))
        worker.e.bind_axis(phase.part, part)
        ranges = cell(f, batches, matrix) | cell(f, t.panels, f.remainder(panel, t.panels.count))
        ranges |= cell(f, t.tiles, f.remainder(task, t.tiles.count))
        first = f.multiply(part, per_part)
        depths = first, f.least(f.subtract(t.depths.count, first), per_part)
        emitter.tile(ranges, depths, 0, emitter.needs_packing(panel))


class RowProduct:
    """A product as a stage of a row kernel. Its panels stay packed within one matrix."""

    def __init__(self, worker: Worker, tiled: TiledProduct) -> None:
        self._f, self._tiled = worker.f, tiled
        self._emitter = _ProductEmitter(worker, tiled, tiled.tiling.panels.count)

    def emit(self, ranges: Ranges) -> None:
        f, t, right = self._f, self._tiled.tiling, self._tiled.product.right
        batch = [ranges[axis].start for axis in t.strips.sizes if axis in right.depends]
        needs_packing = self._emitter.needs_packing(batch[0] if batch else 0)
        with f.loop(0, t.panels.count, hint="panel") as panel:
            self._emitter.tile(ranges | cell(f, t.panels, panel), (0, 1), panel, needs_packing)


class _ProductEmitter:
    def __init__(self, worker: Worker, tiled: TiledProduct, panels_held: int) -> None:
        self._worker, self._f, self._tiled, self._t = worker, worker.f, tiled, tiled.tiling
        self._element = scalar_type(tiled.sums.dtype)
        self._sums = worker.private(tiled.sums.nbytes)
        self._panels = worker.private(tiled.panel.nbytes * panels_held)
        self._patch = worker.private(tiled.patch.nbytes)
        self._packed = self._f.variable(-1, "packed")

    def needs_packing(self, key: Int) -> Value | None:
        """Whether this thread's panels are not yet those of this key. None for always."""
        if self._t.depths.count > 1 or self._tiled.repacks:
            return None
        is_new = self._f.compare("ne", self._packed.get(), key)
        self._packed.set(key)
        return is_new

    def tile(
        self,
        ranges: Ranges,
        depths: tuple[Int, Int],
        panel_number: Int,
        needs_packing: Value | None,
    ) -> None:
        """`depths` are the first and their count."""
        f, t, pointers = self._f, self._t, self._worker.e.pointers
        panel = f.offset(self._panels, f.multiply(panel_number, self._tiled.panel.nbytes))
        pointers.update({view: pointers[source] for view, source in self._tiled.views.items()})
        with f.loop(*depths, hint="depth") as depth:
            deep = ranges | cell(f, t.depths, depth)
            right = self._right(deep, panel, needs_packing)
            is_single = t.depths.count == 1
            adds = llvm.constant(False, "i1") if is_single else f.compare("ne", depth, depths[0])
            for strip, sums in self._strips(deep):
                self._multiply(strip, self._left(strip), right, sums, adds)
        first = f.add(
            origin(f, t.tiles, ranges, t.width), origin(f, t.panels, self._computed(ranges))
        )
        self._worker.place(self._tiled.sums, self._sums, first)
        emit_nest(self._worker.e, self._tiled.epilogue, ranges)

    def _strips(self, tile: Ranges) -> Iterator[tuple[Ranges, Value]]:
        """Emits a loop over a tile's strips, each with the place of its sums."""
        f, t, axis = self._f, self._t, self._t.cut_axis
        if t.tiles is t.strips:
            yield tile, self._sums
            return
        top = origin(f, t.tiles, tile, t.width)
        for rows in blocks(f, tile[axis], t.strips.sizes[axis], "strip"):
            strip = tile | {axis: rows}
            below = f.subtract(origin(f, t.tiles, strip, t.width), top)
            yield strip, f.offset(self._sums, below, self._element)

    def _first(self, load: Expr, ranges: Ranges) -> Value:
        assert isinstance(load, Load)
        e = self._worker.e
        with e.scope():
            for axis, part in ranges.items():
                e.bind_axis(axis, part.start)
            return e.address(load.buffer, load.index)

    def _pack(
        self, loops: LoopNest, memory: Value, layout: tuple[Grid, int, Grid], ranges: Ranges
    ) -> None:
        f, (lines, stride, line) = self._f, layout
        first = f.add(origin(f, lines, ranges, stride), origin(f, line, ranges))
        self._worker.place(loops.nest.stores[0].buffer, memory, first)
        emit_nest(self._worker.e, loops, ranges)

    def _computed(self, ranges: Ranges) -> Ranges:
        """A short last panel that is read in place starts earlier, to stay inside its array."""
        t, last = self._t, self._tiled.product.columns[-1]
        if t.packs_right or last.extent % t.width == 0:
            return ranges
        start = self._f.least(ranges[last].start, last.extent - t.width)
        return ranges | {last: ranges[last]._replace(start=start)}

    def _right(self, ranges: Ranges, panel: Value, needs_packing: Value | None) -> tuple[Int, ...]:
        """The panel with its step, and the source of the next panel with its step."""
        t, ahead = self._t, (panel, 0)
        if t.right_step:
            first = self._first(self._tiled.product.right, self._computed(ranges))
            is_below = t.depths.count > 1 or t.right_step == t.width
            distance = t.depths.volume * t.right_step if is_below else t.width
            ahead = self._f.offset(first, distance, self._element), t.right_step
            if not t.packs_right:
                return first, t.right_step, *ahead
        assert self._tiled.pack_right
        with self._f.when(needs_packing):
            self._pack(self._tiled.pack_right, panel, (t.depths, t.width, t.panels), ranges)
        return panel, t.width, *ahead

    def _left(self, ranges: Ranges) -> Value:
        if not self._tiled.pack_left or not self._t.patch:
            return self._first(self._tiled.product.left, ranges)
        self._pack(self._tiled.pack_left, self._patch, self._t.patch, ranges)
        return self._patch

    def _multiply(
        self, ranges: Ranges, left: Value, right: tuple[Int, ...], sums: Value, adds: Value
    ) -> None:
        f, t, e = self._f, self._t, self._worker.e
        depth = points(f, t.depths, ranges)
        for rows in self._row_counts(points(f, t.strips, ranges)):
            done = 0
            for height, count in _heights(rows, t.micro.height):
                name = micro_kernel(e.unit, t.micro._replace(height=height), e.target)
                start = f.offset(left, done * t.left_steps[0], self._element)
                target = f.offset(sums, done * t.width, self._element)
                f.call(
                    "void", name, target, adds, start, *t.left_steps, *right, as_value(count), depth
                )
                done += count if isinstance(count, int) else 0

    def _row_counts(self, rows: Int) -> Iterator[Int]:
        """A count that is not known may be rounded up, which would spoil the next strip's sums.
        Only a tile's last strip is short, so the others get a branch with their exact count."""
        f, t = self._f, self._t
        if isinstance(rows, int) or t.tiles is t.strips or t.strips.volume % t.micro.height == 0:
            yield rows
            return
        for test, count in (("eq", t.strips.volume), ("ne", rows)):
            with f.when(f.compare(test, rows, t.strips.volume)):
                yield count


def _heights(rows: Int, most: int) -> list[tuple[int, Int]]:
    """Micro-kernels, each with its rows. Two neighbouring heights cover any count without waste."""
    if not isinstance(rows, int):
        return [(most, rows)]
    calls = ceil_div(rows, most)
    height, taller = divmod(rows, calls)
    parts = [(height + 1, taller * (height + 1)), (height, (calls - taller) * height)]
    return [part for part in parts if part[1]]
