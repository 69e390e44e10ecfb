"""The innermost loop of matrix multiplication. All products of a module share a few of these."""

from __future__ import annotations

from typing import NamedTuple

from hlotext.backend.cpu.llvm import (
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
from hlotext.backend.cpu.target import Target
from hlotext.ir.dtypes import DType

_PAIR_SUMS = {
    4: "llvm.x86.sse2.pmadd.wd",
    8: "llvm.x86.avx2.pmadd.wd",
    16: "llvm.x86.avx512.pmaddw.d.512",
}


def tile_shape(vectors: int, target: Target) -> tuple[int, int]:
    """The rows and vectors of sums that fit the registers, with up to this many vectors."""
    vectors = min(vectors, target.registers // 8)
    return min(target.registers * 3 // 4 // vectors, 8), vectors


class Micro(NamedTuple):
    dtype: DType
    height: int
    width: int
    is_paired: bool = False
    """Each element of a factor is two 16-bit ones, and both products go into the sum."""
    prefetched_lines: int = 1
    """For each step of the sum. Passes over later rows fetch the following lines."""

    @property
    def name(self) -> str:
        lines = f".ahead{self.prefetched_lines}" * (self.prefetched_lines != 1)
        return f"multiply.{self.dtype}.{self.height}x{self.width}{'.pairs' * self.is_paired}{lines}"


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
        self._element = scalar_type(micro.dtype)
        self._vector = vector_type(self._lanes, self._element)

    def _at(self, base: Value, count: Int, step: Int = 1) -> Value:
        return self._f.offset(base, self._f.multiply(count, step), self._element)

    def write(self) -> None:
        f, (dtype, height, width, *_) = self._f, self._micro
        sums, adds, left, row_step, left_step, right, right_step, ahead, ahead_step, rows, depth = (
            f.parameters
        )
        with f.loop(0, rows, height, "row") as top:
            last, corner = f.add(rows, -1), self._at(sums, top, width)
            lines = [self._at(left, f.least(f.add(top, n), last), row_step) for n in range(height)]
            places = range(0, height * width, self._lanes)
            totals = [f.variable(constant(0, self._vector), "sum") for _ in places]
            with f.when(adds):
                for total, place in zip(totals, places, strict=True):
                    total.set(f.load(self._vector, self._at(corner, place), dtype.nbytes))
            fetched = self._lines_of_pass(ahead, top)
            with f.loop(0, depth, hint="k") as k:
                for line in range(self._micro.prefetched_lines):
                    f.prefetch(f.offset(self._at(fetched, k, ahead_step), 64 * line), 2)
                along = f.multiply(k, left_step)
                self._step(
                    [self._at(x, along) for x in lines], self._at(right, k, right_step), totals
                )
            for total, place in zip(totals, places, strict=True):
                f.store(total.get(), self._at(corner, place), dtype.nbytes)
        f.give()

    def _lines_of_pass(self, ahead: Value, top: Int) -> Value:
        f, micro = self._f, self._micro
        passed = f.multiply(f.divide(top, micro.height), 64 * micro.prefetched_lines)
        return f.offset(ahead, f.least(passed, micro.width * micro.dtype.nbytes))

    def _step(self, lefts: list[Value], right: Value, totals: list[Variable]) -> None:
        f, micro, remaining = self._f, self._micro, iter(totals)
        places = range(0, micro.width, self._lanes)
        columns = [f.load(self._vector, self._at(right, n), micro.dtype.nbytes) for n in places]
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
