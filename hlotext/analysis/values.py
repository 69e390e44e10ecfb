"""Looks inside a run of the interpreter: at any instruction, in any round of a loop."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from hlotext.backend.support import check_runnable
from hlotext.interpreter.machine import Interpreter, Value, arrays_of
from hlotext.ir import ops
from hlotext.ir.attributes import Array
from hlotext.ir.errors import HloError
from hlotext.ir.module import Computation, Instruction, Module
from hlotext.passes.cost import CALLERS
from hlotext.runtime.executable import Options, Signature, nest

ENTERING = (*CALLERS, ops.Fusion)
"""These run their computations on whole arrays, where a reducer runs on elements."""


def whole_signature(module: Module) -> Signature:
    """With several devices, every array has a leading axis for them."""
    count = math.prod(module.device_counts)
    if count == 1:
        return Signature.of(module)
    from hlotext.backend.collectives.embedded import stacked_signature

    return stacked_signature(Signature.of(module), count)


class Moment(NamedTuple):
    """The calls that are running, from the entry inwards, and how many rounds each has done."""

    calls: tuple[Instruction, ...] = ()
    rounds: tuple[int, ...] = ()

    @property
    def loops(self) -> list[tuple[Instruction, int]]:
        pairs = zip(self.calls, self.rounds, strict=True)
        return [(i, done) for i, done in pairs if isinstance(i.op, ops.While)]

    def __str__(self) -> str:
        places = [f"round {done + 1} of {loop.name}" for loop, done in reversed(self.loops)]
        return ", in ".join(places or [call.name for call in reversed(self.calls)])


class Walker(Interpreter):
    """An interpreter that knows where it is. A subclass looks on from `step` or `call`."""

    def __init__(self) -> None:
        super().__init__(Options())
        self.moment = Moment()
        self.plain = Interpreter(Options())

    def run(self, module: Module, arrays: Sequence[Array]) -> list[Array]:
        if module.device_counts != (1, 1):
            raise HloError("this runs on one device, but the module has several")
        check_runnable(module)
        flat = iter(arrays)
        arguments = [nest(p.shape, flat) for p in module.entry.parameters]
        with np.errstate(all="ignore"):
            return arrays_of(self.call(module.entry, arguments))

    def step(self, instruction: Instruction, operands: Sequence[Value]) -> Value:
        """Any instruction that enters no computation."""
        return self.plain.evaluate(instruction, operands)

    def evaluate(self, instruction: Instruction, operands: Sequence[Value]) -> Value:
        if not isinstance(instruction.op, ENTERING):
            return self.step(instruction, operands)
        outside = self.moment
        self.moment = Moment((*outside.calls, instruction), (*outside.rounds, 0))
        result = super().evaluate(instruction, operands)
        self.moment = outside
        return result

    def call(self, computation: Computation, arguments: Sequence[Value]) -> Value:
        result = super().call(computation, arguments)
        calls, rounds = self.moment
        if calls and isinstance(op := calls[-1].op, ops.While) and computation is op.body:
            self.moment = Moment(calls, (*rounds[:-1], rounds[-1] + 1))
        return result


class _Enough(Exception):
    pass


Observer = Callable[[Moment, list[Array]], bool]


class _Watcher(Walker):
    def __init__(self, owner: Computation, watched: Instruction, observe: Observer) -> None:
        super().__init__()
        self._owner, self._watched, self._observe = owner, watched, observe

    def evaluate(self, instruction: Instruction, operands: Sequence[Value]) -> Value:
        result = super().evaluate(instruction, operands)
        if instruction is self._watched:
            self._show(result)
        return result

    def call(self, computation: Computation, arguments: Sequence[Value]) -> Value:
        if computation is self._owner and isinstance(op := self._watched.op, ops.Parameter):
            self._show(arguments[op.number])
        return super().call(computation, arguments)

    def _show(self, value: Value) -> None:
        if not self._observe(self.moment, arrays_of(value)):
            raise _Enough


def watch(
    module: Module, place: tuple[Computation, Instruction], arrays: list[Array], observe: Observer
) -> None:
    """Shows `observe` each value that the instruction takes, for as long as that gives True."""
    with contextlib.suppress(_Enough):
        _Watcher(*place, observe).run(module, arrays)
