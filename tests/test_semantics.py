"""Corners of HLO, with answers worked out from the operation semantics, on every device."""

import math

import ml_dtypes
import numpy as np
import pytest
from support import assert_same, entry, run

import hlotext

inf, nan = math.inf, math.nan
LOW, HIGH = -(2**31), 2**31 - 1

# An op, its type, its operands, and its result.
ELEMENTWISE = [
    ("divide", "s32", [7, -7, 5, LOW], [2, 2, 0, -1], [3, -3, -1, LOW]),
    ("divide", "u8", [7, 5], [2, 0], [3, 255]),
    ("remainder", "s32", [7, -7, 5, LOW], [-2, 2, 0, -1], [1, -1, 5, 0]),
    ("remainder", "f32", [-7, 7, 1, inf], [2, -2, inf, 1], [-1, 1, 1, nan]),
    ("shift-left", "s32", [1, 1, 1], [31, 32, -1], [LOW, 0, 0]),
    ("shift-right-arithmetic", "u8", [128, 128, 64], [1, 9, 8], [192, 255, 0]),
    ("shift-right-logical", "s8", [-128, -1], [1, 8], [64, 0]),
    ("add", "s4", [7, -8], [1, -1], [-8, 7]),
    ("power", "s32", [2, 2, -1, 1, 0], [64, -1, -3, -5, 0], [0, 0, -1, 1, 1]),
    ("power", "f32", [1, nan, -2, -8, -0.0], [nan, 0, 3, 0.5, -1], [1, 1, -8, nan, -inf]),
    ("maximum", "f32", [1, nan, -0.0, 0], [nan, 1, 0, -0.0], [nan, nan, 0, 0]),
    ("minimum", "bf16", [1, 0, -0.0], [nan, -0.0, 0], [nan, -0.0, -0.0]),
    ("add", "bf16", [256, 256], [1, 3], [256, 260]),
    ("multiply", "f32", [2.0**-100, inf], [2.0**-40, 0], [2.0**-140, nan]),
    ("abs", "s32", [LOW, -3], [LOW, 3]),
    ("count-leading-zeros", "u16", [0, 1], [16, 15]),
    ("sign", "f64", [-0.0, nan, -3], [-0.0, nan, -1]),
    ("round-nearest-afz", "f32", [0.49999997, -2.5, -0.2], [0, -3, -0.0]),
    ("round-nearest-even", "f16", [2.5, -0.5], [2, -0.0]),
    ("exponential", "f32", [-inf, inf, nan, -200, 200], [0, inf, nan, 0, inf]),
    ("log", "f64", [0, -0.0, -1, inf, 1], [-inf, -inf, nan, inf, 0]),
    ("tanh", "f32", [-0.0, inf, -inf, nan], [-0.0, 1, -1, nan]),
    ("logistic", "f32", [-inf, inf, 0], [0, 1, 0.5]),
]
CONVERSIONS = [
    ("f32", [3e9, -3e9, nan, -1.9], "s32", [HIGH, LOW, 0, -1]),
    ("f32", [-1, 300, nan], "u8", [0, 255, 0]),
    ("f32", [100, -100], "s4", [7, -8]),
    ("s32", [257, -1], "u8", [1, 255]),
    ("f32", [nan, -0.0, 0.1], "pred", [True, False, True]),
    ("f32", [500, 17, -0.0], "f8e4m3fn", [nan, 16, -0.0]),
    ("f32", [1e6, -0.0], "f8e5m2fnuz", [nan, 0]),
    ("f32", [100, 2.5], "f4e2m1fn", [6, 2]),
    ("f32", [65520, 2.0**-24], "f16", [inf, 2.0**-24]),
    ("f64", [1 + 2.0**-8 + 2.0**-40], "bf16", [1 + 2.0**-7]),
]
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

