"""Broadcasts, reshapes and transposes: merged with each other, and moved after arithmetic.

The rules aim at one form: a broadcast's operand has no axis of size 1 and is no broadcast or iota,
and a scalar reaches any other rank by a broadcast.
"""

from __future__ import annotations

import math

import numpy as np

from hlotext.ir import ops
from hlotext.ir.attributes import Dims
from hlotext.ir.module import Instruction
from hlotext.ir.shapes import Shape
from hlotext.passes.constant_folding import is_uniform
from hlotext.passes.queries import ELEMENTWISE, constant_array, inverse, is_elementwise
from hlotext.passes.rewriter import Rewriter, RuleSet

rules = RuleSet()


def _squeezed(dims: Dims) -> Dims:
    return tuple([size for size in dims if size != 1])


def _axes_after_reshape(before: Dims, after: Dims, axes: Dims) -> Dims | None:
    """Where each of the axes ends up; None if the reshape splits one or merges it with another."""
    places = {(math.prod(after[:axis]), size): axis for axis, size in enumerate(after)}
    keys = [(math.prod(before[:axis]), before[axis]) for axis in axes]
    if 0 in before or not all(key in places and key[1] > 1 for key in keys):
        return None
    return tuple(places[key] for key in keys)


@rules.on(ops.Copy)
def drop_copy(b: Rewriter, root: Instruction, op: ops.Copy) -> Instruction:
    """copy(x) => x"""
    return root.operands[0]


@rules.on(ops.Constant)
def uniform_constant(b: Rewriter, root: Instruction, op: ops.Constant) -> Instruction | None:
    """constant({c, c, ...}) => broadcast(c)"""
    array = constant_array(root)
    if array is None or not is_uniform(array):
        return None
    return b.broadcast(b.constant(np.asarray(array.flat[0], array.dtype)), root.dims)


@rules.on(ops.Iota)
def iota_of_one(b: Rewriter, root: Instruction, op: ops.Iota) -> Instruction | None:
    """iota along an axis of size 1 => 0"""
    return b.full_like(root, 0) if root.dims[op.iota_dimension] == 1 else None


@rules.on(ops.Broadcast)
def merge_broadcasts(b: Rewriter, root: Instruction, op: ops.Broadcast) -> Instruction | None:
    """broadcast(broadcast(x)) => broadcast(x) and broadcast(iota) => iota"""
    inner = root.operands[0]
    if isinstance(inner.op, ops.Broadcast):
        axes = [op.dimensions[axis] for axis in inner.op.dimensions]
        return b.broadcast(inner.operands[0], root.dims, axes)
    if isinstance(inner.op, ops.Iota):
        return b.iota(root.dtype, root.dims, op.dimensions[inner.op.iota_dimension])
    return None


@rules.on(ops.Broadcast)
def broadcast_of_unit_axes(b: Rewriter, root: Instruction, op: ops.Broadcast) -> Instruction | None:
    """A broadcast that repeats nothing is a reshape; any other needs no axes of size 1."""
    x = root.operands[0]
    if not x.dims:
        return None if root.dims else x
    if _squeezed(x.dims) == _squeezed(root.dims) and list(op.dimensions) == sorted(op.dimensions):
        return b.reshape(x, root.dims)
    if 1 not in x.dims:
        return None
    axes = [axis for axis, size in zip(op.dimensions, x.dims, strict=True) if size != 1]
    return b.broadcast(b.reshape(x, _squeezed(x.dims)), root.dims, axes)


@rules.on(ops.Reshape)
def merge_reshapes(b: Rewriter, root: Instruction, op: ops.Reshape) -> Instruction | None:
    """reshape(reshape(x)) => reshape(x), which is x if the shapes are equal"""
    x = root.operands[0]
    if x.dims == root.dims:
        return x
    if not x.dims:
        return b.broadcast(x, root.dims)
    return b.reshape(x.operands[0], root.dims) if isinstance(x.op, ops.Reshape) else None


