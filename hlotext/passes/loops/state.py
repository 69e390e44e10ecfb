"""A while loop seen as a list of variables."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from hlotext.ir import ops
from hlotext.ir.emitter import Emitter, State
from hlotext.ir.module import Computation, Instruction
from hlotext.ir.shapes import TupleShape
from hlotext.passes.queries import integer_value
from hlotext.rounding import ceil_div


class Loop:
    """One whose body and condition only take their tuple apart, and whose body builds a new one."""

    def __init__(self, instruction: Instruction, op: ops.While) -> None:
        self.instruction, self.body, self.condition = instruction, op.body, op.condition
        self.updates = op.body.root.operands
        self.size = len(self.updates)

    @classmethod
    def of(cls, instruction: Instruction) -> Loop | None:
        op = instruction.op
        if not isinstance(op, ops.While) or not isinstance(instruction.shape, TupleShape):
            return None
        is_plain = all(map(_only_reads_elements, op.callees))
        return cls(instruction, op) if is_plain and isinstance(op.body.root.op, ops.Tuple) else None

    def is_invariant(self, index: int) -> bool:
        return variable_of(self.updates[index]) == index

    def start(self, index: int) -> Instruction | None:
        start = self.instruction.operands[0]
        return start.operands[index] if isinstance(start.op, ops.Tuple) else None

    def rebuild(
        self,
        b: Emitter,
        start: State,
        old_state: Callable[[Emitter, State], State],
        new_state: Callable[[State, State], State],
    ) -> list[Instruction]:
        """The same loop on other variables. `new_state` gets those and the old body's results."""

        def run(inner: Emitter, computation: Computation, state: State) -> Instruction:
            return inner.inline(computation, [inner.tuple(old_state(inner, state))])

        return b.loop(
            start,
            lambda inner, state: run(inner, self.condition, state),
            lambda inner, state: new_state(state, inner.elements(run(inner, self.body, state))),
            (self.condition.name, self.body.name),
        )


def _only_reads_elements(computation: Computation) -> bool:
    (parameter,) = computation.parameters
    users = [i for i in computation.instructions if parameter in i.operands]
    return all(isinstance(user.op, ops.GetTupleElement) for user in users)


def variable_of(instruction: Instruction) -> int | None:
    """The index, if this reads an element of its computation's parameter."""
    op = instruction.op
    if isinstance(op, ops.GetTupleElement) and isinstance(
        instruction.operands[0].op, ops.Parameter
    ):
        return op.index
    return None


def variables_read(roots: Sequence[Instruction], seen: set[Instruction]) -> set[int]:
    """Skips what is in `seen`, and adds to it."""
    found, waiting = set(), list(roots)
    while waiting:
        instruction = waiting.pop()
        if instruction not in seen:
            seen.add(instruction)
            waiting += instruction.operands
            if (index := variable_of(instruction)) is not None:
                found.add(index)
    return found


_MIRRORED = {"LT": "GT", "LE": "GE", "GT": "LT", "GE": "LE", "NE": "NE", "EQ": "EQ"}


class Counter(NamedTuple):
    variable: int
    first: int
    step: int
    rounds: int


def trip_count(instruction: Instruction) -> int | None:
    counter = counter_of(instruction)
    return counter.rounds if counter else None


def counter_of(instruction: Instruction) -> Counter | None:
    """One that goes from a constant to a constant in equal steps, and never wraps."""
    loop = Loop.of(instruction)
    if loop is None or not isinstance((test := loop.condition.root).op, ops.Compare):
        return None
    (counter, limit), direction = test.operands, test.op.direction
    if variable_of(counter) is None or _constant(loop, counter) is not None:
        counter, limit, direction = limit, counter, _MIRRORED[direction]
    index = variable_of(counter)
    if index is None or not counter.dtype.is_integer or (start := loop.start(index)) is None:
        return None
    first, last, step = integer_value(start), _constant(loop, limit), _step(loop, index)
    if first is None or last is None or not step:
        return None
    count = _rounds(first, last, step, direction)
    if count is None or not counter.dtype.min <= first + count * step <= counter.dtype.max:
        return None
    return Counter(index, first, step, count)


def _constant(loop: Loop, value: Instruction) -> int | None:
    index = variable_of(value)
    if index is None:
        return integer_value(value)
    start = loop.start(index)
    return integer_value(start) if start and loop.is_invariant(index) else None


def _step(loop: Loop, index: int) -> int | None:
    update = loop.updates[index]
    if not isinstance(update.op, ops.Add | ops.Subtract):
        return None
    counter, amount = update.operands
    if isinstance(update.op, ops.Add) and variable_of(counter) != index:
        counter, amount = amount, counter
    step = _constant(loop, amount) if variable_of(counter) == index else None
    return -step if step and isinstance(update.op, ops.Subtract) else step


def _rounds(first: int, last: int, step: int, direction: str) -> int | None:
    if direction == "EQ":
        return int(first == last)
    if direction == "NE":
        count, rest = divmod(last - first, step)
        return None if rest or count < 0 else count
    sign = 1 if direction in ("LT", "LE") else -1
    distance = (last - first) * sign + (direction in ("LE", "GE"))
    if distance <= 0:
        return 0
    return ceil_div(distance, abs(step)) if step * sign > 0 else None
