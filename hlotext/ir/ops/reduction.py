"""Ops that apply a computation to the elements of arrays."""

from __future__ import annotations

from typing import TYPE_CHECKING

from hlotext.ir import dtypes
from hlotext.ir.attributes import Dims, Window
from hlotext.ir.errors import ShapeError
from hlotext.ir.ops.base import Op, op
from hlotext.ir.ops.rules import (
    Shapes,
    Stated,
    arrays,
    axes_of,
    braces,
    check_axes,
    check_call,
    check_reducer,
    check_same_dims,
    expect,
    given_array,
    one_or_tuple,
    other_axes,
    resized,
    shape_of,
    single_axis,
    window_positions,
)
from hlotext.ir.shapes import AnyShape, Shape, TupleShape

if TYPE_CHECKING:
    from hlotext.ir.module import Computation


def _reduced_inputs(operands: Shapes, reducer: Computation) -> list[Shape]:
    """Checks the operands (inputs..., inits...) and gives the inputs."""
    shapes = arrays(operands, at_least=2)
    count = len(shapes) // 2
    if len(shapes) % 2:
        raise ShapeError(f"needs n arrays and n init values, but has {len(shapes)} operands")
    inputs = shapes[:count]
    check_same_dims(inputs)
    for number, x in enumerate(inputs, count):
        expect(shapes[number], Shape(x.dtype), "the init value", operand=number)
    check_reducer("to_apply", reducer, inputs)
    return inputs


@op("reduce")
class Reduce(Op):
    """reduce(xs..., inits...) folds the axes in dimensions away, in any order.

    to_apply gets all the accumulators, then all the elements.
    """

    dimensions: Dims
    to_apply: Computation

    def infer(self, operands: Shapes, stated: Stated) -> AnyShape:
        inputs = _reduced_inputs(operands, self.to_apply)
        first = inputs[0]
        check_axes("dimensions", self.dimensions, first.rank, first)
        kept = axes_of(first, other_axes(first, self.dimensions))
        return one_or_tuple([shape_of(x.dtype, kept) for x in inputs])


@op("reduce-window")
class ReduceWindow(Op):
    """reduce-window(xs..., inits...) reduces each place of a sliding window, as in pooling.

    Padding and the holes of a dilation count as the init value.
    """

    window: Window
    to_apply: Computation

    def infer(self, operands: Shapes, stated: Stated) -> AnyShape:
        inputs = _reduced_inputs(operands, self.to_apply)
        dims = window_positions(inputs[0].dims, self.window)
        return one_or_tuple([resized(x, dims) for x in inputs])


@op("select-and-scatter", 3)
class SelectAndScatter(Op):
    """select-and-scatter(x, source, init) is the gradient of pooling.

    At each place of the window, select picks one element of x (true keeps the earlier one), and
    scatter combines that place's source value into the result there. The result starts as init.
    """

    window: Window
    select: Computation
    scatter: Computation

    def infer(self, operands: Shapes, stated: Stated) -> Shape:
        x, source, init = arrays(operands)
        element = Shape(x.dtype)
        expect(source, x.with_dims(window_positions(x.dims, self.window)), "the source", operand=1)
        expect(init, element, "the init value", operand=2)
        check_call("select", self.select, [element, element], Shape(dtypes.PRED))
        check_reducer("scatter", self.scatter, [x])
        return x.with_dtype(x.dtype)


@op("map")
class Map(Op):
    """Applies a computation on scalars to the operands' elements at each index."""

    to_apply: Computation
    dimensions: Dims = ()

    def infer(self, operands: Shapes, stated: Stated) -> Shape:
        inputs = arrays(operands, at_least=1)
        check_same_dims(inputs)
        if self.dimensions not in ((), tuple(range(inputs[0].rank))):
            needed = braces(range(inputs[0].rank))
            raise ShapeError(f"dimensions must be {needed}, but is {braces(self.dimensions)}")
        element = Shape(given_array(self.to_apply.root.shape).dtype)
        check_call("to_apply", self.to_apply, [Shape(x.dtype) for x in inputs], element)
        return inputs[0].with_dtype(element.dtype)


@op("scan")
class Scan(Op):
    """scan(xs..., inits...) steps along one axis and gives (stacked outputs..., last carries...).

    to_apply maps (slices of xs..., carries...) to (outputs..., next carries...).
    """

    dimensions: Dims
    num_carries: int
    to_apply: Computation
    is_reverse: bool = False
    is_associative: bool | None = None

    def infer(self, operands: Shapes, stated: Stated) -> AnyShape:
        if not 0 <= self.num_carries < len(operands):
            raise ShapeError(
                f"num_carries must be from 0 to {len(operands) - 1}, to leave an operand to scan, "
                f"but is {self.num_carries}"
            )
        count = len(operands) - self.num_carries
        inputs, carries = arrays(operands[:count]), list(operands[count:])
        axis = single_axis(self.dimensions, inputs[0])
        for number, x in enumerate(inputs):
            if x.dims[axis : axis + 1] != (inputs[0].dims[axis],):
                message = f"{inputs[0]} and {x} must have one size along axis {axis}"
                raise ShapeError(message, operand=number)
        slices = [shape_of(x.dtype, axes_of(x, other_axes(x, [axis]))) for x in inputs]
        root = self.to_apply.root.shape
        results = root.elements if isinstance(root, TupleShape) else (root,)
        outputs = [given_array(y) for y in results[: max(0, len(results) - len(carries))]]
        pack = TupleShape if isinstance(root, TupleShape) else one_or_tuple
        check_call("to_apply", self.to_apply, [*slices, *carries], pack((*outputs, *carries)))
        stacked = []
        for y in outputs:
            check_axes("dimensions", [axis], y.rank + 1, f"the stack of {y}")
            axes = axes_of(y, range(y.rank))
            axes[axis:axis] = axes_of(inputs[0], [axis])
            stacked.append(shape_of(y.dtype, axes))
        return pack((*stacked, *carries))


@op("sort")
class Sort(Op):
    """Sorts the operands together along the one axis in dimensions.

    to_apply says whether one position comes before another, and gets two elements of each
    operand: (lhs0, rhs0, lhs1, rhs1, ...). Ties keep their order with is_stable=true.
    """

    dimensions: Dims
    to_apply: Computation
    is_stable: bool = False

    def infer(self, operands: Shapes, stated: Stated) -> AnyShape:
        inputs = arrays(operands, at_least=1)
        check_same_dims(inputs)
        single_axis(self.dimensions, inputs[0])
        pairs = [Shape(x.dtype) for x in inputs for _ in range(2)]
        check_call("to_apply", self.to_apply, pairs, Shape(dtypes.PRED))
        return one_or_tuple([x.with_dtype(x.dtype) for x in inputs])


@op("topk", 1)
class Topk(Op):
    """(values, s32 indices) of the k largest or smallest elements along the last axis.

    Floats are in total order, and in a tie the lower index comes first.
    """

    k: int
    largest: bool = True
    is_stable: bool | None = None

    def infer(self, operands: Shapes, stated: Stated) -> TupleShape:
        (x,) = arrays(operands)
        if not x.rank or x.dtype.is_complex:
            raise ShapeError(f"needs real elements along an axis, but has {x}", operand=0)
        if not 0 <= self.k <= x.dims[-1]:
            raise ShapeError(f"k must be from 0 to {x.dims[-1]}, but is {self.k}", operand=0)
        values = resized(x, (*x.dims[:-1], self.k))
        return TupleShape((values, values.with_dtype(dtypes.S32)))
