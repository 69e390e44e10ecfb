"""Changes of element type."""

from __future__ import annotations

from hlotext.ir import dtypes
from hlotext.ir.errors import ShapeError
from hlotext.ir.ops.base import Op, Trait, op
from hlotext.ir.ops.rules import (
    Shapes,
    Stated,
    arrays,
    axes_of,
    expect,
    given_array,
    shape_of,
)
from hlotext.ir.shapes import Shape


@op("convert", 1, Trait.ELEMENTWISE)
class Convert(Op):
    """Each value in the result's element type.

    Floats round to nearest even. A float becomes an integer by truncating and saturating, and NaN
    gives 0. Integers wrap. A pred is true for anything but zero. A complex number keeps its real
    part.
    """

    def infer(self, operands: Shapes, stated: Stated) -> Shape:
        (x,) = arrays(operands)
        return x.with_dtype(given_array(stated).dtype)


@op("bitcast-convert", 1)
class BitcastConvert(Op):
    """The same bits, read as another element type.

    A narrower type adds a last axis, low part first, and a wider type consumes that axis.
    """

    def infer(self, operands: Shapes, stated: Stated) -> Shape:
        (x,) = arrays(operands)
        old, new = x.dtype, given_array(stated).dtype
        if old.is_complex != new.is_complex:
            raise ShapeError(f"cannot go between real and complex types, here {old} and {new}")
        narrow, wide = sorted(8 if dtype.is_pred else dtype.bits for dtype in (old, new))
        if wide % narrow:
            raise ShapeError(f"the width of {old} or of {new} must be a multiple of the other")
        if narrow == wide:
            return x.with_dtype(new)
        if (8 if new.is_pred else new.bits) == narrow:
            return Shape(new, (*x.dims, wide // narrow), x.dynamic)
        if x.dims[-1:] != (wide // narrow,):
            message = f"needs a last axis of size {wide // narrow} to make {new}, but has {x}"
            raise ShapeError(message, operand=0)
        return shape_of(new, axes_of(x, range(x.rank - 1)))


@op("reduce-precision", 1, Trait.ELEMENTWISE)
class ReducePrecision(Op):
    """Rounds to a float format with these numbers of bits, and keeps the element type.

    Too large an exponent gives infinity and too small a one zero: there are no subnormals.
    """

    exponent_bits: int
    mantissa_bits: int

    def infer(self, operands: Shapes, stated: Stated) -> Shape:
        (x,) = arrays(operands)
        if not x.dtype.is_float:
            raise ShapeError(f"needs floating-point elements, but has {x}", operand=0)
        if not (1 <= self.exponent_bits < 2**31 and 0 <= self.mantissa_bits < 2**31):
            raise ShapeError(
                "needs exponent_bits from 1 and mantissa_bits from 0, both below 2^31, "
                f"but has {self.exponent_bits} and {self.mantissa_bits}"
            )
        return x.with_dtype(x.dtype)


@op("stochastic-convert", 2, Trait.ELEMENTWISE)
class StochasticConvert(Op):
    """Converts floats, rounding away from zero where the random operand is below the fraction."""

    def infer(self, operands: Shapes, stated: Stated) -> Shape:
        x, random = arrays(operands)
        if not x.dtype.is_float or x.dtype.bits == 6:
            raise ShapeError(f"needs floating-point elements, but has {x}", operand=0)
        expect(random, x.with_dtype(dtypes.unsigned(x.dtype.bits)), "the random bits", operand=1)
        return x.with_dtype(given_array(stated).dtype)
