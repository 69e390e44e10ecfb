"""Which devices a collective joins. A device's number is replica * partitions + partition."""

from __future__ import annotations

from hlotext.ir import dtypes, ops
from hlotext.ir.attributes import Dims
from hlotext.ir.dtypes import DType
from hlotext.ir.errors import HloError
from hlotext.ir.module import Computation, Instruction
from hlotext.ir.ops.rules import braces, counted
from hlotext.ir.patterns import simple_reducer

Counts = tuple[int, int]
"""The numbers of replicas and of partitions."""


def is_native_reduction(reducer: Computation, dtype: DType) -> bool:
    """Whether MPI has this reduction, with HLO's meaning. Its float max may drop a NaN."""
    op = simple_reducer(reducer)
    if op is None or dtype.bits < 8:
        return False
    is_wide = dtype.component in (dtypes.F32, dtypes.F64)
    return dtype.is_integer or (is_wide and isinstance(op, ops.Add | ops.Multiply))


def group_size(instruction: Instruction, counts: Counts) -> int | None:
    """None where the groups differ in size, or do not fit the devices."""
    try:
        sizes = set(map(len, device_groups(instruction, counts)))
    except HloError:
        return None
    return sizes.pop() if len(sizes) == 1 else None


def device_groups(instruction: Instruction, counts: Counts) -> list[Dims]:
    op = instruction.op
    assert isinstance(op, ops.Collective | ops.ReducingCollective)
    noun, count = op.numbering(counts)
    groups = list(op.replica_groups.groups) or [tuple(range(count))]
    named = sorted(number for group in groups for number in group)
    may_leave_out = isinstance(op, ops.CollectiveBroadcast)
    _check_named(instruction, named, noun, count, must_cover=not may_leave_out)
    return _as_devices(op, groups, counts)


def device_pairs(instruction: Instruction, counts: Counts) -> list[Dims]:
    op = instruction.op
    assert isinstance(op, ops.Permute)
    named = sorted({number for pair in op.source_target_pairs for number in pair})
    _check_named(instruction, named, *op.numbering(counts), must_cover=False)
    return _as_devices(op, list(op.source_target_pairs), counts)


def _as_devices(op: ops.Exchange, groups: list[Dims], counts: Counts) -> list[Dims]:
    (replicas, partitions), noun = counts, op.numbering(counts)[0]
    if noun == "device":
        return groups
    if noun == "partition":
        return [tuple(r * partitions + p for p in g) for r in range(replicas) for g in groups]
    if vars(op)["channel_id"] is None:
        return [tuple(r * partitions + p for r in g) for p in range(partitions) for g in groups]
    return [tuple(r * partitions + p for r in g for p in range(partitions)) for g in groups]


def _check_named(
    at: Instruction, named: list[int], noun: str, count: int, must_cover: bool
) -> None:
    if named and named[-1] >= count:
        flag = {"replica": "--replicas", "partition": "--partitions"}.get(noun)
        raise HloError(
            f"{at.name} names {noun} {named[-1]}, but the module has {counted(count, noun)}; "
            f"give the number with {flag or '--replicas or --partitions'}",
            at.span,
        )
    if len(set(named)) < len(named) or (must_cover and len(named) < count):
        message = f"the groups of {at.name} must hold each of {counted(count, noun)} once"
        raise HloError(f"{message}, but hold {braces(named[:32])}", at.span)
