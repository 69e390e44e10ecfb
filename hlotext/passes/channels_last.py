"""Gives convolutions, and all that lies between them, their features as the last axis.

A tap's features are then neighbours in memory, and the weights are the factor that is packed, which
for constants is done once. Each convolution gets a transpose on either side. The one after it sinks
through its users until it cancels the next one's, so a network is transposed only at its ends.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TypeVar

from hlotext.ir import ops
from hlotext.ir.attributes import Dims, Padding
from hlotext.ir.module import Instruction, Module
from hlotext.ir.shapes import Shape
from hlotext.passes.algebra.broadcasts import merge_transposes
from hlotext.passes.dce import eliminate_dead_code
from hlotext.passes.queries import ELEMENTWISE, inverse, other_axes
from hlotext.passes.rewriter import Rewriter, RuleSet
from hlotext.target import Target

T = TypeVar("T")


def put_features_last(module: Module, target: Target) -> bool:
    instructions = (i for computation in module.computations for i in computation.instructions)
    chosen = {i for i in instructions if _gains(i, target)}
    if not chosen:
        return False
    rules, restoring = RuleSet(), set[Instruction]()
    rules.on(ops.Transpose)(merge_transposes)

    @rules.on(ops.Convolution)
    def between_transposes(
        b: Rewriter, root: Instruction, op: ops.Convolution
    ) -> Instruction | None:
        """convolution(x) => transpose(convolution(transpose(x)))"""
        if root not in chosen:
            return None
        restoring.add(result := _with_features_last(b, root, op))
        return result

    @rules.on(*ELEMENTWISE, ops.ReduceWindow, ops.Pad, ops.Slice, ops.Concatenate, ops.Reduce)
    def before_transpose(b: Rewriter, root: Instruction, op: ops.Op) -> Instruction | None:
        """op(transpose(x), y) => transpose(op(x, transpose(y)))"""
        found = next((x.op for x in root.operands if x in restoring), None)
        if not isinstance(found, ops.Transpose) or not isinstance(root.shape, Shape):
            return None
        result = _in_order(b, root, inverse(found.dimensions))
        if not isinstance(op, ops.Reduce):
            restoring.add(result)
        return result

    rules(module)
    eliminate_dead_code(module)
    return True


def _gains(i: Instruction, target: Target) -> bool:
    if target.warp or not isinstance(i.op, ops.Convolution) or i.op.batch_group_count > 1:
        return False
    at = i.op.dim_labels
    if math.prod(i.dims[at.output_feature + 1 :]) == 1:
        return False
    return i.dims[at.output_feature] >= target.micro_tile_width(i.dtype)


def _with_features_last(b: Rewriter, root: Instruction, op: ops.Convolution) -> Instruction:
    at, (x, kernel), last = op.dim_labels, root.operands, len(root.dims) - 1
    spatial, order = tuple(range(1, last)), (at.output_batch, *at.output_spatial, at.output_feature)
    labels = at._replace(
        input_batch=0,
        input_spatial=spatial,
        input_feature=last,
        output_batch=0,
        output_spatial=spatial,
        output_feature=last,
    )
    x = b.transpose(x, (at.input_batch, *at.input_spatial, at.input_feature))
    if isinstance(x.op, ops.Transpose):
        x, op = _padded(b, x, op)
    shape = Shape(root.dtype, _picked(root.dims, order))
    result = b.add(op.replace(dim_labels=labels), x, kernel, shape=shape, name=root.name)
    return b.transpose(result, inverse(order))


def _padded(
    b: Rewriter, x: Instruction, op: ops.Convolution
) -> tuple[Instruction, ops.Convolution]:
    """A pad is computed once, and takes the transpose along, which every tap would repeat."""
    edges = [Padding(w.pad_low, w.pad_high) for w in op.window]
    if not any(map(any, edges)) or any(w.lhs_dilate > 1 for w in op.window):
        return x, op
    x = b.add(ops.Pad((Padding(), *edges, Padding())), x, b.scalar(0, x.dtype))
    return x, op.replace(window=tuple(w._replace(pad_low=0, pad_high=0) for w in op.window))


def _in_order(b: Rewriter, root: Instruction, order: Dims) -> Instruction:
    """The same value, computed with the operands' axes in another order."""
    op, kept = root.op, order
    operands = [b.transpose(x, order) if x.dims else x for x in root.operands]
    match op:
        case ops.ReduceWindow():
            op = op.replace(window=_picked(op.window, order))
        case ops.Pad():
            op = op.replace(padding=_picked(op.padding, order))
        case ops.Slice():
            op = op.replace(slice=_picked(op.slice, order))
        case ops.Concatenate():
            op = op.replace(dimensions=(order.index(op.dimensions[0]),))
        case ops.Reduce(dimensions=reduced):
            axes = other_axes(len(order), reduced)
            kept = tuple(axes.index(axis) for axis in order if axis in axes)
            op = op.replace(dimensions=tuple(sorted(map(order.index, reduced))))
    shape = Shape(root.dtype, _picked(root.dims, kept))
    return b.transpose(b.add(op, *operands, shape=shape, name=root.name), inverse(kept))


def _picked(values: Sequence[T], order: Dims) -> tuple[T, ...]:
    return tuple(values[axis] for axis in order)
