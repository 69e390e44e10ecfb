"""Complex functions in terms of real ones.

All but the plain arithmetic work in f64, which spares c64 from overflow and cancellation in the
middle of a formula.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from hlotext.ir.dtypes import F64
from hlotext.kernel.expr import Expr, call, is_nan, maximum, minimum, select
from hlotext.kernel.values import Complex, Value


def _choose(condition: Expr, a: Complex, b: Complex) -> Complex:
    return Complex(select(condition, a.real, b.real), select(condition, a.imag, b.imag))


def _real(like: Complex, value: float) -> Complex:
    return Complex(like.real.like(value), like.real.like(0))


def _is_zero(z: Complex) -> Expr:
    return z.real.eq(0) & z.imag.eq(0)


def _is_infinite(x: Expr) -> Expr:
    return abs(x).eq(math.inf)


def times_i(z: Complex) -> Complex:
    return Complex(-z.imag, z.real)


def over_i(z: Complex) -> Complex:
    return Complex(z.imag, -z.real)


def compare(direction: str, a: Complex, b: Complex) -> Expr:
    """Order is by the real parts, then by the imaginary ones."""
    if direction in ("EQ", "NE"):
        equal = a.real.eq(b.real) & a.imag.eq(b.imag)
        return equal if direction == "EQ" else ~equal
    if direction in ("GT", "GE"):
        a, b = b, a
    tie = a.imag < b.imag if direction in ("LT", "GT") else a.imag <= b.imag
    return (a.real < b.real) | (a.real.eq(b.real) & tie)


def add(a: Complex, b: Complex) -> Complex:
    return Complex(a.real + b.real, a.imag + b.imag)


def subtract(a: Complex, b: Complex) -> Complex:
    return Complex(a.real - b.real, a.imag - b.imag)


def negate(z: Complex) -> Complex:
    return Complex(-z.real, -z.imag)


def multiply(a: Complex, b: Complex) -> Complex:
    return Complex(a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real)


def divide(a: Complex, b: Complex) -> Complex:
    """Smith's method: scale by the divisor's larger part."""
    is_tall = abs(b.real) < abs(b.imag)
    top, bottom = _choose(is_tall, over_i(a), a), _choose(is_tall, over_i(b), b)
    ratio = bottom.imag / bottom.real
    scale = bottom.real + bottom.imag * ratio
    quotient = Complex((top.real + top.imag * ratio) / scale, (top.imag - top.real * ratio) / scale)
    return _choose(_is_zero(b), Complex(a.real / 0.0, a.imag / 0.0), quotient)


def _maximum(a: Complex, b: Complex) -> Complex:
    return _choose(compare("GE", a, b) | is_nan(a.real) | is_nan(a.imag), a, b)


def _minimum(a: Complex, b: Complex) -> Complex:
    return _choose(compare("LE", a, b) | is_nan(a.real) | is_nan(a.imag), a, b)


def _size(z: Complex) -> Expr:
    return call("hypot", z.real, z.imag)


def _sign(z: Complex) -> Complex:
    size = _size(z)
    return _choose(size.eq(0), z, Complex(z.real / size, z.imag / size))


def _exp(z: Complex) -> Complex:
    # In halves, so that a small cosine can still bring a product back into range.
    half = call("exp", z.real * 0.5)
    real, imag = half * call("cos", z.imag) * half, half * call("sin", z.imag) * half
    return _choose(half.eq(0), _real(z, 0), Complex(real, select(z.imag.eq(0), z.imag, imag)))


def _expm1(z: Complex) -> Complex:
    half_sine = call("sin", z.imag * 0.5)
    real = call("expm1", z.real) * call("cos", z.imag) - half_sine * half_sine * 2
    return Complex(real, _exp(z).imag)


def _log(z: Complex) -> Complex:
    large, small = maximum(abs(z.real), abs(z.imag)), minimum(abs(z.real), abs(z.imag))
    near_one = call("log1p", (large - 1) * (large + 1) + small * small) * 0.5
    real = select((large > 0.5) & (large < 2), near_one, call("log", _size(z)))
    return Complex(real, call("atan2", z.imag, z.real))


def _log1p(z: Complex) -> Complex:
    plain = _log(Complex(z.real + 1, z.imag))
    near_zero = call("log1p", z.real * (z.real + 2) + z.imag * z.imag) * 0.5
    return Complex(select(_size(z) < 0.5, near_zero, plain.real), plain.imag)


def _sqrt(z: Complex) -> Complex:
    large = call("sqrt", abs(z.real) * 0.5 + _size(z) * 0.5)
    small = select(large.eq(0), 0.0, abs(z.imag) / (large * 2))
    root = _choose(z.real < 0, Complex(small, large), Complex(large, small))
    root = _choose(_is_infinite(z.imag), Complex(abs(z.imag), z.imag), root)
    return Complex(root.real, call("copysign", root.imag, z.imag))


def _power(a: Complex, b: Complex) -> Complex:
    general = _exp(multiply(b, _log(a)))
    of_zero = _choose(
        b.real > 0, _real(a, 0), Complex(a.real.like(math.nan), a.real.like(math.nan))
    )
    is_one = _is_zero(b) | (a.real.eq(1) & a.imag.eq(0))
    return _choose(is_one, _real(a, 1), _choose(_is_zero(a), of_zero, general))


def _cbrt(z: Complex) -> Complex:
    size, angle = call("cbrt", _size(z)), call("atan2", z.imag, z.real) / 3
    return Complex(size * call("cos", angle), size * call("sin", angle))


def _product(a: Expr, b: Expr) -> Expr:
    """a * b, where an exact zero in b wins over an overflow in a."""
    return select(b.eq(0), b * call("copysign", a.like(1), a), a * b)


def _sinh(z: Complex) -> Complex:
    real = call("sinh", z.real) * call("cos", z.imag)
    return Complex(real, _product(call("cosh", z.real), call("sin", z.imag)))


def _cosh(z: Complex) -> Complex:
    real = call("cosh", z.real) * call("cos", z.imag)
    return Complex(real, _product(call("sinh", z.real), call("sin", z.imag)))


def _tanh(z: Complex) -> Complex:
    """Kahan's formula."""
    tangent, sinh = call("tan", z.imag), call("sinh", z.real)
    beta = tangent * tangent + 1
    scale = beta * sinh * sinh + 1
    near = Complex(beta * call("sqrt", sinh * sinh + 1) * sinh / scale, tangent / scale)
    far_imag = tangent / beta * 4 * call("exp", abs(z.real) * -2)
    return _choose(
        abs(z.real) > 22, Complex(call("copysign", z.real.like(1), z.real), far_imag), near
    )


