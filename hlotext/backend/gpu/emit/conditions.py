"""The kernels that decide a graph's conditional nodes, so that no test visits the host."""

from __future__ import annotations

from hlotext.backend.gpu.emit.cuda import Code, Waits
from hlotext.backend.gpu.emit.functions import Function
from hlotext.ir.dtypes import U8, U32, DType
from hlotext.kernel.program import Buffer, Role


def _chooser(dtype: DType, case: str) -> Function:
    code, selector = Code(), Buffer("selector", dtype, 1, Role.INPUT)
    code.do(f"cudaGraphSetConditional(handle, {case} == wanted)")
    about, numbers = "whether a node's body runs", ("handle", "wanted", "last")
    name = f"choose_by_{dtype}"
    return Function(
        name, about, 1, 1, (selector,), frozenset(), numbers, code.text(), 0, Waits.NEVER
    )


CHOOSERS = {1: _chooser(U8, "!*selector"), 4: _chooser(U32, "lesser<u32>(*selector, last)")}
"""By the selector's bytes. True is case 0, and a number out of range is the last case."""
