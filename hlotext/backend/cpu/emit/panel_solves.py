"""Triangular solves and Cholesky factors of real matrices of medium size, on the micro-kernel.

At this size LAPACK's own threads gain little, and then spin on the processors that the following
kernels need. Both routines copy a few columns into a panel, and substitute forward in it.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from hlotext.backend.cpu.emit.llvm import (
    Function,
    Int,
    Unit,
    Value,
    as_value,
    constant,
    scalar_type,
    vector_type,
)
from hlotext.backend.cpu.emit.micro_kernel import micro_kernel
from hlotext.backend.cpu.emit.workers import ALIGNMENT
from hlotext.backend.cpu.schedule.micro import Micro, pass_height
from hlotext.libraries.lapack import LapackCall
from hlotext.rounding import ceil_div, round_up
from hlotext.target import Target

_LONGEST_SIDE = {"potrf": 512, "trsm": 768}
"""Each panel reads the whole triangle, which past this is too far from the processor. A
factorisation also has only one thread."""


def has_panel_routine(call: LapackCall) -> bool:
    shapes, most = call.declared.operands, _LONGEST_SIDE.get(call.routine[1:], 0)
    is_plain = call.count > 0 and all(x.rank and x.size for x in shapes)
    return is_plain and not shapes[0].dtype.is_complex and shapes[0].dims[0] <= most


def panel_writer(unit: Unit, call: LapackCall, target: Target) -> _Solve | _Cholesky:
    return (_Solve if call.routine[1:] == "trsm" else _Cholesky)(unit, call, target)


class _View(NamedTuple):
    """A matrix in memory. Steps count elements."""

    start: Value
    down: int
    across: int

    @property
    def transposed(self) -> _View:
        return _View(self.start, self.across, self.down)


class _PanelWriter:
    has_own_threads = False

    def __init__(self, unit: Unit, call: LapackCall, target: Target, passes: int) -> None:
        """A panel is this many passes of the micro-kernel wide."""
        dtype = call.declared.real
        self._call, self._config, self._side = call, call.declared.config, call.declared.side()
        self._width, self._element = passes * target.micro_tile_width(dtype), scalar_type(dtype)
        self._height = pass_height(dtype, self._width, target)
        self._micro = micro_kernel(unit, Micro(dtype, self._height, self._width), target)
        self._line = vector_type(self._width, self._element)
        self.buffers = len(call.operands) + len(call.results)
        lines = self._side + max(self._height, self._width)  # The sums lie below the panel.
        self.scratch_bytes = round_up(lines * self._width * dtype.nbytes, ALIGNMENT)
        self.cycles = float(self._side**2 * self._width // target.lanes(dtype) // 2)

    def _at(self, f: Function, x: _View, row: Int, column: Int = 0) -> Value:
        steps = f.add(f.multiply(row, x.down), f.multiply(column, x.across))
        return f.offset(x.start, steps, self._element)

    def _matrix(self, f: Function, buffer: Value, number: Int, dims: tuple[int, ...]) -> _View:
        start = f.offset(buffer, f.multiply(number, dims[0] * dims[1]), self._element)
        return _View(start, dims[1], 1)

    def _copy(self, f: Function, target: Value, source: Value, type_: str) -> None:
        size = self._call.declared.real.nbytes
        f.store(f.load(type_, source, size), target, size)

    def _fill(self, f: Function, panel: _View, x: _View, rows: Int, first: Int, total: int) -> None:
        """With columns from `first` on. Lanes past the `total` repeat the last."""
        with f.loop(0, self._width, hint="lane") as lane, f.loop(0, rows, hint="row") as row:
            source = self._at(f, x, row, f.least(f.add(first, lane), total - 1))
            self._copy(f, self._at(f, panel, row, lane), source, self._element)

    def _substitute(self, f: Function, a: _View, panel: _View, rows: Int, divides: bool) -> None:
        with f.loop(0, rows, self._height, "top") as top:
            count = f.least(f.subtract(rows, top), self._height)
            block = a._replace(start=self._at(f, a, top))
            for n, rest in self._reduced(f, block, panel, top, count):
                if divides:
                    diagonal = f.load(self._element, self._at(f, block, n, f.add(top, n)))
                    rest = f.binary("fdiv", rest, f.splat(diagonal, self._width))
                f.store(rest, self._at(f, panel, f.add(top, n)), 1)

    def _reduced(
        self, f: Function, block: _View, panel: _View, top: Int, count: Int
    ) -> Iterator[tuple[Int, Value]]:
        """Emits a loop over the panel's lines from `top` on. Each comes less those above it, times
        its row of the block, and the caller then stores it."""
        sums = panel._replace(start=self._at(f, panel, self._side))
        has_sums = f.compare("sgt", top, 0)
        with f.when(has_sums):
            factors = *block, panel.start, self._width
            result = sums.start, self._width, constant(False, "i1")
            f.call("void", self._micro, *result, *factors, panel.start, 0, 1, count, top)
        with f.loop(0, count, hint="line") as n:
            total = f.variable(f.select(has_sums, f.load(self._line, self._at(f, sums, n), 1), 0))
            with f.loop(top, as_value(n), hint="k", may_be_empty=True) as k:
                factor = f.splat(f.load(self._element, self._at(f, block, n, k)), self._width)
                above = f.load(self._line, self._at(f, panel, k), 1)
                total.set(f.intrinsic("fmuladd", factor, above, total.get()))
            own = f.load(self._line, self._at(f, panel, f.add(top, n)), 1)
            yield n, f.binary("fsub", own, total.get())


class _Solve(_PanelWriter):
    """Its items are panels of right-hand sides."""

    def __init__(self, unit: Unit, call: LapackCall, target: Target) -> None:
        self._dims = call.declared.operands[1].dims
        self._columns = self._dims[call.declared.config["side"] == "L"]
        # Two passes share each fetch of the triangle, where that leaves every thread a panel.
        is_wide = self._columns >= 4 * target.threads * target.micro_tile_width(call.declared.real)
        super().__init__(unit, call, target, passes=1 + is_wide)
        self._panels = ceil_div(self._columns, self._width)
        self.count = call.count * self._panels

    def write(self, f: Function, buffers: list[Value], scratch: Value, index: Int) -> None:
        a, b, x = self._as_lower_left(f, buffers, f.divide(index, self._panels))
        first = f.multiply(f.remainder(index, self._panels), self._width)
        panel = _View(scratch, self._width, 1)
        if b.across == 1 and self._columns >= self._width:
            # A short last panel starts earlier, and writes some columns again as they are.
            first = f.least(first, self._columns - self._width)
            with f.loop(0, self._side, hint="row") as row:
                self._copy(f, self._at(f, panel, row), self._at(f, b, row, first), self._line)
            self._substitute(f, a, panel, self._side, self._config["diag"] == "N")
            with f.loop(0, self._side, hint="row") as row:
                self._copy(f, self._at(f, x, row, first), self._at(f, panel, row), self._line)
            return
        self._fill(f, panel, b, self._side, first, self._columns)
        self._substitute(f, a, panel, self._side, self._config["diag"] == "N")
        lanes = f.least(f.subtract(self._columns, first), self._width)
        with f.loop(0, lanes, hint="lane") as lane, f.loop(0, self._side, hint="row") as row:
            target = self._at(f, x, row, f.add(first, lane))
            self._copy(f, target, self._at(f, panel, row, lane), self._element)

    def _as_lower_left(self, f: Function, buffers: list[Value], number: Int) -> list[_View]:
        """The a, b and x for which a is lower triangular, and a x = b."""
        config, last = self._config, self._side - 1
        a = self._matrix(f, buffers[0], number, (self._side, self._side))
        sides = [self._matrix(f, buffer, number, self._dims) for buffer in buffers[1:]]
        is_lower = config["uplo"] == "L"
        if (config["trans_x"] == "N") == (config["side"] == "R"):
            a, is_lower = a.transposed, not is_lower
        sides = sides if config["side"] == "L" else [x.transposed for x in sides]
        if is_lower:
            return [a, *sides]
        backwards = [_View(self._at(f, x, last), -x.down, x.across) for x in sides]
        return [_View(self._at(f, a, last, last), -a.down, -a.across), *backwards]


class _Cholesky(_PanelWriter):
    """A panel is the next few rows of the factor, transposed. The rows above it solve for them."""

    def __init__(self, unit: Unit, call: LapackCall, target: Target) -> None:
        super().__init__(unit, call, target, passes=1)
        self.count = call.count
        self.cycles *= self._side / self._width / 3

    def write(self, f: Function, buffers: list[Value], scratch: Value, index: Int) -> None:
        side, panel = self._side, _View(scratch, self._width, 1)
        given, a = (self._matrix(f, buffer, index, (side, side)) for buffer in buffers[:2])
        f.copy_bytes(a.start, given.start, self._call.declared.operands[0].nbytes)
        a, info = a if self._config["uplo"] == "L" else a.transposed, f.variable(0, "info")
        with f.loop(0, side, self._width, "first") as first:
            count = f.least(f.subtract(side, first), self._width)
            self._fill(f, panel, a.transposed, f.add(first, count), first, side)
            with f.when(f.compare("sgt", first, 0)):
                self._substitute(f, a, panel, as_value(first), divides=True)
            for n, rest in self._reduced(f, panel.transposed, panel, first, count):
                row, lane = f.add(first, n), as_value(n)
                pivot = f.op(self._element, f"extractelement {rest}, {lane}")
                with f.when(f.compare("ole", pivot, 0)), f.when(f.compare("eq", info.get(), 0)):
                    info.set(f.add(row, 1))
                root = f.intrinsic("sqrt", pivot)
                f.store(
                    f.binary("fdiv", rest, f.splat(root, self._width)), self._at(f, panel, row), 1
                )
                f.store(root, self._at(f, panel, row, lane))
            with f.loop(0, count, hint="lane") as n, f.loop(0, f.add(f.add(first, n), 1)) as k:
                target = self._at(f, a, f.add(first, n), k)
                self._copy(f, target, self._at(f, panel, k, n), self._element)
        f.store(f.cast("trunc", info.get(), "i32"), f.offset(buffers[2], index, "i32"))
