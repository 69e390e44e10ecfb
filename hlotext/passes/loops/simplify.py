"""Removes loop variables that are constant or unused, and branches that are decided."""

from __future__ import annotations

from hlotext.ir import ops
from hlotext.ir.emitter import Emitter, State
from hlotext.ir.module import Computation, Instruction, Module
from hlotext.passes.dce import remove_dead_instructions
from hlotext.passes.loops.state import Loop, variables_read
from hlotext.passes.queries import Effects, constant_array, integer_value
from hlotext.passes.rewriter import Rewriter, RuleSet
from hlotext.passes.tuple_simplifier import simplify_tuples

_branch_rules = RuleSet()


@_branch_rules.on(ops.Conditional)
def decided_branch(b: Rewriter, root: Instruction, op: ops.Conditional) -> Instruction | None:
    """conditional(constant, ...) => that branch"""
    selector, *arguments = root.operands
    value = 0 if len(arguments) == 1 else integer_value(selector)
    if value is None:
        return None
    index = int(not value) if selector.dtype.is_pred and arguments[1:] else value
    index = index if 0 <= index < len(arguments) else -1
    return b.inline(op.branch_computations[index], [arguments[index]])


def simplify_conditionals(module: Module) -> bool:
    return _branch_rules(module)


def simplify_loops(module: Module) -> bool:
    changed, waiting, seen = False, [module.entry], {module.entry}
    while waiting:  # Callers come first: what they drop may leave dead state in inner loops.
        computation = waiting.pop()
        if any(isinstance(i.op, ops.While) for i in computation.instructions):
            changed |= _simplify_loops_in(computation)
        callees = [c for c in dict.fromkeys(computation.callees()) if c not in seen]
        seen.update(callees)
        waiting += callees
    return changed


def _simplify_loops_in(computation: Computation) -> bool:
    remove_dead_instructions(computation)
    used: dict[Instruction, set[int] | None] = {computation.root: None}
    for user in computation.instructions:
        for operand in user.operands:
            if (
                isinstance(operand.op, ops.While)
                and (found := used.get(operand, set())) is not None
            ):
                op = user.op
                used[operand] = found | {op.index} if isinstance(op, ops.GetTupleElement) else None
    rules = RuleSet(simplify_tuples)

    @rules.on(ops.While)
    def fewer_variables(b: Rewriter, root: Instruction, op: ops.Op) -> Instruction | None:
        loop = Loop.of(root) if root in used else None
        return _without_needless_state(b, loop, used[root]) if loop else None

    return rules.rewrite([computation])


def _without_needless_state(b: Emitter, loop: Loop, used: set[int] | None) -> Instruction | None:
    every = range(loop.size)
    invariant = {index for index in every if loop.is_invariant(index)}
    constant = {i: x for i in invariant if (x := loop.start(i)) and _is_free_to_make(x)}
    results = set(every) if used is None else used
    kept = sorted(_needed(loop, results - invariant) - constant.keys())
    if len(kept) == loop.size and not results & invariant:
        return None
    starts = b.elements(loop.instruction.operands[0])

    def old_state(inner: Emitter, state: State) -> State:
        known = dict(zip(kept, state, strict=True))
        known |= {index: _remake(inner, value) for index, value in constant.items()}
        return [known.get(index) or inner.zeros(starts[index].shape) for index in every]

    ends = loop.rebuild(
        b, [starts[i] for i in kept], old_state, lambda _, updates: [updates[i] for i in kept]
    )
    changing = {i: end for i, end in zip(kept, ends, strict=True) if i not in invariant}
    return b.tuple([changing.get(index, starts[index]) for index in every])


def _needed(loop: Loop, results: set[int]) -> set[int]:
    effects = Effects()
    tests = [loop.condition.root, *filter(effects.of, loop.condition.instructions)]
    seen: set[Instruction] = set()
    needed = results | variables_read([*tests, *filter(effects.of, loop.body.instructions)], seen)
    added = needed
    while added:
        added = variables_read([loop.updates[index] for index in added], seen) - needed
        needed = needed | added
    return needed


def _is_free_to_make(x: Instruction) -> bool:
    source = x.operands[0] if isinstance(x.op, ops.Broadcast) else x
    return isinstance(source.op, ops.Iota) or constant_array(source) is not None


def _remake(b: Emitter, x: Instruction) -> Instruction:
    return b.add(x.op, *[_remake(b, y) for y in x.operands], shape=x.shape, name=x.name)