def _roots_around(z: Complex) -> tuple[Complex, Complex]:
    return _sqrt(Complex(1 - z.real, -z.imag)), _sqrt(Complex(z.real + 1, z.imag))


def _asin(z: Complex) -> Complex:
    below, above = _roots_around(z)
    real = call("atan2", z.real, below.real * above.real - below.imag * above.imag)
    return Complex(real, call("asinh", below.real * above.imag - below.imag * above.real))


def _acos(z: Complex) -> Complex:
    below, above = _roots_around(z)
    imag = call("asinh", above.real * below.imag - above.imag * below.real)
    return Complex(call("atan2", below.real, above.real) * 2, imag)


def _acosh(z: Complex) -> Complex:
    angle = _acos(z)
    return Complex(abs(angle.imag), call("copysign", angle.real, z.imag))


def _atanh(z: Complex) -> Complex:
    twice = subtract(_log1p(z), _log1p(negate(z)))
    return Complex(twice.real * 0.5, twice.imag * 0.5)


def _atan2(y: Complex, x: Complex) -> Complex:
    radius = _sqrt(add(multiply(x, x), multiply(y, y)))
    return over_i(_log(divide(add(x, times_i(y)), radius)))


def _in_f64(function: Callable[..., Complex], *args: Complex) -> Complex:
    result = function(*(Complex(z.real.to(F64), z.imag.to(F64)) for z in args))
    dtype = args[0].real.dtype
    return Complex(result.real.to(dtype), result.imag.to(dtype))


_FUNCTIONS: dict[str, Callable[..., Complex]] = {
    "sign": _sign,
    "exponential": _exp,
    "exponential-minus-one": _expm1,
    "log": _log,
    "log-plus-one": _log1p,
    "logistic": lambda z: divide(_real(z, 1), add(_real(z, 1), _exp(negate(z)))),
    "sqrt": _sqrt,
    "rsqrt": lambda z: divide(_real(z, 1), _sqrt(z)),
    "cbrt": _cbrt,
    "power": _power,
    "sinh": _sinh,
    "cosh": _cosh,
    "tanh": _tanh,
    "sine": lambda z: over_i(_sinh(times_i(z))),
    "cosine": lambda z: _cosh(times_i(z)),
    "tan": lambda z: over_i(_tanh(times_i(z))),
    "asin": _asin,
    "acos": _acos,
    "asinh": lambda z: times_i(_asin(over_i(z))),
    "acosh": _acosh,
    "atanh": _atanh,
    "atan2": _atan2,
}
OPS: dict[str, Callable[..., Value]] = {
    **{opcode: functools.partial(_in_f64, function) for opcode, function in _FUNCTIONS.items()},
    "add": add,
    "subtract": subtract,
    "multiply": multiply,
    "divide": divide,
    "negate": negate,
    "maximum": _maximum,
    "minimum": _minimum,
    "clamp": lambda low, z, high: _minimum(_maximum(z, low), high),
    "abs": _size,
    "real": lambda z: z.real,
    "imag": lambda z: z.imag,
}
