"""Sources, and ops that rearrange elements."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from hlotext.interpreter.conversion import convert
from hlotext.interpreter.machine import Interpreter, Value, evaluates
from hlotext.ir import dtypes, ops
from hlotext.ir.attributes import Array, Literal, Padding
from hlotext.ir.errors import HloError
from hlotext.ir.module import Instruction
from hlotext.ir.patterns import major_to_minor
from hlotext.ir.placement import stored_count, tilings
from hlotext.ir.shapes import Shape


@evaluates(ops.Constant)
def _constant(_: Interpreter, root: Instruction, op: ops.Constant) -> Value:
    return _literal_value(op.literal)


def _literal_value(literal: Literal) -> Value:
    value = literal.value
    return tuple(map(_literal_value, value)) if isinstance(value, tuple) else value


@evaluates(ops.Iota)
def _iota(_: Interpreter, root: Instruction, op: ops.Iota) -> Array:
    axis = op.iota_dimension
    counts = convert(np.arange(root.dims[axis] if root.array.size else 0), dtypes.S64, root.dtype)
    if not root.array.size:
        return counts.reshape(root.dims)
    return np.broadcast_to(counts.reshape(-1, *[1] * (len(root.dims) - axis - 1)), root.dims)


@evaluates(ops.Broadcast)
def _broadcast(_: Interpreter, root: Instruction, op: ops.Broadcast, x: Array) -> Array:
    sizes = dict(zip(op.dimensions, x.shape, strict=True))
    ordered = x.transpose(np.argsort(op.dimensions)) if x.ndim > 1 else x
    aligned = ordered.reshape([sizes.get(axis, 1) for axis in range(len(root.dims))])
    return np.broadcast_to(aligned, [sizes.get(axis, n) for axis, n in enumerate(root.dims)])


@evaluates(ops.Bitcast)
def _bitcast(_: Interpreter, root: Instruction, op: ops.Op, x: Array) -> Array:
    source = root.operands[0].array
    if tilings(source) or tilings(root.array) or source.nbytes != root.shape.nbytes:
        memory = np.zeros(max(stored_count(y) * y.dtype.nbytes for y in (source, root.array)), "u1")
        _elements_in(memory, source)[_offsets(source)] = x
        return np.asarray(_elements_in(memory, root.array)[_offsets(root.array)])
    stored = np.ascontiguousarray(x.transpose(major_to_minor(source)))
    order = major_to_minor(root.array)
    result = stored.reshape(-1).view(root.dtype.numpy).reshape([root.dims[a] for a in order])
    return result.transpose(np.argsort(order)) if order else result


def _elements_in(memory: Array, shape: Shape) -> Array:
    return memory[: stored_count(shape) * shape.dtype.nbytes].view(shape.dtype.numpy)


def _offsets(shape: Shape) -> Array:
    """Where in memory each element is."""
    order = major_to_minor(shape)
    offsets = np.arange(shape.size).reshape([shape.dims[axis] for axis in order])
    for tiling in tilings(shape) if shape.size else ():
        index = np.unravel_index(offsets.ravel(), tiling.dims)
        outer, inner = index[: len(tiling.outer)], index[len(tiling.outer) :]
        tiles, within = zip(*map(np.divmod, inner, tiling.tile), strict=True)
        moved = np.ravel_multi_index((*outer, *tiles, *within), tiling.stored)
        offsets = np.reshape(moved, offsets.shape)
    return offsets.transpose(np.argsort(order)) if order else offsets


@evaluates(ops.Concatenate)
def _concatenate(_: Interpreter, root: Instruction, op: ops.Concatenate, *parts: Array) -> Array:
    (axis,) = op.dimensions
    window = [slice(min(sizes)) for sizes in zip(*(x.shape for x in parts), strict=True)]
    window[axis] = slice(None)
    return np.concatenate([x[tuple(window)] for x in parts], axis)


def pad(x: Array, value: Array, padding: Sequence[Padding]) -> Array:
    dims, sources, targets = [], [], []
    for size, (low, high, interior) in zip(x.shape, padding, strict=True):
        step = interior + 1
        dims.append(max(0, low + high + size + max(size - 1, 0) * interior))
        first = max(0, -(low // step))
        count = max(0, min(size, (dims[-1] - 1 - low) // step + 1) - first)
        start = low + first * step if count else 0
        sources.append(slice(first, first + count))
        targets.append(slice(start, start + count * step, step))
    result = np.full(dims, value, x.dtype)
    result[tuple(targets)] = x[tuple(sources)]
    return result


@evaluates(ops.Pad)
def _pad(_: Interpreter, root: Instruction, op: ops.Pad, x: Array, value: Array) -> Array:
    return pad(x, value, op.padding)


@evaluates(ops.Reshape)
def _reshape(_: Interpreter, root: Instruction, op: ops.Reshape, x: Array) -> Array:
    dims, bounds = list(root.dims), root.operands[0].dims
    if x.shape == bounds:
        return x.reshape(dims)
    for axis, size in enumerate(x.shape):
        if dims and size != bounds[axis]:
            target = ops.reshaped_axis(op, root.operands[0].array, root.array, axis)
            dims[target] = dims[target] * size // bounds[axis]
    if math.prod(dims) != x.size:
        raise HloError(f"{x.size} elements do not fill whole rows of {root.shape}", root.span)
    return x.reshape(dims)


@evaluates(ops.Reverse)
def _reverse(_: Interpreter, root: Instruction, op: ops.Reverse, x: Array) -> Array:
    return np.flip(x, op.dimensions)


@evaluates(ops.Slice)
def _slice(_: Interpreter, root: Instruction, op: ops.Slice, x: Array) -> Array:
    return x[tuple([slice(*bounds) for bounds in op.slice])]


@evaluates(ops.Transpose)
def _transpose(_: Interpreter, root: Instruction, op: ops.Transpose, x: Array) -> Array:
    return x.transpose(op.dimensions)
