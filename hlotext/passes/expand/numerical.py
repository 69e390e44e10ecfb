"""Batch normalisation, factorisations, and the dots with groups or scales."""

from __future__ import annotations

import math

from hlotext.ir import dtypes, ops
from hlotext.ir.attributes import Dims, WindowDimension
from hlotext.ir.emitter import Emitter, State
from hlotext.ir.module import Instruction
from hlotext.ir.patterns import accumulation_type
from hlotext.passes.queries import other_axes
from hlotext.passes.rewriter import Rewriter, RuleSet

rules = RuleSet()


def _wide(b: Emitter, x: Instruction) -> Instruction:
    return b.convert(x, dtypes.F32) if x.dtype.bits < 32 else x


@rules.on(ops.BatchNormInference, ops.BatchNormTraining, ops.BatchNormGrad)
def batch_norm(b: Rewriter, root: Instruction, op: ops.BatchNorm) -> Instruction:
    """batch-norm-* => reductions and arithmetic"""
    x, scale, *rest = (_wide(b, y) for y in root.operands)
    axes = other_axes(len(x.dims), [op.feature_index])
    count = math.prod(x.dims[axis] for axis in axes)

    def spread(vector: Instruction) -> Instruction:
        return b.broadcast(vector, x.dims, [op.feature_index])

    if isinstance(op, ops.BatchNormTraining):
        mean = b.divide(b.sum(x, axes), count)
        centred = b.minus(x, spread(mean))
        variance = b.divide(b.sum(b.multiply(centred, centred), axes), count)
    else:
        mean, variance = rest[:2] if isinstance(op, ops.BatchNormGrad) else rest[1:]
    inverse = b.add(ops.Rsqrt(), b.plus(variance, op.epsilon))
    normal = b.multiply(b.minus(x, spread(mean)), spread(inverse))
    if isinstance(op, ops.BatchNormGrad):
        grad = rest[2]
        extras = [b.sum(b.multiply(grad, normal), axes), b.sum(grad, axes)]
        shared = b.divide(b.plus(spread(extras[1]), b.multiply(normal, spread(extras[0]))), count)
        main = b.multiply(spread(b.multiply(scale, inverse)), b.minus(grad, shared))
    else:
        extras = [mean, variance]
        main = b.plus(b.multiply(normal, spread(scale)), spread(rest[0]))
    dtype = root.operands[0].dtype
    return b.one_or_tuple(root.shape, [b.convert(y, dtype) for y in (main, *extras)])


def _flipped(b: Emitter, x: Instruction) -> Instruction:
    rank = len(x.dims)
    return b.transpose(x, (*range(rank - 2), rank - 1, rank - 2))


def _conjugate(b: Emitter, x: Instruction) -> Instruction:
    if not x.dtype.is_complex:
        return x
    return b.add(ops.Complex(), b.add(ops.Real(), x), b.add(ops.Negate(), b.add(ops.Imag(), x)))


def _weighted_rows(b: Emitter, weights: Instruction, matrix: Instruction) -> Instruction:
    row = len(matrix.dims) - 2
    batch = tuple(range(row))
    return b.add(ops.Dot((row,), (row,), batch, batch, ("highest", "highest")), weights, matrix)


@rules.on(ops.Cholesky)
def cholesky(b: Rewriter, root: Instruction, op: ops.Cholesky) -> Instruction:
    """cholesky(a) => a loop that finds one row of the upper factor in each round"""
    a = _wide(b, root.operands[0])
    if not a.array.size:
        return root.operands[0]
    row = len(a.dims) - 2

    def step(inner: Emitter, j: Instruction, state: State) -> State:
        upper, a = state
        known = _weighted_rows(inner, _conjugate(inner, inner.take(upper, row + 1, j)), upper)
        rest = inner.minus(inner.take(a, row, j), known)
        pivot = inner.add(ops.Sqrt(), inner.add(ops.Real(), inner.take(rest, row, j)))
        rest = inner.divide(
            rest, inner.broadcast(inner.convert(pivot, a.dtype), rest.dims, range(row))
        )
        is_upper = inner.compare("GE", inner.iota(j.dtype, rest.dims, row), j)
        return [inner.put(upper, row, j, inner.select(is_upper, rest, 0)), a]

    a = _conjugate(b, _flipped(b, a)) if op.lower else a
    upper, _ = b.counted_loop(a.dims[-1], [b.zeros(a.shape), a], step)
    failed = b.reduce(ops.Or(), b.compare("NE", upper, upper), [row, row + 1])
    factor = _conjugate(b, _flipped(b, upper)) if op.lower else upper
    is_good = b.broadcast(b.add(ops.Not(), failed), a.dims, range(row))
    return b.convert(b.select(is_good, factor, math.nan), root.dtype)


