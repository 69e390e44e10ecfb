"""Builds computations from Python."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from hlotext.ir import ops
from hlotext.ir.attributes import Array, Literal
from hlotext.ir.dtypes import DType
from hlotext.ir.module import NO_ANNOTATIONS, Computation, Instruction
from hlotext.ir.shapes import AnyShape


class Builder:
    """Collects the instructions of one computation, in order."""

    def __init__(self, origin: Instruction | None = None) -> None:
        self.instructions: list[Instruction] = []
        self.origin = origin
        """New instructions take their metadata and their span from this one."""
        self._parameter_count = 0

    def add(
        self,
        op: ops.Op,
        *operands: Instruction,
        shape: AnyShape | None = None,
        name: str | None = None,
    ) -> Instruction:
        """Append an instruction. A shape that is given is trusted, and one left out is inferred."""
        if shape is None:
            shape = op.infer([operand.shape for operand in operands], None)
        span = self.origin.span if self.origin else None
        return self.append(
            Instruction(name or op.opcode, shape, op, operands, self._metadata(), span)
        )

    def append(self, instruction: Instruction) -> Instruction:
        self.instructions.append(instruction)
        return instruction

    def parameter(self, shape: AnyShape, name: str | None = None) -> Instruction:
        """The next parameter, counting from 0."""
        self._parameter_count += 1
        return self.add(ops.Parameter(self._parameter_count - 1), shape=shape, name=name)

    def constant(self, array: Array) -> Instruction:
        return self.add(ops.Constant(Literal(np.asarray(array))))

    def scalar(self, value: complex, dtype: DType) -> Instruction:
        return self.constant(np.array(value, dtype.numpy))

    def finish(self, name: str, root: Instruction) -> Computation:
        return Computation(name, self.instructions, root)

    def _metadata(self) -> Mapping[str, str]:
        annotations = self.origin.annotations if self.origin else NO_ANNOTATIONS
        if "metadata" not in annotations:
            return NO_ANNOTATIONS
        return annotations if len(annotations) == 1 else {"metadata": annotations["metadata"]}
