"""Turn what a caller passes into the arrays that a backend can read."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np

from hlotext.ir import dtypes
from hlotext.ir.attributes import Array
from hlotext.ir.errors import HloError
from hlotext.ir.shapes import Shape

_NUMBERS = (bool, int, float, complex)

# The DLPack type codes that NumPy does not read.
_DLPACK_NARROW_TYPES = {
    4: dtypes.BF16,
    7: dtypes.F8E3M4,
    8: dtypes.F8E4M3,
    9: dtypes.F8E4M3B11FNUZ,
    10: dtypes.F8E4M3FN,
    11: dtypes.F8E4M3FNUZ,
    12: dtypes.F8E5M2,
    13: dtypes.F8E5M2FNUZ,
    14: dtypes.F8E8M0FNU,
}
_DLPACK_UNSIGNED = 1
_DLPACK_CPU = 1
_DLTENSOR_TYPE_CODE_OFFSET = 20


def argument_leaves(args: Sequence[Any]) -> list[Any]:
    """Open tuples and lists of arrays, and drop the None that may stand for a token."""
    leaves = []
    for arg in args:
        if isinstance(arg, tuple | list) and not _is_numbers(arg):
            leaves.extend(argument_leaves(arg))
        elif arg is not None:
            leaves.append(arg)
    return leaves


def to_array(value: Any, what: str, shape: Shape) -> Array:
    """A C-contiguous, aligned, native-order array of this shape; copies only where it must."""
    try:
        array = _read(value, shape.dtype)
    except (TypeError, ValueError, OverflowError, BufferError, RuntimeError) as error:
        raise HloError(f"{what} is {shape}, but {error}") from error
    wanted = shape.dtype.numpy
    if array.dtype != wanted and array.dtype.newbyteorder("=") != wanted:
        hint = f"; convert it with .astype({wanted.name!r})" if _fits(array, shape) else ""
        raise HloError(f"{what} is {shape}, but got {describe(array)}{hint}")
    if not _fits(array, shape):
        raise HloError(f"{what} is {shape}, but got {describe(array)}")
    if array.dtype == wanted and array.flags.c_contiguous and array.flags.aligned:
        return array
    return np.array(array, dtype=wanted, order="C")


def describe(array: Array) -> str:
    """An array's type and sizes as HLO writes them."""
    return f"{dtypes.from_numpy(array.dtype) or array.dtype}[{','.join(map(str, array.shape))}]"


def _fits(array: Array, shape: Shape) -> bool:
    if array.shape == shape.dims:
        return True
    return array.ndim == shape.rank and all(
        size <= bound if axis in shape.dynamic else size == bound
        for axis, (size, bound) in enumerate(zip(array.shape, shape.dims, strict=True))
    )


def _is_numbers(value: Any) -> bool:
    """Whether this is a Python number, or nested lists of them."""
    if isinstance(value, list):
        return bool(value) and all(map(_is_numbers, value))
    return type(value) in _NUMBERS


def _read(value: Any, dtype: dtypes.DType) -> Array:
    if isinstance(value, np.ndarray | np.generic):
        return np.asarray(value)
    if _is_numbers(value):
        return _from_numbers(value, dtype)
    if hasattr(value, "__dlpack__"):
        try:
            return _from_dlpack(value)
        except (TypeError, ValueError, BufferError, RuntimeError):
            if not hasattr(value, "__array__"):
                raise
    if hasattr(value, "__array__") or hasattr(value, "__array_interface__"):
        return np.asarray(value)
    raise TypeError(f"got a {type(value).__name__}, which is no array")


def _from_numbers(value: Any, dtype: dtypes.DType) -> Array:
    """Python's numbers have no width, so they take the parameter's if their value allows."""
    exact = np.array(value, dtype=object)
    for number in exact.flat:
        if isinstance(number, list):
            raise ValueError("got lists of unequal lengths")
        if dtype.is_integer or dtype.is_pred:
            fits = isinstance(number, int) and dtype.min <= number <= dtype.max
        else:
            fits = dtype.is_complex or not isinstance(number, complex)
        if not fits:
            raise ValueError(f"{number!r} is no value of that type")
    if dtype.is_integer:
        return exact.astype(np.int64 if dtype.is_signed else np.uint64).astype(dtype.numpy)
    with np.errstate(over="ignore"):
        return exact.astype(complex if dtype.is_complex else float).astype(dtype.numpy)


def _from_dlpack(value: Any) -> Array:
    try:
        return np.from_dlpack(value)
    except (BufferError, RuntimeError):
        relabelled: Any = _NarrowAsUnsigned(value)
        dtype: dtypes.DType = relabelled.dtype
        return np.from_dlpack(relabelled).view(dtype.numpy)


class _NarrowAsUnsigned:
    """Exports a bf16 or f8 tensor as the unsigned integers of its bits, which NumPy can read."""

    def __init__(self, value: Any) -> None:
        if value.__dlpack_device__()[0] != _DLPACK_CPU:
            raise BufferError("its argument is not in the host's memory")
        self._capsule = value.__dlpack__()
        signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        tensor = signature(("PyCapsule_GetPointer", ctypes.pythonapi))(self._capsule, b"dltensor")
        code = ctypes.c_uint8.from_address(tensor + _DLTENSOR_TYPE_CODE_OFFSET)
        if code.value not in _DLPACK_NARROW_TYPES:
            raise BufferError("its argument has an element type that cannot be read")
        self.dtype = _DLPACK_NARROW_TYPES[code.value]
        code.value = _DLPACK_UNSIGNED

    def __dlpack__(self, **_: Any) -> Any:
        return self._capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CPU, 0
