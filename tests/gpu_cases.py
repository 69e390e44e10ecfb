"""Modules that reach the mechanisms that only a GPU has, at sizes that leave ragged edges."""

from kernel_cases import MATRIX, NCHW, NHWC, ZERO, convolution, dot, parameters

ARGMAX = """{ a = f32[] parameter(0) i = s32[] parameter(1) b = f32[] parameter(2)
  j = s32[] parameter(3) above = compare(a, b), direction=GT nan = compare(a, a), direction=NE
  same = compare(a, b), direction=EQ sooner = compare(i, j), direction=LT wins = or(above, nan)
  t = tuple(select(wins, a, b), select(or(wins, and(same, sooner)), i, j)) }"""


def argmax(dims, axis):
    return f"""x = f32[{dims}] parameter(0) n = s32[{dims}] iota(), iota_dimension={axis}
    r = reduce(x, n, f32[] constant(-inf), s32[] constant(0)), dimensions={{{axis}}},
    to_apply={ARGMAX}"""


def loop(shapes, step, rounds=None):
    """`step` makes u from the counter i, the state s and the constant w. Without `rounds`, the
    data says when to stop."""
    state, weights = shapes
    take = f"""p = (s32[], {state}, {weights}, s32[]) parameter(0) i = get-tuple-element(p), index=0
      s = get-tuple-element(p), index=1 w = get-tuple-element(p), index=2
      n = get-tuple-element(p), index=3"""
    limit = f"s32[] constant({rounds})" if rounds else "add(n, s32[] constant(6))"
    return (
        parameters(state, weights, "s32[]")
        + f"""l = while(tuple(s32[] constant(0), x, y, z)),
      condition={{ {take} c = compare(i, {limit}), direction=LT }},
      body={{ {take} {step} t = tuple(add(i, s32[] constant(1)), u, w, n) }}
    r = get-tuple-element(l), index=1"""
    )


def recurrence(batch, width, rounds=None):
    step = f"d = dot(s, w), {MATRIX} u = sign(add(d, s))"
    return loop((f"f32[{batch},{width}]", f"f32[{width},{width}]"), step, rounds)


def branch(shape):
    """Makes u from i and s, in one of three ways."""
    ways = ", ".join(
        f"{{ a = {shape} parameter(0) b = {op} }}" for op in ("negate(a)", "add(a, a)", "sign(a)")
    )
    return (
        f"u = conditional(subtract(i, s32[] constant(1)), s, s, s), branch_computations={{{ways}}}"
    )


def normalisation_gradient(rows, columns):
    whole = f"f32[{rows},{columns}]"
    return (
        parameters(whole, whole)
        + f"""m = multiply(x, y) along = reduce(m, {ZERO}), dimensions={{1}}, to_apply=add_f32
    spread = {whole} broadcast(along), dimensions={{0}} out = add(multiply(sign(spread), x), y)
    down = reduce(out, {ZERO}), dimensions={{0}}, to_apply=add_f32
    most = reduce(y, f32[] constant(-inf)), dimensions={{0}}, to_apply=max_f32
    t = tuple(out, down, most)"""
    )


def dense_layer(dtype):
    return (
        parameters(f"{dtype}[70,66]", f"{dtype}[66,130]", f"{dtype}[70,130]")
        + f"""v = {dtype}[130] parameter(3) b = {dtype}[70,130] broadcast(v), dimensions={{1}}
    d = dot(x, y), {MATRIX} r = add(z, add(d, b))"""
    )


