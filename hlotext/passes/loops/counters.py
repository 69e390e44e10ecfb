"""Decides the tests that a counted loop makes on its counter.

JAX guards each `x[i]` against a negative i, which costs a short round as much as its work.
"""

from __future__ import annotations

import collections
import operator

from hlotext.ir import ops
from hlotext.ir.module import Computation, Instruction, Module
from hlotext.ir.shapes import Shape
from hlotext.passes.loops.state import counter_of, variable_of
from hlotext.passes.queries import integer_value
from hlotext.passes.rewriter import Rewriter, RuleSet

Bounds = tuple[int, int]
_ORDERS = {"LT": operator.lt, "LE": operator.le, "GT": operator.gt, "GE": operator.ge}


def use_counter_ranges(module: Module) -> bool:
    callers = [i for c in module.computations for i in c.instructions if i.op.callee_fields]
    calls = collections.Counter(callee for i in callers for callee in i.op.callees)
    changed = False
    for i in callers:
        if not isinstance(i.op, ops.While) or calls[i.op.body] > 1:
            continue
        if (counter := counter_of(i)) and counter.rounds:
            ends = counter.first, counter.first + (counter.rounds - 1) * counter.step
            changed |= _decide(i.op.body, counter.variable, (min(ends), max(ends)))
    return changed


def _decide(body: Computation, variable: int, bounds: Bounds) -> bool:
    known, rules = _bounds_in(body, variable, bounds), RuleSet()

    @rules.on(ops.Compare)
    def decided_test(b: Rewriter, root: Instruction, op: ops.Compare) -> Instruction | None:
        """i < 0 => false"""
        if root.dims or op.direction not in _ORDERS or not all(x in known for x in root.operands):
            return None
        left, right = (known[x] for x in root.operands)
        answers = {_ORDERS[op.direction](x, y) for x in left for y in right}
        return b.scalar(answers.pop(), root.dtype) if len(answers) == 1 else None

    @rules.on(ops.DynamicSlice)
    def element_of_iota(b: Rewriter, root: Instruction, op: ops.Op) -> Instruction | None:
        """iota[i] => i, as a scan over `arange` has it"""
        x, start = root.operands[0], root.operands[-1]
        if not isinstance(x.op, ops.Iota) or root.dims != (1,) or start not in known:
            return None
        is_inside = known[start][0] >= 0 and known[start][1] < x.dims[0]
        is_exact = x.dtype.is_integer and x.dims[0] <= x.dtype.max
        return b.reshape(b.convert(start, x.dtype), (1,)) if is_inside and is_exact else None

    return rules.rewrite([body])


def _bounds_in(body: Computation, variable: int, bounds: Bounds) -> dict[Instruction, Bounds]:
    """Of the scalars that are the counter, constants, and sums of them that never wrap."""
    known: dict[Instruction, Bounds] = {}
    for i in body.instructions:
        if type(i.shape) is not Shape or i.dims or not i.dtype.is_integer:
            continue
        if variable_of(i) == variable:
            known[i] = bounds
        elif (value := integer_value(i)) is not None:
            known[i] = value, value
        elif isinstance(i.op, ops.Add | ops.Subtract) and all(x in known for x in i.operands):
            combine = operator.add if isinstance(i.op, ops.Add) else operator.sub
            ends = [combine(x, y) for x in known[i.operands[0]] for y in known[i.operands[1]]]
            if i.dtype.min <= min(ends) and max(ends) <= i.dtype.max:
                known[i] = min(ends), max(ends)
    return known
