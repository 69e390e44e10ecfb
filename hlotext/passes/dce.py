"""Dead code elimination: instructions, computations and loop state that nothing needs."""

from __future__ import annotations

from hlotext.ir import ops
from hlotext.ir.module import Computation, Module
from hlotext.passes.loops.dead_state import remove_dead_state
from hlotext.passes.queries import Effects

_MAYBE_NEEDED = Effects.SUSPECTS | {ops.Parameter}


def eliminate_dead_code(module: Module) -> bool:
    declared, module.declared = module.declared, []
    effects = Effects()
    computations = module.computations
    changed = not set(declared) <= set(computations)
    # Callers come first: a loop that loses state leaves dead state in the loops inside it.
    waiting, seen = [module.entry], {module.entry}
    while waiting:
        computation = waiting.pop()
        changed |= remove_dead_instructions(computation, effects)
        if remove_dead_state(computation, effects):
            remove_dead_instructions(computation, effects)
            changed = True
        callees = [c for c in dict.fromkeys(computation.callees()) if c not in seen]
        seen.update(callees)
        waiting += callees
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
