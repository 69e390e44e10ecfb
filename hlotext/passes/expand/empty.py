"""Removes arrays without elements, so that no kernel has an empty loop."""

from __future__ import annotations

from hlotext.ir import ops
from hlotext.ir.module import Instruction, Module
from hlotext.ir.ops.base import Trait
from hlotext.ir.shapes import Shape
from hlotext.passes.queries import ALL_OPS, CONTROL_FLOW, with_trait
from hlotext.passes.rewriter import Rewriter, RuleSet

_STRUCTURE = {ops.Parameter, ops.Tuple, ops.GetTupleElement, ops.CustomCall, ops.AfterAll}
_KEPT = _STRUCTURE | CONTROL_FLOW | with_trait(Trait.SIDE_EFFECT | Trait.COLLECTIVE)
_rules = RuleSet()


def remove_empty_arrays(module: Module) -> bool:
    return _rules.rewrite(c for c in module.computations if any(map(_is_empty, c.instructions)))


def _is_empty(x: Instruction) -> bool:
    shape = x.shape
    if type(shape) is Shape:
        return 0 in shape.dims
    return type(x.op) not in _KEPT and all(0 in leaf.dims for leaf in shape.leaves())


@_rules.on(*(ALL_OPS - _KEPT))
def without_empty(b: Rewriter, root: Instruction, op: ops.Op) -> Instruction | None:
    """An empty result is a broadcast of nothing, and an empty operand adds nothing."""
    operands = root.operands
    if _is_empty(root):
        is_final = isinstance(op, ops.Broadcast) and not op.dimensions
        return None if is_final else b.zeros(root.shape)
    if not any(isinstance(x.shape, Shape) and _is_empty(x) for x in operands):
        return None
    match op:
        case ops.Concatenate():
            return b.emit(op, root.shape, *[x for x in operands if not _is_empty(x)])
        case ops.Pad():
            return b.broadcast(operands[1], root.dims)
        case ops.DynamicUpdateSlice():
            return operands[0]
        case ops.Scatter() if _is_empty(operands[-1]):
            # Empty indices alone are no reason: a vector of no entries starts its window at 0.
            return b.one_or_tuple(root.shape, operands[: len(operands) // 2])
        case ops.Gather() if _is_empty(operands[0]):
            return b.zeros(root.shape)
        case ops.Reduce():
            dims = root.shape.leaves()[0].dims
            inits = [b.broadcast(init, dims) for init in operands[len(operands) // 2 :]]
            return b.one_or_tuple(root.shape, inits)
        case ops.ReduceWindow():
            return _window_of_padding(b, root, op)
        case ops.Dot() | ops.Convolution() | ops.Fft():
            return b.zeros(root.shape)
    return None


def _window_of_padding(b: Rewriter, root: Instruction, op: ops.ReduceWindow) -> Instruction:
    dims, sizes = root.shape.leaves()[0].dims, tuple(w.size for w in op.window)
    inits = root.operands[len(root.operands) // 2 :]
    reduce = ops.Reduce(tuple(range(len(dims), 2 * len(dims))), op.to_apply)
    return b.add(reduce, *[b.broadcast(init, dims + sizes) for init in inits], *inits)
