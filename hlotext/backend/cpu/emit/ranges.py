"""Parts of an axis, as the generated code walks the cells of a grid."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from hlotext.backend.cpu.emit.llvm import Function, Int
from hlotext.backend.cpu.schedule.grid import Grid
from hlotext.kernel.index import Axis
from hlotext.rounding import ceil_div


class Range(NamedTuple):
    start: Int
    length: Int
    sizes: frozenset[int]
    """Every value that length can have. Each ragged vector tail gets code of its own."""


Ranges = dict[Axis, Range]
"""An axis that is left out is whole."""


def whole(axis: Axis) -> Range:
    return Range(0, axis.extent, frozenset([axis.extent]))


def block_at(f: Function, outer: Range, start: Int, size: int) -> Range:
    sizes = {min(size, total) for total in outer.sizes} | {total % size for total in outer.sizes}
    sizes.discard(0)
    if len(sizes) == 1:
        return Range(start, min(sizes), frozenset(sizes))
    rest = f.subtract(f.add(outer.start, outer.length), start)
    return Range(start, f.least(rest, size), frozenset(sizes))


def blocks(f: Function, outer: Range, size: int, hint: str) -> Iterator[Range]:
    """Emits a loop around the caller's loop body."""
    if size >= max(outer.sizes):
        yield outer
        return
    with f.loop(outer.start, outer.length, size, hint) as start:
        yield block_at(f, outer, start, size)


def cell(f: Function, grid: Grid, number: Int) -> Ranges:
    ranges: Ranges = {}
    rest = grid.count
    for axis, size in grid.sizes.items():
        rest //= ceil_div(axis.extent, size)
        if size >= axis.extent:
            ranges[axis] = whole(axis)
            continue
        block, number = f.divide(number, rest), f.remainder(number, rest)
        ranges[axis] = block_at(f, whole(axis), f.multiply(block, size), size)
    return ranges


def origin(f: Function, grid: Grid, ranges: Ranges, stride: int = 1) -> Int:
    """The grid's index at the first point of the ranges."""
    total: Int = 0
    for axis, weight in grid.weights(stride):
        total = f.add(total, f.multiply(ranges[axis].start, weight))
    return total


def points(f: Function, grid: Grid, ranges: Ranges) -> Int:
    total: Int = 1
    for axis in grid.sizes:
        total = f.multiply(total, ranges[axis].length)
    return total
