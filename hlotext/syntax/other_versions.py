"""What older and newer versions of XLA write in another way."""

from __future__ import annotations

from collections.abc import Sequence

from hlotext.ir import ops
from hlotext.ir.attributes import SliceRange
from hlotext.ir.builder import Builder
from hlotext.ir.errors import HloError
from hlotext.ir.module import Computation, Instruction
from hlotext.ir.shapes import Shape

COMPARISONS = {
    "equal-to": "EQ",
    "not-equal-to": "NE",
    "less-than": "LT",
    "less-than-or-equal-to": "LE",
    "greater-than": "GT",
    "greater-than-or-equal-to": "GE",
}
OPCODES = {"cross-replica-sum": "all-reduce", "generate-token": "after-all"}
ATTRIBUTES = {
    "all_reduce_id": "channel_id",
    "output_window_dims": "offset_dims",
    "elided_window_dims": "collapsed_slice_dims",
    "gather_dims_to_operand_dims": "start_index_map",
    "window_bounds": "slice_sizes",
}
_FIRST_START = {ops.DynamicSlice: 1, ops.DynamicUpdateSlice: 2}


def _with_order(op: ops.Op, order: str, operands: Sequence[Instruction]) -> ops.Op:
    """From JAX 0.11 on, order= stands for type=. The printer writes type=, which all read."""
    shape = operands[0].shape if operands else None
    is_float = isinstance(shape, Shape) and shape.dtype.is_float
    if order not in ("TOTAL", "PARTIAL") and (is_float or order != "WEAK"):
        raise HloError(f"compare with order={order[:40]} is not supported: only TOTAL and PARTIAL")
    return op.replace(type="TOTALORDER") if is_float and order == "TOTAL" else op


def _with_mode(op: ops.Op, mode: str, operands: Sequence[Instruction]) -> ops.Op:
    """Some versions of 2025 name what channel_id and use_global_device_ids already decide."""
    assert isinstance(op, ops.ReducingCollective)
    implied = "cross_replica" if op.channel_id is None else "cross_replica_and_partition"
    implied = "flattened_id" if op.use_global_device_ids else implied
    if mode != implied:
        raise HloError(f"channel_id and use_global_device_ids mean mode={implied}, not {mode[:40]}")
    return op


RESTATED = {
    "compare": ("order", _with_order),
    **dict.fromkeys(("all-reduce", "all-reduce-start", "reduce-scatter"), ("mode", _with_mode)),
}
"""An attribute that says what others can, and the function that takes it into the op."""


def split_start_vectors(computation: Computation) -> None:
    """Until 2019 a dynamic slice took its starts as one vector, not as a scalar for each axis."""
    if not any(type(i.op) in _FIRST_START and _start_vector(i) for i in computation.instructions):
        return
    b = Builder()
    for i in computation.instructions:
        if type(i.op) in _FIRST_START and (vector := _start_vector(i)):
            b.origin = i
            parts = [
                b.add(ops.Slice((SliceRange(n, n + 1),)), vector) for n in range(vector.dims[0])
            ]
            starts = [b.add(ops.Reshape(), part, shape=Shape(vector.dtype)) for part in parts]
            i.operands = (*i.operands[:-1], *starts)
        b.append(i)
    computation.instructions = b.instructions


def _start_vector(instruction: Instruction) -> Instruction | None:
    if len(instruction.operands) != _FIRST_START[type(instruction.op)] + 1:
        return None
    x, starts = instruction.operands[0].shape, instruction.operands[-1].shape
    is_vector = isinstance(x, Shape) and isinstance(starts, Shape) and starts.dims == (x.rank,)
    return instruction.operands[-1] if is_vector else None
