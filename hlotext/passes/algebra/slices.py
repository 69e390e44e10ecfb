"""Slices, pads, reversals and concatenations."""

from __future__ import annotations

from typing import Any

from hlotext.ir import ops
from hlotext.ir.attributes import Padding, SliceRange
from hlotext.ir.dtypes import S64
from hlotext.ir.module import Instruction
from hlotext.passes.algebra.updates import window_of
from hlotext.passes.queries import constant_array, integer_value
from hlotext.passes.rewriter import Rewriter, RuleSet

_MOST_PARTS = 128
"""A kernel has a loop and an argument for each, and LLVM's time grows with their square."""

rules = RuleSet()


def _range(start: int, count: int, stride: int) -> SliceRange:
    if count <= 1:
        return SliceRange(start, start + count)
    return SliceRange(start, start + (count - 1) * stride + 1, stride)


@rules.on(ops.Slice, ops.DynamicSlice)
def drop_whole_slice(b: Rewriter, root: Instruction, op: ops.Op) -> Instruction | None:
    """x[:] => x"""
    x = root.operands[0]
    return x if x.dims == root.dims else None


@rules.on(ops.Slice)
def merge_slices(b: Rewriter, root: Instruction, op: ops.Slice) -> Instruction | None:
    """x[a:b][c:d] => x[a+c:a+d]"""
    inner = root.operands[0]
    if not isinstance(inner.op, ops.Slice) or 0 in root.dims:
        return None
    ranges = [
        _range(first.start + second.start * first.stride, count, first.stride * second.stride)
        for first, second, count in zip(inner.op.slice, op.slice, root.dims, strict=True)
    ]
    return b.slice(inner.operands[0], ranges)


@rules.on(ops.Slice)
def slice_of_broadcast(b: Rewriter, root: Instruction, op: ops.Slice) -> Instruction | None:
    """broadcast(x)[a:b] => broadcast(x[a:b]) and iota[:b] => iota"""
    inner = root.operands[0]
    if isinstance(inner.op, ops.Broadcast):
        x = b.slice(inner.operands[0], [op.slice[axis] for axis in inner.op.dimensions])
        return b.broadcast(x, root.dims, inner.op.dimensions)
    if isinstance(inner.op, ops.Iota):
        start, _, stride = op.slice[inner.op.iota_dimension]
        if (start, stride) == (0, 1):
            return b.iota(root.dtype, root.dims, inner.op.iota_dimension)
    return None


@rules.on(ops.Slice)
def slice_of_concatenate(b: Rewriter, root: Instruction, op: ops.Slice) -> Instruction | None:
    """concatenate(x, y)[a:b] => x[a:b], where the slice lies within one operand"""
    inner = root.operands[0]
    if not isinstance(inner.op, ops.Concatenate) or 0 in root.dims:
        return None
    (axis,) = inner.op.dimensions
    start, _, stride = op.slice[axis]
    for part in inner.operands:
        if start < part.dims[axis]:
            within = _range(start, root.dims[axis], stride)
            if within.limit > part.dims[axis]:
                return None
            return b.slice(part, [*op.slice[:axis], within, *op.slice[axis + 1 :]])
        start -= part.dims[axis]
    return None


@rules.on(ops.DynamicSlice)
def constant_starts(b: Rewriter, root: Instruction, op: ops.DynamicSlice) -> Instruction | None:
    """dynamic-slice(x, constants) => slice(x), with each start clamped"""
    x, *starts = root.operands
    if len(starts) != len(x.dims):
        return None
    ranges = []
    for start, size, count in zip(starts, x.dims, root.dims, strict=True):
        first = 0 if count == size else integer_value(start)
        if first is None:
            return None
        first = min(max(first, 0), size - count)
        ranges.append(SliceRange(first, first + count))
    return b.slice(x, ranges)


@rules.on(ops.DynamicSlice, ops.Reverse, ops.Gather)
def move_uniform(b: Rewriter, root: Instruction, op: ops.Op) -> Instruction | None:
    """Any selection from broadcast(scalar) => broadcast(scalar)"""
    x = root.operands[0]
    if not isinstance(x.op, ops.Broadcast) or x.op.dimensions or 0 in x.dims:
        return None
    return b.broadcast(x.operands[0], root.dims)


@rules.on(ops.DynamicUpdateSlice)
def update_everything(b: Rewriter, root: Instruction, op: ops.Op) -> Instruction | None:
    """dynamic-update-slice(x, y) => y, where y is as large as x"""
    update = root.operands[1]
    return update if update.dims == root.dims else None


@rules.on(ops.Pad)
def drop_empty_pad(b: Rewriter, root: Instruction, op: ops.Pad) -> Instruction | None:
    """pad(x) by nothing => x"""
    return root.operands[0] if all(padding == Padding() for padding in op.padding) else None


@rules.on(ops.Reverse)
def drop_reverse(b: Rewriter, root: Instruction, op: ops.Reverse) -> Instruction | None:
    """reverse(x) along axes of size 1, reverse(reverse(x)) => x"""
    x = root.operands[0]
    if all(root.dims[axis] == 1 for axis in op.dimensions):
        return x
    if isinstance(x.op, ops.Reverse) and set(x.op.dimensions) == set(op.dimensions):
        return x.operands[0]
    return None


@rules.on(ops.Concatenate)
def concatenate_one(b: Rewriter, root: Instruction, op: ops.Concatenate) -> Instruction | None:
    """concatenate(x) => x"""
    return root.operands[0] if len(root.operands) == 1 else None


@rules.on(ops.Concatenate)
def concatenate_in_groups(
    b: Rewriter, root: Instruction, op: ops.Concatenate
) -> Instruction | None:
    """concatenate(very many) => concatenate(concatenate(some), concatenate(more), ...)"""
    parts, size = root.operands, _MOST_PARTS // 2
    if len(parts) <= _MOST_PARTS:
        return None
    groups = [b.add(op, *parts[n : n + size]) for n in range(0, len(parts), size)]
    return b.emit(op, root.shape, *groups)


@rules.on(ops.Scatter)
def scatter_of_one_window(b: Rewriter, root: Instruction, op: ops.Scatter) -> Instruction | None:
    """x.at[constant].set(y) => dynamic-update-slice(x, y, constant)"""
    if len(root.operands) != 3 or op.input_batching_dims or op.to_apply.root.op != ops.Parameter(1):
        return None
    x, indices, values = root.operands
    array, axes = constant_array(indices), op.scatter_dims_to_operand_dims
    if indices.array.size != len(axes) or not axes or values.dtype is not x.dtype:
        return None
    starts: list[Any] = [integer_value(indices)] * len(axes) if array is None else list(array.flat)
    if None in starts:
        return None
    window = window_of(op, values)
    corner = dict.fromkeys(range(len(window)), 0) | dict(zip(axes, map(int, starts), strict=True))
    if not all(0 <= start <= x.dims[axis] - window[axis] for axis, start in corner.items()):
        return None  # A scatter drops such a window, where the other op would move it.
    places = [b.scalar(start, S64) for start in corner.values()]
    return b.emit(ops.DynamicUpdateSlice(), root.shape, x, b.reshape(values, window), *places)
