"""What `jax.export` serialises: a flatbuffer around StableHLO bytecode.

JAX's own reader needs the classes of the function's pytrees, which another program lacks. Two
fields are enough here; their slots are those of JAX's serialization.fbs.
"""

from __future__ import annotations

import struct
from typing import NamedTuple

import numpy as np

from hlotext.ir import ops
from hlotext.ir.attributes import Literal
from hlotext.ir.module import Module

BYTECODE_MARK = b"ML\xefR"
_PLATFORMS, _MODULE = 9, 13


class Export(NamedTuple):
    bytecode: bytes
    platforms: list[bytes]


def read_export(data: bytes) -> Export | None:
    """None for data of any other kind."""
    try:
        table = _target(data, 0)
        bytecode = _bytes_at(data, _field(data, table, _MODULE))
        if not bytecode.startswith(BYTECODE_MARK):
            return None
        vector = _field(data, table, _PLATFORMS)
        entries = range(vector + 4, vector + 4 + 4 * _read(data, "<I", vector), 4)
        return Export(
            bytecode, [_bytes_at(data, _target(data, entry))[:16] for entry in entries[:16]]
        )
    except struct.error:
        return None


def _read(data: bytes, form: str, position: int) -> int:
    return int(struct.unpack_from(form, data, position)[0])


def _target(data: bytes, position: int) -> int:
    """Where the offset that stands here points."""
    return position + _read(data, "<I", position)


def _field(data: bytes, table: int, slot: int) -> int:
    slots = table - _read(data, "<i", table) + 4  # After the two sizes that start a vtable.
    return _target(data, table + _read(data, "<H", slots + 2 * slot))


def _bytes_at(data: bytes, position: int) -> bytes:
    return data[position + 4 : position + 4 + _read(data, "<I", position)]


def choose_platform(module: Module, platforms: list[bytes]) -> None:
    """An export for several platforms takes the index of one first. This fixes the CPU's."""
    if len(platforms) < 2 or not module.entry.parameters:
        return
    index, *others = module.entry.parameters
    chosen = platforms.index(b"cpu") if b"cpu" in platforms else 0
    index.op = ops.Constant(Literal(np.array(chosen, index.dtype.numpy)))
    for number, parameter in enumerate(others):
        parameter.op = ops.Parameter(number)
    aliases = tuple(alias._replace(number=alias.number - 1) for alias in module.aliases)
    module.forget_signature()
    module.aliases = aliases
