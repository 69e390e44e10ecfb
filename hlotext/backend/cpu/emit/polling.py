"""Lets Ctrl-C stop a long loop: its threads count their cycles, and now and then ask to go on."""

from __future__ import annotations

import enum

from hlotext.backend.cpu.emit.llvm import NULL, Function, Unit, Value, Variable, parameters

POLL_CYCLES = 50_000_000
"""About 20 ms, which a user does not notice, and beside which a poll costs nothing."""


class Context(enum.IntEnum):
    """The 8-byte fields of a call's context."""

    POLL = 0
    """i32 (): nonzero if the call is to stop. Only the caller's thread may ask. May be null."""
    TIMER = 1
    """Memory for the times of steps."""
    SPENT = 2
    """The cycles since the last poll."""
    STATUS = 3
    """What the last poll gave, for the other threads to see."""


def spend(
    unit: Unit, f: Function, spent: Variable, cycles: float, context: Value, is_caller: Value
) -> None:
    """Returns from the function if the call is to stop."""
    total = f.add(spent.get(), int(min(cycles, POLL_CYCLES)) + 1)
    spent.set(total)
    with f.when(f.compare("sgt", total, POLL_CYCLES)):
        spent.set(0)
        status = f.call("i32", _poll_function(unit), context, is_caller)
        f.return_if(f.compare("ne", status, 0), None if f.returns == "void" else status)


def status_of(f: Function, context: Value) -> Value:
    return f.load("i32", f.field(context, Context.STATUS).pointer, is_volatile=True)


def _poll_function(unit: Unit) -> str:
    name = "hlotext.poll"
    if name not in unit:
        f = unit.function(name, parameters(context="ptr", is_caller="i1"), "i32")
        f.attributes = "nounwind cold"  # Or its call would spill a loop's registers in each round.
        context, is_caller = f.parameters
        poll = f.field(context, Context.POLL, "ptr").get()
        with f.when(f.binary("and", is_caller, f.compare("ne", poll, NULL))):
            f.field(context, Context.STATUS, "i32").set(f.call("i32", poll.ref))
        f.ret(status_of(f, context))
    return name
