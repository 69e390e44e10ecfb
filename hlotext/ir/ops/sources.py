"""Ops that make values from nothing, or from a random state."""

from __future__ import annotations

from hlotext.ir import dtypes
from hlotext.ir.attributes import Dims, Literal
from hlotext.ir.errors import ShapeError
from hlotext.ir.ops.base import Op, Trait, Word, op
from hlotext.ir.ops.rules import (
    Shapes,
    Stated,
    arrays,
    check_axes,
    expect,
    given,
    given_array,
    given_tuple,
    one_of,
)
from hlotext.ir.shapes import AnyShape, Shape, TupleShape


@op("parameter", 0)
class Parameter(Op):
    """The computation's argument with this number, counted from 0."""

    number: int

    def infer(self, operands: Shapes, stated: Stated) -> AnyShape:
        return given(stated)


@op("constant", 0)
class Constant(Op):
    """A value that is written out, with one level of braces for each axis."""

    literal: Literal

    def infer(self, operands: Shapes, stated: Stated) -> AnyShape:
        return _literal_shape(self.literal, stated)


def _literal_shape(literal: Literal, stated: Stated) -> AnyShape:
    value = literal.value
    if value is None:
        return given(stated)
    if isinstance(value, tuple):
        hints: list[Stated] = [None] * len(value)
        if isinstance(stated, TupleShape) and len(stated.elements) == len(value):
            hints = list(stated.elements)
        return TupleShape(tuple(map(_literal_shape, value, hints)))
    if isinstance(stated, Shape) and stated.dtype.has_data and stated.dtype.numpy == value.dtype:
        return Shape(stated.dtype, value.shape)
    dtype = dtypes.from_numpy(value.dtype)
    if dtype is None:
        raise ShapeError(f"HLO has no element type for NumPy's {value.dtype}")
    return Shape(dtype, value.shape)


@op("iota", 0)
class Iota(Op):
    """Each element is its own index along the axis iota_dimension."""

    iota_dimension: int

    def infer(self, operands: Shapes, stated: Stated) -> Shape:
        result = given_array(stated)
        check_axes("iota_dimension", [self.iota_dimension], result.rank, result)
        return result


@op("rng", 2, Trait.SIDE_EFFECT)
class Rng(Op):
    """Random numbers that cannot be reproduced.

    rng_uniform draws from [a, b), and rng_normal has mean a and standard deviation b.
    """

    distribution: Word

    def infer(self, operands: Shapes, stated: Stated) -> Shape:
        result = given_array(stated)
        one_of("distribution", self.distribution, ("rng_uniform", "rng_normal"))
        is_normal = self.distribution == "rng_normal"
        if result.dtype.is_complex or (is_normal and not result.dtype.is_float):
            raise ShapeError(f"{self.distribution} cannot make {result.dtype} elements")
        for number, x in enumerate(operands):
            expect(x, Shape(result.dtype), f"operand {number}", operand=number)
        return result


@op("rng-bit-generator", 1)
class RngBitGenerator(Op):
    """Maps a u64 state to (the next state, random bits), by Philox or Threefry."""

    algorithm: Word

    def infer(self, operands: Shapes, stated: Stated) -> TupleShape:
        (state,) = arrays(operands)
        one_of("algorithm", self.algorithm, ("rng_default", "rng_philox", "rng_three_fry"))
        if state.dtype is not dtypes.U64 or state.dims not in ((2,), (3,)):
            raise ShapeError(f"the state must be u64[2] or u64[3], but is {state}", operand=0)
        bits = given_array(given_tuple(stated, 2)[1])
        if bits.dtype.is_complex or bits.dtype.bits < 8:
            raise ShapeError(f"needs a real result type of 8 bits or more, but has {bits}")
        return TupleShape((state, bits))


def threefry_pair_axis(dims: Dims) -> int:
    """The axis along which the two 32-bit words of a Threefry block are neighbours."""
    even = [axis for axis, size in enumerate(dims) if size % 2 == 0]
    return even[0] if even else dims.index(max(dims))


@op("rng-get-and-update-state", 0, Trait.SIDE_EFFECT)
class RngGetAndUpdateState(Op):
    """Gives the global 128-bit random state, and then adds delta to it."""

    delta: int

    def infer(self, operands: Shapes, stated: Stated) -> Shape:
        return Shape(dtypes.U64, (2,))
