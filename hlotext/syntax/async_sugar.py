"""`negate-start(x)` is short for an async-start around a computation that negates."""

from __future__ import annotations

from collections.abc import Sequence

from hlotext.ir import ops
from hlotext.ir.errors import HloError, Span
from hlotext.ir.module import Computation, Instruction
from hlotext.ir.shapes import AnyShape, TupleShape


def start_of(
    op: ops.Op, operands: Sequence[Instruction], shape: AnyShape | None, thread: str, at: Span
) -> ops.AsyncStart:
    if not isinstance(shape, TupleShape) or len(shape.elements) < 2:
        raise HloError(f"{op.opcode}-start needs the shape ((operands), result, context...)", at)
    parameters = [
        Instruction("async_param", operand.shape, ops.Parameter(number), span=at)
        for number, operand in enumerate(operands)
    ]
    root = Instruction(op.opcode, shape.elements[1], op, tuple(parameters), span=at)
    callee = Computation("async_wrapped", [*parameters, root], root, thread, at)
    callee.is_sugar = True
    return ops.AsyncStart(callee, thread)
