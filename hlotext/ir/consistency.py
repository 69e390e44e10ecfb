"""What must hold across a finished module, beyond each instruction's shape.

A module that is being typed or rewritten need not satisfy this, so it is checked on reading.
"""

from __future__ import annotations

from collections.abc import Sequence

from hlotext.ir import ops
from hlotext.ir.attributes import Donor
from hlotext.ir.devices import Sharding
from hlotext.ir.errors import HloError, ShapeError
from hlotext.ir.module import Computation, Instruction, Module
from hlotext.ir.ops.rules import aliased_shapes, braces, counted, element_at
from hlotext.ir.shapes import AnyShape, Shape, TupleShape

_FINISHERS: dict[type[ops.Op], tuple[type[ops.Op], ...]] = {
    ops.AsyncStart: (ops.AsyncDone, ops.AsyncUpdate),
    ops.AsyncUpdate: (ops.AsyncDone, ops.AsyncUpdate),
    ops.CopyStart: (ops.CopyDone,),
    ops.AllGatherStart: (ops.AllGatherDone,),
    ops.AllReduceStart: (ops.AllReduceDone,),
    ops.CollectivePermuteStart: (ops.CollectivePermuteDone,),
}
_DONES = {done for finishers in _FINISHERS.values() for done in finishers}
_CARRIERS = (ops.Tuple, ops.GetTupleElement, ops.Parameter, ops.While, ops.OptBarrier)
"""A pipelined loop hands work in flight from one round to the next through these."""
_GROUPED = ops.Collective | ops.ReducingCollective
_CHECKED = {*_FINISHERS, *_DONES} | {
    kind for kind in ops.BY_OPCODE.values() if issubclass(kind, _GROUPED | ops.Permute)
}


def check_consistency(module: Module) -> None:
    check_header(module)
    for computation in module.declared or [module.entry]:
        for instruction in computation.instructions:
            # An outfeed's sharding is that of the data that it sends.
            if (sharding := instruction.sharding) and not isinstance(instruction.op, ops.Outfeed):
                _check_sharding(instruction, sharding, instruction.shape)
        if special := [i for i in computation.instructions if type(i.op) in _CHECKED]:
            _check_pairing(special, computation, computation is module.entry)
            for instruction in special:
                _check_devices(instruction, module)


def check_header(module: Module) -> None:
    parameters, key = [p.shape for p in module.entry.parameters], "input_output_alias"
    try:
        pairs = aliased_shapes(module.aliases, module.entry.root.shape, parameters, "parameter")
        for result, parameter in pairs:
            if result.nbytes != parameter.nbytes:
                raise ShapeError(f"{result} and {parameter} must be of equal sizes")
        aliased = [Donor(alias.number, alias.path) for alias in module.aliases]
        _check_distinct(aliased, "is aliased twice")
        key = "buffer_donor"
        for donor in module.donors:
            element_at(TupleShape(tuple(parameters)), (donor.number, *donor.path), "parameter")
        _check_distinct([*aliased, *set(module.donors)], "is both a donor and aliased")
    except ShapeError as error:
        raise HloError(f"{key}: {error.message}", module.attribute_spans.get(key)) from None


def _check_distinct(parts: Sequence[Donor], fault: str) -> None:
    seen = set()
    for part in parts:
        if part in seen:
            raise ShapeError(f"parameter {part.number} at {braces(part.path)} {fault}")
        seen.add(part)


def _check_sharding(at: Instruction, sharding: Sharding, shape: AnyShape) -> None:
    if sharding.elements is not None:
        leaves = _sharded_leaves(shape) if isinstance(shape, TupleShape) else []
        if len(leaves) != len(sharding.elements) and (leaves or sharding.elements):
            is_empty = leaves == [shape] and not sharding.elements
            if not is_empty:
                found = counted(len(sharding.elements), "element")
                raise HloError(f"the sharding has {found}, but {at.name} is {shape}", at.span)
        for element, leaf in zip(sharding.elements, leaves, strict=False):
            _check_sharding(at, element, leaf)
    elif sharding.parts is not None:
        for leaf in shape.leaves():
            if leaf.dtype.has_data and leaf.rank != len(sharding.parts):
                cut = counted(len(sharding.parts), "axis")
                raise HloError(f"the sharding cuts {cut}, but {leaf} has {leaf.rank}", at.span)


def _sharded_leaves(shape: AnyShape) -> list[AnyShape]:
    """An empty tuple has a sharding of its own."""
    if isinstance(shape, Shape) or not shape.elements:
        return [shape]
    return [leaf for element in shape.elements for leaf in _sharded_leaves(element)]


def _check_pairing(special: list[Instruction], computation: Computation, is_entry: bool) -> None:
    starts = [i for i in special if type(i.op) in _FINISHERS]
    users = computation.users() if starts else {}
    for start in starts:
        finishers = _FINISHERS[type(start.op)]
        dones = [user for user in users[start] if isinstance(user.op, finishers)]
        is_handed_on = any(isinstance(user.op, _CARRIERS) for user in users[start])
        is_handed_on |= start is computation.root and not is_entry
        if len(dones) > 1 or not (dones or is_handed_on):
            message = f"{start.name} needs exactly one {finishers[0].opcode}, but has {len(dones)}"
            raise HloError(message, start.span)


def _check_devices(instruction: Instruction, module: Module) -> None:
    op = instruction.op
    if isinstance(op, ops.Permute):
        highest = max(map(max, op.source_target_pairs), default=0)
    elif isinstance(op, _GROUPED) and op.replica_groups.count:
        groups = op.replica_groups
        highest = max(map(max, groups.listed), default=groups.count - 1)
    else:
        return
    noun, count = op.numbering(module.device_counts)
    # A count of 1 may only be unstated: the user can give it for the run.
    if 1 < count <= highest:
        message = f"{instruction.name} names {noun} {highest}, but the module has {count}"
        raise HloError(message, instruction.span)
