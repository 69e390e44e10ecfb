"""Fourier transforms, through NumPy's pocketfft."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from hlotext.ir import ops
from hlotext.ir.attributes import Array
from hlotext.ir.shapes import Shape

if TYPE_CHECKING:
    from hlotext.backend.host import HostFunction


def fft_function(op: ops.Fft, result: Shape) -> HostFunction:
    transform = getattr(np.fft, f"{op.fft_type.lower()}n")
    axes = tuple(range(-len(op.fft_length), 0))

    def fft(arguments: list[Array]) -> list[Array]:
        (x,) = arguments
        if x.size == 0 or result.size == 0:
            batch = x.ndim - len(axes)
            return [np.zeros(x.shape[:batch] + result.dims[batch:], result.dtype.numpy)]
        with np.errstate(all="ignore"):
            return [transform(x, op.fft_length, axes).astype(result.dtype.numpy, copy=False)]

    return fft
