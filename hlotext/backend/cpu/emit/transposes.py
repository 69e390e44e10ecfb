"""Transposes a tile in registers, so that a loop can then read it contiguously."""

from __future__ import annotations

from hlotext.backend.cpu.emit.llvm import Unit, parameters, vector_type
from hlotext.backend.cpu.schedule.loops import TILE, transposed_side
from hlotext.ir.dtypes import DType
from hlotext.target import Target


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
        half = size // 2
        for _ in range(size.bit_length() - 1):  # Each perfect shuffle rotates the index by one bit.
            lines = [
                f.shuffle(a, b, [start + lane // 2 + lane % 2 * size for lane in range(size)])
                for a, b in zip(lines[:half], lines[half:], strict=True)
                for start in (0, half)
            ]
        corner = f.offset(tile, f.add(f.multiply(left, TILE), top), element)
        for number, line in enumerate(lines):
            f.store(line, f.offset(corner, number * TILE, element), dtype.nbytes)
    f.ret()
    return name
