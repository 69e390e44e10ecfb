"""Modules that reach each kind of kernel, at sizes that leave ragged edges."""

NHWC, NCHW = "b01f_01io->b01f", "bf01_oi01->bf01"
MATRIX = "lhs_contracting_dims={1}, rhs_contracting_dims={0}"
ZERO = "f32[] constant(0)"


def parameters(*shapes):
    return "".join(
        f"{name} = {x} parameter({n})\n"
        for n, (name, x) in enumerate(zip("xyz", shapes, strict=False))
    )


def dot(m, k, n, dtype="f32", result=None):
    return (
        parameters(f"{dtype}[{m},{k}]", f"{dtype}[{k},{n}]")
        + f"d = {result or dtype}[{m},{n}] dot(x, y), {MATRIX}"
    )


def reduce(shape, axes):
    dtype = shape.partition("[")[0]
    return (
        parameters(shape)
        + f"r = reduce(x, {dtype}[] constant(1)), dimensions={{{axes}}}, to_apply=add_{dtype}"
    )


def convolution(x, kernel, labels, rest):
    return parameters(x, kernel) + f"c = convolution(x, y), dim_labels={labels}, {rest}"


def normalise(rows, columns):
    return (
        parameters(f"f32[{rows},{columns}]")
        + f"""
    peak = reduce(x, {ZERO}), dimensions={{1}}, to_apply=max_f32
    peaks = f32[{rows},{columns}] broadcast(peak), dimensions={{0}} low = subtract(x, peaks)
    sum = reduce(low, {ZERO}), dimensions={{1}}, to_apply=add_f32
    sums = f32[{rows},{columns}] broadcast(sum), dimensions={{0}} out = add(low, sums)
    down = reduce(low, {ZERO}), dimensions={{0}}, to_apply=add_f32 t = tuple(out, down)"""
    )


def attention(dtype, length, width):
    heads = "lhs_batch_dims={1}, rhs_batch_dims={1}"
    return (
        parameters(*[f"{dtype}[{length},3,{width}]"] * 3)
        + f"""
    s = dot(x, y), {heads}, lhs_contracting_dims={{2}}, rhs_contracting_dims={{2}}
    peak = reduce(s, {dtype}[] constant(0)), dimensions={{2}}, to_apply=max_{dtype}
    peaks = {dtype}[3,{length},{length}] broadcast(peak), dimensions={{0,1}}
    p = sign(subtract(s, peaks))
    o = dot(z, p), lhs_batch_dims={{1}}, rhs_batch_dims={{0}}, lhs_contracting_dims={{0}},
    rhs_contracting_dims={{2}}
    t = transpose(o), dimensions={{2,0,1}}"""
    )


def scatter(dtype, width, reducer):
    return (
        parameters(f"{dtype}[9,{width}]", "s32[5001,1]", f"{dtype}[5001,{width}]")
        + f"""
    s = scatter(x, multiply(y, abs(y)), z), update_window_dims={{1}}, inserted_window_dims={{0}},
      scatter_dims_to_operand_dims={{0}}, index_vector_dim=1, to_apply={reducer}_{dtype}"""
    )


def sort(dtype, dims, test="compare(a, b), direction=LT"):
    scalars = (
        f"a = {dtype}[] parameter(0) b = {dtype}[] parameter(1) i = s32[] parameter(2) "
        f"j = s32[] parameter(3)"
    )
    return (
        parameters(f"{dtype}[{dims}]")
        + f"""n = s32[{dims}] iota(), iota_dimension=1
    s = sort(x, n), dimensions={{1}}, is_stable=true, to_apply={{ {scalars} c = {test} }}"""
    )


def top_k(shape, k, largest):
    return parameters(shape) + f"t = topk(x), k={k}, largest={largest}"


