"""Computes a softmax's sums in one pass over the keys, with a running maximum.

Each block's e is exp(s - m), where m is the maximum so far, and when m grows the sums so far shrink
to match. Scaling waits until the end. That differs from the sums as written only in rounding, as
long as they are finite. One that is not is computed again, as written.
"""

from __future__ import annotations

from functools import reduce

import numpy as np

from hlotext.ir import dtypes, ops
from hlotext.ir.emitter import Emitter
from hlotext.ir.module import Computation, Instruction
from hlotext.passes.dce import remove_dead_instructions
from hlotext.passes.rewriter import Rewriter, RuleSet
from hlotext.passes.streaming.blocks import KeyLoop, Scope, labels_of, sum_type
from hlotext.passes.streaming.labels import Value, arranged, is_view, operands_of
from hlotext.passes.streaming.softmax import Softmax, Sum


class OnlineSoftmax:
    def __init__(self, softmax: Softmax, block_size: int) -> None:
        self._softmax, self._size, self._rows = softmax, block_size, softmax.rows
        self._replaced: dict[Instruction, Instruction] = {}
        self._totals: dict[Sum, Instruction] = {}
        self._doubtful = [x for x in softmax.sums if not _is_always_as_written(softmax, x)]
        types = [softmax.scores.instruction.dtype, *map(sum_type, softmax.sums)]
        self._wide = dtypes.F64 if dtypes.F64 in types else dtypes.F32

    def rewrite(self, computation: Computation) -> None:
        """All that the sums read, other than what needs the peak, must come before the peak."""
        rules, sums = RuleSet(), {x.result.instruction: x for x in self._softmax.sums}

        @rules.on(ops.Reduce, ops.Dot)
        def streamed(b: Rewriter, root: Instruction, op: ops.Op) -> Instruction | None:
            if root is self._softmax.peak.instruction:
                self._replaced[root] = self._first_pass(b)
            elif root in sums:
                self._replaced[root] = self._finished(b, sums[root])
            return self._replaced.get(root)

        rules.rewrite([computation])
        remove_dead_instructions(computation)

    def _current(self, x: Instruction) -> Instruction:
        return self._replaced.get(x, x)

    def _first_pass(self, b: Emitter) -> Instruction:
        softmax, dims = self._softmax, [label.size for label in self._rows]
        peak, loop = softmax.peak.instruction, KeyLoop(b, self._current, softmax, self._size)
        old = loop.receive(b.broadcast(b.convert(peak.operands[1], self._wide), dims))
        totals = [loop.receive(self._zeros(b, x)) for x in softmax.sums]
        scores = loop.convert(loop.block(softmax.scores), self._wide)
        loop.origin = peak
        maximum = ops.Reduce((len(dims),), loop.reducer(ops.Maximum(), self._wide))
        own = loop.add(maximum, scores, loop.scalar(float("-inf"), self._wide))
        new = loop.binary(ops.Maximum(), old, own)
        shift = self._shift(loop, new)
        self._set_weights(loop, loop.minus(scores, _along_rows(loop, shift, scores)))
        shrink = loop.add(ops.Exponential(), loop.minus(self._shift(loop, old), shift))
        ends = [new]
        for x, total in zip(softmax.sums, totals, strict=True):
            part = loop.partial_sum(x, loop.block(x.weights))
            ends.append(loop.plus(loop.multiply(total, _along_rows(loop, shrink, total)), part))
        self._peak, *totals = loop.run(ends)
        self._totals = dict(zip(softmax.sums, totals, strict=True))
        return self._like(b, b.convert(self._peak, peak.dtype), softmax.peak)

    def _set_weights(self, loop: KeyLoop, differences: Instruction) -> None:
        loop.origin = self._softmax.sources[0].exponential.instruction
        e = loop.counted_once(loop.add(ops.Exponential(), differences))
        for exponential, *_ in self._softmax.sources:
            loop.known[exponential] = loop.convert(e, exponential.instruction.dtype)
        for scaled, before in self._softmax.unscaled.items():
            loop.known[scaled] = loop.block(before)

    def _shift(self, b: Emitter, peak: Instruction) -> Instruction:
        """Finite, so that keys that are all masked with -inf so far have weights of 0, not NaN."""
        return b.binary(ops.Maximum(), peak, float(np.finfo(self._wide.numpy).min))

    def _zeros(self, b: Emitter, total: Sum) -> Instruction:
        return b.full(0, sum_type(total), [x.size for x in labels_of(self._softmax, total)])

    def _finished(self, b: Emitter, total: Sum) -> Instruction:
        def of_rows(value: Value) -> Instruction:
            x = b.convert(self._current(value.instruction), self._wide)
            return arranged(b, x, value.labels, self._rows)

        shifts = map(of_rows, total.source.shifts)
        factor = b.add(ops.Exponential(), reduce(b.minus, shifts, self._shift(b, self._peak)))
        for op, by in total.source.scales:
            factor = b.add(op, factor, of_rows(by))
        x = self._totals[total]
        x = b.convert(b.multiply(x, _along_rows(b, factor, x)), total.result.instruction.dtype)
        if total in self._doubtful:
            x = self._as_written_unless_finite(b, x, total)
        return self._like(b, x, total.result)

    def _as_written_unless_finite(self, b: Emitter, x: Instruction, total: Sum) -> Instruction:
        every = ops.Reduce(tuple(range(len(x.dims))), b.reducer(ops.And(), dtypes.PRED))
        is_finite = b.add(every, b.add(ops.IsFinite(), x), b.scalar(True, dtypes.PRED))
        branch = Scope(b, self._current)
        loop = KeyLoop(branch, branch.imported, self._softmax, self._size)
        so_far = loop.receive(self._zeros(branch, total))
        weights = loop.block(total.weights)
        if weights.dtype is dtypes.F16:
            weights = loop.convert(weights, dtypes.F32)  # Half of a small f16 would be rounded.
        part = loop.partial_sum(total, loop.counted_once(weights))
        result = branch.convert(loop.run([loop.plus(so_far, part)])[0], x.dtype)
        kept = b.computation("finite", [x.shape], lambda _, same: same)
        op = ops.Conditional((kept, branch.finish("as_written", result)))
        return b.emit(op, x.shape, is_finite, x, b.tuple(branch.arguments))

    def _like(self, b: Emitter, x: Instruction, result: Value) -> Instruction:
        own = self._rows + tuple(label for label in result.labels if label not in self._rows)
        return b.reshape(arranged(b, x, own, result.labels), result.instruction.dims)


def _along_rows(b: Emitter, x: Instruction, like: Instruction) -> Instruction:
    return b.broadcast(b.convert(x, like.dtype), like.dims, range(len(x.dims)))


def _is_always_as_written(softmax: Softmax, total: Sum) -> bool:
    """The plain sum of exp(s - peak) is NaN both ways if the peak is not finite."""
    exponential, shifts, _ = total.source
    is_plain = total.values is None and _is_view_of(total.weights, exponential)
    return is_plain and len(shifts) == 1 and _is_view_of(shifts[0], softmax.peak)


def _is_view_of(value: Value, source: Value) -> bool:
    while value != source:
        i, operands = value.instruction, operands_of(value)
        if not operands or not (is_view(i) or _widens(i)):
            return False
        value = operands[0]
    return True


def _widens(i: Instruction) -> bool:
    return isinstance(i.op, ops.Convert) and i.dtype.nbytes > i.operands[0].dtype.nbytes
