"""Replica groups and shardings, from the parts that Lark finds. Errors have no place yet."""

from __future__ import annotations

import dataclasses
import itertools
import math
from typing import Any, NamedTuple

from hlotext.ir.attributes import Dims
from hlotext.ir.devices import DeviceList, ReplicaGroups, Sharding, Stride
from hlotext.ir.errors import HloError
from hlotext.ir.limits import MAX_DEVICES, MAX_RANK
from hlotext.ir.ops.rules import braces


class _Mesh(NamedTuple):
    sizes: dict[str, int]
    devices: DeviceList


class _Axis(NamedTuple):
    """An axis of a mesh, or the part of `size` that comes after a factor of `before`."""

    name: str
    before: int = 1
    size: int | None = None


def spelt(value: ReplicaGroups | Sharding, text: str) -> ReplicaGroups | Sharding:
    return dataclasses.replace(value, spelling=text)


class DeviceValues:
    """One method for each rule. Lark calls it with the rule's parts."""

    def iota(self, parts: list[Dims]) -> DeviceList:
        sizes, order = _checked_sizes(parts[0]), parts[1] if parts[1:] else None
        if order is not None and sorted(order) != list(range(len(sizes))):
            raise HloError(f"T{braces(order)} must name each of {len(sizes)} axes once")
        return DeviceList(sizes, order)

    def listed_groups(self, parts: list[tuple[Dims, ...]]) -> ReplicaGroups:
        # XLA prints no groups as {}, and has printed them as {{}}.
        groups = () if parts[0] == ((),) else parts[0]
        if () in groups:
            raise HloError("a replica group cannot be empty")
        _listed(tuple(number for group in groups for number in group))
        return ReplicaGroups(groups)

    def iota_groups(self, parts: list[Any]) -> ReplicaGroups:
        sizes = _checked_sizes((int(parts[0]), int(parts[1])))
        return ReplicaGroups(devices=_filling(sizes, parts[2]), strides=(Stride(sizes[1], 1),))

    def mesh_groups(self, parts: list[Any]) -> ReplicaGroups:
        mesh, axes = parts
        if not mesh.sizes:
            return ReplicaGroups((mesh.devices.listed,) if mesh.devices.listed else ())
        return ReplicaGroups(devices=mesh.devices, strides=_strides(mesh, axes or []))

    def mesh(self, parts: list[Any]) -> _Mesh:
        sizes = _checked_sizes(tuple(parts[0].values()))
        return _Mesh(parts[0], _filling(sizes, parts[1]) if parts[1:] else DeviceList(sizes))

    def maximal_mesh(self, parts: list[str]) -> _Mesh:
        return _Mesh({}, _listed((int(parts[0]),)))

    def mesh_sizes(self, parts: list[tuple[str, int]]) -> dict[str, int]:
        if len(dict(parts)) < len(parts):
            raise HloError("a mesh names each of its axes once")
        return dict(parts)

    def mesh_size(self, parts: list[str]) -> tuple[str, int]:
        return parts[0].strip("'\""), int(parts[1])

    def axes(self, parts: list[_Axis | None]) -> list[_Axis]:
        return list(filter(None, parts))

    def axis(self, parts: list[str]) -> _Axis:
        return _Axis(parts[0].strip("'\""), *map(int, parts[1:]))

    def sharding(self, parts: list[Any]) -> Sharding:
        fields = dict(filter(None, parts))
        if "tiling" not in fields:
            if fields.keys() != {"spread"}:
                raise HloError("a sharding needs devices=, or a word such as replicated")
            return Sharding()
        rank = len(fields["tiling"]) - fields.get("subgroups", 0)
        if "spread" in fields or rank < 0:
            raise HloError(
                "a sharding with devices= has an axis for each subgroup, and no other kind"
            )
        return Sharding(fields["tiling"][:rank])

    def named_sharding(self, parts: list[Any]) -> Sharding:
        mesh, cuts = parts[0], dict(filter(None, parts[1:])).get("array_axes")
        if not cuts:
            return Sharding()
        _strides(mesh, [axis for axes in cuts for axis in axes])
        return Sharding(tuple(math.prod(s.size for s in _strides(mesh, axes)) for axes in cuts))

    def tuple_sharding(self, parts: list[Sharding]) -> Sharding:
        if any(part.elements is not None for part in parts):
            raise HloError("a tuple's sharding lists those of its arrays, without nesting")
        return Sharding(elements=tuple(parts))

    def tiling(self, parts: list[Any]) -> tuple[str, Dims]:
        _filling(_checked_sizes(parts[0]), parts[1])
        return "tiling", parts[0]

    def spread(self, parts: list[str]) -> tuple[str, str]:
        return "spread", parts[0]

    def subgroups(self, parts: list[Any]) -> tuple[str, int]:
        return "subgroups", len(parts)

    def replicated_subgroup(self, parts: list[Any]) -> tuple[str, int]:
        return "subgroups", 1

    def array_axes(self, parts: list[Any]) -> tuple[str, list[Any]]:
        return "array_axes", parts

    def remark(self, parts: list[Any]) -> None:
        return None

    role = open_axis = remark


def _checked_sizes(sizes: Dims) -> Dims:
    if min(sizes, default=1) < 1:
        raise HloError(f"devices are laid out in sizes from 1, but these are {braces(sizes[:32])}")
    if len(sizes) > MAX_RANK or math.prod(sizes) > MAX_DEVICES:
        raise HloError(f"the limit is {MAX_DEVICES} devices, along {MAX_RANK} axes")
    return sizes


def _listed(numbers: Dims) -> DeviceList:
    ordered = sorted(numbers)
    if ordered and not 0 <= ordered[0] <= ordered[-1] < MAX_DEVICES:
        raise HloError(f"devices have numbers from 0 to the limit of {MAX_DEVICES - 1}")
    for number, following in itertools.pairwise(ordered):
        if number == following:
            raise HloError(f"device {number} is listed twice")
    return DeviceList((len(numbers),), listed=numbers)


def _filling(sizes: Dims, given: DeviceList | Dims) -> DeviceList:
    devices = given if isinstance(given, DeviceList) else _listed(given)
    if devices.length != math.prod(sizes):
        needed = math.prod(sizes)
        raise HloError(
            f"the sizes {braces(sizes)} need {needed} devices, but have {devices.length}"
        )
    return devices


def _strides(mesh: _Mesh, axes: list[_Axis]) -> tuple[Stride, ...]:
    """Where each axis steps through the mesh's devices. An axis may be given by its number."""
    names, sizes, strides = list(mesh.sizes), list(mesh.sizes.values()), []
    numbers = {str(n): n for n in range(len(names))} | {name: n for n, name in enumerate(names)}
    for axis in axes:
        if axis.name not in numbers:
            raise HloError(f"the mesh has no axis {axis.name[:40]}")
        number = numbers[axis.name]
        size = sizes[number] if axis.size is None else axis.size
        if min(size, axis.before) < 1 or sizes[number] % (axis.before * size):
            raise HloError(f"({axis.before}){size} is no part of an axis of {sizes[number]}")
        strides.append(Stride(size, math.prod(sizes[number:]) // (axis.before * size)))
    nested = sorted((s for s in strides if s.size > 1), key=lambda stride: stride.step)
    if any(outer.step % (inner.step * inner.size) for inner, outer in itertools.pairwise(nested)):
        raise HloError("the axes of a mesh that are used must not overlap")
    return tuple(strides)
