"""Lays constant weights out in the panels that the products read, so that no call packs them."""

from __future__ import annotations

import numpy as np

from hlotext.ir import ops
from hlotext.ir.dtypes import F32, F64
from hlotext.ir.module import Instruction, Module
from hlotext.passes.dce import eliminate_dead_code
from hlotext.passes.queries import constant_array, inverse, other_axes
from hlotext.passes.rewriter import Rewriter, RuleSet
from hlotext.target import Target


def pack_constant_weights(module: Module, target: Target) -> bool:
    if "cublas" in target.libraries:
        return False
    rules, packed = RuleSet(), dict[tuple[object, ...], Instruction]()

    @rules.on(ops.Dot, ops.Convolution)
    def in_panels(b: Rewriter, root: Instruction, op: ops.Op) -> Instruction | None:
        """product(x, constant) => product(x, reshape(transpose(the constant in panels)))"""
        x, weights = root.operands
        array, axes = constant_array(weights), _axes(op, len(weights.dims))
        if (
            array is None
            or axes is None
            or array.nbytes < target.l1_bytes // 2  # It stays in the cache in any order.
            or weights.dtype not in (F32, F64)
        ):
            return None
        width, (column, summed) = target.micro_tile_width(weights.dtype), axes
        if array.shape[column] % width:
            return None
        if (weights, axes) not in packed:
            rows = array.transpose(*summed, column)
            panels = np.moveaxis(rows.reshape(*rows.shape[:-1], -1, width), -2, 0)
            packed[weights, axes] = b.constant(np.ascontiguousarray(panels))
        rank = len(summed)
        columns_last = b.transpose(packed[weights, axes], (*range(1, rank + 1), 0, rank + 1))
        unpacked = b.reshape(columns_last, [array.shape[axis] for axis in (*summed, column)])
        return b.emit(op, root.shape, x, b.transpose(unpacked, inverse((*summed, column))))

    if changed := rules(module):
        eliminate_dead_code(module)
    return changed


def _axes(op: ops.Op, rank: int) -> tuple[int, tuple[int, ...]] | None:
    """The right operand's one free axis, and those that are summed in the order of their loops."""
    if isinstance(op, ops.Dot):
        free = other_axes(rank, op.rhs_contracting_dims)
        return (
            (free[0], op.rhs_contracting_dims) if len(free) == 1 and not op.rhs_batch_dims else None
        )
    assert isinstance(op, ops.Convolution)
    at, is_grouped = op.dim_labels, op.feature_group_count * op.batch_group_count > 1
    return (
        None
        if is_grouped
        else (at.kernel_output_feature, (*at.kernel_spatial, at.kernel_input_feature))
    )
