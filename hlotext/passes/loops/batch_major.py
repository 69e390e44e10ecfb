"""Puts the batch axis first in every value of a loop over a batch of small states.

vmap keeps it first in the loop's variables, but inside the body leaves it where an op happens to
put it: `stack` and a dot with a shared matrix put it last. while-fusion needs it first throughout.
Each such op becomes the same op between two transposes, which then cancel with its neighbours'.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from hlotext.ir import ops
from hlotext.ir.emitter import Emitter
from hlotext.ir.module import Instruction, Module
from hlotext.ir.shapes import Shape
from hlotext.passes.fusion.loops import MIN_ROWS
from hlotext.passes.loops.state import Loop
from hlotext.passes.queries import CONTROL_FLOW, inverse, is_elementwise, other_axes
from hlotext.passes.rewriter import Rewriter, RuleSet
from hlotext.target import Target

T = TypeVar("T")

_MAX_ROW_SIZE = 256
"""Elements. Larger rows fill vectors by themselves, in whatever order they were written."""
_ALONG_AXES = (ops.Concatenate, ops.Slice, ops.Pad, ops.Reverse, ops.DynamicSlice)
"""Each axis of the result is the same axis of the operands."""


class _MixesRows(Exception):
    pass


def put_batches_first(module: Module, target: Target) -> bool:
    loops = [loop for c in module.computations for i in c.instructions if (loop := Loop.of(i))]
    bodies = {loop.body: loop for loop in loops if target.has_kernel_loops}
    return sum(map(_put_batch_first, bodies.values())) > 0


def _put_batch_first(loop: Loop) -> bool:
    try:
        axes = _batch_axes(loop)
    except _MixesRows:
        return False
    moved = {
        i: (axis, [axes.get(x) for x in i.operands])
        for i, axis in axes.items()
        if _is_out_of_order(i, axes)
    }
    rules = RuleSet()

    @rules.on(*{type(i.op) for i in moved})
    def batch_first(b: Rewriter, root: Instruction, op: ops.Op) -> Instruction | None:
        """op(x) => transpose(op(transpose(x)))"""
        if root not in moved:
            return None
        axis, sources = moved[root]
        order = _order(len(root.dims), axis)
        return b.transpose(_with_batch_first(b, root, axis, sources), inverse(order))

    return rules.rewrite([loop.body])


def _batch_axes(loop: Loop) -> dict[Instruction, int]:
    """For each value of the body that has the batch, its axis."""
    changing = [x for n, x in enumerate(loop.updates) if not loop.is_invariant(n)]
    carried = [x for x in changing if type(x.op) is not ops.DynamicUpdateSlice]
    sizes = collections.Counter(x.dims[0] for x in carried if type(x.shape) is Shape and x.dims)
    count = max(sizes, key=sizes.__getitem__, default=0)
    if count < MIN_ROWS:
        return {}
    axes: dict[Instruction, int] = {}
    for i in loop.body.instructions:
        if isinstance(i.op, ops.Tuple) or type(i.op) in CONTROL_FLOW:
            continue
        if any(x in axes for x in i.operands):
            axes[i] = _result_axis(i, [axes.get(x) for x in i.operands])
            if i.array.size > count * _MAX_ROW_SIZE and type(i.op) is not ops.DynamicUpdateSlice:
                raise _MixesRows
        elif isinstance(i.op, ops.GetTupleElement) and type(i.shape) is Shape and count in i.dims:
            axes[i] = i.dims.index(count)
    return axes


def _result_axis(i: Instruction, sources: Sequence[int | None]) -> int:
    op, x, (axis, *others) = i.op, i.operands[0], [a for a in sources if a is not None]
    if not isinstance(i.shape, Shape):
        raise _MixesRows
    if isinstance(op, ops.Dot):
        return _dot_axis(i, op, *sources)
    found = None
    if is_elementwise(i) or isinstance(op, ops.DynamicUpdateSlice):
        found = axis
    elif isinstance(op, _ALONG_AXES):
        found = axis if i.dims[axis] == x.dims[axis] else None
    elif isinstance(op, ops.Broadcast):
        found = op.dimensions[axis]
    elif isinstance(op, ops.Transpose):
        found = op.dimensions.index(axis)
    elif isinstance(op, ops.Reduce) and axis not in op.dimensions:
        found = other_axes(len(x.dims), op.dimensions).index(axis)
    elif isinstance(op, ops.Reshape):
        places = {(math.prod(i.dims[:n]), size): n for n, size in enumerate(i.dims)}
        found = places.get((math.prod(x.dims[:axis]), x.dims[axis]))
    elif isinstance(op, ops.Gather) and axis == 0 and 0 not in op.offset_dims:
        found = 0
    if found is None or any(other != axis for other in others):
        raise _MixesRows
    return found


def _dot_axis(dot: Instruction, op: ops.Dot, left: int | None, right: int | None) -> int:
    pairs = list(zip(op.lhs_batch_dims, op.rhs_batch_dims, strict=True))
    for number, (a, b) in enumerate(pairs):
        if left in (a, None) and right in (b, None):
            return number
    rows = other_axes(len(dot.operands[0].dims), op.lhs_contracting_dims)
    columns = other_axes(len(dot.operands[1].dims), op.rhs_contracting_dims)
    if not pairs and right is None and left in rows:
        return rows.index(left)
    if not pairs and left is None and right in columns:
        return len(rows) + columns.index(right)
    raise _MixesRows


def _is_out_of_order(i: Instruction, axes: dict[Instruction, int]) -> bool:
    """Axes of size 1 may come before the batch, as in the slice of a scan's operand."""
    if isinstance(i.op, ops.GetTupleElement | ops.DynamicUpdateSlice | ops.Gather):
        return False
    if isinstance(i.op, ops.Dot) and not i.op.lhs_batch_dims and i.operands[1] in axes:
        return True
    arrays = [i] if isinstance(i.op, ops.DynamicSlice) else [i, *i.operands]
    return any(math.prod(x.dims[: axes[x]]) > 1 for x in arrays if x in axes)


