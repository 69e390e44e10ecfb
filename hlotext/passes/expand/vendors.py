"""Inlines the plain HLO that another vendor's custom calls stand for."""

from __future__ import annotations

from hlotext.ir import ops
from hlotext.ir.errors import HloError
from hlotext.ir.module import Instruction
from hlotext.libraries.custom_calls import is_vendor_call
from hlotext.libraries.vendors import plain_form
from hlotext.passes.rewriter import Rewriter, RuleSet

expand_vendor_calls = RuleSet()


@expand_vendor_calls.on(ops.CustomCall)
def vendor_call(b: Rewriter, root: Instruction, op: ops.Op) -> Instruction | None:
    """custom-call __cublas$gemm(x, y) => dot(x, y), and the like"""
    if not is_vendor_call(root):
        return None
    try:
        return b.inline(plain_form(root), root.operands)
    except HloError:
        return None  # The rest can still be optimised. Compiling it gives the reason.
