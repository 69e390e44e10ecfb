"""Finds the arms of selects that are worth a branch, so that a vector which needs none skips them.

Special functions are written so: lgamma reflects a negative argument, and few are negative.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence
from typing import NamedTuple

from hlotext.kernel.expr import Apply, Expr, is_op, walk

_LEAST_WORK = 40
"""Operations. They take about as long as a branch that was mispredicted."""


class Arm(NamedTuple):
    select: Expr
    side: int
    """Its place among the select's arguments."""


def costly_arms(roots: Sequence[Expr], weight_of: Callable[[Expr], int]) -> dict[Expr, Arm]:
    """For each node that only such an arm needs, the innermost."""
    nodes = walk(roots)
    owners = _owners(nodes, roots)
    work = collections.Counter[Arm | None]()
    for node in nodes:
        if isinstance(node, Apply):  # An inner arm's nodes come before its select.
            inner = sum(work[Arm(node, side)] for side in (1, 2)) if node.op == "select" else 0
            work[owners[node]] += weight_of(node) + inner
    found: dict[Expr, Arm] = {}
    for node in reversed(nodes):
        if (arm := owners[node]) and work[arm] >= _LEAST_WORK:
            found[node] = arm
        elif arm and arm.select in found:
            found[node] = found[arm.select]
    return found


def _owners(nodes: list[Expr], roots: Sequence[Expr]) -> dict[Expr, Arm | None]:
    """The innermost arm that all of a node's uses lie in."""
    owners: dict[Expr, Arm | None] = dict.fromkeys(roots)
    depths: dict[Arm | None, int] = {None: 0}
    for node in reversed(nodes):
        own, has_arms = owners[node], is_op(node, "select")
        for side, x in enumerate(node.args):
            arm = Arm(node, side) if has_arms and side else own
            depths.setdefault(arm, depths[own] + 1)
            other = owners.get(x, arm)
            while arm and other and arm != other:
                if depths[arm] < depths[other]:
                    arm, other = other, arm
                arm = owners[arm.select]
            owners[x] = other and arm
    return owners
