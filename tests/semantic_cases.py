"""Small programs, with answers worked out from the operation semantics."""

import math

import numpy as np
from support import entry

import hlotext

inf, nan = math.inf, math.nan
LOW, HIGH = -(2**31), 2**31 - 1
X = "x = f32[4] parameter(0)\n"
FOUR = [1, 2, 3, 4]
SLICED = "dynamic_slice_sizes"
ROWS = (
    "update_window_dims={1}, inserted_window_dims={}, "
    "scatter_dims_to_operand_dims={0}, index_vector_dim=1"
)
PICK = (
    "offset_dims={}, collapsed_slice_dims={0}, start_index_map={0}, "
    "index_vector_dim=1, slice_sizes={1}"
)
SECOND = "{ a = f32[] parameter(0) ROOT b = f32[] parameter(1) }"
ONE_WINDOW = (
    "update_window_dims={0}, inserted_window_dims={}, "
    "scatter_dims_to_operand_dims={0}, index_vector_dim=0"
)
CONVOLVE = (
    "x = f32[1,1,4] parameter(0) k = f32[1,1,2] parameter(1) "
    "y = convolution(x, k), dim_labels=bf0_oi0->bf0, "
)

NO_INDEX = "inserted_window_dims={}, scatter_dims_to_operand_dims={}, update_window_dims="
COUNTING = "x = f32[3,4]{1,0:T(2,2)} parameter(0) "
ROWS_OF_FOUR = [[1, 2, 3, 4], [5, 6, 7, 8], [9, 10, 11, 12]]

