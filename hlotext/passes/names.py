"""Gives every step of a program a name of its own, so that all tools mean one kernel by it."""

from __future__ import annotations

from hlotext.ir.module import Module
from hlotext.ir.printer import unique_names
from hlotext.passes.queries import control_computations


def name_uniquely(module: Module) -> bool:
    """Inlining repeats names. The first to have one keeps it, and the entry comes first."""
    callers_first = reversed(control_computations(module))
    names = unique_names(i for computation in callers_first for i in computation.instructions)
    renamed = [i for i, name in names.items() if i.name != name]
    for instruction in renamed:
        instruction.name = names[instruction]
    return bool(renamed)
