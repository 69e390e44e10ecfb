"""Addresses of C functions and data, as Python's extension modules pass them."""

from __future__ import annotations

import ctypes
from typing import Any

_NAME = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)
_POINTER = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
_NEW = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)


def capsule_address(capsule: object) -> int:
    name = _NAME(("PyCapsule_GetName", ctypes.pythonapi))(capsule)
    return int(_POINTER(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name))


def new_capsule(address: int) -> Any:
    return _NEW(("PyCapsule_New", ctypes.pythonapi))(address, None, None)


def function_address(function: Any) -> int:
    """Of a ctypes function."""
    return ctypes.cast(function, ctypes.c_void_p).value or 0
