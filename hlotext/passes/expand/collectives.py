"""Collectives in the forms that a transport offers: blocking, and with simple reducers."""

from __future__ import annotations

from hlotext.ir import dtypes, ops
from hlotext.ir.emitter import Emitter
from hlotext.ir.groups import group_size, is_native_reduction
from hlotext.ir.module import Instruction, Module
from hlotext.ir.patterns import simple_reducer
from hlotext.ir.shapes import Shape
from hlotext.passes.expand.loops import apply
from hlotext.passes.rewriter import Rewriter, RuleSet

_rules = RuleSet()
_alone = RuleSet()


def expand_collectives(module: Module) -> bool:
    counts = module.device_counts
    if counts == (1, 1):
        return RuleSet(_rules, _alone)(module)
    rules = RuleSet(_rules)

    @rules.on(ops.AllReduce, ops.ReduceScatter)
    def any_reducer(
        b: Rewriter, root: Instruction, op: ops.ReducingCollective
    ) -> Instruction | None:
        """all-reduce(x) => all-gather(x), combined in a kernel"""
        if all(is_native_reduction(op.to_apply, x.dtype) for x in root.operands):
            return None
        size = group_size(root, counts)
        if size is None:
            return None
        return b.one_or_tuple(root.shape, [_combined(b, op, x, size) for x in root.operands])

    return rules(module)


def _combined(b: Emitter, op: ops.ReducingCollective, x: Instruction, size: int) -> Instruction:
    groups, is_global = (op.replica_groups, op.channel_id, False), op.use_global_device_ids
    gather = ops.AllGather(*groups, (0,), is_global)
    stack = b.emit(gather, x.array.with_dims((size, *x.dims)), b.reshape(x, (1, *x.dims)))
    total, *others = (b.reshape(b.slice_axis(stack, 0, n, n + 1), x.dims) for n in range(size))
    simple = simple_reducer(op.to_apply)
    for other in others:
        total = b.add(simple, total, other) if simple else apply(b, op.to_apply, [total, other])[0]
    if not isinstance(op, ops.ReduceScatter):
        return total
    # A device learns its place in the group as its share of the places 0, 1, 2, ...
    (axis,) = op.dimensions
    highest = ops.ReduceScatter(b.reducer(ops.Maximum(), dtypes.S32), *groups, is_global, (0,))
    place = b.emit(highest, Shape(dtypes.S32, (1,)), b.iota(dtypes.S32, [size], 0))
    parts = b.reshape(total, (*x.dims[:axis], size, x.dims[axis] // size, *x.dims[axis + 1 :]))
    return b.take(parts, axis, b.reshape(place, ()))


@_rules.on(ops.AllReduceStart)
def all_reduce_start(b: Rewriter, root: Instruction, op: ops.Op) -> Instruction:
    """all-reduce-start(x) => all-reduce(x)"""
    return b.emit(ops.AllReduce(**vars(op)), root.shape, *root.operands)


@_rules.on(ops.AllGatherStart, ops.CollectivePermuteStart)
def start(b: Rewriter, root: Instruction, op: ops.Op) -> Instruction:
    """all-gather-start(x) => (x, all-gather(x))"""
    sent, received, *context = b.element_shapes(root)
    blocking = ops.BY_OPCODE[op.opcode.removesuffix("-start")](**vars(op))
    result = b.emit(blocking, received, *root.operands)
    return b.tuple([b.one_or_tuple(sent, root.operands), result, *map(b.zeros, context)])


@_alone.on(ops.ReplicaId, ops.PartitionId)
def only_device(b: Rewriter, root: Instruction, op: ops.Op) -> Instruction:
    """replica-id() => 0"""
    return b.zeros(root.shape)


@_alone.on(ops.AllReduce, ops.ReduceScatter, ops.AllGather, ops.AllToAll)
@_alone.on(ops.CollectiveBroadcast, ops.CollectivePermute)
def with_itself(b: Rewriter, root: Instruction, op: ops.Op) -> Instruction | None:
    """all-reduce(x), on one device => x"""
    if isinstance(op, ops.CollectivePermute) and not op.source_target_pairs:
        return b.zeros(root.shape)
    if isinstance(op, ops.Permute):
        is_alone = op.source_target_pairs == ((0, 0),)
    else:
        is_alone = group_size(root, (1, 1)) == 1
    is_whole = root.shape.leaves() == [x.shape for x in root.operands]
    return b.one_or_tuple(root.shape, root.operands) if is_alone and is_whole else None
