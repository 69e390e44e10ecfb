"""The inline transcendental functions, over the whole range of each type."""

import math

import numpy as np
import pytest
from support import run

FUNCTIONS = {
    "exponential": np.exp,
    "exponential-minus-one": np.expm1,
    "log": np.log,
    "log-plus-one": np.log1p,
    "tanh": np.tanh,
    "sine": np.sin,
    "cosine": np.cos,
    "tan": np.tan,
    "erf": np.vectorize(math.erf),
    "rsqrt": lambda x: 1 / np.sqrt(x),
}
MOST_ULPS = 4


def samples(dtype):
    generator, size = np.random.default_rng(0), np.dtype(dtype).itemsize
    any_bits = np.frombuffer(generator.bytes(20_000 * size), dtype)
    usual = [generator.uniform(-scale, scale, 5000) for scale in (1, 10, 110, 750, 2e6)]
    edges = [0, -0.0, np.inf, -np.inf, np.nan, *np.arange(200) * np.pi / 2]
    return np.concatenate([any_bits, np.concatenate([*usual, edges]).astype(dtype)])


def assert_close(got, exact):
    wanted = exact.astype(got.dtype)
    is_finite = np.isfinite(wanted)
    np.testing.assert_array_equal(got[~is_finite], wanted[~is_finite])
    assert (abs(got - exact) / np.spacing(abs(wanted)))[is_finite].max() <= MOST_ULPS


@pytest.fixture(autouse=True)
def quiet():
    with np.errstate(all="ignore"):
        yield


@pytest.mark.parametrize("bits", [32, 64])
@pytest.mark.parametrize("op", FUNCTIONS)
def test_unary(device, op, bits):
    x = samples(f"float{bits}")
    exact = FUNCTIONS[op](x.astype(np.float64 if op == "erf" else np.longdouble))
    assert_close(run(f"x = f{bits}[{x.size}] parameter(0) y = {op}(x)", device, x), exact)


def test_power_and_magnitude(device):
    x = samples("float32")
    y = np.random.default_rng(1).permutation(x)
    body = (
        f"x = f32[{x.size}] parameter(0) y = f32[{x.size}] parameter(1) "
        f"t = tuple(power(x, y), abs(complex(x, y)))"
    )
    x, y = (np.where(np.isnan(z), np.float32("nan"), z) for z in (x, y))  # Only quiet ones.
    power, magnitude = run(body, device, x, y)
    assert_close(power, np.power(x.astype(float), y.astype(float)))
    assert_close(magnitude, np.hypot(x.astype(float), y.astype(float)))
