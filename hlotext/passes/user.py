"""What a user's own pass is written against."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from hlotext.ir import ops
from hlotext.ir.errors import HloError, suggestion
from hlotext.ir.metadata import Places, fields, innermost_of_user
from hlotext.ir.module import Computation, Instruction, Module
from hlotext.ir.shapes import AnyShape
from hlotext.ir.verifier import infer_shape
from hlotext.passes.queries import uniform_value
from hlotext.passes.rewriter import Rewriter, RuleSet
from hlotext.syntax.shape_text import read_shape


class Editor:
    """Makes the instructions of a replacement."""

    def __init__(self, computation: Computation, rules: RuleSet, places: Places) -> None:
        self._places = places
        self._rewriter = Rewriter(computation, rules)
        self._users = {i: dict.fromkeys(found) for i, found in computation.users().items()}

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

    def users(self, x: Instruction) -> list[Instruction]:
        """The instructions that read x, with the replacements so far in place."""
        return list(self._users.get(x, ()))

    def metadata(self, x: Instruction) -> dict[str, str]:
        """Such as `op_name`. A `stack_frame_id` is looked up: `source_file` and `source_line`."""
        text = x.annotations.get("metadata", "")
        found = fields(text)
        if frame := innermost_of_user(self._places.frames(text)):
            found |= {"source_file": frame.file, "source_line": str(frame.line)}
        return found

    def _apply(self, rule: UserRule, root: Instruction) -> Instruction | None:
        emitted = self._rewriter.instructions
        count = len(emitted)
        new = rule(root, self)
        if isinstance(new, Instruction) and new is not root:
            for i in emitted[count:]:
                for x in i.operands:
                    self._users.setdefault(x, {})[i] = None
            for x in root.operands:
                self._users[x].pop(root, None)
            self._users.setdefault(new, {}).update(self._users.pop(root))
        return new


UserRule = Callable[[Instruction, Editor], Instruction | None]


def rewrite(*opcodes: str) -> Callable[[UserRule], Callable[[Module], bool]]:
    """Turn `rule(instruction, editor)`, which gives a replacement or None, into a pass."""

    def make_pass(rule: UserRule) -> Callable[[Module], bool]:
        op_types = list(map(_op_type, opcodes))

        def sweep(computation: Computation, places: Places) -> bool:
            rules = RuleSet()
            editor = Editor(computation, rules, places)

            @rules.on(*op_types)
            def apply(b: Rewriter, root: Instruction, op: ops.Op) -> Instruction | None:
                return editor._apply(rule, root) if root is b.origin else None

            return editor._rewriter.sweep()

        @functools.wraps(rule)
        def run(module: Module) -> bool:
            places = Places(module.source_tables)
            return sum(sweep(computation, places) for computation in module.computations) > 0

        return run

    return make_pass


def _op_type(opcode: str) -> type[ops.Op]:
    if opcode not in ops.BY_OPCODE:
        raise HloError(f"there is no opcode {opcode}{suggestion(opcode, ops.BY_OPCODE)}")
    return ops.BY_OPCODE[opcode]
