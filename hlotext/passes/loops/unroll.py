"""Unrolls short loops, so that their rounds fuse with each other and with their neighbours."""

from __future__ import annotations

from hlotext.ir import ops
from hlotext.ir.module import Instruction
from hlotext.passes.loops.state import trip_count
from hlotext.passes.queries import CONTROL_FLOW, Effects
from hlotext.passes.rewriter import Rewriter, RuleSet

MAX_ROUNDS = 8
"""Enough for the five rounds of threefry. Longer loops gain as much from while-fusion."""
MAX_INSTRUCTIONS = 1000
"""In all the rounds: about two full kernels, each a tenth of a second to compile."""
_GAINS_NOTHING = CONTROL_FLOW | {
    *(ops.Dot, ops.Convolution, ops.Reduce, ops.ReduceWindow, ops.Sort, ops.Scatter),
    *(ops.DynamicUpdateSlice, ops.CustomCall, ops.Fusion),
}
"""Fusion stops at these, so copies of them would only cost compile time."""

unroll_loops = RuleSet()


@unroll_loops.on(ops.While)
def unroll(b: Rewriter, root: Instruction, op: ops.While) -> Instruction | None:
    """while(x), for n rounds => body(body(...(x)))"""
    count, body = trip_count(root), op.body.instructions
    if count is None or Effects().within([op.condition]):
        return None
    is_long = count > MAX_ROUNDS or count * len(body) > MAX_INSTRUCTIONS
    if count > 1 and (is_long or any(type(i.op) in _GAINS_NOTHING for i in body)):
        return None
    state = root.operands[0]
    for _ in range(count):
        state = b.inline(op.body, [state])
    return state
