"""Dead code elimination: instructions and computations that nothing needs."""

from __future__ import annotations

from hlotext.ir import ops
from hlotext.ir.module import Computation, Module
from hlotext.passes.queries import Effects

_MAYBE_NEEDED = Effects.SUSPECTS | {ops.Parameter}


def eliminate_dead_code(module: Module) -> bool:
    declared, module.declared = module.declared, []
    effects = Effects()
    computations = module.computations
    changed = not set(declared) <= set(computations)
    for computation in computations:
        changed |= remove_dead_instructions(computation, effects)
    return changed


def remove_dead_instructions(computation: Computation, effects: Effects | None = None) -> bool:
    effects = effects or Effects()
    live = {computation.root}
    kept = []
    for instruction in reversed(computation.instructions):
        if instruction in live or (
            type(instruction.op) in _MAYBE_NEEDED
            and (isinstance(instruction.op, ops.Parameter) or effects.of(instruction))
        ):
            live.update(instruction.operands)
            kept.append(instruction)
    if len(kept) == len(computation.instructions):
        return False
    live.update(kept)
    for instruction in kept:
        if instruction.control_predecessors:
            before = instruction.control_predecessors
            instruction.control_predecessors = tuple(i for i in before if i in live)
    computation.instructions = kept[::-1]
    return True
