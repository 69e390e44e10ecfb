"""Ops that rearrange elements in a way that is known at compile time."""

from __future__ import annotations

import math

from hlotext.ir.attributes import Dims, Padding, SliceRange
from hlotext.ir.errors import ShapeError
from hlotext.ir.ops.base import Op, op
from hlotext.ir.ops.rules import (
    Shapes,
    Stated,
    arrays,
    axes_of,
    check_axes,
    check_extent,
    check_length,
    expect,
    fits,
    given_array,
    resized,
    shape_of,
    single_axis,
)
from hlotext.ir.placement import layout_of, stored_count, stored_width
from hlotext.ir.shapes import AnyShape, Shape


@op("bitcast", 1)
class Bitcast(Op):
    """The operand's bytes, as its layout places them, read with the result's shape and layout.

    The padding of tiles reads as zeros.
    """

    def infer(self, operands: Shapes, stated: Stated) -> Shape:
        (x,) = arrays(operands)
        result = given_array(stated)
        for layout in map(layout_of, (x, result)):
            if layout.tail_alignment < 1 or any(0 in t or t[-1:] < (1,) for t in layout.tiles):
                raise ShapeError(f"needs sizes of at least 1 in {layout}, and no * to end a tile")
        # XLA counts the padding of tiles on a TPU, and not elsewhere.
        if x.size * stored_width(x) != result.size * stored_width(result):
            old, new = (stored_count(y) * stored_width(y) for y in (x, result))
            if old != new or not x.size:
                raise ShapeError(
                    f"must keep the number of bits, but {result} has {new} and {x} has {old}",
                    operand=0,
                )
        return result


@op("broadcast", 1)
class Broadcast(Op):
    """Repeats the operand along new axes. Its axis i becomes axis dimensions[i] of the result."""

    dimensions: Dims = ()

    def infer(self, operands: Shapes, stated: Stated) -> Shape:
        (x,) = arrays(operands)
        result = given_array(stated)
        check_length("dimensions", self.dimensions, x)
        check_axes("dimensions", self.dimensions, result.rank, result)
        for axis, target in enumerate(self.dimensions):
            if x.dims[axis] != result.dims[target]:
                raise ShapeError(
                    f"axis {axis} of {x} becomes axis {target} of {result}, so their sizes must "
                    f"be equal, but are {x.dims[axis]} and {result.dims[target]}",
                    operand=0,
                )
        return result.with_dtype(x.dtype)


@op("concatenate")
class Concatenate(Op):
    """Joins the operands along the one axis in dimensions."""

    dimensions: Dims

    def infer(self, operands: Shapes, stated: Stated) -> Shape:
        parts = arrays(operands, at_least=1)
        first = parts[0]
        axis = single_axis(self.dimensions, first)
        before, after = first.dims[:axis], first.dims[axis + 1 :]
        for number, x in enumerate(parts):
            size = x.dims[axis] if x.rank == first.rank else first.dims[axis]
            if not fits(x, first.with_dims((*before, size, *after))):
                message = f"operands may differ only along axis {axis}, but are {first} and {x}"
                raise ShapeError(message, operand=number)
        dynamic = frozenset[int]().union(*(x.dynamic for x in parts))
        return Shape(first.dtype, (*before, sum(x.dims[axis] for x in parts), *after), dynamic)


@op("copy", 1)
class Copy(Op):
    """The same value, perhaps in another layout."""

    def infer(self, operands: Shapes, stated: Stated) -> AnyShape:
        return operands[0]


@op("pad", 2)
class Pad(Op):
    """pad(x, value) puts the value before, after and between elements: low_high_interior.

    Interior padding goes in first. A negative edge then crops the result.
    """

    padding: tuple[Padding, ...]

    def infer(self, operands: Shapes, stated: Stated) -> Shape:
        x, value = arrays(operands)
        expect(value, Shape(x.dtype), "the padding value", operand=1)
        check_length("padding", self.padding, x)
        dims = []
        for axis, (low, high, interior) in enumerate(self.padding):
            if interior < 0:
                raise ShapeError(f"interior padding must not be negative, but is {interior}")
            spread = x.dims[axis] + max(x.dims[axis] - 1, 0) * interior
            check_extent("padding", abs(low) + spread + abs(high), interior)
            if low + spread + high < 0:
                message = f"padding leaves axis {axis} of {x} with size {low + spread + high}"
                raise ShapeError(message, operand=0)
            dims.append(low + spread + high)
        return resized(x, dims)


@op("reshape", 1)
class Reshape(Op):
    """The same elements in row-major order, with the result's sizes."""

    inferred_dimension: int | None = None

    def infer(self, operands: Shapes, stated: Stated) -> Shape:
        (x,) = arrays(operands)
        result = given_array(stated)
        if result.size != x.size:
            raise ShapeError(
                f"must keep the element count, but {result} has {result.size} and {x} has {x.size}",
                operand=0,
            )
        if self.inferred_dimension not in (None, -1):
            check_axes("inferred_dimension", [self.inferred_dimension or 0], result.rank, result)
        return result.with_dtype(x.dtype)


def reshaped_axis(op: Reshape, x: Shape, result: Shape, axis: int) -> int:
    """The axis of a reshape's result that shrinks when this dynamic axis of its operand does."""
    before = math.prod(x.dims[:axis])
    through = before * x.dims[axis]
    overlapping = [
        target
        for target in range(result.rank)
        if math.prod(result.dims[:target]) < through
        and math.prod(result.dims[: target + 1]) > before
    ]
    marked = [t for t in overlapping if t in result.dynamic or t == op.inferred_dimension]
    return (marked or overlapping or sorted(result.dynamic) or [0])[0]


@op("reverse", 1)
class Reverse(Op):
    """Reverses the order of the elements along each axis in dimensions."""

    dimensions: Dims

    def infer(self, operands: Shapes, stated: Stated) -> Shape:
        (x,) = arrays(operands)
        check_axes("dimensions", self.dimensions, x.rank, x)
        return x.with_dtype(x.dtype)


@op("slice", 1)
class Slice(Op):
    """Takes [start:limit:stride] of each axis."""

    slice: tuple[SliceRange, ...]

    def infer(self, operands: Shapes, stated: Stated) -> Shape:
        (x,) = arrays(operands)
        check_length("slice", self.slice, x)
        axes = []
        for axis, (start, limit, stride) in enumerate(self.slice):
            if not 0 <= start <= limit <= x.dims[axis]:
                raise ShapeError(
                    f"axis {axis} of {x} needs 0 <= start <= limit <= {x.dims[axis]}, "
                    f"but has [{start}:{limit}]",
                    operand=0,
                )
            if stride < 1:
                raise ShapeError(f"a stride must be at least 1, but is {stride}")
            check_extent("a stride", stride)
            size = -((start - limit) // stride)
            axes.append((size, axis in x.dynamic and size != 1))
        return shape_of(x.dtype, axes)


@op("transpose", 1)
class Transpose(Op):
    """Axis i of the result is axis dimensions[i] of the operand."""

    dimensions: Dims

    def infer(self, operands: Shapes, stated: Stated) -> Shape:
        (x,) = arrays(operands)
        check_length("dimensions", self.dimensions, x)
        check_axes("dimensions", self.dimensions, x.rank, x)
        return shape_of(x.dtype, axes_of(x, self.dimensions))
