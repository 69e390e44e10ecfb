"""What a user's own pass is written against."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from hlotext.ir import ops
from hlotext.ir.errors import HloError, suggestion
from hlotext.ir.module import Instruction, Module
from hlotext.ir.shapes import AnyShape
from hlotext.ir.verifier import infer_shape
from hlotext.passes.queries import uniform_value
from hlotext.passes.rewriter import Rewriter, RuleSet
from hlotext.syntax.shape_text import read_shape


class Editor:
    """Makes the instructions of a replacement."""

    def __init__(self, rewriter: Rewriter) -> None:
        self._rewriter = rewriter

    def emit(
        self,
        opcode: str,
        *operands: Instruction,
        shape: AnyShape | str | None = None,
        **attributes: Any,
    ) -> Instruction:
        """Attributes have their names in HLO text. A shape that is left out is inferred."""
        values = {key: tuple(x) if isinstance(x, list) else x for key, x in attributes.items()}
        op = _op_type(opcode)(**values)
        stated = read_shape(shape) if isinstance(shape, str) else shape
        draft = Instruction(opcode, stated or ops.TOKEN, op, operands)
        return self._rewriter.emit(op, infer_shape(draft, stated), *operands)

    def full_like(self, x: Instruction, value: complex) -> Instruction:
        return self._rewriter.full_like(x, value)

    def constant_value(self, x: Instruction) -> complex | None:
        """The value of a scalar constant or of a broadcast of one, and otherwise None."""
        return uniform_value(x)

    def attribute(self, x: Instruction, name: str) -> Any:
        return getattr(x.op, name)


UserRule = Callable[[Instruction, Editor], Instruction | None]


def rewrite(*opcodes: str) -> Callable[[UserRule], Callable[[Module], bool]]:
    """Turn `rule(instruction, editor)`, which gives a replacement or None, into a pass."""

    def make_pass(rule: UserRule) -> Callable[[Module], bool]:
        rules = RuleSet()

        @rules.on(*map(_op_type, opcodes))
        def apply(b: Rewriter, root: Instruction, op: ops.Op) -> Instruction | None:
            return rule(root, Editor(b)) if root is b.origin else None

        return functools.wraps(rule)(lambda module: rules(module))

    return make_pass


def _op_type(opcode: str) -> type[ops.Op]:
    if opcode not in ops.BY_OPCODE:
        raise HloError(f"there is no opcode {opcode}{suggestion(opcode, ops.BY_OPCODE)}")
    return ops.BY_OPCODE[opcode]