LONG_CHAIN = "".join(f"v{n + 1} = xor(add(v{n}, y), x)\n" for n in range(20))
CASES = {
    "matrix times vector": dot(203, 301, 1),
    "matrix times short vector": dot(5003, 11, 1, "f64"),
    "vector times narrow matrix": dot(1, 5003, 11),
    "loop": parameters("f32[70001]", "f32[70001]") + "a = multiply(x, y)",
    "loop of packs": parameters("bf16[300,1024]", "bf16[1024]")
    + "b = bf16[300,1024] broadcast(y), dimensions={1} a = add(x, b)",
    "long body": parameters("s32[420001]", "s32[420001]") + "v0 = negate(x)\n" + LONG_CHAIN,
    "transpose": parameters("f32[131,259]") + "t = transpose(x), dimensions={1,0}",
    "transpose of bytes": parameters("s8[3,67,130]") + "t = transpose(x), dimensions={0,2,1}",
    "row sums": reduce("f32[301,1030]", 1),
    "short row sums": reduce("f64[1001,13]", 1),
    "column sums": reduce("f32[1030,301]", 0),
    "narrow column sums": reduce("s32[20011,3]", 0),
    "middle sums": reduce("f32[5,130,67]", 1),
    "whole sum": reduce("f32[200003]", 0),
    "rows": normalise(271, 300),
    "long rows": normalise(9, 13001),
    "complex sums across rows": parameters("c64[64,300]")
    + """
    across = reduce(x, c64[] constant((0, 0))), dimensions={1}, to_apply=add_c64
    spread = c64[64,300] broadcast(across), dimensions={0} out = add(x, spread)
    down = reduce(out, c64[] constant((0, 0))), dimensions={0}, to_apply=add_c64""",
    "product": dot(131, 67, 259),
    "product of f64": dot(67, 131, 33, "f64"),
    "deep product": dot(50, 2501, 70),
    "few rows": dot(7, 300, 130),
    "few rows, deep": dot(20, 1100, 70),
    "one row": dot(1, 515, 1030),
    "one column": dot(515, 1030, 1),
    "product of s32": dot(70, 65, 130, "s32"),
    "pairs of bf16": dot(70, 66, 130, "bf16", "f32"),
    "pairs of bf16, deep": dot(9, 2502, 70, "bf16", "f32"),
    "bf16 that cannot pair": dot(70, 65, 130, "bf16", "f32"),
    "pairs of s8": dot(70, 66, 130, "s8", "s32"),
    "pairs of u8": dot(70, 66, 130, "u8", "s32"),
    "product of c64": dot(70, 66, 67, "c64"),
    "transposed product": parameters("bf16[66,70]", "bf16[131,66]")
    + "d = f32[70,131] dot(x, y), lhs_contracting_dims={0}, rhs_contracting_dims={1}",
    "attention": attention("f32", 101, 24),
    "attention in bf16": attention("bf16", 70, 16),
    "convolution": convolution(
        "f32[2,17,19,12]", "f32[3,3,12,70]", NHWC, "window={size=3x3 pad=1_1x1_1}"
    ),
    "convolution in bf16": convolution(
        "bf16[2,9,11,6]", "bf16[2,2,6,20]", NHWC, "window={size=2x2 pad=1_0x0_1}"
    ),
    "strided NCHW": convolution(
        "f32[2,9,21,35]", "f32[20,9,3,2]", NCHW, "window={size=3x2 stride=2x2 pad=1_0x-1_1}"
    ),
    "padded, strided NCHW pooling": parameters("f32[2,3,31,67]")
    + (
        f"p = reduce-window(x, {ZERO}), "
        f"window={{size=1x1x3x3 stride=1x1x2x2 pad=0_0x0_0x1_1x1_1}}, to_apply=max_f32"
    ),
    "three output features": convolution(
        "f32[2,17,19,12]", "f32[3,3,12,3]", NHWC, "window={size=3x3}"
    ),
    "gradient of weights": convolution(
        "f32[5,15,15,35]",
        "f32[5,8,8,20]",
        "f01b_i01o->01bf",
        "window={size=8x8 pad=1_1x1_1 rhs_dilate=2x2}",
    ),
    "depthwise": convolution(
        "f32[2,13,11,35]", "f32[3,3,1,35]", NHWC, "window={size=3x3}, feature_group_count=35"
    ),
    "pooling": parameters("f32[2,31,33,18]")
    + f"p = reduce-window(x, {ZERO}), window={{size=1x3x3x1 stride=1x2x2x1}}, to_apply=max_f32",
    "running total": parameters("f32[3,1001]")
    + f"p = reduce-window(x, {ZERO}), window={{size=1x1001 pad=0_0x1000_0}}, to_apply=add_f32",
    "scatter of rows": scatter("f32", 35, "add"),
    "scatter of elements": scatter("s32", 1, "add"),
    "scatter of bytes": scatter("s8", 3, "max"),
    "sort on keys": sort("f32", "3,5003"),
    "sort on wide keys": sort("f64", "3,300"),
    "sort with a comparator": sort(
        "s32", "70,37", "compare(subtract(a, b), s32[] constant(0)), direction=GT"
    ),
    "few of many": top_k("f32[3,5003]", 9, "true"),
    "few least of many": top_k("s8[2,2,256]", 2, "false"),
    "one of many": top_k("bf16[129]", 1, "true"),
}
