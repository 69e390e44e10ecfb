"""Custom calls of other hardware's libraries, written as plain HLO so that any device runs them.

The interpreter calls that HLO, and vendor-call-expander inlines it. To add a target, write a
function under `@means` in one of the files here.
"""

from __future__ import annotations

from hlotext.ir import ops, verifier
from hlotext.ir.errors import HloError
from hlotext.ir.module import Computation, Instruction, Module
from hlotext.libraries.vendors import (  # noqa: F401  Each adds its targets to the table.
    cublas,
    cudnn,
    gamma,
    jax_kernels,
    solvers,
    sorts,
    tpu,
)
from hlotext.libraries.vendors.calls import MEANINGS, Call, Unsupported


def knows(target: str) -> bool:
    return target in MEANINGS


def plain_form(instruction: Instruction) -> Computation:
    """It takes the call's operands, and gives its result. It may call LAPACK."""
    op = instruction.op
    assert isinstance(op, ops.CustomCall)
    try:
        call = Call(instruction, op)
        computation = call.finish(MEANINGS[op.custom_call_target](call))
        verifier.verify(Module("call", computation))
    except Unsupported as error:
        reason = str(error)
    except HloError as error:
        reason = f"has operands or results that do not fit: {error.message}"
    else:
        return computation
    raise HloError(f"custom call {op.custom_call_target!r} {reason}", instruction.span)
