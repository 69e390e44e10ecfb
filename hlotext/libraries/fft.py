"""Fourier transforms, through the pocketfft in NumPy or in SciPy."""

from __future__ import annotations

import functools
import importlib.util
from typing import TYPE_CHECKING, Any

import numpy as np

from hlotext.ir import ops
from hlotext.ir.attributes import Array
from hlotext.ir.shapes import Shape

if TYPE_CHECKING:
    from hlotext.libraries import HostFunction


_WORTH_SCIPY = 1 << 14
"""Elements. SciPy's build takes several rows at once and has threads, but is slow to import."""


def _library_function(name: str, size: int, threads: int) -> Any:
    if size < _WORTH_SCIPY or not importlib.util.find_spec("scipy"):
        return getattr(np.fft, name)
    from scipy import fft

    return functools.partial(getattr(fft, name), workers=threads if size > 8 * _WORTH_SCIPY else 1)


def fft_function(op: ops.Fft, result: Shape, threads: int = 1) -> HostFunction:
    transform = _library_function(f"{op.fft_type.lower()}n", result.size, threads)
    axes = tuple(range(-len(op.fft_length), 0))

    def fft(arguments: list[Array]) -> list[Array]:
        (x,) = arguments
        if x.size == 0 or result.size == 0:
            batch = x.ndim - len(axes)
            return [np.zeros(x.shape[:batch] + result.dims[batch:], result.dtype.numpy)]
        with np.errstate(all="ignore"):
            return [transform(x, op.fft_length, axes).astype(result.dtype.numpy, copy=False)]

    return fft
