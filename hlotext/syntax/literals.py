"""The values of constants, from text and to text."""

from __future__ import annotations

import re
from collections.abc import Sequence

import numpy as np

from hlotext.ir import dtypes
from hlotext.ir.attributes import Array, Literal
from hlotext.ir.dtypes import DType
from hlotext.ir.errors import HloError
from hlotext.ir.shapes import UNBOUNDED, AnyShape, Shape, TupleShape
from hlotext.syntax.scanner import without_comments

_REAL = r"-?nan\(\w*\)|[^\s,{}()]++"
_SCALAR = re.compile(_REAL)
_PAIR = re.compile(rf"\(\s*({_REAL})\s*,\s*({_REAL})\s*\)")
_FLOAT = re.compile(r"-?(?:(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?|inf|nan(?:\(0x\w+\))?)")
_INTEGER = re.compile(r"-?[0-9]{1,20}")
_FILLER = re.compile(r"[\s,]+")
_ELIDED = re.compile(r"\{\s*\.\.\.\s*\}")
_LARGEST_BARE_VALUE = 1 << 24
"""XLA takes a value without braces as the first element of an array, and zeros for the rest."""
_TRUTH = {"true": "1", "false": "0"}
_MANTISSA_BITS = {
    **{dtypes.F16: 10, dtypes.BF16: 7, dtypes.F32: 23, dtypes.F64: 52},
    **{dtypes.F8E5M2: 2, dtypes.F8E4M3: 3, dtypes.F8E3M4: 4},
}
"""Of the types whose NaNs have a payload."""


def read_literal(text: str, shape: AnyShape) -> Literal:
    """Errors have no place yet."""
    text = without_comments(text).strip()
    if isinstance(shape, TupleShape):
        return _read_tuple(text, shape)
    if not shape.dtype.has_data or UNBOUNDED in shape.dims:
        raise HloError(f"a constant cannot be {shape}")
    if _ELIDED.fullmatch(text):
        return Literal(None)
    element = _PAIR if shape.dtype.is_complex else _SCALAR
    words = element.findall(text)
    if len(words) == 1 and "{" not in text and 0 < shape.size <= _LARGEST_BARE_VALUE:
        array = np.zeros(shape.dims, shape.dtype.numpy)
        array.flat[0] = _read_values(words, shape.dtype)[0]
        return Literal(array)
    if len(words) != shape.size:
        each = ", each as (real, imaginary)" if shape.dtype.is_complex else ""
        raise HloError(f"{shape} needs {shape.size} values{each}, but has {len(words)}")
    _check_braces(_FILLER.sub("", element.sub("x", text)), shape)
    array = _read_values(words, shape.dtype).reshape(shape.dims)
    array.flags.writeable = False
    return Literal(array)


def _check_braces(found: str, shape: Shape) -> None:
    needed = "x"
    for size in reversed(shape.dims):
        needed = "{" + needed * size + "}" if len(needed) * size <= len(found) else "?"
    if 0 in shape.dims:
        # Nothing inside the first empty axis is written.
        needed = "{}"
        for size in reversed(shape.dims[: shape.dims.index(0)]):
            needed = "{" + needed * min(size, len(found)) + "}"
            needed = needed[: len(found) + 1]
    if found != needed:
        raise HloError(f"the braces must nest as the sizes of {shape} do, one level for each axis")


def _read_tuple(text: str, shape: TupleShape) -> Literal:
    if not (text.startswith("(") and text.endswith(")")):
        raise HloError(f"a constant of shape {shape} stands in parentheses")
    parts, depth, start = [], 0, 1
    for mark in re.finditer(r"[(){},]", text):
        depth += (mark[0] in "({") - (mark[0] in ")}")
        if (depth, mark[0]) in ((1, ","), (0, ")")):
            parts.append(text[start : mark.start()])
            start = mark.end()
    parts = [part for part in parts if part.strip()]
    if len(parts) != len(shape.elements):
        raise HloError(f"{shape} needs {len(shape.elements)} elements, but has {len(parts)}")
    return Literal(tuple(map(read_literal, parts, shape.elements)))


def _read_values(words: Sequence[str], dtype: DType) -> Array:
    if dtype.is_complex:
        parts = _read_floats([part for pair in words for part in pair], dtype.component)
        return parts.view(dtype.numpy)
    return _read_floats(words, dtype) if dtype.is_float else _read_integers(words, dtype)


def _read_integers(words: Sequence[str], dtype: DType) -> Array:
    numbers = []
    for word in words:
        digits = _TRUTH.get(word, word) if dtype.is_pred else word
        if not _INTEGER.fullmatch(digits):
            raise HloError(f"'{word[:30]}' is no {dtype} value")
        number = int(digits)
        if dtype.bits == 64 and -(2**63) <= number < 2**64:
            number = (number - dtype.min) % 2**64 + dtype.min  # As XLA does.
        if not dtype.is_pred and not dtype.min <= number <= dtype.max:
            raise HloError(f"{word} is outside the range of {dtype}, {dtype.min} to {dtype.max}")
        numbers.append(bool(number) if dtype.is_pred else number)
    return np.array(numbers, np.int64 if dtype.is_signed else np.uint64).astype(dtype.numpy)


def _read_floats(words: Sequence[str], dtype: DType) -> Array:
    for word in words:
        if not _FLOAT.fullmatch(word):
            raise HloError(f"'{word[:30]}' is no {dtype} value")
    exact = np.array([float(word.partition("(")[0]) for word in words], np.float64)
    with np.errstate(all="ignore"):
        values = exact.astype(dtype.numpy)
        for index in np.flatnonzero(~np.isfinite(values.astype(np.float64))).tolist():
            word = words[index]
            if "(" in word:
                _set_payload(values, int(index), word, dtype)
            elif word.lstrip("-") not in ("inf", "nan") and not _is_unsigned_gap(dtype, word):
                raise HloError(f"{word} is too large for {dtype}")
    return values


def _is_unsigned_gap(dtype: DType, word: str) -> bool:
    return dtype is dtypes.F8E8M0FNU and float(word) <= 0


def _set_payload(values: Array, index: int, word: str, dtype: DType) -> None:
    bits = _MANTISSA_BITS.get(dtype, 0)
    digits = re.fullmatch(r"-?nan\(0x([0-9a-fA-F]{1,16})\)", word)
    if not digits or not 0 < int(digits[1], 16) < 1 << bits:
        raise HloError(f"the payload of {word[:30]} does not fit a NaN of {dtype}")
    codes = values.view(f"u{dtype.nbytes}")
    codes[index] = int(codes[index]) >> bits << bits | int(digits[1], 16)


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
    bits = _MANTISSA_BITS.get(dtype)
    if bits is None or code % (1 << bits) == 1 << bits - 1:
        return text
    return f"{text}({code % (1 << bits):#x})"
