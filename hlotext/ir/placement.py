"""Where a layout puts an array's elements in memory. Only a bitcast can tell."""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import NamedTuple

from hlotext.ir.shapes import COMBINED, Layout, Shape


class Tiling(NamedTuple):
    """One tile of a layout. T(2,4) pads [7,3,10] to [7,4,12], and stores that as [7,2,3,2,4]."""

    dims: tuple[int, ...]
    """The array that is tiled, with the axes that the tile combines as one."""
    tile: tuple[int, ...]
    """The tile's size on each of the last axes."""

    @property
    def outer(self) -> tuple[int, ...]:
        return self.dims[: len(self.dims) - len(self.tile)]

    @property
    def counts(self) -> tuple[int, ...]:
        """How many tiles cover each of the last axes."""
        inner = self.dims[len(self.outer) :]
        return tuple(-(-size // step) for size, step in zip(inner, self.tile, strict=True))

    @property
    def stored(self) -> tuple[int, ...]:
        return self.outer + self.counts + self.tile


def layout_of(shape: Shape) -> Layout:
    return shape.layout or Layout(tuple(reversed(range(shape.rank))))


def tilings(shape: Shape) -> list[Tiling]:
    """The steps from the array, transposed to major-to-minor order, to its memory."""
    layout, steps = layout_of(shape), []
    dims = tuple(shape.dims[axis] for axis in reversed(layout.minor_to_major))
    for tile in layout.tiles:
        dims = (1,) * (len(tile) - len(dims)) + dims
        split = len(dims) - len(tile)
        merged, run = list(dims[:split]), 1
        for size, step in zip(dims[split:], tile, strict=True):
            run *= size
            if step != COMBINED:
                merged.append(run)
                run = 1
        steps.append(Tiling(tuple(merged), tuple(step for step in tile if step != COMBINED)))
        dims = steps[-1].stored
    return steps


def stored_count(shape: Shape) -> int:
    """The number of elements in memory, padding included."""
    layout = layout_of(shape)
    count = math.prod(tilings(shape)[-1].stored) if layout.tiles else shape.size
    return count + -count % layout.tail_alignment


def stored_width(shape: Shape) -> int:
    """The bits that one element takes in memory."""
    is_packed = layout_of(shape).element_bits == shape.dtype.bits
    return shape.dtype.bits if is_packed else 8 * shape.dtype.nbytes


def repacks(x: Shape, result: Shape) -> bool:
    """Whether a bitcast splits or joins elements that share a byte."""
    old, new = stored_width(x), stored_width(result)
    return old != new and min(old, new) < 8


def placement(shape: Shape) -> Hashable:
    """Equal for two layouts of one shape that put each element in the same place."""
    layout = layout_of(shape)
    return layout.minor_to_major, layout.tiles, layout.tail_alignment, stored_width(shape)
