"""What older and newer versions of XLA write."""

import numpy as np
import pytest
from support import assert_same, entry, run

import hlotext

PAIR = "x = f32[4] parameter(0) y = f32[4] parameter(1) "
X, Y = np.array([[1, 2, -0.0, 1], [2, 2, 0, np.nan]], np.float32)


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("greater-than(y, x)", [1, 0, 0, 0]),
        ("less-than-or-equal-to(x, y)", [1, 1, 1, 0]),
        ("not-equal-to(x, y)", [1, 0, 0, 1]),
        ("compare(x, y), direction=LT, order=TOTAL", [1, 0, 1, 1]),
        ("compare(x, y), direction=LT, order=PARTIAL", [1, 0, 0, 0]),
    ],
)
def test_comparisons(text, wanted):
    assert run(f"{PAIR} z = pred[4] {text}", "interpreter", X, Y).tolist() == wanted


def test_a_total_order_of_integers_is_the_usual_one():
    body = (
        "x = s32[] constant(-1) y = s32[] constant(1) z = compare(x, y), direction=LT, order=TOTAL"
    )
    assert run(body, "cpu") and "TOTAL" not in str(entry(body))


def test_shapes_in_constants_and_a_vector_of_starts():
    body = """x = f32[2,3]{1,0} constant(f32[2,3] { { 1, 2, 3 }, { 4, 5, 6 } })
        at = s32[2] parameter(0)
        part = f32[1,2] dynamic-slice(x, at), dynamic_slice_sizes={1,2}
        origin = s32[2] constant({0, 0})
        y = f32[2,3] dynamic-update-slice(x, part, origin)"""
    assert_same(run(body, "cpu", np.int32([1, 7])), np.array([[5, 6, 3], [4, 5, 6]]))


def test_a_mode_must_agree_with_the_channel():
    body = f"{PAIR} z = f32[4] all-reduce(x), mode=cross_replica, to_apply=add_f32"
    assert_same(run(body, "interpreter", X, Y), X)
    with pytest.raises(hlotext.HloError, match="mean mode=cross_replica_and_partition"):
        entry(body + ", channel_id=1")


@pytest.mark.parametrize(
    "attribute",
    ["sparsity_config={rhs={sparsity=1x4 dimension=1 stride=1}}", "convolution_kind=dgrad"],
)
def test_convolutions_that_are_read_and_cannot_run(attribute):
    text = f"f32[1,1] convolution(f32[1,4] x, f32[1,4] k), dim_labels=bf_oi->bf, {attribute}"
    module = hlotext.parse(text)
    assert attribute in str(module)
    with pytest.raises(hlotext.HloError, match=attribute.partition("=")[0]):
        hlotext.compile(module)


def test_a_gather_from_nothing_gives_zeros(device):
    body = """x = f32[0,3] parameter(0) at = s32[2] parameter(1)
        y = f32[2,3] gather(x, at), offset_dims={1}, collapsed_slice_dims={0}, start_index_map={0},
            index_vector_dim=1, slice_sizes={0,3}"""
    assert_same(run(body, device, np.zeros((0, 3), "f"), np.int32([0, 5])), np.zeros((2, 3)))
