"""The same module in higher precision, and what that tells of the rounding noise in its results."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np

from hlotext.ir import dtypes, ops
from hlotext.ir.attributes import Array, Literal
from hlotext.ir.builder import Builder
from hlotext.ir.module import Computation, Instruction, Module
from hlotext.ir.shapes import AnyShape, Shape, TupleShape

_WIDER = {
    **dict.fromkeys((dtypes.F16, dtypes.BF16, dtypes.F32), dtypes.F64),
    dtypes.C64: dtypes.C128,
}
"""Narrower floats stay: rounding to one of them is a quantisation that the program asks for."""
_KEEP_TYPES = (
    *(ops.Bitcast, ops.BitcastConvert, ops.CustomCall),
    *(ops.RngBitGenerator, ops.StochasticConvert),
)
"""These act on bits, or name their type."""


def widened(module: Module) -> Module:
    """It takes and gives f64 and c128, and computes in them."""
    module = module.clone()
    for computation in module.computations:
        _widen_computation(computation)
    return module


def widened_array(array: Array) -> Array:
    dtype = dtypes.from_numpy(array.dtype)
    return array.astype(_WIDER[dtype].numpy) if dtype in _WIDER else array


def _widen_computation(computation: Computation) -> None:
    b, new = Builder(), dict[Instruction, Instruction]()
    for i in computation.instructions:
        operands = [new[x] for x in i.operands]
        if isinstance(i.op, _KEEP_TYPES):
            narrow = [_converted(b, new[x], x.shape) for x in i.operands]
            new[i] = _converted(b, b.add(i.op, *narrow, shape=i.shape), _wider(i.shape))
        else:
            op = (
                ops.Constant(_wider_literal(i.op.literal))
                if isinstance(i.op, ops.Constant)
                else i.op
            )
            new[i] = b.add(op, *operands, shape=_wider(i.shape), name=i.name)
    computation.instructions, computation.root = b.instructions, new[computation.root]


def _wider(shape: AnyShape) -> AnyShape:
    if isinstance(shape, TupleShape):
        return TupleShape(tuple(map(_wider, shape.elements)))
    return dataclasses.replace(shape, dtype=_WIDER.get(shape.dtype, shape.dtype))


def _wider_literal(literal: Literal) -> Literal:
    if isinstance(literal.value, tuple):
        return Literal(tuple(map(_wider_literal, literal.value)))
    return Literal(widened_array(literal.array))


def _converted(b: Builder, x: Instruction, shape: AnyShape) -> Instruction:
    if x.shape == shape:
        return x
    if isinstance(shape, Shape):
        return b.add(ops.Convert(), x, shape=shape)
    elements = [
        _converted(b, b.add(ops.GetTupleElement(n), x), part)
        for n, part in enumerate(shape.elements)
    ]
    return b.add(ops.Tuple(), *elements)


def nudged(arrays: Sequence[Array], seed: int) -> list[Array]:
    """With the last bit of half the floats flipped, so that a run rounds otherwise.

    Whole numbers stay, for they may be labels, counts or masks.
    """
    generator, results = np.random.default_rng(seed), []
    for array in arrays:
        dtype = dtypes.from_numpy(array.dtype)
        if dtype is not None and dtype.component in (*_WIDER, dtypes.F64):
            parts = np.array(array, order="C", ndmin=1).view(dtype.component.numpy)
            flips = np.isfinite(parts) & (np.floor(parts) != parts)
            flips &= generator.integers(2, size=parts.shape, dtype=bool)
            bits = parts.view(dtypes.unsigned(dtype.component.bits).numpy)
            array = (bits ^ flips).view(array.dtype).reshape(array.shape)
        results.append(array)
    return results
