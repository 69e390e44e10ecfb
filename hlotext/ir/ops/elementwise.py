"""Arithmetic and logic on each element by itself."""

from __future__ import annotations

from typing import ClassVar

from hlotext.ir import dtypes
from hlotext.ir.dtypes import DType, Kind
from hlotext.ir.errors import ShapeError
from hlotext.ir.ops.base import Op, Text, Trait, Word, family, op
from hlotext.ir.ops.rules import Shapes, Stated, arrays, expect, fits, one_of
from hlotext.ir.shapes import Shape

EACH = Trait.ELEMENTWISE
EITHER_ORDER = Trait.ELEMENTWISE | Trait.COMMUTATIVE

INTEGER = (Kind.SIGNED, Kind.UNSIGNED)
BITS = (Kind.PRED, *INTEGER)
FLOAT = (Kind.FLOAT,)
INEXACT = (Kind.FLOAT, Kind.COMPLEX)
REAL = INTEGER + FLOAT
NUMBER = INTEGER + INEXACT
ANY = (Kind.PRED, *NUMBER)


class Elementwise(Op):
    """An op whose operands all have one shape."""

    accepts: ClassVar[tuple[Kind, ...]] = ANY

    def result_type(self, operand: DType) -> DType:
        return operand

    def infer(self, operands: Shapes, stated: Stated) -> Shape:
        x, *others = arrays(operands)
        for y in others:
            if not fits(x, y):
                raise ShapeError(f"needs operands of one shape, but has {x} and {y}", operand=1)
        if x.dtype.kind not in self.accepts:
            kinds = " or ".join(kind.value for kind in self.accepts)
            raise ShapeError(f"needs {kinds} elements, but has {x}", operand=0)
        return x.with_dtype(self.result_type(x.dtype))


@family
class Transcendental(Elementwise):
    """A function that hardware approximates."""

    accepts: ClassVar[tuple[Kind, ...]] = INEXACT
    result_accuracy: Text | None = None


@op("abs", 1, EACH)
class Abs(Elementwise):
    """The magnitude. The least signed integer stays as it is; a complex number gives a real one."""

    accepts = NUMBER

    def result_type(self, operand: DType) -> DType:
        return operand.component


@op("acos", 1, EACH)
class Acos(Transcendental):
    """The inverse cosine."""


@op("acosh", 1, EACH)
class Acosh(Transcendental):
    """The inverse hyperbolic cosine."""


@op("asin", 1, EACH)
class Asin(Transcendental):
    """The inverse sine."""


@op("asinh", 1, EACH)
class Asinh(Transcendental):
    """The inverse hyperbolic sine."""


@op("atanh", 1, EACH)
class Atanh(Transcendental):
    """The inverse hyperbolic tangent."""


@op("cbrt", 1, EACH)
class Cbrt(Transcendental):
    """The cube root."""


@op("ceil", 1, EACH)
class Ceil(Elementwise):
    """The least whole number that is not below x."""

    accepts = FLOAT


@op("cosine", 1, EACH)
class Cosine(Transcendental):
    """The cosine of an angle in radians."""


@op("cosh", 1, EACH)
class Cosh(Transcendental):
    """The hyperbolic cosine."""


@op("count-leading-zeros", 1, EACH)
class CountLeadingZeros(Elementwise):
    """The number of zero bits above the highest one; the type's width for 0."""

    accepts = INTEGER


@op("erf", 1, EACH)
class Erf(Transcendental):
    """The error function."""

    accepts = FLOAT


@op("exp2", 1, EACH)
class Exp2(Transcendental):
    """2 to the power of x, exact for a whole x."""


@op("exponential", 1, EACH)
class Exponential(Transcendental):
    """e to the power of x."""


@op("exponential-minus-one", 1, EACH)
class ExponentialMinusOne(Transcendental):
    """exp(x) - 1, accurate near 0."""


@op("floor", 1, EACH)
class Floor(Elementwise):
    """The greatest whole number that is not above x."""

    accepts = FLOAT


