"""What the runtime needs of a GPU. cupy_device.py has the real one, and simulator/ a stand-in."""

from __future__ import annotations

import abc
import collections
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from hlotext.backend.gpu.emit.functions import Function, source_of
from hlotext.backend.gpu.hardware import DEFAULT_SHARED_BYTES
from hlotext.backend.gpu.libraries.api import Api, Library, handle_from
from hlotext.backend.gpu.runtime.driver import DRIVER, MAX_DYNAMIC_SHARED_SIZE_BYTES
from hlotext.ir import dtypes
from hlotext.ir.errors import HloError
from hlotext.ir.shapes import Shape
from hlotext.runtime.memory import format_bytes
from hlotext.target import Target

DeviceArray = Any
"""A cupy.ndarray, or the simulator's likeness of one."""

CAPTURING = threading.RLock()
"""Held while a graph is captured, which anything that waits for the whole device would break."""


def array_type(shape: Shape) -> np.dtype[Any]:
    """Below 16 bits CuPy has only bytes and bool, so the other types travel as their bits."""
    dtype = shape.dtype
    is_known = dtype.bits >= 16 or dtype in (dtypes.PRED, dtypes.S8, dtypes.U8)
    return dtype.numpy if is_known else np.dtype(np.uint8)


class Device(abc.ABC):
    target: Target
    name: str
    """Of the card and its driver."""
    number: int
    place: str
    """Tells it from the machine's other cards, however each process numbers them."""
    holds_contests = True
    """Whether its times can decide between a generated kernel and a library."""
    ndarray: Any
    """The class of its arrays. `ndarray(dims, dtype, memory=None)` makes one."""

    def __init__(self) -> None:
        self._apis: dict[str, Api] = {}
        self._retired = collections.deque[tuple[Callable[[int], None], int]]()
        self.idle_handles = collections.defaultdict[str, list[int]](list)
        """Of libraries, by name. Destroying one would wait for the whole device."""
        self.communicators: dict[Hashable, int] = {}
        """NCCL's. None is destroyed: all its ranks would have to do that at the same time."""
        self.driver = self.api(DRIVER)

    @abc.abstractmethod
    def open(self, library: Library) -> Api: ...

    @abc.abstractmethod
    def compile(self, source: str, functions: Sequence[Function]) -> bytes:
        """What cuModuleLoadData takes."""

    @abc.abstractmethod
    def adopt(self, value: Any, what: str) -> DeviceArray | None:
        """A contiguous and aligned array, for a value that is on the device already."""

    @abc.abstractmethod
    def enter(self) -> tuple[int, int]:
        """Makes this the thread's GPU. Gives the caller's stream, and the GPU to go back to."""

    @abc.abstractmethod
    def leave(self, previous: int) -> None: ...

    def api(self, library: Library) -> Api:
        if library.name not in self._apis:
            self._apis[library.name] = self.open(library)
        return self._apis[library.name]

    def allocate(self, nbytes: int) -> DeviceArray:
        try:
            return self.ndarray((max(nbytes, 1),), np.dtype(np.uint8))
        except MemoryError:
            raise out_of_memory(nbytes) from None

    def load(self, owner: object, functions: Sequence[Function]) -> dict[Function, int]:
        """The functions' handles. Their module is unloaded after the owner has gone."""
        self.release_retired()
        if not functions:
            return {}
        driver, handles = self.driver, {}
        module = handle_from(driver.cuModuleLoadData, self.compile(source_of(functions), functions))
        weakref.finalize(owner, self.retire, driver.cuModuleUnload, module)
        for x in functions:
            handles[x] = handle_from(driver.cuModuleGetFunction, module, x.name.encode())
            if x.shared_bytes > DEFAULT_SHARED_BYTES:
                driver.cuFuncSetAttribute(handles[x], MAX_DYNAMIC_SHARED_SIZE_BYTES, x.shared_bytes)
        return handles

    def retire(self, release: Callable[[int], None], handle: int) -> None:
        """The collector may run during a capture, so releasing waits for the next load."""
        self._retired.append((release, handle))

    def release_retired(self) -> None:
        with CAPTURING:
            while self._retired:
                release, handle = self._retired.popleft()
                release(handle)


def out_of_memory(nbytes: int) -> HloError:
    return HloError(
        f"the module needs {format_bytes(nbytes)} more of the GPU's memory than is free"
    )
