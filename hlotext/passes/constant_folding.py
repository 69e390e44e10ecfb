"""Replaces an instruction whose operands are known by its value, which the interpreter gives."""

from __future__ import annotations

from typing import Any

import numpy as np

from hlotext.ir import ops
from hlotext.ir.attributes import Array
from hlotext.ir.module import Instruction
from hlotext.ir.shapes import Shape, TupleShape
from hlotext.passes.queries import ELEMENTWISE, Effects, constant_array
from hlotext.passes.rewriter import Rewriter, RuleSet

SMALL = 64
"""Up to this many elements a result is always worth a literal."""
MAX_BYTES = 1 << 22
"""A larger result is folded up to here, if it is no larger than the literals it comes from."""
MAX_COSTLY_ELEMENTS = 1024
"""The operands' limit for ops whose work grows faster than their size, or runs a computation."""

_CHEAP = ELEMENTWISE | {
    *(ops.BitcastConvert, ops.Reshape, ops.Transpose, ops.Slice, ops.Reverse, ops.Pad),
    *(ops.Concatenate, ops.DynamicSlice, ops.DynamicUpdateSlice, ops.Gather),
}
_COSTLY = {ops.Dot, ops.Reduce, ops.ReduceWindow, ops.Scatter, ops.Sort}
_SOURCES = (ops.Constant, ops.Broadcast, ops.Iota)

fold_constants = RuleSet()
scalar_rules = RuleSet()


@fold_constants.on(*_CHEAP, *_COSTLY)
def fold(b: Rewriter, root: Instruction, op: ops.Op) -> Instruction | None:
    """op(constants) => constant"""
    for operand in root.operands:
        if not isinstance(operand.op, _SOURCES):
            return None
    if not all(map(_is_known, root.operands)) or not _is_worth_folding(root):
        return None
    value = _evaluate(root)
    if isinstance(root.shape, TupleShape):
        return b.tuple([compact_constant(b, element) for element in value])
    return compact_constant(b, value)


@scalar_rules.on(*_CHEAP)
def fold_scalar(b: Rewriter, root: Instruction, op: ops.Op) -> Instruction | None:
    """op(constants) => scalar constant"""
    return None if root.dims else fold(b, root, op)


def compact_constant(b: Rewriter, value: Array) -> Instruction:
    value = np.asarray(value)
    if is_uniform(value):
        return b.broadcast(b.constant(np.asarray(value.flat[0], value.dtype)), value.shape)
    return b.constant(value.copy(order="C"))  # A view would keep a larger array alive.


def is_uniform(array: Array) -> bool:
    """Whether an array that is no scalar has the same bits in every element."""
    if array.ndim == 0 or array.size == 0:
        return False
    head = array.flat[:SMALL]
    first = head[:1].tobytes()
    return head.tobytes() == first * head.size and array.tobytes() == first * array.size


def _is_known(operand: Instruction) -> bool:
    if isinstance(operand.op, ops.Broadcast):
        operand = operand.operands[0]
    return isinstance(operand.op, ops.Iota) or constant_array(operand) is not None


def _is_worth_folding(root: Instruction) -> bool:
    results, operands = root.shape.leaves(), [operand.array for operand in root.operands]
    if any(shape.dynamic for shape in results + operands):
        return False
    if type(root.op) in _COSTLY and (
        sum(shape.size for shape in operands) > MAX_COSTLY_ELEMENTS or Effects().of(root)
    ):
        return False
    literals: list[Shape] = [o.array for o in root.operands if isinstance(o.op, ops.Constant)]
    largest = max([SMALL, *(shape.size for shape in literals)])
    if any(shape.size > largest for shape in operands):
        return False  # The work would be to write out a broadcast or an iota.
    if all(shape.size <= SMALL for shape in results):
        return True
    return root.shape.nbytes <= min(MAX_BYTES, sum(shape.nbytes for shape in literals))


def _evaluate(instruction: Instruction) -> Any:
    from hlotext.interpreter import evaluate_instruction  # Most modules never need it.

    if (array := constant_array(instruction)) is not None:
        return array
    return evaluate_instruction(instruction, [_evaluate(o) for o in instruction.operands])
