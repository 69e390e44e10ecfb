"""Cuts a unit into modules that LLVM can work on side by side, each with the effort it is worth."""

from __future__ import annotations

from typing import NamedTuple

from hlotext.backend.cpu.emit.llvm import Effort, Function, Unit

_LEAST_LINES = 150
"""Fewer take LLVM less time than setting its passes up does."""
_UNOPTIMISED_SHARE = 0.4
"""Of the time that optimised code takes to compile."""


class Part(NamedTuple):
    text: str
    effort: Effort = Effort.AT_ONCE


def parts_of(unit: Unit, threads: int) -> list[Part]:
    now, later, never = ([f for f in unit.functions if f.effort is x] for x in Effort)
    if now and 2 * _lines(later + never) < _LEAST_LINES:
        now, later, never = now + later + never, [], []
    elif later and 2 * _lines(never) < _LEAST_LINES:
        later, never = later + never, []
    # Each effort gets the share of the threads that it has of the work.
    work = _lines(now), _UNOPTIMISED_SHARE * _lines(later), _UNOPTIMISED_SHARE * _lines(never)
    groups = [
        (group, effort)
        for functions, effort, own in zip((now, later, never), Effort, work, strict=True)
        for group in _balanced(functions, max(round(threads * own / sum(work)), 1))
    ]
    if len(groups) == 1:
        return [Part(unit.text(), groups[0][1])]
    return [Part(unit.text_of(group), effort) for group, effort in groups]


def _lines(functions: list[Function]) -> int:
    return sum(f.size for f in functions)


def _balanced(functions: list[Function], most: int) -> list[list[Function]]:
    """Each function, from the longest down, joins the group that is smallest so far."""
    functions = sorted(functions, key=lambda f: -f.size)
    count = min(most, len(functions), _lines(functions[1:]) // _LEAST_LINES + 1)
    groups, sizes = [list[Function]() for _ in range(count)], [0] * count
    for function in functions:
        smallest = sizes.index(min(sizes))
        groups[smallest].append(function)
        sizes[smallest] += function.size
    return groups
