"""Dots and convolution."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from hlotext.interpreter.conversion import convert, narrow, widen
from hlotext.interpreter.machine import Interpreter, evaluates
from hlotext.interpreter.reduction import window_views
from hlotext.ir import ops
from hlotext.ir.attributes import Array, Dims, WindowDimension
from hlotext.ir.module import Instruction
from hlotext.ir.ops.rules import window_positions
from hlotext.ir.patterns import accumulation_type


def _factors(root: Instruction, *arrays: Array) -> list[Array]:
    dtype = accumulation_type(root)
    pairs = zip(arrays, root.operands, strict=False)
    return [widen(convert(x, operand.dtype, dtype), dtype) for x, operand in pairs]


def _result(root: Instruction, total: Array) -> Array:
    dtype = accumulation_type(root)
    return convert(narrow(total, dtype), dtype, root.dtype)


def _grouped(x: Array, *groups: Sequence[int]) -> Array:
    sizes = [math.prod(x.shape[axis] for axis in group) for group in groups]
    return x.transpose([axis for group in groups for axis in group]).reshape(sizes)


def _contract(op: ops.Contraction, lhs: Array, rhs: Array) -> Array:
    lhs_paired: Dims = op.lhs_batch_dims + op.lhs_contracting_dims
    rhs_paired: Dims = op.rhs_batch_dims + op.rhs_contracting_dims
    for left, right in zip(lhs_paired, rhs_paired, strict=True):
        if lhs.shape[left] != rhs.shape[right]:  # One of them is dynamic.
            shared = range(min(lhs.shape[left], rhs.shape[right]))
            lhs, rhs = lhs.take(shared, left), rhs.take(shared, right)
    lhs_free = [axis for axis in range(lhs.ndim) if axis not in lhs_paired]
    rhs_free = [axis for axis in range(rhs.ndim) if axis not in rhs_paired]
    a = _grouped(lhs, op.lhs_batch_dims, lhs_free, op.lhs_contracting_dims)
    b = _grouped(rhs, op.rhs_batch_dims, op.rhs_contracting_dims, rhs_free)
    dims = [lhs.shape[axis] for axis in (*op.lhs_batch_dims, *lhs_free)]
    return _matmul(a, b).reshape(dims + [rhs.shape[axis] for axis in rhs_free])


def _matmul(a: Array, b: Array) -> Array:
    # With a single product BLAS may skip a zero, and so lose the NaN of 0 * inf.
    return a * b if a.shape[-1] == 1 else np.matmul(np.ascontiguousarray(a), b)


@evaluates(ops.Dot)
def _dot(_: Interpreter, root: Instruction, op: ops.Dot, lhs: Array, rhs: Array) -> Array:
    return _result(root, _contract(op, *_factors(root, lhs, rhs)))


@evaluates(ops.ScaledDot)
def _scaled_dot(_: Interpreter, root: Instruction, op: ops.ScaledDot, *operands: Array) -> Array:
    lhs, rhs, *scales = _factors(root, *operands)
    scaled = []
    for x, scale in zip((lhs, rhs), scales, strict=True):
        for axis, blocks in enumerate(scale.shape):
            scale = np.repeat(scale, x.shape[axis] // max(blocks, 1), axis)
        scaled.append(x * scale)
    return _result(root, _contract(op, *scaled))


@evaluates(ops.RaggedDot)
def _ragged_dot(_: Interpreter, root: Instruction, op: ops.RaggedDot, *operands: Array) -> Array:
    lhs, rhs = _factors(root, *operands[:2])
    (ragged,) = op.lhs_ragged_dims
    if ragged in op.lhs_batch_dims:
        return _result(root, _contract(op, lhs, rhs))
    masks = _group_masks(op, lhs, operands[2].astype(np.int64))
    zero = np.zeros((), lhs.dtype)
    if ragged in op.lhs_contracting_dims:
        parts = [_contract(op, np.where(mask, lhs, zero), rhs) for mask in masks]
        return _result(root, np.array(parts, lhs.dtype).reshape(root.dims))
    (group_axis,) = op.rhs_group_dims
    plain = ops.Dot(
        op.lhs_contracting_dims,
        tuple(axis - (axis > group_axis) for axis in op.rhs_contracting_dims),
        op.lhs_batch_dims,
        tuple(axis - (axis > group_axis) for axis in op.rhs_batch_dims),
    )
    total = np.zeros(root.dims, lhs.dtype)
    for group, mask in enumerate(masks):
        part = rhs.take(group, group_axis)
        rows = _contract(plain, np.broadcast_to(mask, lhs.shape), np.ones(part.shape, bool))
        total = np.where(rows, _contract(plain, lhs, part), total)
    return _result(root, total)


def _group_masks(op: ops.RaggedDot, lhs: Array, sizes: Array) -> list[Array]:
    """For each group, where lhs belongs to it."""
    (ragged,) = op.lhs_ragged_dims
    outer = ops.outer_axes(op, lhs.ndim) if sizes.ndim > 1 else ()
    grid = np.indices(lhs.shape, sparse=True)
    ends = np.cumsum(sizes, -1)
    masks = []
    for group in range(sizes.shape[-1]):
        at = (*(grid[axis] for axis in outer), group)
        masks.append((grid[ragged] >= (ends - sizes)[at]) & (grid[ragged] < ends[at]))
    return masks


@evaluates(ops.Convolution)
def _convolution(_: Interpreter, root: Instruction, op: ops.Convolution, *operands: Array) -> Array:
    at = op.dim_labels
    x, kernel = _factors(root, *operands)
    if not x.size or not kernel.size:
        return np.zeros(root.dims, root.dtype.numpy)
    x = x.transpose(at.input_batch, *at.input_spatial, at.input_feature)
    kernel = kernel.transpose(*at.kernel_spatial, at.kernel_input_feature, at.kernel_output_feature)
    kernel = np.flip(kernel, tuple(axis for axis, w in enumerate(op.window) if w.rhs_reversal))
    groups = op.feature_group_count * op.batch_group_count
    inputs, outputs = kernel.shape[-2], kernel.shape[-1] // groups
    dims = (x.shape[0] // op.batch_group_count, *window_positions(x.shape[1:-1], op.window))
    total = np.zeros((groups, math.prod(dims), outputs), x.dtype)
    window = (WindowDimension(), *op.window, WindowDimension())
    for offset, view in window_views(x, np.zeros((), x.dtype), window):
        if op.batch_group_count > 1:
            rows = view.reshape(groups, -1, inputs)
        else:
            rows = view.reshape(-1, groups, inputs).swapaxes(0, 1)
        total += _matmul(rows, kernel[offset[1:-1]].reshape(inputs, groups, outputs).swapaxes(0, 1))
    result = total.swapaxes(0, 1).reshape(*dims, groups * outputs)
    order = np.argsort([at.output_batch, *at.output_spatial, at.output_feature])
    return _result(root, result.transpose(order))
