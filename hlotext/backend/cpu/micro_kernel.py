"""The innermost loop of matrix multiplication. All products of a module share a few of these."""

from __future__ import annotations

from hlotext.backend.cpu.llvm import (
    Function,
    Unit,
    Value,
    constant,
    parameters,
    scalar_type,
    vector_type,
)
from hlotext.backend.cpu.target import Target
from hlotext.ir.dtypes import DType


def tile_shape(vectors: int, target: Target) -> tuple[int, int]:
    """The rows and vectors of sums that fit the registers, with up to this many vectors."""
    vectors = min(vectors, target.registers // 8)
    return min(target.registers * 3 // 4 // vectors, 8), vectors


def micro_kernel(unit: Unit, dtype: DType, height: int, width: int, target: Target) -> str:
    """A function for sums[rows][width] (+)= left[rows][depth] * right[depth][width].

    It works on `height` rows at a time, and may write up to that many sums past the last row.
    """
    name = f"multiply.{dtype}.{height}x{width}"
    element = scalar_type(dtype)
    lanes = target.lanes(dtype)
    if name in unit:
        return name
    takes = parameters(sums="ptr", adds="i1", left="ptr", row_step="i64", left_step="i64")
    takes += parameters(right="ptr", right_step="i64", rows="i64", depth="i64")
    f, vector = unit.function(name, takes), vector_type(lanes, element)
    sums, adds, left, row_step, left_step, right, right_step, rows, depth = takes
    with f.loop(0, rows, height, "row") as top:
        last = f.add(rows, -1)
        lines = [
            f.offset(left, f.multiply(f.least(f.add(top, n), last), row_step), element)
            for n in range(height)
        ]
        corner = f.offset(sums, f.multiply(top, width), element)
        places = range(0, height * width, lanes)
        totals = [f.variable(constant(0, vector), "sum") for _ in places]
        with f.when(adds):
            for total, place in zip(totals, places, strict=True):
                total.set(f.load(vector, f.offset(corner, place, element), dtype.nbytes))
        with f.loop(0, depth, hint="k") as k:
            start = f.offset(right, f.multiply(k, right_step), element)
            along = f.multiply(k, left_step)
            columns = [
                f.load(vector, f.offset(start, n, element), dtype.nbytes)
                for n in range(0, width, lanes)
            ]
            remaining = iter(totals)
            for line in lines:
                factor = f.splat(f.load(element, f.offset(line, along, element)), lanes)
                for column, total in zip(columns, remaining, strict=False):
                    total.set(_multiply_add(f, dtype, factor, column, total.get()))
        for total, place in zip(totals, places, strict=True):
            f.store(total.get(), f.offset(corner, place, element), dtype.nbytes)
    f.give()
    return name


def _multiply_add(f: Function, dtype: DType, a: Value, b: Value, total: Value) -> Value:
    if dtype.is_float:
        return f.intrinsic("fmuladd", a, b, total)
    return f.binary("add", f.binary("mul", a, b), total)