PROGRAMS = {
    "an index vector without entries updates everything": (
        X + "u = f32[4] parameter(1) y = scatter(x, s32[0] constant({}), u), "
        f"{NO_INDEX}{{0}}, index_vector_dim=0, to_apply={SECOND}",
        [FOUR, [5, 6, 7, 8]],
        [5, 6, 7, 8],
    ),
    "two such vectors update the corner twice": (
        X + "u = f32[2,3] parameter(1) i = s32[2,0] parameter(2) y = scatter(x, i, u), "
        f"{NO_INDEX}{{1}}, index_vector_dim=1, to_apply=add_f32",
        [FOUR, [[10, 10, 10], [1, 2, 3]], [[], []]],
        [12, 14, 16, 4],
    ),
    "a gather from nothing gives zeros": (
        "x = f32[0] parameter(0) i = s32[2,1] parameter(1) y = gather(x, i), "
        + PICK.replace("sizes={1}", "sizes={0}"),
        [[], [[0], [1]]],
        [0, 0],
    ),
    "a convolution of nothing gives zeros": (
        CONVOLVE.replace("1,1,4", "1,1,0") + "window={size=2 pad=1_2}",
        [[[[]]], [[[inf, 1]]]],
        [[[0, 0]]],
    ),
    "a bitcast reads tiles and their padding": (
        COUNTING + "y = f32[16] bitcast(x)",
        [ROWS_OF_FOUR],
        [1, 2, 5, 6, 3, 4, 7, 8, 9, 10, 0, 0, 11, 12, 0, 0],
    ),
    "a bitcast into other tiles": (
        COUNTING + "y = f32[2,7]{1,0:T(2,4)} bitcast(x)",
        [ROWS_OF_FOUR],
        [[1, 2, 5, 6, 9, 10, 0], [3, 4, 7, 8, 11, 12, 0]],
    ),
    "a bitcast of tiles within tiles": (
        "x = u8[2,4]{1,0:T(2,4)(2,1)} parameter(0) y = u16[4] bitcast(x)",
        [[FOUR, [1, 0, 0, 2]]],
        [257, 2, 3, 516],
    ),
    "a tile that combines axes": (
        "x = f32[2,1,2]{2,1,0:T(*,2,1)L(6)} parameter(0) y = f32[6] bitcast(x)",
        [[[[1, 2]], [[3, 4]]]],
        [1, 3, 2, 4, 0, 0],
    ),
    "negative padding crops after the interior": (
        X + "y = pad(x, f32[] constant(9)), padding=-1_-2_1",
        [FOUR],
        [9, 2, 9, 3],
    ),
    "a pad does not undo a crop": (
        X + "z = f32[] constant(0) c = pad(x, z), padding=-1_0 y = pad(c, z), padding=1_0",
        [FOUR],
        [0, 2, 3, 4],
    ),
    "a window after a crop": (
        X + "z = f32[] constant(0) c = pad(x, z), padding=-1_1\n"
        "y = reduce-window(c, z), window={size=2 pad=1_0}, to_apply=add_f32",
        [FOUR],
        [2, 5, 7, 4],
    ),
    "a dilated window": (
        X
        + (
            "y = reduce-window(x, f32[] constant(0)), window={size=2 rhs_dilate=2 pad=-1_1}, "
            "to_apply=add_f32"
        ),
        [FOUR],
        [6, 3],
    ),
    "a dilated input with negative padding": (
        CONVOLVE + "window={size=2 lhs_dilate=2 pad=-1_-2}",
        [[[FOUR]], [[[1, 10]]]],
        [[[20, 2, 30]]],
    ),
    "a reversed kernel": (
        CONVOLVE + "window={size=2 stride=2 rhs_reversal=1}",
        [[[FOUR]], [[[1, 10]]]],
        [[[12, 34]]],
    ),
    "nested slices each clamp": (
        X + f"i = s32[] parameter(1) j = s32[] parameter(2) "
        f"a = f32[2] dynamic-slice(x, i), {SLICED}={{2}}\n"
        f"b = f32[1] dynamic-slice(a, j), {SLICED}={{1}}",
        [FOUR, 0, 3],
        [2],
    ),
    "an unsigned start is large": (
        X + f"i = u64[] parameter(1) a = f32[2] dynamic-slice(x, i), {SLICED}={{2}}",
        [FOUR, 2**63],
        [3, 4],
    ),
    "a wide start is not narrowed": (
        X + f"i = s64[] parameter(1) a = f32[2] dynamic-slice(x, i), {SLICED}={{2}}",
        [FOUR, 2**32],
        [3, 4],
    ),
    "a narrow start reaches far": (
        "i = u8[] parameter(0) x = s32[300] iota(), iota_dimension=0 a = s32[2] "
        f"dynamic-slice(x, i), {SLICED}={{2}}",
        [255],
        [255, 256],
    ),
    "gather clamps": (
        X + f"i = s32[3] parameter(1) y = gather(x, i), {PICK}",
        [FOUR, [LOW, HIGH, 1]],
        [1, 4, 2],
    ),
    "scatter drops a window that sticks out": (
        X
        + (
            f"i = s8[3,1] parameter(1) u = f32[3,2] parameter(2) "
            f"y = scatter(x, i, u), {ROWS}, to_apply=add_f32"
        ),
        [FOUR, [[3], [-1], [1]], [[10, 10], [20, 20], [30, 40]]],
        [1, 32, 43, 4],
    ),
    "a constant window inside is set": (
        X
        + (
            f"u = f32[2] parameter(1) "
            f"y = scatter(x, s32[1] constant({{2}}), u), {ONE_WINDOW}, to_apply={SECOND}"
        ),
        [FOUR, [8, 9]],
        [1, 2, 8, 9],
    ),
    "a constant window outside is dropped": (
        X
        + (
            f"u = f32[2] parameter(1) "
            f"y = scatter(x, s32[1] constant({{3}}), u), {ONE_WINDOW}, to_apply={SECOND}"
        ),
        [FOUR, [8, 9]],
        FOUR,
    ),
    "an update reads what it overwrites": (
        X + "n = negate(x) a = f32[3] slice(n), slice={[0:3]} b = f32[3] slice(n), slice={[1:4]}\n"
        "y = f32[4] dynamic-update-slice(n, add(a, b), s32[] constant(1))",
        [FOUR],
        [-1, -3, -5, -7],
    ),
    "a reversal is not done in place": (
        X + "n = negate(x) r = reverse(n), dimensions={0} y = subtract(r, n)",
        [FOUR],
        [-3, -1, 1, 3],
    ),
    "init counts once": (
        "x = s32[] parameter(0) b = s32[70000] broadcast(x)\n"
        "y = reduce(b, s32[] constant(5)), dimensions={0}, to_apply=add_s32",
        [2],
        140005,
    ),
    "a sum of negative zeros": (
        X + "y = reduce(x, f32[] constant(-0)), dimensions={0}, to_apply=add_f32",
        [[-0.0] * 4],
        -0.0,
    ),
    "adding zero clears the sign": (
        X + "y = add(x, f32[4] broadcast(f32[] constant(0)))",
        [[-0.0] * 4],
        [0.0] * 4,
    ),
    "times zero is not zero": (
        X + "y = multiply(x, f32[4] broadcast(f32[] constant(0)))",
        [[inf, nan, -1, 1]],
        [nan, nan, -0.0, 0],
    ),
    "minus itself is not zero": (X + "y = subtract(x, x)", [[inf, nan, -1, 1]], [nan, nan, 0, 0]),
    "the upper bound of a clamp wins": (
        X + "y = clamp(f32[] constant(3), x, f32[] constant(2))",
        [FOUR],
        [2] * 4,
    ),
    "the total order": (
        X + "z = f32[4] parameter(1) y = compare(x, z), direction=LT, type=TOTALORDER",
        [[-0.0, inf, -nan, 1], [0, nan, -inf, 1]],
        [True, True, True, False],
    ),
    "a bitcast follows the layout": (
        "x = s32[2,3]{0,1} parameter(0) y = s32[6] bitcast(x)",
        [[[1, 2, 3], [4, 5, 6]]],
        [1, 4, 2, 5, 3, 6],
    ),
    "an empty sum": (
        "x = f32[2,0] parameter(0) y = dot(x, x), lhs_contracting_dims={1}, "
        "rhs_contracting_dims={1}",
        [np.zeros((2, 0))],
        [[0.0, 0], [0, 0]],
    ),
    "philox": (
        "s = u64[2] parameter(0) r = (u64[2], u32[4]) rng-bit-generator(s), algorithm=rng_philox",
        [[1, 2]],
        ([1, 3], [0x7D34A749, 0xA9B8BBE8, 0x7BA423D7, 0x2FB324D9]),
    ),
    "threefry": (
        "s = u64[2] parameter(0) r = (u64[2], u32[4]) rng-bit-generator(s), "
        "algorithm=rng_three_fry",
        [[1, 2]],
        ([1, 4], [0x0296E954, 0x802FD53B, 0xED3492D3, 0xDF435003]),
    ),
    "topk breaks ties by index": (
        X + "y = topk(x), k=3, largest=true",
        [[1, 5, nan, 5]],
        ([nan, 5, 5], [2, 1, 3]),
    ),
    "ragged-dot": (
        "x = f32[3,1] parameter(0) w = f32[2,1,2] parameter(1) n = s32[2] parameter(2)\n"
        "y = f32[3,2] ragged-dot(x, w, n), lhs_contracting_dims={1}, "
        "rhs_contracting_dims={1}, lhs_ragged_dims={0}, rhs_group_dims={0}",
        [[[1], [2], [3]], [[[1, 2]], [[10, 20]]], [1, 1]],
        [[1, 2], [20, 40], [0, 0]],
    ),
    "cholesky": (
        "x = f32[2,2] parameter(0) y = cholesky(x), lower=true",
        [[[4, 0], [2, 10]]],
        [[2, 0], [1, 3]],
    ),
    "a reducer with control flow": (
        X + "y = reduce(x, f32[] constant(0)), dimensions={0}, to_apply={ "
        "a = f32[] parameter(0) b = f32[] parameter(1)\n"
        "p = compare(a, b), direction=GT ROOT c = conditional(p, a, b), true_computation={ "
        "t = f32[] parameter(0) },"
        " false_computation={ f = f32[] parameter(0) } }",
        [[1, 7, 3, 4]],
        7,
    ),
    "a branch index out of range takes the last": (
        X + "i = s32[] parameter(1) y = conditional(i, x, x), branch_computations={{ "
        "a = f32[4] parameter(0) },"
        " { a = f32[4] parameter(0) b = negate(a) }}",
        [FOUR, -1],
        [-1, -2, -3, -4],
    ),
}


def arguments(body, values):
    shapes = [shape for _, shape in hlotext.Signature.of(entry(body)).parameters]
    return [np.array(x, shape.dtype.numpy) for x, shape in zip(values, shapes, strict=True)]