def _order(rank: int, axis: int | None) -> tuple[int, ...]:
    return tuple(range(rank)) if axis is None else (axis, *other_axes(rank, [axis]))


def _picked(items: Sequence[T], order: Sequence[int]) -> tuple[T, ...]:
    return tuple(items[n] for n in order)


def _with_batch_first(
    b: Emitter, i: Instruction, axis: int, sources: Sequence[int | None]
) -> Instruction:
    op, x = i.op, i.operands[0]
    order, before = _order(len(i.dims), axis), _order(len(x.dims), sources[0])
    shape, places = Shape(i.dtype, _picked(i.dims, order)), inverse(order)
    if isinstance(op, ops.Dot):
        return _dot_with_batch_first(b, i, op, axis, sources)
    if isinstance(op, ops.Broadcast | ops.Transpose | ops.Reduce | ops.Reshape):
        operands = [b.transpose(x, before), *i.operands[1:]]
    else:
        operands = [b.transpose(y, order) if y.dims else y for y in i.operands]
    match op:
        case ops.Broadcast():
            op = replace(op, dimensions=_picked(places, _picked(op.dimensions, before)))
        case ops.Transpose():
            op = replace(op, dimensions=_picked(inverse(before), _picked(op.dimensions, order)))
        case ops.Reduce():
            op = replace(op, dimensions=tuple(sorted(_picked(inverse(before), op.dimensions))))
        case ops.Concatenate() | ops.Reverse():
            op = replace(op, dimensions=_picked(places, op.dimensions))
        case ops.Slice():
            op = replace(op, slice=_picked(op.slice, order))
        case ops.Pad():
            op = replace(op, padding=_picked(op.padding, order))
        case ops.DynamicSlice():
            op = replace(op, dynamic_slice_sizes=shape.dims)
            operands[1:] = _picked(operands[1:], order)
    return b.emit(op, shape, *operands)


def _dot_with_batch_first(
    b: Emitter, dot: Instruction, op: ops.Dot, axis: int, sources: Sequence[int | None]
) -> Instruction:
    """A shared matrix goes on the right, and its free axes then come last."""
    groups = (
        (op.lhs_batch_dims, op.lhs_contracting_dims),
        (op.rhs_batch_dims, op.rhs_contracting_dims),
    )
    sides = []
    for x, source, (batch, summed) in zip(dot.operands, sources, groups, strict=True):
        order = _order(len(x.dims), batch[axis] if batch else source)
        batch = _picked(batch, _order(len(batch), axis if batch else None))
        places = inverse(order)
        sides.append((b.transpose(x, order), _picked(places, batch), _picked(places, summed)))
    swaps = not op.lhs_batch_dims and sources[1] is not None
    (left, left_batch, left_summed), (right, right_batch, right_summed) = sides[
        :: -1 if swaps else 1
    ]
    op = replace(
        op,
        lhs_batch_dims=left_batch,
        rhs_batch_dims=right_batch,
        lhs_contracting_dims=left_summed,
        rhs_contracting_dims=right_summed,
        operand_precision=op.operand_precision[:: -1 if swaps else 1],
    )
    wanted = _order(len(dot.dims), axis)
    rows = len(dot.operands[0].dims) - len(left_summed) if swaps else 0
    given = (axis, *(n for n in range(rows, len(wanted)) if n != axis), *range(rows))
    product = b.emit(op, Shape(dot.dtype, _picked(dot.dims, given)), left, right)
    return b.transpose(product, [given.index(n) for n in wanted])
