"""Convolutions whose input has holes: transposed ones, and the gradients of strided ones."""

from __future__ import annotations

import itertools
import math

import numpy as np

from hlotext.ir import dtypes, ops
from hlotext.ir.attributes import Dims, Padding, WindowDimension
from hlotext.ir.emitter import Emitter
from hlotext.ir.module import Instruction
from hlotext.passes.queries import other_axes, replaced
from hlotext.passes.rewriter import Rewriter, RuleSet
from hlotext.rounding import ceil_div

_LEAST_PRODUCTS = 1 << 20
"""Below this, the holes cost less than the kernels that reorder the weights and the result."""

rules = RuleSet()


@rules.on(ops.Convolution)
def with_zeros(b: Rewriter, root: Instruction, op: ops.Convolution) -> Instruction | None:
    """convolution(x) => convolution(convert(x)), if x's type has no zero for holes and padding"""
    x, kernel = root.operands
    if x.dtype is not dtypes.F8E8M0FNU:
        return None
    return b.emit(op, root.shape, b.convert(x, dtypes.F32), kernel)


@rules.on(ops.Convolution)
def by_phases(b: Rewriter, root: Instruction, op: ops.Convolution) -> Instruction | None:
    """convolution with lhs_dilate=d => a convolution with d times the features, interleaved

    Of the taps, only every d-th meets an element. Those that meet elements together are a phase,
    and each phase is a shorter kernel with output features of its own.
    """
    (x, kernel), at = root.operands, op.dim_labels
    number = next((n for n, w in enumerate(op.window) if w.lhs_dilate > 1), None)
    products = root.array.size * kernel.array.size // max(kernel.dims[at.kernel_output_feature], 1)
    has_nan = all(y.dtype.bits >= 16 for y in (kernel, root))
    if number is None or products < _LEAST_PRODUCTS or not x.array.size:
        return None
    if not (root.dtype.is_integer if kernel.dtype.is_integer else has_nan):
        return None
    if op.window[number].rhs_reversal:
        kernel = b.add(ops.Reverse((at.kernel_spatial[number],)), kernel)
    return _Phases(b, root, op, number).result(kernel)


