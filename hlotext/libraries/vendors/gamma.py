"""lgamma and digamma, which JAX 0.12 leaves to kernels of jaxlib. They are worked out in f64."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from hlotext.ir import dtypes, ops
from hlotext.ir.emitter import Emitter, State
from hlotext.ir.module import Instruction
from hlotext.libraries.vendors.calls import Call, Unsupported, means

_BERNOULLI = {2: 1 / 6, 4: -1 / 30, 6: 1 / 42, 8: -1 / 30, 10: 5 / 66, 12: -691 / 2730, 14: 7 / 6}
_LARGE = 10
"""From here on, the asymptotic series with those numbers are exact to f64."""
_TAYLOR_TERMS = 28
"""Around 2, within 1/2, each term is under a quarter of the one before."""
_EULER = 0.5772156649015329
"""Euler's constant, which is -digamma(1)."""


@means("cpu_lgamma_ffi", "cu_lgamma_ffi", "hip_lgamma_ffi")
def lgamma(call: Call) -> State:
    return _in_f64(call, _lgamma)


@means("cpu_digamma_ffi", "cu_digamma_ffi", "hip_digamma_ffi")
def digamma(call: Call) -> State:
    return _in_f64(call, _digamma)


def _in_f64(call: Call, function: Callable[[Emitter, Instruction], Instruction]) -> State:
    b, (x,) = call.b, call.takes(0)
    if not x.dtype.is_float:
        raise Unsupported(f"works on floats, but has {x.shape}")
    return [b.convert(function(b, b.convert(x, dtypes.F64)), x.dtype)]


def _lgamma(b: Emitter, x: Instruction) -> Instruction:
    """Left of 1/2 by reflection: gamma(x) gamma(1 - x) = pi / sin(pi x)."""
    is_left, y, angle = _reflected(b, x)
    right = b.select(b.compare("LT", y, 2.5), _lgamma_near_zeros(b, y), _stirling(b, y))
    sine = b.add(ops.Abs(), b.add(ops.Sine(), angle))
    left = b.minus(b.minus(b.like(x, math.log(math.pi)), b.add(ops.Log(), sine)), right)
    is_finite = b.compare("NE", b.add(ops.Abs(), x), math.inf)
    return b.select(is_finite, b.select(is_left, left, right), math.inf)


def _lgamma_near_zeros(b: Emitter, y: Instruction) -> Instruction:
    """For 1/2 <= y < 5/2, by the series around 2, and gamma(y) = gamma(y + 1) / y."""
    is_low = b.compare("LT", y, 1.5)
    z = b.select(is_low, b.minus(y, 1), b.minus(y, 2))
    terms = [(-1) ** k * _zeta_less_one(k) / k for k in range(2, _TAYLOR_TERMS)]
    series = b.multiply(_polynomial(b, [1 - _EULER, *terms], z), z)
    return b.minus(series, b.select(is_low, b.add(ops.LogPlusOne(), z), 0))


def _zeta_less_one(k: int) -> float:
    """The sum of n^-k from n = 2, with its tail by the Euler-Maclaurin formula."""
    n = 2 * _LARGE
    tail = [x / j * math.comb(k + j - 2, j - 1) * n ** (1.0 - k - j) for j, x in _BERNOULLI.items()]
    return math.fsum([*(m**-k for m in range(2, n)), n**-k / 2, n ** (1.0 - k) / (k - 1), *tail])


def _stirling(b: Emitter, y: Instruction) -> Instruction:
    is_small, product = b.compare("LT", y, _LARGE), y
    for step in range(1, _LARGE):
        product = b.multiply(product, b.plus(y, step))
    z = b.select(is_small, b.plus(y, _LARGE), y)
    inverse = b.divide(b.like(z, 1), z)
    terms = [x / (j * (j - 1)) for j, x in _BERNOULLI.items()]
    series = b.multiply(_polynomial(b, terms, b.multiply(inverse, inverse)), inverse)
    main = b.multiply(b.minus(z, 0.5), b.minus(b.add(ops.Log(), z), 1))
    whole = b.plus(main, b.plus(series, (math.log(math.tau) - 1) / 2))
    return b.minus(whole, b.add(ops.Log(), b.select(is_small, product, 1)))


def _digamma(b: Emitter, x: Instruction) -> Instruction:
    """digamma(y) = digamma(y + 1) - 1 / y, and digamma(x) = digamma(1 - x) - pi / tan(pi x)."""
    is_left, y, angle = _reflected(b, x)
    one, z = b.like(x, 1), b.plus(y, _LARGE)
    inverse = b.divide(one, z)
    terms = [0, *(x / j for j, x in _BERNOULLI.items())]
    total = b.plus(_polynomial(b, terms, b.multiply(inverse, inverse)), b.multiply(inverse, 0.5))
    for step in reversed(range(_LARGE)):
        total = b.plus(total, b.divide(one, b.plus(y, step)))
    right = b.minus(b.add(ops.Log(), z), total)
    left = b.minus(right, b.divide(b.like(x, math.pi), b.add(ops.Tan(), angle)))
    # At 0 the sign tells from which side the pole is met. At the others nothing does.
    has_side = b.either(b.compare("NE", angle, 0), b.compare("EQ", x, 0))
    return b.select(is_left, b.select(has_side, left, math.nan), right)


def _reflected(b: Emitter, x: Instruction) -> tuple[Instruction, Instruction, Instruction]:
    """Whether x < 1/2; the larger of x and 1 - x; and pi x, less whole half turns."""
    is_left = b.compare("LT", x, 0.5)
    fraction = b.select(b.compare("EQ", x, 0), x, b.minus(x, b.add(ops.RoundNearestEven(), x)))
    return is_left, b.select(is_left, b.minus(b.like(x, 1), x), x), b.multiply(fraction, math.pi)


def _polynomial(b: Emitter, coefficients: Sequence[float], x: Instruction) -> Instruction:
    total = b.like(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = b.plus(b.multiply(total, x), coefficient)
    return total