@rules.on(ops.Reshape)
def reshape_of_broadcast(b: Rewriter, root: Instruction, op: ops.Reshape) -> Instruction | None:
    """reshape(broadcast(x)) => broadcast(x), where x's axes stay whole; likewise for an iota"""
    inner = root.operands[0]
    if isinstance(inner.op, ops.Broadcast):
        axes = _axes_after_reshape(inner.dims, root.dims, inner.op.dimensions)
        return None if axes is None else b.broadcast(inner.operands[0], root.dims, axes)
    if isinstance(inner.op, ops.Iota):
        axes = _axes_after_reshape(inner.dims, root.dims, (inner.op.iota_dimension,))
        return None if axes is None else b.iota(root.dtype, root.dims, axes[0])
    return None


@rules.on(ops.Transpose)
def transpose_of_unit_axes(b: Rewriter, root: Instruction, op: ops.Transpose) -> Instruction | None:
    """transpose(x) => reshape(x), where only axes of size 1 move"""
    x = root.operands[0]
    order = [axis for axis in op.dimensions if x.dims[axis] != 1]
    return b.reshape(x, root.dims) if order == sorted(order) else None


@rules.on(ops.Transpose)
def merge_transposes(b: Rewriter, root: Instruction, op: ops.Transpose) -> Instruction | None:
    """transpose(transpose(x)) => transpose(x); a broadcast or an iota takes it up too"""
    inner = root.operands[0]
    if isinstance(inner.op, ops.Transpose):
        return b.transpose(inner.operands[0], [inner.op.dimensions[a] for a in op.dimensions])
    if isinstance(inner.op, ops.Iota):
        return b.iota(root.dtype, root.dims, op.dimensions.index(inner.op.iota_dimension))
    if isinstance(inner.op, ops.Broadcast):
        places = inverse(op.dimensions)
        return b.broadcast(inner.operands[0], root.dims, [places[a] for a in inner.op.dimensions])
    return None


@rules.on(*ELEMENTWISE, ops.BitcastConvert)
def compute_before_broadcast(b: Rewriter, root: Instruction, op: ops.Op) -> Instruction | None:
    """op(broadcast(x), broadcast(y)) => broadcast(op(x, y)), along the same axes or of scalars"""
    axes: Dims = ()
    for operand in root.operands:
        if not isinstance(operand.op, ops.Broadcast):
            return None
        if axes and operand.op.dimensions not in (axes, ()):
            return None
        axes = axes or operand.op.dimensions
    if not is_elementwise(root):
        return None
    dims = tuple(root.dims[axis] for axis in axes)
    sources = [operand.operands[0] for operand in root.operands]
    sources = [x if x.dims else b.broadcast(x, dims) for x in sources]
    return b.broadcast(b.emit(op, Shape(root.dtype, dims), *sources), root.dims, axes)


@rules.on(*ELEMENTWISE)
def compute_before_unit_axes(b: Rewriter, root: Instruction, op: ops.Op) -> Instruction | None:
    """op(reshape(x), broadcast(y)) => reshape(op(x, broadcast(y))), for added axes of size 1

    After keepdims=True the reshape then meets the broadcast that follows, and both merge.
    """
    if 1 not in root.dims:
        return None
    dims = None
    for operand in root.operands:
        if isinstance(operand.op, ops.Reshape) and dims in (None, operand.operands[0].dims):
            dims = operand.operands[0].dims
        elif not isinstance(operand.op, ops.Broadcast | ops.Iota):
            return None
    if dims is None or len(dims) >= len(root.dims) or _squeezed(dims) != _squeezed(root.dims):
        return None
    if any(operand.dims != root.dims for operand in root.operands):
        return None
    sources = [b.reshape(operand, dims) for operand in root.operands]
    return b.reshape(b.emit(op, Shape(root.dtype, dims), *sources), root.dims)