PADDED = "window={size=3x3 pad=1_1x1_1}"
GPU_CASES = {
    "argmax of one row": argmax("50257", 0),
    "argmax of rows": argmax("37,1030", 1),
    "argmax of columns": argmax("3001,37", 0),
    "complex sum": parameters("c64[40001]")
    + "r = reduce(x, c64[] constant((1, 2))), dimensions={0}, to_apply=add_c64",
    "parts side by side": parameters("f32[70,33]", "f32[33,70]", "f32[70,1]")
    + """t = transpose(y), dimensions={1,0}
    c = concatenate(x, t, z, negate(x), x, z), dimensions={1}""",
    "state passed through": "".join(f"p{n} = f32[{n * 99 + 1}] parameter({n}) " for n in range(9))
    + "t = tuple(p8, p7, p6, p5, p4, p3, p2, p1, p0)",
    "carried column sums": normalisation_gradient(301, 260),
    "carried sums of long rows": normalisation_gradient(40, 5000),
    "carried sums of short rows": normalisation_gradient(3001, 6),
    "convolution in TF32": convolution("f32[2,9,11,20]", "f32[3,3,20,72]", NHWC, PADDED),
    "convolution in f16": convolution("f16[2,9,11,8]", "f16[3,3,8,24]", NHWC, PADDED),
    "NCHW convolution in bf16": convolution("bf16[2,8,9,8]", "bf16[17,8,3,3]", NCHW, PADDED),
    "NCHW convolution of one tap": convolution(
        "f32[1,36,8,12]", "f32[40,36,1,1]", NCHW, "window={size=1x1}"
    ),
    "deep product in parts": dot(20, 2100, 17, "s32"),
    "bias and addend": dense_layer("f32"),
    "loop of scalars": loop(("s32[]", "s32[]"), "u = add(multiply(s, w), i)"),
    "loop in one block": recurrence(3, 20, 21),
    "loop with branches": loop(("f32[300]", "f32[]"), branch("f32[300]")),
    "loop of convolutions in one block": loop(
        ("f32[1,5,5,16]", "f32[3,3,16,16]"),
        f"c = convolution(s, w), dim_labels={NHWC}, {PADDED} u = sign(c)",
    ),
    "loop over the card": recurrence(1, 300, 11),
    "loop of products": recurrence(40, 96),
    "loop with large branches": loop(("f32[3000]", "f32[]"), branch("f32[3000]")),
}


def softmax_attention(dtype, queries, keys, depth, width, scaled="divide(e, sums)"):
    """Causal, with the softmax in f32. It also gives each row's sum."""
    whole, heads = f"[2,{queries},{keys}]", "lhs_batch_dims={0}, rhs_batch_dims={0}"
    return (
        parameters(
            *(f"{dtype}[2,{n},{d}]" for n, d in ((queries, depth), (keys, depth), (keys, width)))
        )
        + f"""
    s = f32{whole} dot(x, y), {heads}, lhs_contracting_dims={{2}}, rhs_contracting_dims={{2}}
    i = s32{whole} iota(), iota_dimension=1 j = s32{whole} iota(), iota_dimension=2
    seen = compare(multiply(i, s32{whole} broadcast(s32[] constant(3))), j), direction=GE
    m = select(seen, s, f32{whole} broadcast(f32[] constant(-inf)))
    peak = reduce(m, f32[] constant(-inf)), dimensions={{2}}, to_apply=max_f32
    peaks = f32{whole} broadcast(peak), dimensions={{0,1}} e = exponential(subtract(m, peaks))
    sum = reduce(e, {ZERO}), dimensions={{2}}, to_apply=add_f32
    sums = f32{whole} broadcast(sum), dimensions={{0,1}} p = {dtype}{whole} convert({scaled})
    o = dot(p, z), {heads}, lhs_contracting_dims={{2}}, rhs_contracting_dims={{1}}
    t = tuple(o, sum)"""
    )


ROUNDED_CASES = {
    "attention in one pass": softmax_attention("f32", 70, 150, 20, 27),
    "attention in one pass of bf16": softmax_attention("bf16", 64, 130, 32, 24),
    "attention with wide heads": softmax_attention("f16", 33, 130, 128, 128),
    "attention in three passes": softmax_attention("f32", 70, 100, 24, 24, "tanh(divide(e, sums))"),
}
"""Their results are not whole numbers."""


STREAMS = f"""x = f32[80,80] parameter(0) y = f32[90,70] parameter(1) a = dot(x, x), {MATRIX}
b = dot(y, y), lhs_contracting_dims={{0}}, rhs_contracting_dims={{0}}
c = sort(a), dimensions={{1}}, to_apply={{ p = f32[] parameter(0) q = f32[] parameter(1)
  r = compare(p, q), direction=LT }}
e = sign(b) d = dot(e, e), {MATRIX} t = tuple(c, d)"""
LIBRARY_LOOP = loop(
    ("f32[64]", "f32[]"),
    branch("f32[64]").replace("u =", "v =")
    + " f = fft(v), fft_type=RFFT, fft_length={64} g = fft(f), fft_type=IRFFT, fft_length={64}"
    + " u = round-nearest-even(g)",
)
"""A library's call keeps it from becoming one kernel."""


def gelu(cubic):
    def k(value):
        return f"f32[70,130] broadcast(f32[] constant({value}))"

    return f"""{GPU_CASES["bias and addend"]} k0 = {k(cubic)}
    k1 = {k(0.7978846)} k2 = {k(1)} k3 = {k(0.5)}
    inner = multiply(k1, multiply(r, add(k2, multiply(multiply(r, r), k0))))
    g = multiply(multiply(r, k3), add(tanh(inner), k2))"""
