"""For a profile: code that says which step is running, and a thread's loop that keeps looking.

Reading the clock takes as long as twenty tiny kernels, and a store takes less than one.
"""

from __future__ import annotations

import enum

from hlotext.backend.cpu.emit.llvm import Function, Unit, Value, constant, parameters
from hlotext.backend.cpu.runtime.system import System
from hlotext.plan.steps import Copy, HostCall, Run
from hlotext.target import Target

SAMPLER = "hlotext_sampler"
_PAUSE_MICROSECONDS = 50
"""Linux adds as much again. Half a second then gives each share to within a point or two."""


class Board(enum.IntEnum):
    """The 8-byte fields that the program and the sampler share."""

    STEP = 0
    """The running one's number, from 1. It is 0 between calls."""
    STOP = 1
    RUNS = 2
    """From here on, how often each block has run."""


class Marks:
    def __init__(self) -> None:
        self.steps: list[tuple[Run | HostCall | Copy, int]] = []
        """Each with the field that counts its block's runs."""
        self.fields = int(Board.RUNS)

    def count_block(self, f: Function, board: Value) -> int:
        runs = f.field(board, self.fields)
        runs.set(f.add(runs.get(), 1))
        self.fields += 1
        return self.fields - 1

    def enter(self, f: Function, board: Value, step: Run | HostCall | Copy, field: int) -> None:
        self.steps.append((step, field))
        f.store(constant(len(self.steps), "i64"), board, is_volatile=True)

    def leave(self, f: Function, board: Value) -> None:
        f.store(constant(0, "i64"), board, is_volatile=True)


def sampler_unit(target: Target) -> Unit:
    """Until it is told to stop, it counts in `hits` how often it finds each step running."""
    unit = Unit()
    f = unit.function(SAMPLER, parameters(board="ptr", hits="ptr"), "void", "")
    board, hits = f.parameters
    with f.repeat() as only_while:
        System(unit, f, target).sleep(_PAUSE_MICROSECONDS)
        stop = f.load("i64", f.offset(board, Board.STOP, "i64"), is_volatile=True)
        only_while(f.compare("eq", stop, 0))
        count = f.field(hits, f.load("i64", board, is_volatile=True))
        count.set(f.add(count.get(), 1))
    f.ret()
    return unit
