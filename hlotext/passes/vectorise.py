"""Applies a computation on scalars to whole arrays."""

from __future__ import annotations

from collections.abc import Sequence

from hlotext.ir import ops
from hlotext.ir.emitter import Emitter
from hlotext.ir.module import Computation, Instruction
from hlotext.ir.shapes import Shape
from hlotext.passes.queries import constant_array, is_elementwise

_SAME_ELEMENT = (ops.Reshape, ops.Broadcast, ops.Copy)


def can_vectorise(computation: Computation) -> bool:
    return all(map(_can_vectorise, computation.instructions))


def _can_vectorise(instruction: Instruction) -> bool:
    if isinstance(instruction.op, ops.Tuple | ops.GetTupleElement):
        return True
    if not isinstance(instruction.shape, Shape) or instruction.shape.size != 1:
        return False
    if isinstance(instruction.op, (ops.Parameter, *_SAME_ELEMENT)):
        return True
    return is_elementwise(instruction) or constant_array(instruction) is not None


def vectorise(
    b: Emitter,
    computation: Computation,
    arguments: Sequence[Instruction],
    result: Instruction | None = None,
) -> Instruction:
    """The computation's root (or another result) at every index of the arguments."""
    dims = arguments[0].dims
    result = result or computation.root
    needed = {result}
    for instruction in reversed(computation.instructions):
        if instruction in needed:
            needed.update(instruction.operands)
    arrays: dict[Instruction, Instruction] = {}
    for scalar in filter(needed.__contains__, computation.instructions):
        operands = [arrays[operand] for operand in scalar.operands]
        match scalar.op:
            case ops.Parameter(number=number):
                array = b.convert(arguments[number], scalar.dtype)
            case ops.Constant(literal=literal):
                array = b.broadcast(b.constant(literal.array.reshape(())), dims)
            case ops.Tuple():
                array = b.tuple(operands)
            case ops.GetTupleElement(index=index):
                array = b.element(operands[0], index)
            case op if isinstance(op, _SAME_ELEMENT):
                array = b.convert(operands[0], scalar.dtype)
            case op:
                array = b.emit(op, Shape(scalar.dtype, dims), *operands)
        arrays[scalar] = array
    return arrays[result]
