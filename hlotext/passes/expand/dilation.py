"""Convolutions whose input has holes: transposed ones, and the gradients of strided ones."""

from __future__ import annotations

import math

import numpy as np

from hlotext.ir import ops
from hlotext.ir.attributes import Padding, WindowDimension
from hlotext.ir.emitter import Emitter
from hlotext.ir.module import Instruction
from hlotext.passes.queries import other_axes
from hlotext.passes.rewriter import Rewriter, RuleSet
from hlotext.rounding import ceil_div

_MOST_PHASES = 9
_LEAST_PRODUCTS = 1 << 22
"""Below this, the holes cost less than compiling a kernel for each phase."""

rules = RuleSet()


@rules.on(ops.Convolution)
def by_phases(b: Rewriter, root: Instruction, op: ops.Convolution) -> Instruction | None:
    """convolution with lhs_dilate=d => d convolutions that skip the holes, interleaved"""
    (x, kernel), at = root.operands, op.dim_labels
    phases = math.prod(w.lhs_dilate for w in op.window)
    products = root.array.size * kernel.array.size // max(kernel.dims[at.kernel_output_feature], 1)
    is_plain = kernel.dtype.is_integer or (kernel.dtype.is_float and kernel.dtype.bits >= 16)
    if (
        not 1 < phases <= _MOST_PHASES
        or products < _LEAST_PRODUCTS
        or not is_plain
        or not x.array.size
    ):
        return None
    number, w = next((n, w) for n, w in enumerate(op.window) if w.lhs_dilate > 1)
    if w.rhs_reversal:
        kernel = b.add(ops.Reverse((at.kernel_spatial[number],)), kernel)
    axis, dims = at.output_spatial[number], root.dims
    before, count, after = dims[:axis], ceil_div(dims[axis], w.lhs_dilate), dims[axis + 1 :]
    parts = [
        b.reshape(_phase(b, root, kernel, number, phase, count), (*before, count, 1, *after))
        for phase in range(w.lhs_dilate)
    ]
    whole = b.reshape(b.concatenate(parts, axis + 1), (*before, count * w.lhs_dilate, *after))
    return b.slice_axis(whole, axis, 0, dims[axis])


def _phase(
    b: Emitter, root: Instruction, kernel: Instruction, number: int, phase: int, count: int
) -> Instruction:
    """Outputs phase, phase + d, ... along one spatial axis. The same taps meet elements in all."""
    op, x = root.op, root.operands[0]
    assert isinstance(op, ops.Convolution)
    at, w = op.dim_labels, op.window[number]
    shape = root.array.with_dims(
        [count if a == at.output_spatial[number] else n for a, n in enumerate(root.dims)]
    )
    places = [phase * w.stride + tap * w.rhs_dilate - w.pad_low for tap in range(w.size)]
    taps = [tap for tap, place in enumerate(places) if place % w.lhs_dilate == 0]
    result = b.zeros(shape)
    if taps:
        common, first = math.gcd(w.lhs_dilate, w.rhs_dilate), places[taps[0]] // w.lhs_dilate
        reach = first + (count - 1) * w.stride + (len(taps) - 1) * w.rhs_dilate // common + 1
        high = reach - x.dims[at.input_spatial[number]]
        own = WindowDimension(len(taps), w.stride, -first, high, 1, w.rhs_dilate // common)
        used = b.slice_axis(
            kernel, at.kernel_spatial[number], taps[0], w.size, w.lhs_dilate // common
        )
        result = b.emit(
            op.replace(window=(*op.window[:number], own, *op.window[number + 1 :])), shape, x, used
        )
    if not kernel.dtype.is_float:
        return result
    # A hole is a zero, so a tap that is skipped still makes a NaN if its weight is not finite.
    axis = at.kernel_spatial[number]
    is_used = b.constant(np.isin(np.arange(w.size), taps))
    lost = b.select(
        b.broadcast(is_used, kernel.dims, [axis]), b.full_like(kernel, 0), b.multiply(kernel, 0)
    )
    sums = b.convert(
        b.sum(lost, other_axes(len(kernel.dims), [at.kernel_output_feature])), root.dtype
    )
    return b.plus(result, b.broadcast(sums, shape.dims, [at.output_feature]))


@rules.on(ops.Convolution)
def dilated_input(b: Rewriter, root: Instruction, op: ops.Convolution) -> Instruction | None:
    """convolution(x) with lhs_dilate => convolution(pad(x))"""
    x, kernel = root.operands
    if all(w.lhs_dilate == 1 for w in op.window):
        return None
    holes = dict(zip(op.dim_labels.input_spatial, op.window, strict=True))
    padding = [
        Padding(0, 0, holes[a].lhs_dilate - 1 if a in holes else 0) for a in range(len(x.dims))
    ]
    spread = b.add(ops.Pad(tuple(padding)), x, b.scalar(0, x.dtype))
    window = tuple(w._replace(lhs_dilate=1) for w in op.window)
    return b.emit(op.replace(window=window), root.shape, spread, kernel)
