"""Filters and pooling along rows read an array that was padded once."""

import random

import numpy as np
import pytest
from hypothesis import given, strategies
from support import assert_agrees_with_interpreter, assert_same, entry, run

import hlotext
from hlotext.compiler import stage_text
from hlotext.runtime.executable import Options


def filtered(x="1,1,64,300", kernel="1,1,3,5", window="size=3x5 pad=1_1x2_2", more=""):
    return f"""
        x = f32[{x}] parameter(0)
        k = f32[{kernel}] parameter(1)
        y = convolution(x, k), window={{{window}}}, dim_labels=bf01_oi01->bf01{more}"""


def pooled(init="0", op="add", x="64,300", window="size=3x5 pad=1_1x2_2"):
    return f"""
        x = f32[{x}] parameter(0)
        y = reduce-window(x, f32[] constant({init})), window={{{window}}}, to_apply={op}_f32"""


def is_padded(body):
    return " pad(" in str(hlotext.optimize(entry(body), ["window-padding"]))


def any_window(pick):
    sizes = [pick.randint(4, 6), pick.randint(4, 7)]
    pads = [f"{pick.randint(0, 4)}_{pick.randint(least, 7)}" for least in (0, 1)]
    fields = {"size": sizes, "pad": pads}
    fields |= {name: [pick.randint(1, 2), pick.randint(1, 2)] for name in ("stride", "rhs_dilate")}
    return sizes, " ".join(f"{name}={a}x{b}" for name, (a, b) in fields.items())


@given(seed=strategies.integers(0, 2**32))
def test_any_filter(seed):
    pick = random.Random(seed)
    (height, width), window = any_window(pick)
    groups, inputs, outputs = (pick.randint(1, 3) for _ in range(3))
    x = f"2,{groups * inputs},50,{pick.randint(90, 99)}"
    kernel = f"{groups * outputs},{inputs},{height},{width}"
    body = filtered(x, kernel, window, f", feature_group_count={groups}")
    assert is_padded(body)
    assert_agrees_with_interpreter(entry(body), "cpu")


@given(seed=strategies.integers(0, 2**32))
def test_any_pooling(seed):
    pick = random.Random(seed)
    init, op = pick.choice([("0", "add"), ("-0", "add"), ("-inf", "max")])
    body = pooled(init, op, f"90,{pick.randint(90, 99)}", any_window(pick)[1])
    assert is_padded(body)
    assert_agrees_with_interpreter(entry(body), "cpu")


def test_no_tap_tests_for_the_edge():
    _, window = stage_text(entry(filtered()), "cpu", "kernel", Options()).split("\n\n")
    assert "reduce" in window or "contract" in window
    assert " if " not in window


def test_an_infinite_weight_meets_the_padding_as_written():
    x, k = np.ones((1, 1, 64, 300), np.float32), np.ones((1, 1, 3, 5), np.float32)
    k[0, 0, 0, 0] = np.inf
    assert_same(run(filtered(), "cpu", x, k), run(filtered(), "interpreter", x, k))


@pytest.mark.parametrize(
    "body",
    [
        pooled(init="1"),
        pooled(window="size=3x5 pad=1_1x0_0"),
        pooled(window="size=3x5 pad=-1_1x2_2"),
        pooled(window="size=3x3 stride=3x3 pad=1_1x1_1"),
        pooled(x="4,20"),
        filtered(window="size=3x5 pad=1_1x2_2 lhs_dilate=1x2"),
        filtered(kernel="8,1,3,5"),
    ],
    ids=["init", "other axis", "cut", "read once", "small", "holes", "matrix product"],
)
def test_what_is_left_as_written(body):
    assert not is_padded(body)


@pytest.mark.parametrize(
    ("features", "window"),
    [(1, "size=3x5 pad=1_1x2_2"), (1, "size=3x5 lhs_dilate=2x2"), (32, "size=3x5 pad=1_1x2_2")],
)
def test_a_type_without_a_zero_is_still_padded_with_zeros(features, window):
    body = filtered(f"1,{features},20,90", f"{features},{features},3,5", window)
    module = entry(body.replace("f32", "f8e8m0fnu"))
    args = [np.ones(x.dims, x.dtype.numpy) for _, x in hlotext.Signature.of(module).parameters]
    assert_same(*(hlotext.compile(module, device)(*args) for device in ("cpu", "interpreter")))


def test_threads_share_the_results_of_a_long_filter_and_not_its_taps():
    body = filtered("1,1,1,20000", "1,1,1,301", "size=1x301")
    assert "partial" not in stage_text(entry(body), "cpu", "schedule", Options(threads=2))
