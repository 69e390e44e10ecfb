"""The kernels that decide a graph's conditional nodes, so that no test visits the host."""

from __future__ import annotations

from hlotext.backend.gpu.emit.cuda import Code, Waits
from hlotext.backend.gpu.emit.functions import Function
from hlotext.ir.dtypes import U8, U32, DType
from hlotext.kernel.program import Buffer, Role


def _chooser(name: str, dtype: DType, runs: str, *numbers: str) -> Function:
    code, selector = Code(), Buffer("selector", dtype, 1, Role.INPUT)
    code.do(f"cudaGraphSetConditional(handle, {runs})")
    about, numbers = "whether a node's body runs", ("handle", *numbers)
    return Function(
        name, about, 1, 1, (selector,), frozenset(), numbers, code.text(), 0, Waits.NEVER
    )


LOOP_CHOOSER = _chooser("choose_to_go_on", U8, "*selector && !must_stop(stop)", "stop")
BRANCH_CHOOSERS = {
    dtype.nbytes: _chooser(f"choose_by_{dtype}", dtype, f"{case} == wanted", "wanted", "last")
    for dtype, case in ((U8, "!*selector"), (U32, "lesser<u32>(*selector, last)"))
}
"""By the selector's bytes. True is case 0, and a number out of range is the last case."""
CHOOSERS = [LOOP_CHOOSER, *BRANCH_CHOOSERS.values()]