class _Phases:
    """Along one axis. With p = o * stride - pad_low, output o is y[(p + t * r) / d, t].

    Here r is rhs_dilate, t is the first tap for which d divides p + t * r, and y[q, t] is the sum
    of x[q + j * r / g] * kernel[t + j * d / g] over j, for g = gcd(d, r).
    """

    def __init__(self, b: Emitter, root: Instruction, op: ops.Convolution, number: int) -> None:
        self._b, self._root, self._op, self._number = b, root, op, number
        self._w = w = op.window[number]
        self._axis = op.dim_labels.output_spatial[number]
        self._common = math.gcd(w.lhs_dilate, w.rhs_dilate)
        self._period = w.lhs_dilate // self._common
        self._groups = op.feature_group_count * op.batch_group_count
        places = np.arange(root.dims[self._axis]) * w.stride - w.pad_low
        inverse = pow(w.rhs_dilate // self._common, -1, self._period)
        taps = -(places // self._common) % self._period * inverse % self._period
        starts = (places + taps * w.rhs_dilate) // w.lhs_dilate
        self._taps = np.where(places % self._common == 0, taps, w.size)
        """For each output its first tap. At the kernel's size or past it, there is none."""
        self._first, self._count = int(starts.min()), int(starts.max() - starts.min()) + 1
        self._starts = starts - self._first

    def result(self, kernel: Instruction) -> Instruction:
        b, axis, dims = self._b, self._axis, self._root.dims
        longest, longer = divmod(self._w.size, self._period)
        # A zero weight would make a NaN of an infinite input, so short phases are not padded.
        runs = [(0, longer, longest + 1), (longer, self._period, longest)]
        parts = [self._run(kernel, *run) for run in runs if run[0] < run[1] and run[2]]
        phases = min(self._period, self._w.size)
        y = b.concatenate(parts, axis + 1) if parts[1:] else parts[0]
        is_plain = self._w.stride == self._w.rhs_dilate == 1
        spare = self._period - phases if is_plain else int((self._taps >= phases).any())
        y = b.pad_axis(y, b.scalar(0, y.dtype), axis + 1, 0, spare)
        y = y if kernel.dtype.is_integer else self._with_skipped_taps(y, kernel)
        width = phases + spare
        y = b.add(ops.Reverse((axis + 1,)), y)
        y = b.reshape(y, replaced(dims, axis, self._count * width))
        places = self._starts * width + width - 1 - np.minimum(self._taps, width - 1)
        if is_plain:
            return b.slice_axis(y, axis, int(places[0]), int(places[-1]) + 1)
        sizes = replaced(y.dims, axis, 1)
        gather = ops.Gather(other_axes(len(dims), [axis]), (axis,), (axis,), 1, sizes)
        return b.add(gather, y, b.constant(places.astype(np.int64)))

    def _run(self, kernel: Instruction, start: int, stop: int, length: int) -> Instruction:
        """y[:, start:stop], for phases that all have this many taps."""
        b, at, x = self._b, self._op.dim_labels, self._root.operands[0]
        along, feature, phases = at.kernel_spatial[self._number], at.output_feature, stop - start
        taps = b.slice_axis(self._by_phase(kernel), along, 0, length)
        taps = b.slice_axis(taps, along + 1, start, stop)
        taps = _into_features(b, taps, along + 1, at.kernel_output_feature, self._groups)
        spacing = self._w.rhs_dilate // self._common
        reach = self._first + self._count + (length - 1) * spacing
        high = reach - x.dims[at.input_spatial[self._number]]
        window = list(self._op.window)
        window[self._number] = WindowDimension(length, 1, -self._first, high, 1, spacing)
        dims = replaced(self._root.dims, self._axis, self._count)
        shape = self._root.array.with_dims(replaced(dims, feature, dims[feature] * phases))
        y = b.emit(self._op.replace(window=tuple(window)), shape, x, taps)
        y = b.reshape(
            y, _split(y.dims, feature, self._groups, phases, dims[feature] // self._groups)
        )
        order = [[a + 2 * (a > feature)] for a in range(len(dims))]
        order[feature].append(feature + 2)
        order[self._axis].append(feature + 1)
        y = b.transpose(y, itertools.chain(*order))
        return b.reshape(y, _split(dims, self._axis, self._count, phases))

    def _by_phase(self, kernel: Instruction) -> Instruction:
        """With the taps' axis split into the place in a phase, and the phase."""
        b, size, along = self._b, self._w.size, self._op.dim_labels.kernel_spatial[self._number]
        phases = min(self._period, size)
        padded = b.pad_axis(kernel, b.scalar(0, kernel.dtype), along, 0, -size % phases)
        return b.reshape(padded, _split(kernel.dims, along, ceil_div(size, phases), phases))

    def _with_skipped_taps(self, y: Instruction, kernel: Instruction) -> Instruction:
        """A hole is a zero, so a tap of another phase makes a NaN if its weight is not finite."""
        b, at, axis = self._b, self._op.dim_labels, self._axis
        along, own = at.kernel_spatial[self._number], at.kernel_output_feature
        is_bad = b.compare("NE", b.multiply(kernel, 0), 0)
        counts = self._by_phase(b.convert(is_bad, dtypes.S32))
        kept = (along + 1, own + (own > along))
        counts = b.sum(counts, other_axes(len(counts.dims), kept))
        counts = b.transpose(counts, (0, 1) if kept[0] < kept[1] else (1, 0))
        spare = y.dims[axis + 1] - counts.dims[0]
        counts = b.pad_axis(counts, b.scalar(0, dtypes.S32), 0, 0, spare)
        is_lost = b.compare("LT", counts, b.broadcast(b.sum(counts, [0]), counts.dims, [1]))
        feature = at.output_feature + (at.output_feature > axis)
        nan = b.full_like(y, complex(math.nan, math.nan) if y.dtype.is_complex else math.nan)
        return b.select(b.broadcast(is_lost, y.dims, (axis + 1, feature)), nan, y)


def _split(dims: Dims, axis: int, *sizes: int) -> Dims:
    return (*dims[:axis], *sizes, *dims[axis + 1 :])


def _into_features(
    b: Emitter, kernel: Instruction, phase: int, feature: int, groups: int
) -> Instruction:
    """Merges the axis of the phases into the output features: [group, phase, feature in group].

    `feature` counts the axes without that of the phases.
    """
    rest = other_axes(len(kernel.dims), [phase])
    x = b.transpose(kernel, (*rest[:feature], phase, *rest[feature:]))
    dims, phases = tuple(kernel.dims[axis] for axis in rest), kernel.dims[phase]
    x = b.reshape(x, _split(dims, feature, phases, groups, dims[feature] // groups))
    x = b.transpose(x, (*range(feature), feature + 1, feature, *range(feature + 2, len(x.dims))))
    return b.reshape(x, replaced(dims, feature, phases * dims[feature]))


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
