"""The native code that all modules in a process share: the pool, the bridge, common kernels."""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from hlotext.backend.cpu.emit.llvm import Unit
from hlotext.backend.cpu.emit.micro_kernel import commonest_micros, micro_kernel
from hlotext.backend.cpu.emit.transposes import transposer
from hlotext.backend.cpu.runtime import bridge, machine, pool
from hlotext.backend.cpu.target import host_target
from hlotext.ir.attributes import Array
from hlotext.ir.dtypes import F32
from hlotext.ir.errors import HloError

_POOL_FUNCTIONS = ("hlotext_launch", "hlotext_claim")
_NEW_FROM_DESCR = 94
"""In NumPy's table of C functions."""
_METH_FASTCALL = 0x80


class Runtime:
    def __init__(self) -> None:
        _check_array_layout()
        unit, target = Unit(), host_target()
        pool.PoolWriter(unit, target, "").write()
        bridge.BridgeWriter(unit).write()
        micros = [micro_kernel(unit, micro, target, "") for micro in commonest_micros(target)]
        self.kernels = [*micros, transposer(unit, F32, target, "")]
        """Most modules with a product need these, and LLVM takes long over them."""
        python = {
            name: _address(getattr(ctypes.pythonapi, name)) for name in bridge.PYTHON_FUNCTIONS
        }
        exports = [*_POOL_FUNCTIONS, *self.kernels, pool.POOL, bridge.CALL]
        self._library = library = machine.link(
            machine.object_code(unit.text(), target), exports, python
        )
        self.imports = {name: library[name] for name in (*_POOL_FUNCTIONS, *self.kernels)}
        self._name = ctypes.create_string_buffer(b"run")
        fields = (ctypes.addressof(self._name), library[bridge.CALL], _METH_FASTCALL, 0)
        self._method = (ctypes.c_uint64 * 4)(*fields)
        self.new_array = _numpy_function(_NEW_FROM_DESCR)
        address = library[pool.POOL]
        os.register_at_fork(after_in_child=lambda: ctypes.memset(address, 0, pool.POOL_BYTES))
        # Workers run this code until the process ends, so it must never be unloaded.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def function(self, descriptor: Array) -> Callable[..., Any]:
        signature = ctypes.PYFUNCTYPE(
            ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
        )
        made: Callable[..., Any] = signature(("PyCFunction_NewEx", ctypes.pythonapi))(
            self._method, descriptor, None
        )
        return made


runtime = functools.cache(Runtime)


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def _numpy_function(number: int) -> int:
    signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    capsule = np._core.multiarray._ARRAY_API  # type: ignore[attr-defined]
    table = signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, None)
    return ctypes.c_uint64.from_address(table + 8 * number).value


def _check_array_layout() -> None:
    sample = np.empty((2, 3), np.float32)
    wanted = {
        bridge.TYPE: id(np.ndarray),
        bridge.DATA: sample.ctypes.data,
        bridge.DTYPE: id(sample.dtype),
    }
    if any(ctypes.c_uint64.from_address(id(sample) + at).value != x for at, x in wanted.items()):
        raise HloError(
            "the cpu device does not know this build of Python's arrays; use --device=interpreter"
        )
