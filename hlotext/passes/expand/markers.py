"""Ops that say where or when a value lives, and change none."""

from __future__ import annotations

from hlotext.ir import dtypes, ops
from hlotext.ir.module import Instruction
from hlotext.libraries.custom_calls import is_annotation
from hlotext.passes.rewriter import Rewriter, RuleSet

rules = RuleSet()
remove_barriers = RuleSet()


@rules.on(ops.Copy, ops.Domain, ops.AddDependency, ops.AllReduceDone)
@remove_barriers.on(ops.OptBarrier)
def identity(b: Rewriter, root: Instruction, op: ops.Op) -> Instruction:
    """copy(x), domain(x), add-dependency(x, token) => x"""
    return root.operands[0]


@rules.on(ops.CopyStart)
def copy_start(b: Rewriter, root: Instruction, op: ops.Op) -> Instruction:
    """copy-start(x) => (x, x, 0)"""
    return b.tuple([*root.operands * 2, b.scalar(0, dtypes.U32)])


@rules.on(ops.CopyDone, ops.AllGatherDone, ops.CollectivePermuteDone)
def done(b: Rewriter, root: Instruction, op: ops.Op) -> Instruction:
    """copy-done(start) => start#1"""
    return b.element(root.operands[0], 1)


@rules.on(ops.CustomCall)
def annotation(b: Rewriter, root: Instruction, op: ops.Op) -> Instruction | None:
    """custom-call(x), for sharding or placement => x"""
    if not is_annotation(root):
        return None
    return b.nest(root.shape, [leaf for x in root.operands for leaf in b.leaves(x)])


@rules.on(ops.GetDimensionSize)
def static_size(b: Rewriter, root: Instruction, op: ops.GetDimensionSize) -> Instruction:
    """get-dimension-size(x) => constant"""
    return b.scalar(root.operands[0].dims[op.dimensions[0]], dtypes.S32)