@op("imag", 1, EACH)
class Imag(Elementwise):
    """The imaginary part; 0 for a real number."""

    accepts: ClassVar[tuple[Kind, ...]] = INEXACT

    def result_type(self, operand: DType) -> DType:
        return operand.component


@op("is-finite", 1, EACH)
class IsFinite(Elementwise):
    """True unless x is an infinity or NaN."""

    accepts = FLOAT

    def result_type(self, operand: DType) -> DType:
        return dtypes.PRED


@op("log", 1, EACH)
class Log(Transcendental):
    """The natural logarithm."""


@op("log-plus-one", 1, EACH)
class LogPlusOne(Transcendental):
    """log(1 + x), accurate near 0."""


@op("log2", 1, EACH)
class Log2(Transcendental):
    """The logarithm to base 2, exact for a power of two."""


@op("logistic", 1, EACH)
class Logistic(Transcendental):
    """1 / (1 + exp(-x))."""


@op("negate", 1, EACH)
class Negate(Elementwise):
    """-x. Integers wrap."""

    accepts = NUMBER


@op("not", 1, EACH)
class Not(Elementwise):
    """Logical not of a pred; every bit flipped in an integer."""

    accepts = BITS


@op("popcnt", 1, EACH)
class Popcnt(Elementwise):
    """The number of bits that are set."""

    accepts = INTEGER


@op("real", 1, EACH)
class Real(Elementwise):
    """The real part."""

    accepts: ClassVar[tuple[Kind, ...]] = INEXACT

    def result_type(self, operand: DType) -> DType:
        return operand.component


@op("round-nearest-afz", 1, EACH)
class RoundNearestAfz(Elementwise):
    """The nearest whole number; halves go away from zero."""

    accepts = FLOAT


@op("round-nearest-even", 1, EACH)
class RoundNearestEven(Elementwise):
    """The nearest whole number; halves go to the even one."""

    accepts = FLOAT


@op("rsqrt", 1, EACH)
class Rsqrt(Transcendental):
    """1 / sqrt(x)."""


@op("sign", 1, EACH)
class Sign(Elementwise):
    """-1, 0 or 1, keeping -0 and NaN; x / abs(x) for a complex number."""

    accepts = NUMBER


@op("sine", 1, EACH)
class Sine(Transcendental):
    """The sine of an angle in radians."""


@op("sinh", 1, EACH)
class Sinh(Transcendental):
    """The hyperbolic sine."""


@op("sqrt", 1, EACH)
class Sqrt(Transcendental):
    """The square root."""


@op("tan", 1, EACH)
class Tan(Transcendental):
    """The tangent of an angle in radians."""


@op("tanh", 1, EACH)
class Tanh(Transcendental):
    """The hyperbolic tangent."""


@op("add", 2, EITHER_ORDER)
class Add(Elementwise):
    """x + y. Integers wrap; on pred it is or."""


@op("and", 2, EITHER_ORDER)
class And(Elementwise):
    """Logical or bitwise and."""

    accepts = BITS


@op("atan2", 2, EACH)
class Atan2(Elementwise):
    """The angle of the point whose ordinate is the first operand and whose abscissa the second."""

    accepts: ClassVar[tuple[Kind, ...]] = INEXACT


@op("divide", 2, EACH)
class Divide(Elementwise):
    """x / y. Integers truncate toward zero; x / 0 has all bits set, and INT_MIN / -1 is INT_MIN."""

    accepts = NUMBER


@op("maximum", 2, EITHER_ORDER)
class Maximum(Elementwise):
    """The greater operand. NaN wins, and +0 is above -0."""


@op("minimum", 2, EITHER_ORDER)
class Minimum(Elementwise):
    """The lesser operand. NaN wins, and -0 is below +0."""


@op("mulhi", 2, EITHER_ORDER)
class Mulhi(Elementwise):
    """The upper half of the double-width product."""

    accepts = INTEGER


