"""Sums of products as tiled matrix multiplication: dots, and convolutions as implicit GEMM.

The right factor is packed into panels a few vectors wide. The left one is read in place if it is a
plain matrix, and otherwise gathered a tile at a time, so a convolution's patches never exist whole.
The rest of the nest runs on each finished tile while that is in cache.
"""

from __future__ import annotations

from collections.abc import Iterator

from hlotext.backend.cpu.emit import llvm
from hlotext.backend.cpu.emit.llvm import Int, Value, as_value, scalar_type
from hlotext.backend.cpu.emit.micro_kernel import micro_kernel
from hlotext.backend.cpu.emit.nests import emit_nest
from hlotext.backend.cpu.emit.ranges import Grid, Ranges, blocks
from hlotext.backend.cpu.emit.workers import KernelFunction, Worker
from hlotext.backend.cpu.schedule.tiling import Tiling
from hlotext.ir.dtypes import F32, F64, S32
from hlotext.kernel.expr import Expr, Load, Substitution
from hlotext.kernel.index import Axis
from hlotext.kernel.products import Product, as_product
from hlotext.kernel.program import Buffer, Nest, Role, Store, volume
from hlotext.rounding import ceil_div
from hlotext.target import Target

_SHORTEST_SIDE = 4
_SHORT_SUM = 64
_LEAST_PRODUCTS = 4096


def tiled_product(nest: Nest, row_axis: Axis | None = None) -> Product | None:
    """The nest as a product, if that is large enough for tiles and has a type for them."""
    # A short sum fills no vector either, so then even two columns are better off in tiles.
    is_short = bool(nest.reduced) and _SHORTEST_SIDE <= nest.reduced[-1].extent <= _SHORT_SUM
    side = 2 if is_short else _SHORTEST_SIDE
    product = as_product(nest, side, row_axis) if nest.points >= _LEAST_PRODUCTS else None
    return product if product and product.left.dtype in (F32, F64, S32) else None


def product_cycles(product: Product, target: Target) -> float:
    vectors = ceil_div(volume(product.columns), target.lanes(product.left.dtype))
    return volume([*product.batch, *product.rows, *product.nest.reduced]) * vectors / 2


def emit_product(kernel: KernelFunction, product: Product) -> None:
    cycles = product_cycles(product, kernel.target)
    tiling = Tiling(product, kernel.target, kernel.task_count(cycles, 2))
    batches = Grid(dict.fromkeys(product.batch, 1))
    tasks = batches.count * tiling.panels.count * tiling.tiles.count
    with kernel.worker(tasks, cycles) as worker:
        emitter, f = ProductEmitter(worker, tiling, 1), worker.f
        for task in worker.tasks():
            panel = f.divide(task, tiling.tiles.count)
            ranges = batches.cell(f, f.divide(panel, tiling.panels.count))
            ranges |= tiling.panels.cell(f, f.remainder(panel, tiling.panels.count))
            ranges |= tiling.tiles.cell(f, f.remainder(task, tiling.tiles.count))
            emitter.tile(ranges, 0, emitter.needs_packing(panel))


