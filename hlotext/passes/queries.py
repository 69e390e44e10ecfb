"""Questions that several passes ask about instructions."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from hlotext.ir import ops
from hlotext.ir.attributes import Array, Dims, Literal
from hlotext.ir.module import Computation, Instruction, Module
from hlotext.ir.ops.base import BY_OPCODE, Trait
from hlotext.ir.shapes import Shape


def with_trait(trait: Trait) -> frozenset[type[ops.Op]]:
    return frozenset(op for op in BY_OPCODE.values() if op.traits & trait)


ALL_OPS = frozenset(BY_OPCODE.values())
ELEMENTWISE = with_trait(Trait.ELEMENTWISE) - {ops.BitcastConvert, ops.Copy, ops.Map}
COMMUTATIVE = with_trait(Trait.COMMUTATIVE)
CONTROL_FLOW = frozenset({ops.While, ops.Conditional})
NO_WORK = {ops.Parameter, ops.Constant, ops.Tuple, ops.GetTupleElement, ops.Reshape, ops.AfterAll}
_EFFECTS = with_trait(Trait.SIDE_EFFECT | Trait.COLLECTIVE)


def is_elementwise(instruction: Instruction) -> bool:
    if isinstance(instruction.op, ops.BitcastConvert):
        return instruction.dims == instruction.operands[0].dims
    return type(instruction.op) in ELEMENTWISE


def constant_array(instruction: Instruction) -> Array | None:
    """The data of an array constant; None for anything else, or where a dump left it out."""
    if isinstance(instruction.op, ops.Constant):
        value = instruction.op.literal.value
        if isinstance(value, np.ndarray):
            return value
    return None


def is_elided(literal: Literal) -> bool:
    value = literal.value
    return any(map(is_elided, value)) if isinstance(value, tuple) else value is None


def uniform_value(instruction: Instruction) -> int | float | complex | None:
    """The value of a scalar constant, or of a broadcast of one."""
    if isinstance(instruction.op, ops.Broadcast):
        instruction = instruction.operands[0]
    array = constant_array(instruction)
    if array is None or array.size != 1:
        return None
    value: int | float | complex = array.item()
    return value


def integer_value(instruction: Instruction) -> int | None:
    value = uniform_value(instruction)
    return value if isinstance(value, int) else None


def other_axes(rank: int, *taken: Sequence[int]) -> Dims:
    return tuple(axis for axis in range(rank) if not any(axis in axes for axes in taken))


def inverse(permutation: Sequence[int]) -> Dims:
    return tuple(sorted(range(len(permutation)), key=permutation.__getitem__))


def replaced(values: Sequence[int], axis: int, value: int) -> Dims:
    return (*values[:axis], value, *values[axis + 1 :])


def has_dynamic_shapes(module: Module) -> bool:
    for computation in module.computations:
        for i in computation.instructions:
            if i.shape.dynamic if type(i.shape) is Shape else _is_dynamic_source(i):
                return True
            if type(i.op) in (ops.SetDimensionSize, ops.DynamicReshape):
                return True
    return False


def _is_dynamic_source(i: Instruction) -> bool:
    return not i.operands and any(leaf.dynamic for leaf in i.shape.leaves())


def control_computations(module: Module) -> list[Computation]:
    """The entry, and the bodies, conditions and branches below it, each before its callers."""
    found = {module.entry}
    computations = module.computations
    for computation in reversed(computations):
        if computation in found:
            flow = [i for i in computation.instructions if type(i.op) in CONTROL_FLOW]
            found.update(callee for instruction in flow for callee in instruction.op.callees)
    return [computation for computation in computations if computation in found]


def work_of(module: Module) -> list[Instruction]:
    """What a kernel or a library computes, in a module that has been through the passes."""
    found, waiting, seen = [], [module.entry], {module.entry}
    for computation in waiting:
        for i in computation.instructions:
            if type(i.op) in CONTROL_FLOW:
                is_counted = isinstance(i.op, ops.While) and i.config.trip_count is not None
                callees = (
                    [i.op.body] if isinstance(i.op, ops.While) and is_counted else i.op.callees
                )
                waiting += [callee for callee in dict.fromkeys(callees) if callee not in seen]
                seen.update(callees)
            elif type(i.op) not in NO_WORK and i.shape.nbytes:
                found.append(i)
    return found


class Effects:
    """Tells which instructions must run exactly as often, and in the order, that they are written.

    Collectives count, because the other devices wait for them.
    """

    SUSPECTS = _EFFECTS | {op for op in ALL_OPS if op.callee_fields} | {ops.CustomCall}
    """No other op has an effect: testing for these first saves a call."""

    def __init__(self) -> None:
        self._known: dict[Computation, bool] = {}

    def of(self, instruction: Instruction) -> bool:
        op = instruction.op
        if type(op) in _EFFECTS:
            return True
        if isinstance(op, ops.CustomCall) and op.custom_call_has_side_effect:
            return True
        return bool(op.callee_fields) and self.within(op.callees)

    def within(self, computations: Iterable[Computation]) -> bool:
        return any(map(self._within, computations))

    def _within(self, computation: Computation) -> bool:
        if computation not in self._known:
            suspects = [i for i in computation.instructions if type(i.op) in self.SUSPECTS]
            self._known[computation] = any(map(self.of, suspects))
        return self._known[computation]
