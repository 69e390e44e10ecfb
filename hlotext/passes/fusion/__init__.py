"""Fusion, in two passes.

`fusion` gathers instructions into loop nests: a fusion of kind kLoop, kInput (with reductions) or
kOutput (with a dot or a convolution). `row-fusion` then joins nests that work on the same rows, in
a fusion of kind kCustom whose intermediate values exist for a few rows at a time.
"""

from __future__ import annotations

from hlotext.ir.module import Module
from hlotext.passes.fusion.nests import NestFusion
from hlotext.passes.fusion.rows import RowFusion
from hlotext.passes.queries import control_computations
from hlotext.target import Target


def fuse_loops(module: Module, target: Target) -> bool:
    return sum(NestFusion(c, target).apply() for c in control_computations(module)) > 0


def fuse_rows(module: Module, target: Target) -> bool:
    return sum(RowFusion(c, target).apply() for c in control_computations(module)) > 0
