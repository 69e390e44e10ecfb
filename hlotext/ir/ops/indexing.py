"""Ops whose indices or sizes are values, known only at run time."""

from __future__ import annotations

from typing import TYPE_CHECKING

from hlotext.ir import dtypes
from hlotext.ir.attributes import Dims
from hlotext.ir.errors import ShapeError
from hlotext.ir.ops.base import Op, op
from hlotext.ir.ops.rules import (
    Axis,
    Shapes,
    Stated,
    arrays,
    axes_of,
    braces,
    check_axes,
    check_integer,
    check_length,
    check_reducer,
    check_same_dims,
    counted,
    expect,
    given_array,
    one_or_tuple,
    other_axes,
    shape_of,
    single_axis,
)
from hlotext.ir.shapes import AnyShape, Shape

if TYPE_CHECKING:
    from hlotext.ir.module import Computation


def _check_starts(x: Shape, starts: list[Shape], first_number: int) -> None:
    if len(starts) != x.rank:
        message = f"needs one scalar start for each axis of {x}, but has {len(starts)}"
        raise ShapeError(message, operand=0)
    for number, start in enumerate(starts, first_number):
        check_integer(start, "a start", number)
        expect(start, Shape(starts[0].dtype), "each start", operand=number)


def _check_window(name: str, sizes: Dims, x: Shape) -> None:
    check_length(name, sizes, x)
    if not all(0 <= size <= whole for size, whole in zip(sizes, x.dims, strict=True)):
        raise ShapeError(f"{name} must fit inside {x}, but has sizes {braces(sizes)}", operand=0)


@op("dynamic-slice")
class DynamicSlice(Op):
    """dynamic-slice(x, starts...) takes a window of x. Starts are clamped so that it fits."""

    dynamic_slice_sizes: Dims

    def infer(self, operands: Shapes, stated: Stated) -> Shape:
        x, *starts = arrays(operands, at_least=1)
        _check_starts(x, starts, 1)
        sizes = self.dynamic_slice_sizes
        _check_window("dynamic_slice_sizes", sizes, x)
        return Shape(x.dtype, sizes, frozenset(a for a in x.dynamic if sizes[a] == x.dims[a]))


@op("dynamic-update-slice")
class DynamicUpdateSlice(Op):
    """dynamic-update-slice(x, update, starts...) is x with one window replaced.

    Starts are clamped so that the update fits.
    """

    def infer(self, operands: Shapes, stated: Stated) -> Shape:
        x, update, *starts = arrays(operands, at_least=2)
        _check_starts(x, starts, 2)
        expect(update, update.with_dtype(x.dtype), "the update", operand=1)
        _check_window("the update", update.dims, x)
        return x.with_dtype(x.dtype)


def _index_batch(indices: Shape, vector_axis: int, name: str, mapped: Dims, at: int) -> list[Axis]:
    """The axes of a gather's or a scatter's indices that count index vectors."""
    check_integer(indices, "the indices", at)
    if not 0 <= vector_axis <= indices.rank:
        raise ShapeError(
            f"index_vector_dim must be from 0 to {indices.rank} for {indices}, but is {vector_axis}"
        )
    length = indices.dims[vector_axis] if vector_axis < indices.rank else 1
    if len(mapped) != length:
        message = f"{name} needs {counted(length, 'entry')} for {indices}, but has {len(mapped)}"
        raise ShapeError(message, operand=at)
    return axes_of(indices, other_axes(indices, [vector_axis]))


def _check_batching(x: Shape, axes: Dims, indices: Shape, paired: Dims, vector_axis: int) -> None:
    check_axes("the indices' batching dims", paired, indices.rank, indices)
    if vector_axis in paired:
        raise ShapeError(f"index_vector_dim={vector_axis} cannot be a batching axis too")
    sizes, paired_sizes = [x.dims[a] for a in axes], [indices.dims[a] for a in paired]
    if sizes != paired_sizes:
        raise ShapeError(
            f"batching axes must pair up, but have sizes {braces(sizes)} in {x} "
            f"and {braces(paired_sizes)} in {indices}"
        )


def _check_sorted(name: str, axes: Dims) -> None:
    if list(axes) != sorted(axes):
        raise ShapeError(f"{name} must be in rising order, but is {braces(axes)}")


@op("gather", 2)
class Gather(Op):
    """gather(x, indices) takes one window of x, of slice_sizes, for each index vector.

    Entry k of a vector is the start along axis start_index_map[k], clamped so that the window
    fits. The window's axes, less the collapsed and batching ones, stand at offset_dims in the
    result; the other axes of the result are those of the indices, less index_vector_dim.
    An empty x gives zeros.
    """

    offset_dims: Dims
    collapsed_slice_dims: Dims
    start_index_map: Dims
    index_vector_dim: int
    slice_sizes: Dims
    operand_batching_dims: Dims = ()
    start_indices_batching_dims: Dims = ()
    indices_are_sorted: bool = False

    def infer(self, operands: Shapes, stated: Stated) -> Shape:
        x, indices = arrays(operands)
        batching = self.operand_batching_dims
        sizes = self.slice_sizes
        vector = self.index_vector_dim
        batch = _index_batch(indices, vector, "start_index_map", self.start_index_map, 1)
        _check_window("slice_sizes", sizes, x)
        dropped = self.collapsed_slice_dims + batching
        check_axes("collapsed_slice_dims (with operand_batching_dims)", dropped, x.rank, x)
        started = self.start_index_map + batching
        check_axes("start_index_map (with operand_batching_dims)", started, x.rank, x)
        _check_batching(x, batching, indices, self.start_indices_batching_dims, vector)
        kept = other_axes(x, dropped)
        if len(self.offset_dims) != len(kept):
            raise ShapeError(
                f"offset_dims needs {counted(len(kept), 'entry')}, one for each axis of {x} "
                f"that is not collapsed or batching, but has {len(self.offset_dims)}"
            )
        check_axes("offset_dims", self.offset_dims, len(batch) + len(kept), "the result")
        _check_sorted("offset_dims", self.offset_dims)
        for position, axis in zip(self.offset_dims, kept, strict=True):
            batch.insert(position, (sizes[axis], axis in x.dynamic and sizes[axis] == x.dims[axis]))
        result = shape_of(x.dtype, batch)
        for axis in dropped:
            # An empty window has no element to give, but an empty operand gives zeros.
            if sizes[axis] > 1 or (sizes[axis] == 0 and result.size and x.size):
                raise ShapeError(
                    f"slice_sizes must be 1 on the collapsed or batching axis {axis}, "
                    f"but is {sizes[axis]}"
                )
        return result


