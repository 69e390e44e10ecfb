"""Algebraic simplification. No rule changes a NaN, an infinity, a zero's sign or an integer."""

from __future__ import annotations

from hlotext.ir.module import Module
from hlotext.passes import constant_folding
from hlotext.passes.algebra import arithmetic, broadcasts, contractions, slices
from hlotext.passes.queries import has_dynamic_shapes
from hlotext.passes.rewriter import RuleSet

RULES = RuleSet(
    constant_folding.scalar_rules,
    arithmetic.rules,
    broadcasts.rules,
    slices.rules,
    contractions.rules,
)


def simplify_algebra(module: Module) -> bool:
    return RULES.rewrite(c for c in module.computations if not has_dynamic_shapes(c))
