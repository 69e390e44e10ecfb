"""The values of constants, as text."""

from __future__ import annotations

import numpy as np

from hlotext.ir import dtypes
from hlotext.ir.attributes import Array, Literal
from hlotext.ir.dtypes import DType

MANTISSA_BITS = {
    **{dtypes.F16: 10, dtypes.BF16: 7, dtypes.F32: 23, dtypes.F64: 52},
    **{dtypes.F8E5M2: 2, dtypes.F8E4M3: 3, dtypes.F8E3M4: 4},
}
"""Of the types whose NaNs have a payload."""


def literal_text(literal: Literal) -> str:
    value = literal.value
    if value is None:
        return "{...}"
    if isinstance(value, tuple):
        return f"({', '.join(map(literal_text, value))})"
    dims = value.shape
    if 0 in dims:
        dims = dims[: dims.index(0)]
        words = ["{}"] * int(np.prod(dims))
    else:
        words = element_texts(value.ravel())
    for size in reversed(dims):
        words = [f"{{{', '.join(words[at : at + size])}}}" for at in range(0, len(words), size)]
    return words[0]


def element_texts(flat: Array) -> list[str]:
    dtype = dtypes.from_numpy(flat.dtype)
    assert dtype is not None
    if dtype.is_complex:
        pairs = zip(element_texts(flat.real.copy()), element_texts(flat.imag.copy()), strict=True)
        return [f"({real}, {imaginary})" for real, imaginary in pairs]
    if dtype.is_pred:
        return ["true" if value else "false" for value in flat.tolist()]
    if dtype.is_integer:
        return list(map(str, (flat.astype(np.int8) if dtype.bits < 8 else flat).tolist()))
    with np.errstate(all="ignore"):
        return _float_texts(flat, dtype)


def _float_texts(flat: Array, dtype: DType) -> list[str]:
    """Each with few digits, but enough to be read back as the same bits."""
    exact = flat.astype(np.float64)
    words = np.empty(len(flat), object)
    open_ = np.flatnonzero(~np.isnan(exact))
    for digits in {64: (15, 16), 32: (6, 7, 8, 9)}.get(dtype.bits, (3, 4, 5)):
        words[open_] = [f"{value:.{digits}g}" for value in exact[open_].tolist()]
        read_back = words[open_].astype(np.float64).astype(flat.dtype).astype(np.float64)
        open_ = open_[read_back != exact[open_]]
    words[open_] = list(map(repr, exact[open_].tolist()))
    words[words == "-0"] = "-0.0"  # XLA reads -0 as an integer, which has no sign.
    codes = flat.view(f"u{dtype.nbytes}")
    for index in np.flatnonzero(np.isnan(exact)):
        words[index] = _nan_text(int(codes[index]), dtype)
    return list(words)


def _nan_text(code: int, dtype: DType) -> str:
    has_sign = not dtype.name.endswith(("fnuz", "fnu"))
    text = "-nan" if has_sign and code >> dtype.bits - 1 else "nan"
    bits = MANTISSA_BITS.get(dtype)
    if bits is None or code % (1 << bits) == 1 << bits - 1:
        return text
    return f"{text}({code % (1 << bits):#x})"
