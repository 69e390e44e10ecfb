"""Sliding windows: the gradient of pooling, and running totals."""

from __future__ import annotations

from hlotext.ir import dtypes, ops
from hlotext.ir.attributes import WindowDimension
from hlotext.ir.emitter import Emitter, index_type
from hlotext.ir.module import Instruction
from hlotext.ir.patterns import simple_reducer
from hlotext.ir.shapes import Shape
from hlotext.passes.algebra.arithmetic import right_identity
from hlotext.passes.queries import uniform_value
from hlotext.passes.rewriter import Rewriter, RuleSet
from hlotext.rounding import ceil_div

_BLOCK = 8
"""A running total costs this many steps an element, at each of its levels."""

rules = RuleSet()


@rules.on(ops.SelectAndScatter)
def select_and_scatter(b: Rewriter, root: Instruction, op: ops.SelectAndScatter) -> Instruction:
    """select-and-scatter => a reduce-window that finds the places, and a scatter"""
    x, source, init = root.operands
    size, index = x.array.size, index_type(x.array.size)
    if not size or not source.array.size:
        return b.broadcast(init, x.dims)

    def choose(inner: Emitter, *scalars: Instruction) -> Instruction:
        best, best_at, value, at = scalars
        keeps = inner.both(inner.inline(op.select, [best, value]), inner.compare("GE", best_at, 0))
        keeps = inner.either(keeps, inner.compare("LT", at, 0))
        return inner.tuple([inner.select(keeps, best, value), inner.select(keeps, best_at, at)])

    chooser = b.computation("choose", [Shape(x.dtype), Shape(index)] * 2, choose)
    inputs = (x, b.positions(index, x.dims), init, b.scalar(-1, index))
    places = b.element(b.add(ops.ReduceWindow(op.window, chooser), *inputs), 1)
    is_disjoint = all(w.stride > (w.size - 1) * w.rhs_dilate for w in op.window)
    scatter = ops.Scatter((), (0,), (0,), len(places.dims), op.scatter, unique_indices=is_disjoint)
    return b.reshape(b.add(scatter, b.broadcast(init, [size]), places, source), x.dims)


@rules.on(ops.ReduceWindow)
def running_total(b: Rewriter, root: Instruction, op: ops.ReduceWindow) -> Instruction | None:
    """cumsum as one long window, which is quadratic => totals within blocks, then across them"""
    long = [axis for axis, w in enumerate(op.window) if w != WindowDimension()]
    reducer = simple_reducer(op.to_apply)
    if len(long) != 1 or reducer is None:
        return None
    (axis,), (x, init) = long, root.operands
    length, value = x.dims[axis], uniform_value(init)
    if length <= 2 * _BLOCK or value is None or value != right_identity(reducer, x.dtype):
        return None
    if op.window[axis] not in (_trailing(length), WindowDimension(length, pad_high=length - 1)):
        return None
    reverse = ops.Reverse((axis,) if op.window[axis].pad_high else ())
    # Partial totals are stored, so a narrow float must not round them.
    wide = dtypes.F32 if x.dtype.is_float and x.dtype.bits < 32 else x.dtype
    totals = _prefixes(b, reducer, b.add(reverse, b.convert(x, wide)), b.convert(init, wide), axis)
    return b.convert(b.add(reverse, totals), x.dtype)


def _trailing(length: int) -> WindowDimension:
    return WindowDimension(length, pad_low=length - 1)


def _prefixes(b: Emitter, op: ops.Op, x: Instruction, init: Instruction, axis: int) -> Instruction:
    length, before, after = x.dims[axis], x.dims[:axis], x.dims[axis + 1 :]
    if length <= _BLOCK:
        window = [_trailing(length) if a == axis else WindowDimension() for a in range(len(x.dims))]
        return b.add(ops.ReduceWindow(tuple(window), b.reducer(op, x.dtype)), x, init)
    count = ceil_div(length, _BLOCK)
    padded = b.pad_axis(x, init, axis, 0, count * _BLOCK - length)
    within = _prefixes(b, op, b.reshape(padded, (*before, count, _BLOCK, *after)), init, axis + 1)
    ends = b.reshape(b.slice_axis(within, axis + 1, _BLOCK - 1, _BLOCK), (*before, count, *after))
    earlier = b.pad_axis(_prefixes(b, op, ends, init, axis), init, axis, 1, -1)
    others = [a for a in range(len(within.dims)) if a != axis + 1]
    totals = b.add(op, b.broadcast(earlier, within.dims, others), within)
    return b.slice_axis(b.reshape(totals, padded.dims), axis, 0, length)
