"""Transposes a tile in registers, so that a loop can then read it contiguously."""

from __future__ import annotations

from hlotext.backend.cpu.emit.llvm import Function, Unit, Value, parameters, vector_type
from hlotext.backend.cpu.schedule.loops import TILE, transposed_side
from hlotext.ir.dtypes import DType
from hlotext.target import Target

_LANE_BYTES = 16
"""x86 shuffles within this many bytes of a register more cheaply than across them."""


def transposer(unit: Unit, dtype: DType, target: Target, linkage: str = "internal") -> str:
    """A function that sets tile[column * TILE + row] = source[row * stride + column].

    It needs a block's worth of rows and of columns: a ragged last block overlaps its neighbour.
    """
    name, element, size = (
        f"transpose.i{dtype.bits}",
        f"i{dtype.bits}",
        transposed_side(dtype, target),
    )
    if name in unit:
        return name
    f = unit.function(
        name,
        parameters(tile="ptr", source="ptr", stride="i64", rows="i64", columns="i64"),
        linkage=linkage,
    )
    tile, source, stride, rows, columns = f.parameters
    with f.loop(0, rows, size, "row") as row, f.loop(0, columns, size, "column") as column:
        top, left = f.least(row, f.add(rows, -size)), f.least(column, f.add(columns, -size))
        pointer, lines = f.offset(source, f.add(f.multiply(top, stride), left), element), []
        for _ in range(size):
            lines.append(f.load(vector_type(size, element), pointer, dtype.nbytes))
            pointer = f.offset(pointer, stride, element)
        lines = _transposed(f, lines, min(_LANE_BYTES // dtype.nbytes, size))
        corner = f.offset(tile, f.add(f.multiply(left, TILE), top), element)
        for number, line in enumerate(lines):
            f.store(line, f.offset(corner, number * TILE, element), dtype.nbytes)
    f.ret()
    return name


def _transposed(f: Function, lines: list[Value], side: int) -> list[Value]:
    """First each square of this side by itself, and then the squares as wholes."""
    size = len(lines)
    squares = [_interleaved(f, lines[n : n + side], 1) for n in range(0, size, side)]
    columns = [_interleaved(f, [square[n] for square in squares], side) for n in range(side)]
    return [columns[n % side][n // side] for n in range(size)]


def _interleaved(f: Function, lines: list[Value], run: int) -> list[Value]:
    """Transposes runs of lanes. Each perfect shuffle rotates their index by one bit."""
    count, width = len(lines), lines[0].width
    picks = [
        first + n // 2 * run + n % 2 * width + lane
        for first in range(0, width, count * run)
        for n in range(count)
        for lane in range(run)
    ]
    for _ in range(count.bit_length() - 1):
        lines = [
            f.shuffle(a, b, [pick + start for pick in picks])
            for a, b in zip(lines[: count // 2], lines[count // 2 :], strict=True)
            for start in (0, count // 2 * run)
        ]
    return lines