@op("multiply", 2, EITHER_ORDER)
class Multiply(Elementwise):
    """x * y. Integers wrap; on pred it is and."""


@op("or", 2, EITHER_ORDER)
class Or(Elementwise):
    """Logical or bitwise or."""

    accepts = BITS


@op("power", 2, EACH)
class Power(Elementwise):
    """x to the power of y. A negative integer power gives 0, unless x is 1 or -1."""

    accepts = NUMBER


@op("remainder", 2, EACH)
class Remainder(Elementwise):
    """The remainder with the sign of x, as C's fmod. An integer x % 0 is x."""

    accepts = REAL


@op("shift-left", 2, EACH)
class ShiftLeft(Elementwise):
    """x << y, with y unsigned; 0 from the type's width up."""

    accepts = INTEGER


@op("shift-right-arithmetic", 2, EACH)
class ShiftRightArithmetic(Elementwise):
    """x >> y, with y unsigned, filling with copies of the top bit."""

    accepts = INTEGER


@op("shift-right-logical", 2, EACH)
class ShiftRightLogical(Elementwise):
    """x >> y, with y unsigned, filling with zeros."""

    accepts = INTEGER


@op("subtract", 2, EACH)
class Subtract(Elementwise):
    """x - y. Integers wrap."""

    accepts = NUMBER


@op("xor", 2, EITHER_ORDER)
class Xor(Elementwise):
    """Logical or bitwise exclusive or."""

    accepts = BITS


@op("complex", 2, EACH)
class Complex(Elementwise):
    """The complex number with these real and imaginary parts."""

    accepts = FLOAT

    def result_type(self, operand: DType) -> DType:
        if operand not in (dtypes.F32, dtypes.F64):
            raise ShapeError(f"needs f32 or f64 parts, but has {operand}", operand=0)
        return dtypes.C64 if operand is dtypes.F32 else dtypes.C128


@op("compare", 2, EACH)
class Compare(Elementwise):
    """Whether x is EQ, NE, LT, LE, GT or GE y. Only NE holds for a NaN.

    With type=TOTALORDER, -NaN < -inf < -0 < +0 < inf < NaN, and equality is of bits.
    """

    direction: Word
    type: Word | None = None

    def result_type(self, operand: DType) -> DType:
        one_of("direction", self.direction, ("EQ", "NE", "LT", "LE", "GT", "GE"))
        one_of(f"type, for {operand},", self.type, _COMPARISON_TYPES[operand.kind])
        return dtypes.PRED


_COMPARISON_TYPES = {
    Kind.PRED: ("UNSIGNED",),
    Kind.UNSIGNED: ("UNSIGNED",),
    Kind.SIGNED: ("SIGNED",),
    Kind.FLOAT: ("FLOAT", "TOTALORDER"),
    Kind.COMPLEX: ("FLOAT",),
}


@op("fma", 3, EACH)
class Fma(Elementwise):
    """fma(x, y, z) is x * y + z, rounded once."""

    accepts = FLOAT


@op("select", 3, EACH)
class Select(Op):
    """select(p, x, y) is x where p is true and y elsewhere. p may be a scalar."""

    def infer(self, operands: Shapes, stated: Stated) -> Shape:
        p, x, y = arrays(operands)
        expect(y, x, "the second choice, like the first,", operand=2)
        expect(p, Shape(dtypes.PRED, x.dims if p.rank else ()), "the condition", operand=0)
        return x.with_dtype(x.dtype)


@op("clamp", 3, EACH)
class Clamp(Op):
    """clamp(low, x, high) is minimum(maximum(x, low), high). The bounds may be scalars."""

    def infer(self, operands: Shapes, stated: Stated) -> Shape:
        low, x, high = arrays(operands)
        expect(low, x if low.rank else Shape(x.dtype), "the lower bound", operand=0)
        expect(high, x if high.rank else Shape(x.dtype), "the upper bound", operand=2)
        return x.with_dtype(x.dtype)