class ProductEmitter:
    def __init__(self, worker: Worker, tiling: Tiling, panels_held: int) -> None:
        self._worker, self._t, self._f = worker, tiling, worker.f
        dtype, depth, width = tiling.dtype, tiling.depths.volume, tiling.width
        self._element = scalar_type(dtype)
        lines, self._patch_stride = tiling.patch_shape
        tallest = tiling.tiles.volume + tiling.micro_rows
        self._sums = Buffer("sums", dtype, tallest * width, Role.LOCAL)
        self._panel = Buffer("panel", dtype, depth * width, Role.LOCAL)
        self._patch = Buffer("patch", dtype, lines * self._patch_stride, Role.LOCAL)
        self._sums_memory = worker.private(self._sums.nbytes)
        self._panel_memory = worker.private(
            0 if tiling.right_stride else self._panel.nbytes * panels_held
        )
        self._patch_memory = worker.private(0 if tiling.left_strides else self._patch.nbytes)
        self._packed = self._f.variable(-1, "packed")

    def needs_packing(self, key: Int) -> Value | None:
        """Whether this thread's panels are not yet those of this key. None for always."""
        if self._t.depths.count > 1:
            return None
        is_new = self._f.compare("ne", self._packed.get(), key)
        self._packed.set(key)
        return is_new

    def tile(self, ranges: Ranges, panel_number: Int, needs_packing: Value | None) -> None:
        f, t = self._f, self._t
        panel = f.offset(self._panel_memory, f.multiply(panel_number, self._panel.nbytes))
        pointers = self._worker.e.pointers
        pointers.update({view: pointers[source] for view, source in (t.views or {}).items()})
        with f.loop(0, t.depths.count, hint="depth") as part:
            ranges = ranges | t.depths.cell(f, part)
            right = self._right(ranges, panel, needs_packing)
            adds = f.compare("ne", part, 0) if t.depths.count > 1 else llvm.constant(False, "i1")
            axis, top = t.cut_axis, t.tiles.origin(f, ranges, t.width)
            for strip in blocks(f, ranges[axis], t.strips.sizes[axis], "strip"):
                inner = ranges | {axis: strip}
                below = (
                    f.subtract(t.tiles.origin(f, inner, t.width), top)
                    if t.tiles is not t.strips
                    else 0
                )
                sums = f.offset(self._sums_memory, below, self._element)
                self._multiply(inner, self._left(inner), right, sums, adds)
        self._finish(ranges)

    def _first(self, load: Expr, ranges: Ranges) -> Value:
        assert isinstance(load, Load)
        e = self._worker.e
        with e.scope():
            for axis, part in ranges.items():
                e.bind_axis(axis, part.start)
            return e.address(load.buffer, load.index)

    def _pack(
        self,
        value: Expr,
        buffer: Buffer,
        memory: Value,
        outer: Grid,
        stride: int,
        inner: Grid,
        ranges: Ranges,
    ) -> None:
        f = self._f
        origin = f.add(outer.origin(f, ranges, stride), inner.origin(f, ranges))
        self._worker.place(buffer, memory, origin)
        own = [*outer.sizes, *inner.sizes]
        fixed = [axis for axis in ranges if axis in value.depends and axis not in own]
        store = Store(buffer, outer.index(stride) + inner.index(), value)
        emit_nest(self._worker.e, Nest((*fixed, *own), (store,)), ranges)

    def _computed(self, ranges: Ranges) -> Ranges:
        """A ragged last panel that is read in place overlaps its neighbour, to stay in bounds."""
        t, last = self._t, self._t.product.columns[-1]
        if not t.right_stride or last.extent % t.width == 0:
            return ranges
        start = self._f.least(ranges[last].start, last.extent - t.width)
        return ranges | {last: ranges[last]._replace(start=start)}

    def _right(self, ranges: Ranges, panel: Value, needs_packing: Value | None) -> tuple[Int, ...]:
        """The panel with its step, and the source of the next panel with its step."""
        t, ahead = self._t, (panel, 0)
        if t.right_step:
            first = self._first(t.product.right, self._computed(ranges))
            is_below = t.depths.count > 1 or t.right_step == t.width
            distance = t.depths.volume * t.right_step if is_below else t.width
            ahead = self._f.offset(first, distance, self._element), t.right_step
            if t.right_stride:
                return first, t.right_stride, *ahead
        with self._f.when(needs_packing):
            self._pack(t.product.right, self._panel, panel, t.depths, t.width, t.panels, ranges)
        return panel, t.width, *ahead

    def _left(self, ranges: Ranges) -> tuple[Value, int, int]:
        t, stride = self._t, self._patch_stride
        if t.left_strides:
            return self._first(t.product.left, ranges), *t.left_strides
        outer, inner = (t.depths, t.strips) if t.gathers_by_columns else (t.strips, t.depths)
        self._pack(t.product.left, self._patch, self._patch_memory, outer, stride, inner, ranges)
        return self._patch_memory, *t.left_steps

    def _multiply(
        self,
        ranges: Ranges,
        left: tuple[Value, int, int],
        right: tuple[Int, ...],
        sums: Value,
        adds: Value,
    ) -> None:
        f, t, e = self._f, self._t, self._worker.e
        depth = t.depths.points(f, ranges)
        for rows in self._row_counts(t.strips.points(f, ranges)):
            done = 0
            for height, count in _heights(rows, t.micro_rows):
                name = micro_kernel(e.unit, t.micro(height), e.target)
                start = f.offset(left[0], done * left[1], self._element)
                target = f.offset(sums, done * t.width, self._element)
                f.call("void", name, target, adds, start, *left[1:], *right, as_value(count), depth)
                done += count if isinstance(count, int) else 0

    def _row_counts(self, rows: Int) -> Iterator[Int]:
        """A count that is not known may be rounded up, which would spoil the next strip's sums.
        Only a tile's last strip is short, so the others get a branch with their exact count."""
        f, t = self._f, self._t
        if isinstance(rows, int) or t.tiles is t.strips or t.strips.volume % t.micro_rows == 0:
            yield rows
            return
        for test, count in (("eq", t.strips.volume), ("ne", rows)):
            with f.when(f.compare(test, rows, t.strips.volume)):
                yield count

    def _finish(self, ranges: Ranges) -> None:
        f, t, nest = self._f, self._t, self._t.product.nest
        origin = f.add(
            t.tiles.origin(f, ranges, t.width), t.panels.origin(f, self._computed(ranges))
        )
        self._worker.place(self._sums, self._sums_memory, origin)
        total = Load(self._sums, t.tiles.index(t.width) + t.panels.index())
        change = Substitution({}, {nest.reductions[0].accumulators[0]: total})
        stores = tuple(store.substitute(change) for store in nest.results)
        emit_nest(self._worker.e, Nest(nest.axes, stores), ranges)


def _heights(rows: Int, most: int) -> list[tuple[int, Int]]:
    """Micro-kernels, each with its rows. Two neighbouring heights cover any count without waste."""
    if not isinstance(rows, int):
        return [(most, rows)]
    calls = ceil_div(rows, most)
    height, taller = divmod(rows, calls)
    parts = [(height + 1, taller * (height + 1)), (height, (calls - taller) * height)]
    return [part for part in parts if part[1]]


class RowProduct:
    """A product as a stage of a row kernel. Its panels stay packed within one batch."""

    def __init__(self, worker: Worker, product: Product, rows: Grid) -> None:
        self._f, self._rows = worker.f, rows
        self._tiling = Tiling(product, worker.e.target, 1, rows)
        self._emitter = ProductEmitter(worker, self._tiling, self._tiling.panels.count)

    def emit(self, ranges: Ranges) -> None:
        f, tiling = self._f, self._tiling
        batch = [
            ranges[axis].start for axis in self._rows.sizes if axis in tiling.product.right.depends
        ]
        needs_packing = self._emitter.needs_packing(batch[0] if batch else 0)
        with f.loop(0, tiling.panels.count, hint="panel") as panel:
            self._emitter.tile(ranges | tiling.panels.cell(f, panel), panel, needs_packing)
