"""Convolutions by Winograd's method, against the interpreter's plain sums."""

import random

import numpy as np
import pytest
from hypothesis import given, strategies
from support import EAGER, compile_for, entry, listed

import hlotext
from hlotext.data.constants import freeze


def convolution(weights, image=(1, 9, 8), labels="b01f_01io->b01f", pad="1_1x1_1", more=""):
    """`weights` are [3, 3, in, out]."""
    sizes = dict(zip("b01f", (*image, weights.shape[2]), strict=True))
    weights = weights.transpose(["01io".index(name) for name in labels[5:9]])
    module = entry(f"""
        x = f32[{listed(sizes[name] for name in labels[:4])}] parameter(0)
        w = f32[{listed(weights.shape)}] parameter(1)
        y = convolution(x, w), window={{size=3x3 pad={pad}}}, dim_labels={labels}{more}""")
    return freeze(module, {"w": weights.astype(np.float32)})


def dense(inputs=160, outputs=128, seed=0):
    return np.random.default_rng(seed).standard_normal((3, 3, inputs, outputs))


def image_for(module):
    ((_, shape),) = hlotext.Signature.of(module).parameters
    return np.random.default_rng(1).standard_normal(shape.dims, np.float32)


def is_rewritten(module):
    return "conditional" in str(hlotext.optimize(module, ["winograd"]))


def both(module, x, **options):
    return compile_for(module, "cpu", **options)(x), hlotext.compile(module, "interpreter")(x)


@given(seed=strategies.integers(0, 2**32))
def test_any_layout_size_and_padding(seed):
    pick = random.Random(seed)
    weights = dense(pick.choice([2, 5, 16]), pick.choice([3, 16, 48, 64]), seed)
    labels = pick.choice(["b01f_01io->b01f", "bf01_oi01->bf01", "f10b_i10o->0fb1"])
    image = pick.randint(1, 3), pick.randint(6, 13), pick.randint(6, 13)
    pad = "x".join(f"{pick.randint(-1, 3)}_{pick.randint(-1, 3)}" for _ in range(2))
    module = convolution(weights, image, labels, pad)
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (("_LEAST_VECTORS", 0), ("_LEAST_TILES", 1), ("_SMALL_TAP", 0)):
            patch.setattr(f"hlotext.passes.winograd.{name}", value)
        assert is_rewritten(module)
        np.testing.assert_allclose(*both(module, image_for(module), like=EAGER), 0, 5e-5)


def test_a_result_depends_on_its_own_window_alone():
    module = convolution(dense())
    x, run = image_for(module), hlotext.compile(module)
    before = run(x)
    x[0, 4, 3] = 1e30
    changed = (run(x) != before).any((0, 3))
    assert is_rewritten(module) and changed[3:6, 2:5].all() and changed.sum() == 9


@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan])
@pytest.mark.parametrize("place", [(0, 0), (4, 3), (8, 7)])
def test_what_is_not_finite_is_as_written(value, place):
    module = convolution(dense())
    x = image_for(module)
    x[0, *place, 5] = value
    np.testing.assert_allclose(*both(module, x), 0, 2e-4)


def test_what_needs_the_plain_sum_keeps_it():
    masked, infinite = dense(), dense()
    masked[2], infinite[0, 0, 0, 0] = 0, np.inf
    exact = convolution(dense(), more=", operand_precision={highest,highest}")
    assert not any(map(is_rewritten, (convolution(masked), convolution(infinite), exact)))
    module = convolution(dense())
    plain, x = hlotext.compile(module, disable_passes=["winograd"]), image_for(module)
    np.testing.assert_array_equal(hlotext.compile(module, strict=True)(x), plain(x))