PROGRAMS = {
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


def side_by_side(cases, repeats):
    """One module for a table of (op, type, operands, result type), since compiling costs most."""
    lines, values = [], []
    for number, (op, dtype, operands, result) in enumerate(cases):
        size, names = len(operands[0]) * repeats, []
        for operand in operands:
            names.append(f"p{len(values)}")
            lines.append(f"{names[-1]} = {dtype}[{size}] parameter({len(values)})")
            values.append(operand * repeats)
        lines.append(f"r{number} = {result}[{size}] {op}({', '.join(names)})")
    body = "\n".join([*lines, f"all = tuple({', '.join(f'r{n}' for n in range(len(cases)))})"])
    return body, arguments(body, values)


@pytest.mark.parametrize("repeats", [1, 37])
def test_elementwise_corners(device, repeats):
    cases = [(op, dtype, rest[:-1], dtype) for op, dtype, *rest in ELEMENTWISE]
    cases += [("convert", source, [x], target) for source, x, target, _ in CONVERSIONS]
    body, args = side_by_side(cases, repeats)
    for result, case in zip(run(body, device, *args), ELEMENTWISE + CONVERSIONS, strict=True):
        assert_same(result, np.array(case[-1] * repeats), signed_zeros=True, about=case)


@pytest.mark.parametrize("name", PROGRAMS)
def test_program(device, name):
    body, values, wanted = PROGRAMS[name]
    assert_same(run(body, device, *arguments(body, values)), wanted, signed_zeros=True)


@pytest.mark.parametrize("name", PROGRAMS)
def test_folding_gives_the_same(name):
    body, values, wanted = PROGRAMS[name]
    frozen = {f"arg{n}": x for n, x in enumerate(arguments(body, values))}
    assert_same(run(body, "cpu", frozen=frozen), wanted, signed_zeros=True)


@pytest.mark.parametrize(
    ("dtype", "start", "test", "limit", "step", "rounds"),
    [
        ("s32", 0, "LT", 10, 3, 4),
        ("s32", 0, "LE", 9, 3, 4),
        ("s32", 5, "LT", 5, 1, 0),
        ("s32", 9, "GT", -1, -2, 5),
        ("s32", 0, "NE", 300, 1, 300),
        ("s8", 100, "GT", 0, 10, 3),
        ("u8", 250, "NE", 4, 2, 5),
    ],
)
def test_trip_count(device, dtype, start, test, limit, step, rounds):
    state = f"s = ({dtype}[], s32[]) parameter(0) i = get-tuple-element(s), index=0"
    helpers = f"""
    goes_on {{ {state} c = compare(i, {dtype}[] constant({limit})), direction={test} }}
    round {{ {state} n = get-tuple-element(s), index=1
      t = tuple(add(i, {dtype}[] constant({step})), add(n, s32[] constant(1))) }}"""
    body = f"""n = s32[] parameter(0) t = tuple({dtype}[] constant({start}), n)
    w = while(t), condition=goes_on, body=round r = get-tuple-element(w), index=1"""
    assert run(body, device, 0, helpers=helpers) == rounds


@pytest.mark.parametrize("dtype", ["f32", "f64"])
@pytest.mark.parametrize("size", [5, 16, 17, 65, 1025])
def test_maximum_keeps_nan_and_zeros_in_any_lane(device, dtype, size):
    rows = np.full((4, size), -0.0, f"float{dtype[1:]}")
    rows[0, -1], rows[1, size // 2], rows[2, 0] = nan, -nan, 0.0
    body = f"""x = {dtype}[4,{size}] parameter(0)
    y = reduce(x, {dtype}[] constant(-inf)), dimensions={{1}}, to_apply=max_{dtype}"""
    assert_same(run(body, device, rows), [nan, nan, 0.0, -0.0], signed_zeros=True)


def test_rounding_to_bf16_and_back(device):
    upper, lower = np.arange(1 << 16, dtype=np.uint32)[:, None] << 16, [0, 0x7FFF, 0x8000, 0x8001]
    x = (upper | np.uint32(lower)).view(np.float32)
    body = "x = f32[65536,4] parameter(0) h = bf16[65536,4] convert(x) y = f32[65536,4] convert(h)"
    with np.errstate(invalid="ignore"):
        wanted = x.astype(ml_dtypes.bfloat16)
        assert_same(run(body + " t = tuple(h, y)", device, x), (wanted, wanted.astype("f")), True)


def test_narrow_sums_accumulate_in_f32(device):
    body = (
        "x = bf16[1000] parameter(0) y = reduce(x, bf16[] constant(0)), dimensions={0}, "
        "to_apply=add_bf16"
    )
    assert run(body, device, np.ones(1000, ml_dtypes.bfloat16)) == 1000


def test_rng_stays_in_range_and_moves_on(device):
    body = "y = f32[4000] rng(f32[] constant(2), f32[] constant(4)), distribution=rng_uniform"
    first, second = run(body, device), run(body, device)
    assert 2 <= first.min() < first.max() < 4
    assert abs(first.mean() - 3) < 0.1
    assert (first != second).any()
