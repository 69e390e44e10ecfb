"""The innermost loop of matrix multiplication. All products of a module share a few of these."""

from __future__ import annotations

from hlotext.backend.cpu.emit.llvm import (
    Function,
    Int,
    Unit,
    Value,
    Variable,
    constant,
    parameters,
    scalar_type,
    vector_type,
)
from hlotext.backend.cpu.schedule.micro import Micro
from hlotext.rounding import ceil_div
from hlotext.target import Target

_UNROLLED_STEPS = 2
"""Enough to hide the loop's own instructions. More only lengthen the code."""
_PAIR_SUMS = {
    4: "llvm.x86.sse2.pmadd.wd",
    8: "llvm.x86.avx2.pmadd.wd",
    16: "llvm.x86.avx512.pmaddw.d.512",
}


def micro_kernel(unit: Unit, micro: Micro, target: Target, linkage: str = "internal") -> str:
    """A function for sums[rows][width] (+)= left[rows][depth] * right[depth][width].

    It works on `height` rows at a time, and may write up to that many sums past the last row.
    Meanwhile it brings the next panel, at `ahead`, into the cache. Steps count elements.
    """
    if micro.name in unit:
        return micro.name
    takes = parameters(sums="ptr", adds="i1", left="ptr", row_step="i64", left_step="i64")
    takes += parameters(right="ptr", right_step="i64", ahead="ptr", ahead_step="i64")
    f = unit.function(micro.name, takes + parameters(rows="i64", depth="i64"), linkage=linkage)
    _MicroWriter(f, micro, target).write()
    return micro.name


class _MicroWriter:
    def __init__(self, f: Function, micro: Micro, target: Target) -> None:
        self._f, self._micro, self._lanes = f, micro, target.lanes(micro.dtype)
        self._given = {x.ref.removeprefix("%"): x for x in f.parameters}
        self._span = min(micro.width, target.micro_tile_width(micro.dtype))
        self._element = scalar_type(micro.dtype)
        self._vector = vector_type(self._lanes, self._element)

    def _at(self, base: Value, count: Int, step: Int = 1) -> Value:
        return self._f.offset(base, self._f.multiply(count, step), self._element)

    def write(self) -> None:
        f, (_, height, width, *_), span = self._f, self._micro, self._span
        left, row_step, rows = (self._given[name] for name in ("left", "row_step", "rows"))
        with f.loop(0, rows, height, "row") as top:
            last = f.add(rows, -1)
            lines = [self._at(left, f.least(f.add(top, n), last), row_step) for n in range(height)]
            passed = f.multiply(f.divide(top, height), ceil_div(width, span))
            with f.loop(0, width - width % span, span, "column") as column:
                self._pass(lines, top, column, span, f.add(passed, f.divide(column, span)))
            if rest := width % span:
                self._pass(lines, top, width - rest, rest, f.add(passed, width // span))
        f.ret()

    def _pass(self, lines: list[Value], top: Int, column: Int, span: int, number: Int) -> None:
        """The whole depth, for as many sums as the registers hold."""
        f, given, (dtype, height, width, *_) = self._f, self._given, self._micro
        corner = self._at(self._at(given["sums"], top, width), column)
        places = [row * width + n for row in range(height) for n in range(0, span, self._lanes)]
        totals = [f.variable(constant(0, self._vector), "sum") for _ in places]
        self._steps(lines, self._at(given["right"], column), totals, *self._fetched(number))
        with f.when(given["adds"]):  # Last, so that this depth is a subtotal with a small error.
            for total, place in zip(totals, places, strict=True):
                old = f.load(self._vector, self._at(corner, place), dtype.nbytes)
                total.set(f.binary("fadd" if dtype.is_float else "add", total.get(), old))
        for total, place in zip(totals, places, strict=True):
            f.store(total.get(), self._at(corner, place), dtype.nbytes)

    def _fetched(self, number: Int) -> tuple[Value, Value]:
        """What a pass prefetches, and the step. That is zero once the next panel is covered."""
        f, micro = self._f, self._micro
        start = f.multiply(number, 64 * micro.prefetched_lines)
        end = micro.width * micro.dtype.nbytes
        step = f.select(f.compare("sle", start, end), self._given["ahead_step"], 0)
        return f.offset(self._given["ahead"], f.least(start, end)), step

    def _steps(
        self, lines: list[Value], right: Value, totals: list[Variable], ahead: Value, step: Value
    ) -> None:
        f, given, micro = self._f, self._given, self._micro
        done: Int = 0
        if micro.left_step:
            whole = f.binary("and", given["depth"], -_UNROLLED_STEPS)
            done = f.select(f.compare("eq", step, 0), whole, 0)
            with f.loop(0, done, _UNROLLED_STEPS, "k", may_be_empty=True) as first:
                for k in (f.add(first, n) for n in range(_UNROLLED_STEPS)):
                    lefts = [self._at(x, k, micro.left_step) for x in lines]
                    self._step(lefts, self._at(right, k, micro.width), totals)
        rest = f.subtract(given["depth"], done)
        with f.loop(done, rest, hint="k", may_be_empty=bool(micro.left_step)) as k:
            for line in range(micro.prefetched_lines):
                f.prefetch(f.offset(self._at(ahead, k, step), 64 * line), 2)
            along = f.multiply(k, given["left_step"])
            lefts = [self._at(x, along) for x in lines]
            self._step(lefts, self._at(right, k, given["right_step"]), totals)

    def _step(self, lefts: list[Value], right: Value, totals: list[Variable]) -> None:
        f, micro, remaining = self._f, self._micro, iter(totals)
        places = range(0, len(totals) // len(lefts) * self._lanes, self._lanes)
        # Volatile, or LLVM would load the columns of several steps at once, and spill sums.
        size, is_volatile = micro.dtype.nbytes, bool(micro.left_step)
        columns = [f.load(self._vector, self._at(right, n), size, is_volatile) for n in places]
        for left in lefts:
            factor = f.splat(
                f.load(self._element, left, 2 if micro.is_paired else None), self._lanes
            )
            for column, total in zip(columns, remaining, strict=False):
                total.set(self._multiply_add(factor, column, total.get()))

    def _multiply_add(self, a: Value, b: Value, total: Value) -> Value:
        f, micro = self._f, self._micro
        if micro.is_paired:
            halves = vector_type(2 * self._lanes, "bfloat" if micro.dtype.is_float else "i16")
            a, b = (f.op(halves, f"bitcast {x} to {halves}") for x in (a, b))
            if micro.dtype.is_float:
                return f.call(total.type, "llvm.x86.avx512bf16.dpbf16ps.512", total, a, b)
            return f.binary("add", f.call(total.type, _PAIR_SUMS[self._lanes], a, b), total)
        if micro.dtype.is_float:
            return f.intrinsic("fmuladd", a, b, total)
        return f.binary("add", f.binary("mul", a, b), total)
