"""Chooses a product's panels, strips and tiles, and which factors are read in place."""

from __future__ import annotations

from hlotext.backend.cpu.emit.micro_kernel import (
    Micro,
    pass_height,
    widest_panel,
)
from hlotext.backend.cpu.emit.pairs import in_pairs
from hlotext.backend.cpu.emit.ranges import Grid, balanced
from hlotext.kernel.expr import Load, walk
from hlotext.kernel.index import Axis
from hlotext.kernel.products import Product
from hlotext.kernel.program import volume
from hlotext.rounding import ceil_div, round_up
from hlotext.target import Target

_PANEL_BYTES = 256 << 10
_PATCH_BYTES = 160 << 10
_TILE_ROWS = 96
_DEEP_TILE_ROWS = 384
"""With a sum in several parts the panels are packed again for each tile, so tiles are taller."""
_STRIDED_DEPTH = 256
_SHORT_DEPTH = 256
_FEW_ROWS = 48
_CACHED_BYTES = 12 << 20
_CACHE_SET_BYTES = 1024
"""Rows a multiple of this apart evict each other from the first-level cache."""


class Tiling:
    def __init__(
        self, product: Product, target: Target, tasks: int, rows: Grid | None = None
    ) -> None:
        """`rows` are those of a row kernel's block, if the product is a stage of one."""
        paired = in_pairs(product, target)
        self.views = paired[1] if paired else None
        product = paired[0] if paired else product
        self.product, self.dtype = product, product.left.dtype
        lanes, reduced = target.lanes(self.dtype), product.nest.reduced
        self.left_strides = self._left_strides(
            product.rows[-1] if rows is None else list(rows.sizes)[-1]
        )
        if rows is None and len(product.rows) > 1 and product.rows[-1].extent < _TILE_ROWS:
            self.left_strides = None
        self._span, self._unrolls = target.micro_tile_width(self.dtype), target.has_few_registers
        widest = self._span if rows else self._widest()
        self.panels = Grid.of_volume(
            product.columns, widest, self._span if widest > self._span else lanes
        )
        self.width = round_up(self.panels.volume, lanes)
        self.micro_rows = pass_height(self.dtype, self.width, target)
        most = _PANEL_BYTES // (widest * self.dtype.nbytes)
        self.gathers_by_columns = not self.left_strides and self._left_lies_along_rows()
        if self.gathers_by_columns or (self.left_strides and self.left_strides[1] != 1):
            most = _STRIDED_DEPTH
        self.depths = Grid.of_volume(reduced, volume(reduced) if rows else most, lanes)
        self.strips = self.tiles = rows or self._strips(tasks)
        if self.depths.count > 1:
            self.tiles = self._taller(tasks)
        self.right_step = self._right_step()
        self.right_stride = self.right_step if self._reads_right_in_place() else None

    def _widest(self) -> int:
        """A panel of several passes shares the work of fetching a tile, and of storing one.

        Where that work is small, a panel of one pass is better, because it is read in order.
        """
        rows, depth = volume(self.product.rows), volume(self.product.nest.reduced)
        is_near = self.left_strides and rows * depth * self.dtype.nbytes <= _CACHED_BYTES
        if rows <= _FEW_ROWS or (is_near and depth > _SHORT_DEPTH):
            return self._span
        return widest_panel(self.dtype)

    def _left_strides(self, row: Axis) -> tuple[int, int] | None:
        """The steps along a row and along the sum, if the left factor can be read in place."""
        left, reduced = self.product.left, self.product.nest.reduced
        if not isinstance(left, Load) or left.guard is not None or len(reduced) > 1:
            return None
        across, along = left.index.stride(row), left.index.stride(reduced[0])
        return None if across is None or along is None else (across, along)

    def _left_lies_along_rows(self) -> bool:
        """As a convolution's input does for the gradient of its weights."""
        product = self.product
        loads = [node for node in walk([product.left]) if isinstance(node, Load)]
        across, along = (
            sum(x.buffer.size for x in loads if x.index.stride(axes[-1]) == 1)
            for axes in (product.rows, product.nest.reduced)
        )
        return across > along and product.rows[-1].extent >= 8

    def _right_step(self) -> int | None:
        """The step along the sum, if the right factor is a matrix with its columns in a row."""
        right, reduced = self.product.right, self.product.nest.reduced
        if not isinstance(right, Load) or right.guard is not None:
            return None
        step = right.index.stride(reduced[-1]) or 0
        steps = [step * volume(reduced[n + 1 :]) for n in range(len(reduced))]
        is_even = [right.index.stride(axis) for axis in reduced] == steps
        return step if is_even and right.index.stride(self.product.columns[-1]) == 1 else None

    def _reads_right_in_place(self) -> bool:
        """Packing is wasted on what is packed already, and on what few rows use."""
        columns, rows = self.product.columns, volume(self.product.rows)
        if not self.right_step or self.panels.sizes[columns[-1]] != self.width:
            return False
        is_packed = self.right_step == self.width == columns[-1].extent
        collides = self.right_step * self.dtype.nbytes % _CACHE_SET_BYTES == 0
        return is_packed or rows <= (2 if collides else 8) * self.micro_rows

    def micro(self, height: int) -> Micro:
        passes = ceil_div(self.strips.volume, self.micro_rows) * ceil_div(self.width, self._span)
        lines = ceil_div(self.width * self.dtype.nbytes, 64 * passes) if passes < 3 else 1
        is_unrolled = self._unrolls and self.right_stride in (None, self.width)
        step = self.left_steps[1] if is_unrolled else None
        return Micro(self.dtype, height, self.width, self.views is not None, lines, step)

    @property
    def patch_shape(self) -> tuple[int, int]:
        """Lines and their stride. They start on a vector, and fall in different cache sets."""
        lines, length = self.strips.volume, self.depths.volume
        if self.gathers_by_columns:
            lines, length = length, lines
        return lines, round_up(length, 16) | 16

    @property
    def left_steps(self) -> tuple[int, int]:
        """Along a row and along the sum, in the left factor or in its patch."""
        stride = self.patch_shape[1]
        return self.left_strides or ((1, stride) if self.gathers_by_columns else (stride, 1))

    def _rows_for(self, tasks: int) -> int:
        others = volume(self.product.batch) * self.panels.count
        return max(ceil_div(volume(self.product.rows), ceil_div(tasks, others)), self.micro_rows)

    def _strips(self, tasks: int) -> Grid:
        """The rows that one call of the micro-kernel takes."""
        rows, most = self.product.rows, min(_TILE_ROWS, self._rows_for(tasks))
        if self.left_strides:
            last = balanced(rows[-1].extent, most, self.micro_rows)
            return Grid(dict.fromkeys(rows[:-1], 1) | {rows[-1]: last})
        fitting = _PATCH_BYTES // (self.depths.volume * self.dtype.nbytes)
        return Grid.of_volume(rows, min(most, max(fitting, 4 * self.micro_rows)), self.micro_rows)

    @property
    def cut_axis(self) -> Axis:
        """The innermost row axis that a strip does not take whole."""
        axes = list(self.strips.sizes)
        if self.left_strides:
            return axes[-1]
        return next((a for a in reversed(axes) if self.strips.sizes[a] < a.extent), axes[0])

    def _taller(self, tasks: int) -> Grid:
        axis, sizes = self.cut_axis, self.strips.sizes
        times = max(1, min(_DEEP_TILE_ROWS, self._rows_for(tasks)) // self.strips.volume)
        return Grid(sizes | {axis: balanced(axis.extent, sizes[axis] * times, sizes[axis])})
