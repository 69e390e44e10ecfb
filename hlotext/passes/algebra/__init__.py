"""Algebraic simplification. No rule changes a NaN, an infinity, a zero's sign or an integer."""

from __future__ import annotations

from hlotext.passes import constant_folding
from hlotext.passes.algebra import arithmetic, broadcasts, contractions, slices, updates
from hlotext.passes.rewriter import RuleSet

simplify_algebra = RuleSet(
    constant_folding.scalar_rules,
    arithmetic.rules,
    broadcasts.rules,
    slices.rules,
    updates.rules,
    contractions.rules,
)
