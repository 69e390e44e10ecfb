"""Loops over a batch whose rows finish at different times, as vmap makes of a while loop.

Such a loop goes on while any row does, and selects the old values for the others. Once that is
plain to see, any group of rows can run by itself, and stop when its own last row has finished.
"""

from __future__ import annotations

from collections.abc import Iterable
from itertools import filterfalse

from hlotext.ir import ops
from hlotext.ir.emitter import Emitter, State
from hlotext.ir.module import Instruction
from hlotext.ir.patterns import simple_reducer
from hlotext.ir.shapes import Shape
from hlotext.passes.fusion.roles import is_kernel_op
from hlotext.passes.fusion.row_locality import shares_of_operand
from hlotext.passes.loops.state import Loop, variable_of
from hlotext.passes.queries import Effects, uniform_value
from hlotext.passes.rewriter import Rewriter, RuleSet

carry_flags = RuleSet()


@carry_flags.on(ops.While)
def flags_as_a_variable(b: Rewriter, root: Instruction, op: ops.While) -> Instruction | None:
    """while any(p(x)): x = select(p(x), f(x), x)  =>  the same, with p(x) carried beside x"""
    loop = Loop.of(root)
    flags = _flags(loop) if loop and not Effects().within(op.callees) else None
    if loop is None or flags is None or variable_of(flags) is not None:
        return None
    masks = _masks(loop, flags.array.size, range(loop.size))
    if not masks or not all(_are_alike(x, flags) for x in masks) or not _is_by_rows(loop, flags):
        return None

    def flags_of(inner: Emitter, state: State) -> Instruction:
        return inner.copy_instructions(loop.condition, [inner.tuple(state)])[flags]

    def step(inner: Emitter, state: State) -> State:
        *old, active = state
        copies = dict.fromkeys(masks, active) | {loop.body.parameters[0]: inner.tuple(old)}
        for i in loop.body.instructions:
            if i not in copies:
                operands = tuple(copies[x] for x in i.operands)
                copies[i] = inner.append(
                    Instruction(i.name, i.shape, i.op, operands, i.annotations, i.span)
                )
        new = [old[n] if loop.is_invariant(n) else copies[x] for n, x in enumerate(loop.updates)]
        # A finished row's flag stays false anyway. The `and` lets `batch_size` see that.
        return [*new, inner.both(active, flags_of(inner, new))]

    def goes_on(inner: Emitter, state: State) -> Instruction:
        return inner.reduce(ops.Or(), state[-1], range(len(flags.dims)))

    starts, names = b.elements(root.operands[0]), (loop.condition.name, loop.body.name)
    return b.tuple(b.loop([*starts, flags_of(b, starts)], goes_on, step, names)[:-1])


def batch_size(instruction: Instruction) -> int | None:
    """The number of flags, if the loop carries them and no round changes a finished row."""
    loop = Loop.of(instruction)
    flags = _flags(loop) if loop else None
    if loop is None or flags is None or (number := variable_of(flags)) is None:
        return None
    masks = _masks(loop, flags.array.size, [n for n in range(loop.size) if n != number])
    update = loop.updates[number]
    stays_false = isinstance(update.op, ops.And) and number in map(variable_of, update.operands)
    is_masked = masks is not None and all(variable_of(x) == number for x in masks)
    return flags.array.size if stays_false and is_masked else None


def _flags(loop: Loop) -> Instruction | None:
    """The array, if the condition is whether any of its elements holds."""
    test = loop.condition.root
    is_any = isinstance(test.op, ops.Reduce) and isinstance(
        simple_reducer(test.op.to_apply), ops.Or
    )
    return test.operands[0] if is_any and uniform_value(test.operands[1]) is False else None


def _masks(loop: Loop, rows: int, numbers: Iterable[int]) -> set[Instruction] | None:
    """What chooses, for each row, between the old and the new values of these variables."""
    masks = set()
    for number in filterfalse(loop.is_invariant, numbers):
        update = loop.updates[number]
        if not isinstance(update.op, ops.Select) or variable_of(update.operands[2]) != number:
            return None
        mask = update.operands[0]
        while isinstance(mask.op, ops.Broadcast | ops.Reshape) and _keeps_rows(mask, 0, rows):
            mask = mask.operands[0]
        masks.add(mask)
    return masks


def _keeps_rows(i: Instruction, number: int, rows: int) -> bool:
    is_simple = is_kernel_op(i) and isinstance(i.shape, Shape)
    return is_simple and shares_of_operand(i, number) % rows == 0


def _is_by_rows(loop: Loop, flags: Instruction) -> bool:
    """Whether each flag depends only on its own row of whatever changes."""
    changing: set[Instruction] = set()
    for i in loop.condition.instructions:
        if (number := variable_of(i)) is not None:
            changing.update([] if loop.is_invariant(number) else [i])
        elif read := [n for n, x in enumerate(i.operands) if x in changing]:
            if i is not loop.condition.root and not all(
                _keeps_rows(i, n, flags.array.size) for n in read
            ):
                return False
            changing.add(i)
    return True


def _are_alike(first: Instruction, second: Instruction) -> bool:
    """Whether a loop's body and its condition compute these in the same way."""
    waiting, seen = [(first, second)], set()
    while waiting:
        a, b = pair = waiting.pop()
        if pair not in seen:
            seen.add(pair)
            if (_behaviour(a), a.shape, len(a.operands)) != (
                _behaviour(b),
                b.shape,
                len(b.operands),
            ):
                return False
            waiting += zip(a.operands, b.operands, strict=True)
    return True


def _behaviour(i: Instruction) -> object:
    """Each reduce has a copy of its reducer."""
    if isinstance(i.op, ops.Reduce) and (op := simple_reducer(i.op.to_apply)):
        return op, i.op.dimensions
    return i.op