@rules.on(ops.TriangularSolve)
def triangular_solve(b: Rewriter, root: Instruction, op: ops.TriangularSolve) -> Instruction:
    """triangular-solve(a, b) => substitution, one row in each round"""
    if not root.array.size:
        return root.operands[1]
    a, rhs = (_wide(b, x) for x in root.operands)
    row, size, lower = len(a.dims) - 2, a.dims[-1], op.lower
    a = _conjugate(b, a) if op.transpose_a == "ADJOINT" else a
    if (op.transpose_a in ("TRANSPOSE", "ADJOINT")) == op.left_side:
        a, lower = _flipped(b, a), not lower
    rhs = rhs if op.left_side else _flipped(b, rhs)

    def step(inner: Emitter, turn: Instruction, state: State) -> State:
        x, a, rhs = state
        i = turn if lower else inner.minus(inner.like(turn, size - 1), turn)
        weights = inner.take(a, row, i)
        is_solved = inner.compare(
            "LT" if lower else "GT", inner.iota(i.dtype, weights.dims, row), i
        )
        known = _weighted_rows(inner, inner.select(is_solved, weights, 0), x)
        rest = inner.minus(inner.take(rhs, row, i), known)
        if not op.unit_diagonal:
            diagonal = inner.take(weights, row, i)
            rest = inner.divide(rest, inner.broadcast(diagonal, rest.dims, range(row)))
        return [inner.put(x, row, i, rest), a, rhs]

    x = b.counted_loop(size, [b.zeros(rhs.shape), a, rhs], step)[0]
    return b.convert(x if op.left_side else _flipped(b, x), root.dtype)


def _plain_dot(op: ops.Contraction, rhs_group: int | None = None) -> ops.Dot:
    def shifted(axes: Dims) -> Dims:
        return tuple(axis - (rhs_group is not None and axis > rhs_group) for axis in axes)

    return ops.Dot(
        op.lhs_contracting_dims,
        shifted(op.rhs_contracting_dims),
        op.lhs_batch_dims,
        shifted(op.rhs_batch_dims),
        op.operand_precision,
    )


@rules.on(ops.ScaledDot)
def scaled_dot(b: Rewriter, root: Instruction, op: ops.ScaledDot) -> Instruction:
    """scaled-dot(x, y, s, t) => dot(x * s, y * t)"""
    lhs, rhs, *scales = (b.convert(x, accumulation_type(root)) for x in root.operands)
    scaled = []
    for x, scale in zip((lhs, rhs), scales, strict=True):
        if scale.dims:
            pairs = zip(x.dims, scale.dims, strict=True)
            dims = [size for whole, count in pairs for size in (count, whole // max(count, 1))]
            scale = b.reshape(b.broadcast(scale, dims, range(0, len(dims), 2)), x.dims)
        scaled.append(b.multiply(x, scale))
    return b.emit(_plain_dot(op), root.shape, *scaled)


@rules.on(ops.RaggedDot)
def ragged_dot(b: Rewriter, root: Instruction, op: ops.RaggedDot) -> Instruction:
    """ragged-dot => a loop with one masked dot for each group"""
    lhs, rhs, sizes = root.operands
    (ragged,), last = op.lhs_ragged_dims, len(sizes.dims) - 1
    if ragged in op.lhs_batch_dims:
        return b.emit(_plain_dot(op), root.shape, lhs, rhs)
    if not sizes.array.size or not root.array.size:
        return b.zeros(root.shape)
    groups, sizes = sizes.dims[-1], b.convert(sizes, dtypes.S64)
    window = (*[WindowDimension()] * last, WindowDimension(groups, pad_low=groups - 1))
    total = ops.ReduceWindow(window, b.reducer(ops.Add(), dtypes.S64))
    ends = b.add(total, sizes, b.scalar(0, dtypes.S64))
    outer = ops.outer_axes(op, len(lhs.dims)) if last else ()

    def mask(inner: Emitter, bounds: State, dims: Dims, axes: Dims) -> Instruction:
        place = inner.iota(dtypes.S64, dims, axes[-1])
        start, end = (inner.broadcast(bound, dims, axes[:-1]) for bound in bounds)
        return inner.both(inner.compare("GE", place, start), inner.compare("LT", place, end))

    def step(inner: Emitter, group: Instruction, state: State) -> State:
        result, x, y, *tables = state
        bounds = [inner.take(table, last, group) for table in tables]
        if ragged in op.lhs_contracting_dims:
            masked = inner.select(mask(inner, bounds, x.dims, (*outer, ragged)), x, 0)
            part = inner.emit(_plain_dot(op), root.array.with_dims(root.dims[1:]), masked, y)
            return [inner.put(result, 0, group, part), *state[1:]]
        (axis,) = op.rhs_group_dims
        part = inner.emit(_plain_dot(op, axis), root.shape, x, inner.take(y, axis, group))
        order = op.lhs_batch_dims + other_axes(
            len(x.dims), op.lhs_batch_dims, op.lhs_contracting_dims
        )
        rows = mask(inner, bounds, root.dims, tuple(map(order.index, (*outer, ragged))))
        return [inner.select(rows, part, result), *state[1:]]

    state = [b.zeros(root.shape), lhs, rhs, b.minus(ends, sizes), ends]
    return b.counted_loop(groups, state, step)[0]
