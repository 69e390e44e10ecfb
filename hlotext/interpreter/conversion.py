"""Changes of element type."""

from __future__ import annotations

from typing import Any

import numpy as np

from hlotext.interpreter.machine import Interpreter, evaluates
from hlotext.ir import dtypes, ops
from hlotext.ir.attributes import Array
from hlotext.ir.dtypes import DType
from hlotext.ir.module import Instruction


def widen(x: Array, dtype: DType) -> Array:
    """In a type that NumPy computes in, and that holds every value."""
    if dtype.is_float and dtype.bits < 32:
        return x.astype(np.float32)
    if dtype.is_integer and dtype.bits < 8:
        return x.astype(np.int8 if dtype.is_signed else np.uint8)
    return x


def narrow(x: Any, dtype: DType) -> Array:
    """Rounds a float, or wraps an integer, to the type."""
    array = np.asarray(x)
    if dtype.is_integer and dtype.bits < 8:
        array = (array.astype(np.int16) - dtype.min) % (1 << dtype.bits) + dtype.min
    elif dtype.is_float and dtype.bits < 32 and array.dtype != np.float32:
        array = _sticky_f32(array.astype(np.float64))
    return np.asarray(array).astype(dtype.numpy, copy=False)


def _sticky_f32(x: Array) -> Array:
    """An inexact value gets an odd last bit, so that rounding it again is like rounding once."""
    nearest = x.astype(np.float32)
    toward = np.where(x > nearest, np.float32(np.inf), np.float32(-np.inf))
    moves = (x != nearest) & (nearest.view(np.uint32) % 2 == 0) & ~np.isnan(x)
    return np.where(moves, np.nextafter(nearest, toward), nearest)


def convert(x: Array, source: DType, target: DType) -> Array:
    if source is target:
        return x
    x = widen(x, source)
    if target.is_pred:
        return np.asarray(x != 0)
    if source.is_complex and not target.is_complex:
        x = x.real
    if target.is_integer and x.dtype.kind == "f":
        return _saturate(x.astype(np.float64), target)
    return narrow(x, target)


def _saturate(x: Array, target: DType) -> Array:
    wide = np.int64 if target.is_signed else np.uint64
    too_high = x >= float(target.max + 1)
    inside = np.where(too_high | np.isnan(x), 0, np.maximum(x, target.min)).astype(wide)
    return narrow(np.where(too_high, wide(target.max), inside), target)


@evaluates(ops.Convert)
def _convert(_: Interpreter, root: Instruction, op: ops.Op, x: Array) -> Array:
    return convert(x, root.operands[0].dtype, root.dtype)


@evaluates(ops.BitcastConvert)
def _bitcast_convert(_: Interpreter, root: Instruction, op: ops.Op, x: Array) -> Array:
    source, target = root.operands[0].dtype, root.dtype
    old, new = (8 if dtype.is_pred else dtype.bits for dtype in (source, target))
    if source.is_complex:
        flat = np.ascontiguousarray(x).reshape(-1).view(target.numpy)
        return flat.reshape(x.shape if old == new else root.dims)
    codes = x.view(f"u{source.nbytes}").astype(np.uint64) & np.uint64((1 << old) - 1)
    if new < old:
        codes = codes[..., None] >> np.arange(0, old, new, dtype=np.uint64)
    elif new > old:
        codes = np.bitwise_or.reduce(codes << np.arange(0, new, old, dtype=np.uint64), axis=-1)
    codes = np.asarray(codes & np.uint64((1 << new) - 1))
    return codes != 0 if target.is_pred else codes.astype(f"u{target.nbytes}").view(target.numpy)


@evaluates(ops.ReducePrecision)
def _reduce_precision(
    _: Interpreter, root: Instruction, op: ops.ReducePrecision, x: Array
) -> Array:
    import ml_dtypes

    own = ml_dtypes.finfo(x.dtype)
    value = x.astype(np.float64)
    if op.mantissa_bits < own.nmant:
        exponent = np.maximum(np.frexp(value)[1] - 1, own.minexp)
        scaled = np.ldexp(value, op.mantissa_bits - exponent)
        rounded = np.rint(scaled)
        if op.mantissa_bits == 0:  # With no mantissa, a tie goes to the even biased exponent.
            is_even = (exponent - own.minexp) % 2 == 1
            rounded = np.where((abs(scaled) == 1.5) & is_even, np.sign(scaled), rounded)
        value = np.ldexp(rounded, exponent - op.mantissa_bits)
    if op.exponent_bits < own.nexp:
        bias = 2 ** (op.exponent_bits - 1) - 1
        value = np.where(abs(value) >= 2.0 ** (bias + 1), np.copysign(np.inf, value), value)
        value = np.where(abs(value) < 2.0 ** (1 - bias), np.copysign(0, value), value)
    return narrow(value, root.dtype)


@evaluates(ops.StochasticConvert)
def _stochastic(_: Interpreter, root: Instruction, op: ops.Op, x: Array, random: Array) -> Array:
    size = abs(x.astype(np.float64))
    whole = np.floor(size)
    threshold = np.floor((size - whole) * 2.0 ** root.operands[1].dtype.bits)
    rounded = whole + (random.astype(np.float64) < threshold)
    return convert(np.asarray(np.copysign(rounded, x.astype(np.float64))), dtypes.F64, root.dtype)
