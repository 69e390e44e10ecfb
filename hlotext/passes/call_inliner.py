"""Replaces calls of every kind by the instructions of their callees."""

from __future__ import annotations

from hlotext.ir import ops
from hlotext.ir.errors import HloError
from hlotext.ir.limits import MAX_INSTRUCTIONS
from hlotext.ir.module import NO_ANNOTATIONS, Computation, Instruction, Module
from hlotext.passes.queries import CONTROL_FLOW
from hlotext.passes.rewriter import Rewriter, RuleSet

CALLS = frozenset({ops.Call, ops.Fusion, ops.AsyncStart, ops.AsyncUpdate, ops.AsyncDone})

_rules = RuleSet()


def inline_calls(module: Module) -> bool:
    module.declared = []
    computations = module.computations
    _check_size(computations)
    return _rules.rewrite(computations)


@_rules.on(ops.Call, ops.Fusion)
def inline_call(b: Rewriter, root: Instruction, op: ops.Op) -> Instruction:
    """call(f, xs) => f(xs)"""
    # A fusion's instructions have their whole names already.
    scope = root.annotations if isinstance(op, ops.Call) else NO_ANNOTATIONS
    return b.inline(op.callees[0], root.operands, scope)


@_rules.on(ops.AsyncStart)
def run_at_start(b: Rewriter, root: Instruction, op: ops.Op) -> Instruction:
    """async-start(f, xs) => ((xs), f(xs), context)"""
    result = b.inline(op.callees[0], root.operands)
    context = [b.zeros(shape) for shape in b.element_shapes(root)[2:]]
    return b.tuple([b.tuple(root.operands), result, *context])


@_rules.on(ops.AsyncUpdate)
def skip_update(b: Rewriter, root: Instruction, op: ops.Op) -> Instruction:
    """async-update(start) => start"""
    return root.operands[0]


@_rules.on(ops.AsyncDone)
def result_of_start(b: Rewriter, root: Instruction, op: ops.Op) -> Instruction:
    """async-done(start) => start#1"""
    return b.element(root.operands[0], 1)


def _check_size(computations: list[Computation]) -> None:
    """Branches and loop bodies count too, since the plan has their steps once for each use."""
    sizes: dict[Computation, int] = {}
    copying = CALLS | CONTROL_FLOW
    for computation in computations:
        calls = [i for i in computation.instructions if type(i.op) in copying]
        inlined = sum(sizes[callee] for call in calls for callee in call.op.callees)
        sizes[computation] = size = len(computation.instructions) + inlined
        if size > MAX_INSTRUCTIONS:
            raise HloError(
                f"with its calls, branches and loop bodies written out, {computation.name} has "
                f"{size:,} instructions, but the limit is {MAX_INSTRUCTIONS:,}",
                at=computation.span,
            )
