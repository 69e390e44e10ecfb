"""Long sums stay accurate, and reductions of several values keep their order."""

import numpy as np
import pytest
from kernel_cases import MATRIX, ZERO
from support import EAGER, assert_same, compile_for, entry

import hlotext
from hlotext.compiler import stage_text
from hlotext.runtime.executable import Options

N = 3_000_000
SUMS = {
    "vector": ([(N,)], f"reduce(x0, {ZERO}), dimensions={{0}}, to_apply=add_f32"),
    "narrow columns": ([(N, 3)], f"reduce(x0, {ZERO}), dimensions={{0}}, to_apply=add_f32"),
    "wide columns": ([(N // 30, 100)], f"reduce(x0, {ZERO}), dimensions={{0}}, to_apply=add_f32"),
    "two axes": ([(N // 5, 2, 5)], f"reduce(x0, {ZERO}), dimensions={{0,2}}, to_apply=add_f32"),
    "window": ([(N,)], f"reduce-window(x0, {ZERO}), window={{size={N - 1}}}, to_apply=add_f32"),
    "matrix times vector": ([(2, N), (N, 1)], f"dot(x0, x1), {MATRIX}"),
    "tiles": ([(4, N // 2), (N // 2, 5)], f"dot(x0, x1), {MATRIX}"),
}


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("name", SUMS)
def test_long_sum_of_like_values(name, threads):
    """One accumulator would be off by a hundredth."""
    shapes, text = SUMS[name]
    lines = [f"x{n} = f32{list(dims)} parameter({n})" for n, dims in enumerate(shapes)]
    run = hlotext.compile(entry("\n".join([*lines, f"y = {text}"])), threads=threads)
    got = run(
        *[np.full(dims, value, np.float32) for dims, value in zip(shapes, (0.1, 1), strict=False)]
    )
    count = {"window": N - 1, "matrix times vector": N, "tiles": N // 2}.get(name)
    terms = count or np.prod(shapes[0]) // got.size
    np.testing.assert_allclose(got, terms * float(np.float32(0.1)), rtol=2e-5)


def selection(test, dtype="f32"):
    return f"""pick {{ a = {dtype}[] parameter(0) i = s32[] parameter(1)
        b = {dtype}[] parameter(2) j = s32[] parameter(3) {test}
        ROOT both = tuple(select(keeps, a, b), select(keeps, i, j)) }}"""


NAN_WINS = "nan = compare(a, a), direction=NE keeps = or(nan, stays)"
PICKS = {
    "first largest": f"stays = compare(a, b), direction=GE {NAN_WINS}",
    "last smallest": "keeps = compare(a, b), direction=LT, type=TOTALORDER",
    "no order with NaN": "keeps = compare(a, b), direction=GT",
}


def picking(name, dims, axis):
    body = f"""x = f32{list(dims)} parameter(0)
        places = s32{list(dims)} iota(), iota_dimension={axis}
        y = reduce(x, places, f32[] constant(1), s32[] constant(-1)), dimensions={{{axis}}},
        to_apply=pick"""
    return entry(body, selection(PICKS[name]))


@pytest.mark.parametrize("device", ["cpu", "x86-64"], indirect=True)
@pytest.mark.parametrize(("dims", "axis"), [((1001,), 0), ((3, 83), 1), ((203, 5), 0)])
@pytest.mark.parametrize("name", PICKS)
def test_ties_and_nans_fall_as_written(device, name, dims, axis):
    module, generator = picking(name, dims, axis), np.random.default_rng(0)
    run, reference = (
        compile_for(module, device, EAGER, threads=3),
        compile_for(module, "interpreter"),
    )
    for values in ([0, 1, 2], [-0.0, 0], [-np.inf, np.inf], [*range(-30, 30), np.nan]):
        x = generator.choice(values, dims).astype(np.float32)
        for ordered in (x, np.sort(x, axis)):
            assert_same(run(ordered), reference(ordered), signed_zeros=True)


@pytest.mark.parametrize("name", PICKS)
def test_only_an_associative_reducer_is_split(name):
    text = stage_text(picking(name, (1_000_000,), 0), "cpu", "schedule", Options(threads=2))
    assert ("lanes" in text and "on 2 threads" in text) == (name != "no order with NaN")
