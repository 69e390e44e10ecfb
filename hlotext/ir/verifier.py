"""Checks that a module is valid, and says where it is not."""

from __future__ import annotations

import math

from hlotext.ir import ops
from hlotext.ir.errors import HloError, ShapeError
from hlotext.ir.limits import MAX_ELEMENTS, MAX_NESTING, MAX_RANK, MAX_TUPLE_ELEMENTS
from hlotext.ir.module import Computation, Instruction, Module
from hlotext.ir.ops.rules import counted, fits
from hlotext.ir.shapes import AnyShape, TupleShape


def verify(module: Module) -> None:
    depths: dict[Computation, int] = {}
    # The parser shares equal ops and shapes, and a dump repeats them thousands of times.
    checked: set[tuple[int, ...]] = set()
    for computation in module.computations:
        depths[computation] = 1 + max((depths[c] for c in computation.callees()), default=0)
        if depths[computation] > MAX_NESTING:
            message = f"calls from {computation.name} nest past the limit of {MAX_NESTING}"
            raise HloError(message, computation.span)
        _check_structure(computation)
        for instruction in computation.instructions:
            shapes = [id(operand.shape) for operand in instruction.operands]
            key = (id(instruction.op), id(instruction.shape), *shapes)
            if key not in checked:
                verify_instruction(instruction)
                checked.add(key)


def verify_instruction(instruction: Instruction) -> None:
    stated = instruction.shape
    inferred = infer_shape(instruction, stated)
    if not fits(stated, inferred):
        message = f"this {instruction.opcode} gives {inferred}, but is written as {stated}"
        raise HloError(message, instruction.span)
    for leaf in stated.leaves():
        if leaf.layout and sorted(leaf.layout.minor_to_major) != list(range(leaf.rank)):
            message = f"the layout {leaf.layout} must name each axis of {leaf} once"
            raise HloError(message, instruction.span)


def infer_shape(instruction: Instruction, stated: AnyShape | None) -> AnyShape:
    op, operands = instruction.op, instruction.operands
    if op.arity is not None and len(operands) != op.arity:
        message = f"{op.opcode} needs {counted(op.arity, 'operand')}, but has {len(operands)}"
        raise HloError(message, instruction.span)
    try:
        return within_limits(op.infer([operand.shape for operand in operands], stated))
    except ShapeError as error:
        note = error.note
        if note is None and error.operand is not None and error.operand < len(operands):
            culprit = operands[error.operand]
            note = (culprit.span, f"{culprit.name} is {culprit.shape}")
        joint = " " if error.message.startswith(("needs", "must", "cannot")) else ": "
        raise HloError(f"{op.opcode}{joint}{error.message}", instruction.span, note) from None


def within_limits(shape: AnyShape) -> AnyShape:
    if not isinstance(shape, TupleShape):
        if len(shape.dims) > MAX_RANK:
            raise ShapeError(f"the rank is {shape.rank}, but the limit is {MAX_RANK}")
        if math.prod(shape.dims) > MAX_ELEMENTS:
            raise ShapeError("the sizes multiply to more than the limit of 2^62")
    elif shape.depth > MAX_NESTING:
        raise ShapeError(f"tuples nest past the limit of {MAX_NESTING}")
    elif shape.count > MAX_TUPLE_ELEMENTS:
        raise ShapeError(
            f"a tuple has {shape.count} elements, past the limit of {MAX_TUPLE_ELEMENTS}"
        )
    return shape


def _check_structure(computation: Computation) -> None:
    defined: set[Instruction] = set()
    parameters: dict[int, Instruction] = {}
    for instruction in computation.instructions:
        if not defined.issuperset(instruction.operands):
            message = f"an operand of {instruction.name} is not defined before it"
            raise HloError(f"{message} in {computation.name}", instruction.span)
        defined.add(instruction)
        if isinstance(op := instruction.op, ops.Parameter):
            if op.number in parameters:
                note = (parameters[op.number].span, "the first is here")
                raise HloError(f"parameter {op.number} is given twice", instruction.span, note)
            parameters[op.number] = instruction
    if computation.root not in defined:
        raise HloError(f"the root of {computation.name} is not part of it", computation.span)
    for number in range(len(parameters)):
        if number not in parameters:
            message = f"{computation.name} has parameter {max(parameters)}, but no {number}"
            raise HloError(message, parameters[max(parameters)].span)
