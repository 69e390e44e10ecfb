"""Parts of an axis, and the cutting of several axes into tasks or tiles."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hlotext.backend.cpu.emit.llvm import Function, Int
from hlotext.kernel.index import Axis, Index, weighted_sum
from hlotext.rounding import ceil_div, round_up


class Range(NamedTuple):
    start: Int
    length: Int
    sizes: frozenset[int]
    """Every value that length can have. Each ragged vector tail gets code of its own."""


Ranges = dict[Axis, Range]
"""An axis that is left out is whole."""


def whole(axis: Axis) -> Range:
    return Range(0, axis.extent, frozenset([axis.extent]))


def balanced(extent: int, most: int, multiple: int = 1) -> int:
    """A block size near `most` that leaves no tiny last block."""
    return min(extent, round_up(ceil_div(extent, ceil_div(extent, max(most, 1))), multiple))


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


class Grid:
    """Axes, outermost first, each with the size of its blocks."""

    def __init__(self, sizes: dict[Axis, int]) -> None:
        self.sizes = sizes
        self.count = math.prod(ceil_div(axis.extent, size) for axis, size in sizes.items())
        self.volume = math.prod(sizes.values())

    @classmethod
    def of_volume(cls, axes: Sequence[Axis], volume: int, multiple: int = 1) -> Grid:
        """Contiguous cells of about this many points. `multiple` is for the last axis."""
        sizes: dict[Axis, int] = {}
        for axis in reversed(axes):
            sizes[axis] = balanced(axis.extent, volume, 1 if sizes else multiple)
            volume = volume // axis.extent if sizes[axis] == axis.extent else 1
        return cls(dict(reversed(sizes.items())))

    def cell(self, f: Function, number: Int) -> Ranges:
        ranges: Ranges = {}
        rest = self.count
        for axis, size in self.sizes.items():
            rest //= ceil_div(axis.extent, size)
            if size >= axis.extent:
                ranges[axis] = whole(axis)
                continue
            block, number = f.divide(number, rest), f.remainder(number, rest)
            ranges[axis] = block_at(f, whole(axis), f.multiply(block, size), size)
        return ranges

    def index(self, stride: int = 1) -> Index:
        """A point's place in its cell, plus `origin`."""
        return weighted_sum([(axis.index, weight) for axis, weight in self._weights(stride)])

    def origin(self, f: Function, ranges: Ranges, stride: int = 1) -> Int:
        total: Int = 0
        for axis, weight in self._weights(stride):
            total = f.add(total, f.multiply(ranges[axis].start, weight))
        return total

    def points(self, f: Function, ranges: Ranges) -> Int:
        total: Int = 1
        for axis in self.sizes:
            total = f.multiply(total, ranges[axis].length)
        return total

    def _weights(self, stride: int) -> Iterator[tuple[Axis, int]]:
        rest = self.volume
        for axis, size in self.sizes.items():
            rest //= size
            yield axis, rest * stride
