"""Ops whose indices or sizes are values."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from hlotext.interpreter.machine import Interpreter, Value, evaluates, one_or_tuple
from hlotext.ir import ops
from hlotext.ir.attributes import Array, Dims
from hlotext.ir.module import Computation, Instruction
from hlotext.ir.patterns import simple_reducer


def _window(x: Array, starts: Sequence[Array], sizes: Sequence[int]) -> tuple[slice, ...]:
    window = []
    for start, size, whole in zip(starts, sizes, x.shape, strict=True):
        first = max(0, min(int(start), whole - size))
        window.append(slice(first, first + size))
    return tuple(window)


@evaluates(ops.DynamicSlice)
def _dynamic_slice(_: Interpreter, root: Instruction, op: ops.Op, x: Array, *at: Array) -> Array:
    return x[_window(x, at, root.dims)]


@evaluates(ops.DynamicUpdateSlice)
def _update(_: Interpreter, root: Instruction, op: ops.Op, x: Array, y: Array, *at: Array) -> Array:
    result = np.array(x)
    result[_window(x, at, y.shape)] = y[tuple(map(slice, x.shape))]
    return result


def _starts(
    indices: Array, vector_axis: int, mapped: Dims, batching: dict[int, int]
) -> tuple[Dims, dict[int, Array]]:
    """The sizes of the batch, and for each operand axis that has one, every window's start."""
    if indices.dtype == np.uint64:
        indices = np.minimum(indices, np.uint64(2**62))
    if vector_axis == indices.ndim:
        indices = indices[..., None]
    vectors = np.moveaxis(np.clip(indices.astype(np.int64), -(2**62), 2**62), vector_axis, 0)
    batch = vectors.shape[1:]
    starts = {axis: np.asarray(vectors[entry]) for entry, axis in enumerate(mapped)}
    grid = np.indices(batch, sparse=True)
    for axis, paired in batching.items():
        starts[axis] = grid[paired - (paired > vector_axis)]
    return batch, starts


def _flat_positions(dims: Dims, batch: Dims, starts: dict[int, Array], sizes: Dims) -> Array:
    """Row-major offsets, with the batch's axes first and then one for each axis of the window."""
    corner, within = np.zeros(batch, np.int64), np.zeros(sizes, np.int64)
    for axis, offsets in enumerate(np.indices(sizes, sparse=True)):
        stride = math.prod(dims[axis + 1 :])
        corner = corner + starts.get(axis, 0) * stride
        within = within + offsets * stride
    return np.add.outer(corner, within)


@evaluates(ops.Gather)
def _gather(_: Interpreter, root: Instruction, op: ops.Gather, x: Array, indices: Array) -> Array:
    batching = dict(zip(op.operand_batching_dims, op.start_indices_batching_dims, strict=True))
    batch, starts = _starts(indices, op.index_vector_dim, op.start_index_map, batching)
    if not root.array.size or not root.operands[0].array.size:
        return np.zeros(root.dims, x.dtype)
    sizes = tuple(map(min, op.slice_sizes, x.shape))
    starts = {axis: np.clip(at, 0, x.shape[axis] - sizes[axis]) for axis, at in starts.items()}
    dropped = op.collapsed_slice_dims + op.operand_batching_dims
    kept = [size for axis, size in enumerate(sizes) if axis not in dropped]
    positions = _flat_positions(x.shape, batch, starts, sizes)
    windows = np.reshape(x.reshape(-1)[positions], (*batch, *kept))
    return np.moveaxis(windows, range(len(batch), windows.ndim), op.offset_dims)


@evaluates(ops.Scatter)
def _scatter(machine: Interpreter, root: Instruction, op: ops.Scatter, *operands: Array) -> Value:
    count = len(operands) // 2
    targets, indices, updates = operands[:count], operands[count], operands[count + 1 :]
    dims = targets[0].shape
    if not targets[0].size or not updates[0].size:
        return one_or_tuple(targets)
    batching = dict(zip(op.input_batching_dims, op.scatter_indices_batching_dims, strict=True))
    batch, starts = _starts(indices, op.index_vector_dim, op.scatter_dims_to_operand_dims, batching)
    dropped = op.inserted_window_dims + op.input_batching_dims
    window = iter(updates[0].shape[axis] for axis in op.update_window_dims)
    sizes = tuple(1 if axis in dropped else next(window) for axis in range(len(dims)))
    fits = np.ones(batch, bool)
    for axis, start in starts.items():
        fits &= (start >= 0) & (start <= dims[axis] - sizes[axis])
    positions = _flat_positions(dims, batch, starts, sizes)[fits].reshape(-1)
    last = range(len(batch), updates[0].ndim)
    ordered = [np.moveaxis(x, op.update_window_dims, last) for x in updates]
    corner: Any = (*map(slice, batch), ...)
    values = [x[corner][fits].reshape(-1) for x in ordered]
    return one_or_tuple(combine_at(machine, op.to_apply, targets, positions, values))


def combine_at(
    machine: Interpreter,
    combiner: Computation,
    targets: Sequence[Array],
    positions: Array,
    updates: Sequence[Array],
) -> list[Array]:
    """Combines each update into its flat position. Those of one position keep their order."""
    results = [np.array(x, order="C").reshape(-1) for x in targets]
    if isinstance(simple_reducer(combiner), ops.Add) and results[0].dtype.kind in "iufc":
        np.add.at(results[0], positions, updates[0])
    elif positions.size:
        order = np.argsort(positions, kind="stable")
        ordered = positions[order]
        turn = np.arange(len(order)) - np.searchsorted(ordered, ordered)
        by_turn = order[np.argsort(turn, kind="stable")]
        for chosen in np.split(by_turn, np.cumsum(np.bincount(turn))[:-1]):
            at = positions[chosen]
            arguments = [x[at] for x in results] + [x[chosen] for x in updates]
            for result, value in zip(results, machine.apply(combiner, arguments), strict=True):
                result[at] = value
    return [x.reshape(targets[0].shape) for x in results]


@evaluates(ops.GetDimensionSize)
def _get_size(_: Interpreter, root: Instruction, op: ops.GetDimensionSize, x: Array) -> Array:
    return np.array(x.shape[op.dimensions[0]], np.int32)


@evaluates(ops.SetDimensionSize)
def _set_size(
    _: Interpreter, root: Instruction, op: ops.SetDimensionSize, x: Array, size: Array
) -> Array:
    (axis,) = op.dimensions
    dims = list(x.shape)
    dims[axis] = max(0, min(int(size), root.dims[axis]))
    result = np.zeros(dims, x.dtype)
    shared = tuple(map(slice, map(min, dims, x.shape)))
    result[shared] = x[shared]
    return result


@evaluates(ops.DynamicReshape)
def _dynamic_reshape(_: Interpreter, root: Instruction, op: ops.Op, x: Array, *to: Array) -> Array:
    dims = [max(0, min(int(size), bound)) for size, bound in zip(to, root.dims, strict=True)]
    result = np.zeros(math.prod(dims), x.dtype)
    result[: x.size] = x.reshape(-1)[: result.size]
    return result.reshape(dims)
