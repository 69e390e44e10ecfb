"""Which devices a collective joins. A device's number is replica * partitions + partition."""

from __future__ import annotations

import math
import re

import numpy as np

from hlotext.ir import dtypes, ops
from hlotext.ir.attributes import Array, Dims
from hlotext.ir.dtypes import DType
from hlotext.ir.errors import HloError
from hlotext.ir.module import Computation, Instruction
from hlotext.ir.ops.rules import braces, counted
from hlotext.ir.patterns import simple_reducer

Counts = tuple[int, int]
"""The numbers of replicas and of partitions."""

_MAX_DEVICES = 1 << 20
_NUMBERS = r"[\d,]*"
_IOTA = rf"\[({_NUMBERS})\](?:T\(({_NUMBERS})\))?"
_MESH = rf"mesh\[(.*?)\](?:,device_ids=\((?:{_IOTA}|({_NUMBERS}))\))?\{{(.*)\}}"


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
    try:
        groups = read_groups(op.replica_groups)
    except (ArithmeticError, ValueError, KeyError, IndexError):
        message = f"replica_groups={op.replica_groups[:60]} is no list, iota or mesh of devices"
        raise HloError(message, instruction.span) from None
    noun, count = _numbering(op, counts)
    groups = groups or [tuple(range(count))]
    named = sorted(number for group in groups for number in group)
    may_leave_out = isinstance(op, ops.CollectiveBroadcast)
    _check_named(instruction, named, noun, count, must_cover=not may_leave_out)
    return _as_devices(op, groups, counts)


def device_pairs(instruction: Instruction, counts: Counts) -> list[Dims]:
    op = instruction.op
    assert isinstance(op, ops.Permute)
    named = sorted({number for pair in op.source_target_pairs for number in pair})
    _check_named(instruction, named, *_numbering(op, counts), must_cover=False)
    return _as_devices(op, list(op.source_target_pairs), counts)


def _numbering(op: ops.Op, counts: Counts) -> tuple[str, int]:
    """What the numbers in the op's attribute count, and how many of those there are."""
    if getattr(op, "use_global_device_ids", False):
        return "device", counts[0] * counts[1]
    if vars(op)["channel_id"] is not None and not hasattr(op, "use_global_device_ids"):
        return "partition", counts[1]
    return "replica", counts[0]


def _as_devices(op: ops.Op, groups: list[Dims], counts: Counts) -> list[Dims]:
    (replicas, partitions), noun = counts, _numbering(op, counts)[0]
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


def read_groups(text: str) -> list[Dims]:
    text = re.sub(r"\s", "", text)
    if match := re.fullmatch(rf"\[({_NUMBERS})\]<={_IOTA}", text):
        count, size = _integers(match[1])
        return list(map(tuple, _iota(match[2], match[3]).reshape(count, size).tolist()))
    if match := re.fullmatch(_MESH, text):
        return _mesh_groups(*match.groups())
    if match := re.fullmatch(r"maximal_mesh\[device_id=(\d+)\](?:\{\})?", text):
        return [(int(match[1]),)]
    if not re.fullmatch(rf"\{{(?:\{{{_NUMBERS}\}},?)*\}}", text):
        raise ValueError(text)
    return [group for part in re.findall(r"\{([\d,]+)\}", text) if (group := _integers(part))]


def _integers(text: str) -> Dims:
    return tuple(map(int, re.findall(r"\d+", text)))


def _iota(sizes: str, order: str | None) -> Array:
    dims = _integers(sizes)
    if math.prod(dims) > _MAX_DEVICES:
        raise ValueError(sizes)
    ids = np.arange(math.prod(dims)).reshape(dims)
    return ids.transpose(_integers(order)) if order else ids


def _mesh_groups(
    axes: str, sizes: str | None, order: str | None, listed: str | None, used: str
) -> list[Dims]:
    """Devices are in one group when they differ only along the axes, or parts of axes, in use."""
    extents = {name: int(size) for name, size in re.findall(r"['\"]?(\w+)['\"]?=(\d+)", axes)}
    total = math.prod(extents.values())
    ids = np.array(_integers(listed)) if listed else _iota(sizes or str(total), order).ravel()
    places, offsets = np.arange(total), np.zeros(1, int)
    is_first = np.ones(total, bool)
    for name, before, size in re.findall(r"['\"]?(\w+)['\"]?(?::\((\d+)\)(\d+))?", used):
        name = name if name in extents else list(extents)[int(name)]
        length = int(size or extents[name])
        inner = math.prod(list(extents.values())[list(extents).index(name) :])
        stride = inner // (int(before or 1) * length)
        offsets = np.add.outer(offsets, np.arange(length) * stride).ravel()
        is_first &= places // stride % length == 0
    return list(map(tuple, ids.reshape(total)[np.add.outer(places[is_first], offsets)].tolist()))
