"""How work and data are spread over devices: replica groups and shardings.

XLA has several spellings for each, and the short ones stand for thousands of numbers. So a value
keeps its spelling for the printer, and works its numbers out when they are needed.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from hlotext.ir.attributes import Array, Dims


class DeviceList(NamedTuple):
    """Numbers of devices: listed, or else those from 0 in an array of `sizes`, transposed."""

    sizes: Dims
    order: Dims | None = None
    listed: Dims | None = None

    @property
    def length(self) -> int:
        return math.prod(self.sizes)

    def numbers(self) -> Array:
        if self.listed is not None:
            return np.array(self.listed, np.int64)
        return (
            np.arange(self.length)
            .reshape(self.sizes)
            .transpose(self.order or range(len(self.sizes)))
            .ravel()
        )


class Stride(NamedTuple):
    """Every `step`th entry of a list, `size` times."""

    size: int
    step: int


@dataclass(frozen=True)
class ReplicaGroups:
    """The groups within which a collective exchanges data. With none, all devices are in one."""

    listed: tuple[Dims, ...] = ()
    devices: DeviceList | None = None
    strides: tuple[Stride, ...] = ()
    """Where groups are not listed: those of `devices` that differ only along these form one."""
    spelling: str = field(default="{}", compare=False)

    @property
    def sizes(self) -> set[int]:
        if self.devices is None:
            return set(map(len, self.listed))
        return {math.prod(stride.size for stride in self.strides)}

    @property
    def count(self) -> int:
        """Of the devices in all groups."""
        return sum(map(len, self.listed)) if self.devices is None else self.devices.length

    @functools.cached_property
    def groups(self) -> tuple[Dims, ...]:
        if self.devices is None:
            return self.listed
        places, offsets = np.arange(self.count), np.zeros(1, int)
        for size, step in self.strides:
            offsets = np.add.outer(offsets, np.arange(size) * step).ravel()
            places = places[places // step % size == 0]
        return tuple(map(tuple, self.devices.numbers()[np.add.outer(places, offsets)].tolist()))

    def __str__(self) -> str:
        return self.spelling


ALL_DEVICES = ReplicaGroups()


@dataclass(frozen=True)
class Sharding:
    """How a value is to be split among devices. It does not change the value."""

    parts: Dims | None = None
    """Into how many each axis is cut. None where every device, or one, has the whole array."""
    elements: tuple[Sharding, ...] | None = None
    """One for each array of a tuple."""
    spelling: str = ""

    @property
    def is_tiled(self) -> bool:
        return self.parts is not None or any(x.is_tiled for x in self.elements or ())

    def __str__(self) -> str:
        return self.spelling
