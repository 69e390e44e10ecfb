"""Common subexpression elimination, of instructions and of the computations that they apply."""

from __future__ import annotations

from collections.abc import Hashable

from hlotext.ir import ops
from hlotext.ir.module import Computation, Instruction, Module
from hlotext.passes.queries import ALL_OPS, COMMUTATIVE, CONTROL_FLOW, Effects
from hlotext.passes.rewriter import Rewriter, RuleSet

LARGEST_COMPARED_CONSTANT = 1 << 16
"""In bytes. Hashing a model's weights would cost more than a rare match saves."""

# A bitcast's meaning lies in its layouts and a custom call's in its backend_config.
_MERGEABLE = ALL_OPS - {ops.Parameter, ops.Bitcast, ops.CustomCall}


def eliminate_common_subexpressions(module: Module) -> bool:
    effects = Effects()
    first_computation: dict[Hashable, Computation] = {}
    merged: dict[Computation, Computation] = {}
    first: dict[tuple[object, ...], Instruction] = {}
    rules = RuleSet()

    @rules.on(*_MERGEABLE)
    def reuse_equal(b: Rewriter, root: Instruction, op: ops.Op) -> Instruction | None:
        kind, operands = type(op), root.operands
        if kind in Effects.SUSPECTS and effects.of(root):
            return None
        if kind is ops.Constant and root.shape.nbytes > LARGEST_COMPARED_CONSTANT:
            return None
        if kind in COMMUTATIVE and id(operands[0]) > id(operands[1]):
            operands = operands[::-1]
        # Few instructions share their operands, and an op and a shape are slow to hash.
        if not operands:
            return first.setdefault((op, root.shape), root)
        other = first.setdefault((kind, operands), root)
        if other is root or (other.op == op and other.shape == root.shape):
            return other
        return first.setdefault((op, operands, root.shape), root)

    changed = False
    for computation in module.computations:
        changed |= bool(merged) and _call_merged(computation, merged)
        first.clear()
        changed |= Rewriter(computation, rules).sweep()
        if computation is not module.entry and (key := _structure(computation)):
            twin = first_computation.setdefault(key, computation)
            if twin is not computation:
                merged[computation] = twin
    return changed


def _structure(computation: Computation) -> Hashable | None:
    """Equal for scalar computations that do the same. Larger ones are not worth comparing."""
    if computation.root.shape.nbytes > 64:
        return None
    numbers: dict[Instruction, int] = {}
    steps = []
    for i in computation.instructions:
        if isinstance(i.op, ops.Bitcast | ops.CustomCall) or i.shape.nbytes > 64:
            return None
        numbers[i] = len(numbers)
        steps.append((i.op, i.shape, tuple([numbers[operand] for operand in i.operands])))
    return tuple(steps), numbers[computation.root], computation.execution_thread


def _call_merged(computation: Computation, merged: dict[Computation, Computation]) -> bool:
    changed = False
    for instruction in computation.instructions:
        op = instruction.op
        owns_callees = not op.callee_fields or type(op) in _OWNERS
        if not owns_callees and any(callee in merged for callee in op.callees):
            instruction.op = op.map_callees(lambda callee: merged.get(callee, callee))
            changed = True
    return changed


_OWNERS = CONTROL_FLOW | {ops.Fusion, ops.AsyncStart, ops.AsyncUpdate, ops.AsyncDone}
