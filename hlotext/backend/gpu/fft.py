"""HLO's Fourier transforms on cuFFT, through CuPy. The simulator passes NumPy instead."""

from __future__ import annotations

from typing import Any

from hlotext.ir import ops


def transform(library: Any, op: ops.Fft, x: Any) -> Any:
    """`library` is cupy.fft or numpy.fft."""
    axes = tuple(range(-len(op.fft_length), 0))
    if op.fft_type != "IRFFT":
        return getattr(library, f"{op.fft_type.lower()}n")(x, op.fft_length, axes)
    # HLO ignores the imaginary parts that no real signal's spectrum has. For cuFFT they make the
    # result undefined, so they are cleared once the other axes are done.
    *others, length = op.fft_length
    rows = library.ifftn(x, tuple(others), axes[:-1]) if others else x.copy()
    for own_mirror in (0, -1) if length % 2 == 0 else (0,):
        rows[..., own_mirror].imag = 0
    return library.irfft(rows, length)