@op("scatter")
class Scatter(Op):
    """scatter(xs..., indices, updates...) combines one window of updates into x for each index.

    Entry k of an index vector is the start along axis scatter_dims_to_operand_dims[k]. A window
    that is even partly out of range is dropped. to_apply gets (current..., update...), and
    repeated indices apply in any order.
    """

    update_window_dims: Dims
    inserted_window_dims: Dims
    scatter_dims_to_operand_dims: Dims
    index_vector_dim: int
    to_apply: Computation
    input_batching_dims: Dims = ()
    scatter_indices_batching_dims: Dims = ()
    indices_are_sorted: bool = False
    unique_indices: bool = False

    def infer(self, operands: Shapes, stated: Stated) -> AnyShape:
        shapes = arrays(operands, at_least=3)
        count = len(shapes) // 2
        if len(shapes) % 2 == 0:
            raise ShapeError(f"needs n arrays, indices and n updates, but has {len(shapes)} in all")
        targets, indices, updates = shapes[:count], shapes[count], shapes[count + 1 :]
        check_same_dims(targets)
        check_same_dims(updates, count + 1)
        for number, (x, update) in enumerate(zip(targets, updates, strict=True), count + 1):
            expect(update, update.with_dtype(x.dtype), "the updates", operand=number)
        self._check_axes(targets[0], indices, updates[0], count)
        check_reducer("to_apply", self.to_apply, targets)
        return one_or_tuple([x.with_dtype(x.dtype) for x in targets])

    def _check_axes(self, x: Shape, indices: Shape, updates: Shape, count: int) -> None:
        batching, window = self.input_batching_dims, self.update_window_dims
        mapped, vector = self.scatter_dims_to_operand_dims, self.index_vector_dim
        batch = _index_batch(indices, vector, "scatter_dims_to_operand_dims", mapped, count)
        dropped = self.inserted_window_dims + batching
        check_axes("inserted_window_dims (with input_batching_dims)", dropped, x.rank, x)
        name = "scatter_dims_to_operand_dims (with input_batching_dims)"
        check_axes(name, mapped + batching, x.rank, x)
        _check_batching(x, batching, indices, self.scatter_indices_batching_dims, vector)
        check_axes("update_window_dims", window, updates.rank, updates)
        _check_sorted("update_window_dims", window)
        kept = other_axes(x, dropped)
        if len(window) != len(kept):
            raise ShapeError(
                f"update_window_dims needs {counted(len(kept), 'entry')}, one for each axis of "
                f"{x} that is not inserted or batching, but has {len(window)}"
            )
        for axis, target in zip(window, kept, strict=True):
            if updates.dims[axis] > x.dims[target]:
                message = f"axis {axis} of the updates {updates} must fit in axis {target} of {x}"
                raise ShapeError(message, operand=count + 1)
        found = [updates.dims[axis] for axis in other_axes(updates, window)]
        needed = [size for size, _ in batch]
        if found != needed:
            raise ShapeError(
                f"outside update_window_dims, the updates need the sizes {braces(needed)} "
                f"of the indices {indices}, but have {braces(found)}",
                operand=count + 1,
            )


_SIZE = Shape(dtypes.S32)


@op("get-dimension-size", 1)
class GetDimensionSize(Op):
    """The size that the one axis in dimensions has at run time."""

    dimensions: Dims

    def infer(self, operands: Shapes, stated: Stated) -> Shape:
        (x,) = arrays(operands)
        if x.dims[single_axis(self.dimensions, x)] > dtypes.S32.max:
            raise ShapeError(f"the size of that axis of {x} does not fit in s32", operand=0)
        return _SIZE


@op("set-dimension-size", 2)
class SetDimensionSize(Op):
    """set-dimension-size(x, size) is x, with only the first size entries of one axis counting."""

    dimensions: Dims

    def infer(self, operands: Shapes, stated: Stated) -> Shape:
        x, size = arrays(operands)
        expect(size, _SIZE, "the size", operand=1)
        return Shape(x.dtype, x.dims, x.dynamic | {single_axis(self.dimensions, x)})


@op("dynamic-reshape")
class DynamicReshape(Op):
    """dynamic-reshape(x, sizes...) is a reshape to sizes that lie within the result's bounds."""

    def infer(self, operands: Shapes, stated: Stated) -> Shape:
        x, *sizes = arrays(operands, at_least=1)
        result = given_array(stated)
        if len(sizes) != result.rank:
            raise ShapeError(f"needs one size for each axis of {result}, but has {len(sizes)}")
        for number, size in enumerate(sizes, 1):
            expect(size, _SIZE, "each size", operand=number)
        if result.size != x.size:
            message = f"must keep the bound on elements, but {result} has {result.size}"
            raise ShapeError(f"{message} and {x} has {x.size}", operand=0)
        return result.with_dtype(x.dtype)
