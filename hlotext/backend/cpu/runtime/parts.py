"""Cuts a unit into modules that LLVM can work on side by side, each with the effort it is worth."""

from __future__ import annotations

from typing import NamedTuple

from hlotext.backend.cpu.emit.llvm import Function, Unit

_LEAST_LINES = 150
"""Fewer take LLVM less time than setting its passes up does."""


class Part(NamedTuple):
    text: str
    is_cold: bool = False


def parts_of(unit: Unit, threads: int) -> list[Part]:
    cold = [f for f in unit.functions if f.is_cold]
    if len(cold) == len(unit.functions):
        return [Part(unit.text(), is_cold=True)]
    if 2 * sum(f.size for f in cold) < _LEAST_LINES:
        cold = []
    groups = _balanced([f for f in unit.functions if not (cold and f.is_cold)], threads)
    if len(groups) == 1 and not cold:
        return [Part(unit.text())]
    parts = [Part(unit.text_of(group)) for group in groups]
    return [*parts, Part(unit.text_of(cold), is_cold=True)] if cold else parts


def _balanced(functions: list[Function], most: int) -> list[list[Function]]:
    """Each function, from the longest down, joins the group that is smallest so far."""
    functions = sorted(functions, key=lambda f: -f.size)
    count = min(most, len(functions), sum(f.size for f in functions[1:]) // _LEAST_LINES + 1)
    groups, sizes = [list[Function]() for _ in range(count)], [0] * count
    for function in functions:
        smallest = sizes.index(min(sizes))
        groups[smallest].append(function)
        sizes[smallest] += function.size
    return groups
