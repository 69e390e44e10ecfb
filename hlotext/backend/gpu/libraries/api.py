"""The C functions of NVIDIA's libraries, through ctypes. Each gives a status, and 0 is success."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from hlotext.ir.errors import HloError


class UniqueId(ctypes.Structure):
    """ncclUniqueId, which is passed by value."""

    _fields_ = (("internal", ctypes.c_ubyte * 128),)


C_TYPES: dict[str, Any] = {
    "p": ctypes.c_void_p,
    "q": ctypes.c_int64,
    "i": ctypes.c_int,
    "c": ctypes.c_char,
    "u": UniqueId,
}


class CudaError(HloError):
    """A library refused a call."""


class Library(NamedTuple):
    name: str
    header: str
    prototypes: Mapping[str, str]
    """A letter for each parameter, as in C_TYPES."""
    not_ready: int = 0
    """A status that answers a query, and is no failure."""


class Api:
    """A library's functions as attributes. They raise where the C function fails."""

    def __init__(
        self, library: Library, find: Callable[[str], Any], explain: Callable[[int], str]
    ) -> None:
        self._library, self._find, self._explain = library, find, explain

    def __getattr__(self, name: str) -> Any:
        def check(status: int, *_: object) -> int:
            if status and status != self._library.not_ready:
                raise CudaError(f"{name} failed with {self._explain(status)}")
            return status

        letters = self._library.prototypes[name]
        try:
            function = self._find(name)
        except AttributeError:
            raise CudaError(f"this version of {self._library.name} has no {name}") from None
        function.argtypes, function.errcheck = [C_TYPES[x] for x in letters], check
        setattr(self, name, function)
        return function


def handle_from(create: Callable[..., None], *arguments: Any) -> int:
    """What a function writes through its first parameter."""
    handle = ctypes.c_uint64()
    create(ctypes.byref(handle), *arguments)
    return handle.value


def array_of(values: Sequence[int]) -> ctypes.Array[ctypes.c_int64]:
    return (ctypes.c_int64 * len(values))(*values)
