"""Calls of other hardware's libraries, against NumPy and against JAX on the CPU."""

import dataclasses
import json
import math

import ml_dtypes
import mpmath
import numpy as np
import pytest
from support import assert_same, compile_for, flat, listed, require_device

import hlotext
from hlotext.ir import dtypes, ops
from hlotext.ir.shapes import Shape, TupleShape
from hlotext.libraries.custom_calls import custom_call_problem
from hlotext.libraries.vendors.calls import MEANINGS

SCRATCH = "u8[16]"
PRODUCT = {"lhs_contracting_dimensions": ["1"], "rhs_contracting_dimensions": ["0"]}
DEVICES = pytest.mark.parametrize("device", ["interpreter", "cpu"])


def numbers(*dims, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *dims]).integers(-3, 4, dims).astype(dtype)


def shape_of(x):
    return f"{dtypes.from_numpy(x.dtype)}[{listed(x.shape)}]"


def call_module(target, result, args, config=None, rest="", helpers=""):
    lines = [f"p{n} = {shape_of(x)} parameter({n})" for n, x in enumerate(args)]
    text = json.dumps(config) if isinstance(config, dict) else config
    lines.append(
        f"y = {result} custom-call({listed(f'p{n}' for n in range(len(args)))}), "
        f'custom_call_target="{target}"{rest}' + (f", backend_config={text}" if text else "")
    )
    return hlotext.parse(helpers + "ENTRY main {\n" + "\n".join(lines) + "\n}", name="m.hlo")


def call(device, target, result, args, *more, **options):
    return flat(compile_for(call_module(target, result, args, *more, **options), device)(*args))


def gemm(**fields):
    own = {"alpha_real": 1, "beta": 0, "dot_dimension_numbers": PRODUCT, "grad_x": False} | fields
    return {"operation_queue_id": "1", "reification_cost": [], "gemm_backend_config": own}


def gelu_by_tanh(x):
    return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def gelu(x):
    return x / 2 * (1 + np.vectorize(math.erf)(x / math.sqrt(2)))


def silu(x):
    return x / (1 + np.exp(-x))


@pytest.mark.parametrize(
    "epilogue", ["DEFAULT", "RELU", "GELU_AUX", "BIAS", "BIAS_RELU", "BIAS_GELU_AUX", "BIAS_SILU"]
)
@pytest.mark.parametrize("layout", ["{1,0}", "{0,1}"])
def test_epilogues(epilogue, layout):
    x, y, c, bias = numbers(4, 3), numbers(3, 4), numbers(4, 4), numbers(4)
    args, inner = [x, y, c], x @ y / 4 - 2 * c
    if "BIAS" in epilogue:
        args, inner = [*args, bias], inner + (bias if layout == "{1,0}" else bias[:, None])
    functions = {"RELU": lambda v: np.maximum(v, 0), "GELU": gelu_by_tanh, "SILU": silu}
    wanted = [next((f(inner) for name, f in functions.items() if name in epilogue), inner)]
    wanted += [inner] * ("AUX" in epilogue)
    result = f"({f'f32[4,4]{layout}, ' * len(wanted)}{SCRATCH})"
    config = gemm(alpha_real=0.25, beta=-2, epilogue=epilogue)
    got = call("interpreter", "__cublas$lt$matmul", result, args, config)
    np.testing.assert_allclose(got[:-1], wanted, atol=1e-5)


def test_gemm_on_every_device(device):
    """One side has no batch, and the config is a string in the form of 2021."""
    x, y = numbers(3, 5, dtype=np.complex64) * 1j, numbers(4, 2, 3, dtype=np.complex64)
    axes = {"lhsContractingDimensions": ["0"], "rhsContractingDimensions": ["2"]}
    config = {"alphaImag": 2, "dotDimensionNumbers": axes | {"rhsBatchDimensions": ["1"]}}
    got = call(device, "__cublas$gemm", "c64[2,5,4]", [x, y], json.dumps(json.dumps(config)))
    assert_same(got[0], 2j * np.einsum("km,nbk->bmn", x, y))


@DEVICES
def test_narrow_products_round_once(device):
    x, y = np.array([[256, 1]], ml_dtypes.bfloat16), np.ones((2, 1), ml_dtypes.bfloat16)
    args = [x, y, np.full(1, -256, ml_dtypes.bfloat16)]
    assert call(device, "__cublas$lt$matmul", "bf16[1,1]", args, gemm(epilogue="BIAS")) == [1]
    args = [np.full((1, 2), 100, np.int8), np.full((2, 1), 100, np.int8)]
    assert call(device, "__cublas$gemm", "s32[1,1]", args, gemm()) == [20000]


@DEVICES
def test_f8_products_scale_and_saturate(device):
    f8 = ml_dtypes.float8_e4m3fn
    x, y = np.array([[1, 2], [-30, 0]], f8), np.array([[2], [1]], f8)
    args = [x, y, *np.array([2, 8, 0.5], np.float32)]
    result, config = f"(f8e4m3fn[2,1], f32[], {SCRATCH})", gemm(damax_output=True, scale_mode=1)
    got = call(device, "__cublas$lt$matmul$f8", result, args, config)
    assert_same(tuple(got[:2]), (np.array([[32], [-448]]), np.array(960)))


def test_triangular_solve_and_cholesky():
    pytest.importorskip("scipy")
    lower, b = np.array([[2, 0], [1, 4]], np.float32), numbers(3, 2)
    config = {"left_side": False, "lower": True, "transpose_a": "TRANSPOSE"}
    x, _ = call("cpu", "__cublas$triangularSolve", f"(f32[3,2], {SCRATCH})", [lower, b], config)
    assert_same(x @ lower.T, b)
    result, args = "(f32[2,2], f32[9], s32[])", [lower @ lower.T]
    factor, _, info = call("cpu", "__cusolver$cholesky", result, args, {"lower": True})
    assert_same((np.tril(factor), info), (lower, np.array(0)))


@DEVICES
@pytest.mark.parametrize(
    ("window", "groups"),
    [
        ("size=3x2 pad=1_1x0_0", 1),
        ("size=3x2 stride=2x3 pad=1_2x0_1 rhs_dilate=2x1", 2),
        ("size=3x2 stride=1x2 rhs_reversal=1x1", 2),
    ],
)
def test_backward_convolutions_are_adjoint(window, groups, device):
    """<dy, conv(x, k)> is linear in x and in k, so each gradient is held to the forward op."""
    x, kernel = numbers(2, 7, 6, 4), numbers(6, 3, 2, 4 // groups)
    rest = f", window={{{window}}}, dim_labels=b01f_o01i->bf10, feature_group_count={groups}"
    text = f"convolution({shape_of(x)} x, {shape_of(kernel)} k){rest}"
    forward = hlotext.compile(hlotext.parse(text), "interpreter")
    y = forward(x, kernel)
    dy, config = numbers(*y.shape), {"cudnn_conv_backend_config": {"conv_result_scale": 1}}

    def cudnn(kind, like, *args):
        result = f"({shape_of(like)}, {SCRATCH})"
        return call(device, f"__cudnn$conv{kind}", result, args, config, rest)[0]

    assert_same(cudnn("Forward", y, x, kernel), y)
    dx, dk = cudnn("BackwardInput", x, dy, kernel), cudnn("BackwardFilter", kernel, x, dy)
    for seed in range(1, 4):
        u, v = numbers(*x.shape, seed=seed), numbers(*kernel.shape, seed=seed)
        assert np.vdot(dx, u) == np.vdot(dy, forward(u, kernel))
        assert np.vdot(dk, v) == np.vdot(dy, forward(x, v))


@pytest.mark.parametrize(
    ("mode", "function"),
    [
        ("kNone", lambda v: v),
        ("2", lambda v: np.maximum(v, 0)),
        ("kRelu6", lambda v: np.clip(v, 0, 6)),
        ("kElu", lambda v: np.where(v > 0, v, np.expm1(v))),
        ("kLeakyRelu", lambda v: np.where(v > 0, v, v / 4)),
        ("kGeluExact", gelu),
    ],
)
def test_fused_convolution(mode, function):
    args = x, kernel, bias, side = numbers(2, 3, 5), numbers(4, 3, 1), numbers(4), numbers(2, 4, 5)
    config = {"conv_result_scale": 0.5, "side_input_scale": 2, "leakyrelu_alpha": 0.25}
    config |= {"activation_mode": mode, "algorithm": {"algo_id": "7"}}
    target, rest = "__cudnn$convBiasActivationForward", ", window={size=1}, dim_labels=bf0_oi0->bf0"
    y, _ = call("interpreter", target, f"(f32[2,4,5], {SCRATCH})", args, config, rest)
    wanted = function(kernel[..., 0] @ x / 2 + 2 * side + bias[:, None])
    np.testing.assert_allclose(y, wanted, atol=1e-5)


@DEVICES
@pytest.mark.parametrize(
    ("target", "config", "order"),
    [
        ("__cub$DeviceRadixSort", {"descending": False}, [4, 3, 1, 5, 0, 6, 2]),
        (
            "xla.gpu.ext.cub_sort_pairs",
            "{descending = true, batch_size = 1 : i64}",
            [2, 0, 6, 1, 5, 3, 4],
        ),
    ],
)
def test_radix_sort(target, config, order, device):
    keys = np.array([[1, 0, np.nan, -np.inf, -np.nan, -0.0, 1]], np.float32)
    args = [keys, np.arange(7, dtype=np.uint16)[None]]
    got = call(device, target, f"(f32[1,7], u16[1,7], {SCRATCH})", args, config)
    assert got[0].tobytes() == keys[:, order].tobytes() and got[1].tolist() == [order]


@DEVICES
def test_tpu_and_neuron_helpers(device):
    n = np.array([-2, 5 << 32 | 0x80000001], np.int64)
    low, high = (call(device, f"X64Split{half}", "u32[2]", [n])[0] for half in ("Low", "High"))
    assert (low.tolist(), high.tolist()) == ([2**32 - 2, 0x80000001], [2**32 - 1, 5])
    assert_same(call(device, "X64Combine", "s64[2]", [low.view(np.int32), high])[0], n)
    x = numbers(2, 3)
    assert_same(call(device, "ConcatBitcast", "f32[2,6]", [x, -x])[0], np.hstack([x, -x]))
    assert_same(call(device, "AssumeGatherIndicesInBound", "s64[2]", [n])[0], n)
    values, places = call(device, "__gpu$TopK", "(f32[2,1], s32[2,1])", [x])
    assert_same((values[:, 0], places[:, 0]), (x.max(1), x.argmax(1)))
    for name, function in (("Gelu", gelu), ("GeluApprxTanh", gelu_by_tanh), ("Silu", silu)):
        (y,) = call(device, f"AwsNeuron{name}", "f32[2,3]", [x])
        np.testing.assert_allclose(y, function(x), atol=1e-6)


@DEVICES
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_gamma_functions(dtype, device):
    x = np.array([1, 2, 1 + 1e-6, 2 - 1e-6, 0.5, 1.5, 2.5, 10, 1e-30, -1e-30, 1e30], dtype)
    x = np.append(x, np.linspace(-30.01, 30, 199, dtype=dtype))
    poles, inf, nan = np.array([0, -0.0, -4, np.inf, -np.inf, np.nan], dtype), np.inf, np.nan
    for name, exact, least, at_poles in (
        ("lgamma", lambda v: mpmath.loggamma(v).real, 0, [inf] * 5 + [nan]),
        ("digamma", mpmath.digamma, 1, [-inf, inf, nan, inf, nan, nan]),
    ):
        both = np.append(x, poles)
        (y,) = call(device, f"cpu_{name}_ffi", shape_of(both), [both])
        wanted = np.array([float(exact(float(v))) for v in x])
        # Sums of terms near 1 to 10 cancel at the zeros of digamma, and at those left of 0.
        scale = np.maximum(abs(wanted), np.where(x < 0, 1, least))
        assert (abs(y[: len(x)] - wanted) <= 32 * np.finfo(dtype).eps * scale).all()
        assert_same(y[len(x) :], np.array(at_poles))


def jax_programs(jax):
    jnp, linalg = jax.numpy, jax.lax.linalg
    square, tall = (np.random.default_rng(0).normal(size=(2, m, 4)).astype("f") for m in (4, 6))
    turned = tall + 1j * tall[::-1]
    symmetric = square @ square.mT + np.eye(4, dtype="f")

    def rebuilt(a, **options):
        u, s, vt = linalg.svd(a, full_matrices=False, **options)
        return (u * s[..., None, :]) @ vt, s, linalg.svd(a, compute_uv=False, **options)

    def eigh(a, **options):
        v, w = linalg.eigh(a, lower=False, symmetrize_input=False, **options)
        return w, abs(v)

    def solve(a):
        return linalg.tridiagonal_solve(
            a[..., 0].at[:, 0].set(0), a[..., 1] + 5, a[..., 2].at[:, -1].set(0), a
        )

    by_qr = {"algorithm": linalg.SvdAlgorithm.QR}
    return {
        "lu": (linalg.lu, tall),
        "qr": (jnp.linalg.qr, turned),
        "pivoted_qr": (lambda a: linalg.qr(a, pivoting=True), tall),
        "cholesky": (jnp.linalg.cholesky, symmetric),
        "eigh": (eigh, square),
        "eig": (jnp.linalg.eig, square),
        "svd_by_jacobi": (rebuilt, turned),
        "svd_by_qr": (lambda a: rebuilt(a, **by_qr), tall),
        "wide_svd": (lambda a: rebuilt(a.mT, **by_qr), turned),
        "tridiagonal": (linalg.tridiagonal, symmetric),
        "tridiagonal_solve": (solve, tall),
        "cholesky_update": (lambda a: linalg.cholesky_update(jnp.triu(a[0]), a[1, 0]), symmetric),
        "symmetric_product": (
            lambda a: jnp.tril(linalg.symmetric_product(a[0, :, :3], a[1], alpha=2, beta=3)),
            square,
        ),
        "threefry": (
            lambda k: jax.random.bits(jax.random.wrap_key_data(k), (3, 5)),
            np.uint32([1, 2]),
        ),
        "approx_max_k": (
            lambda a: jax.lax.approx_max_k(a, 3),
            np.sin(np.arange(2048, dtype="f") / 999),
        ),
    }


@pytest.mark.parametrize(
    ("platform", "name"),
    [
        *(("cuda", name) for name in ["lu", "qr", "pivoted_qr", "cholesky", "eigh", "eig"]),
        ("cuda", "svd_by_jacobi"),
        *(("cuda", name) for name in ["svd_by_qr", "wide_svd", "tridiagonal", "tridiagonal_solve"]),
        *(("cuda", name) for name in ["cholesky_update", "symmetric_product", "threefry"]),
        *(("rocm", "lu"), ("tpu", "lu"), ("tpu", "qr"), ("tpu", "eigh"), ("tpu", "approx_max_k")),
    ],
)
def test_jax_lowered_for_other_hardware(platform, name):
    jax = pytest.importorskip("jax")
    function, x = jax_programs(jax)[name]
    with jax._src.config.threefry_gpu_kernel_lowering(True):
        text = jax.jit(function).trace(x).lower(lowering_platforms=(platform,)).as_text("hlo")
    assert any(f'"{target}"' in text for target in MEANINGS)
    wanted = jax.tree.leaves(jax.jit(function)(x))
    for device in ["interpreter", "cpu"] + ["gpu-sim"] * (name in ("lu", "threefry")):
        require_device(device)
        for got, right in zip(
            flat(compile_for(hlotext.parse(text), device)(x)), wanted, strict=True
        ):
            np.testing.assert_allclose(got, right, atol=2e-5)


@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
def test_cusolver_packs_conjugate_vectors(dtype):
    pytest.importorskip("scipy")
    a = np.array([[0, -2], [1, 0]], dtype)
    result = f"({shape_of(a)}, c64[2], {shape_of(a)}, {shape_of(a)}, s32[])"
    _, w, _, v, _ = call("cpu", "cusolver_geev_ffi", result, [a], "{left = false, right = true}")
    first = v[:, 0] + 1j * v[:, 1] if dtype is np.float32 else v[:, 0]
    assert abs(first).min() > 0.5
    np.testing.assert_allclose(a @ first, w[0] * first, atol=1e-6)


@pytest.mark.parametrize(
    ("target", "config", "message"),
    [
        ("__cublas$lt$matmul", gemm(epilogue="D_RELU"), 'epilogue="D_RELU", which'),
        ("__cublas$gemm", gemm(transposed_c=True), "transposed_c=true, which"),
        ("__cublas$gemm", gemm(beta=1), "needs 3 operands"),
        ("__cublas$gemm", gemm(alpha_imag=1), "cannot scale f32"),
        ("__cublas$gemm", gemm(dot_dimension_numbers={}), r"gives f32\[2,2,2,2\], but"),
        ("__cublas$gemm", '"opaque"', "backend_config"),
        ("__cudnn$convForward", {"reordered_int8_nchw_vect": True}, "dim_labels"),
        ("__cudnn$convForwardGraph", None, "is unknown"),
        ("X64Combine", None, "holds f32 as f32"),
    ],
)
def test_what_is_not_known_is_refused_by_name(target, config, message):
    module = call_module(target, "f32[2,2]", [numbers(2, 2)] * 2, config)
    with pytest.raises(hlotext.HloError, match=message) as caught:
        hlotext.compile(module, "interpreter")
    assert str(caught.value).startswith("m.hlo:4:") and target in str(caught.value)


def test_no_malformed_call_crashes():
    template = call_module("x", "f32[]", [numbers()]).entry.root
    flags = ("lower", "left", "right", "transpose", "full_matrices", "compute_uv")
    config = f"{{{listed(f'{flag} = true' for flag in flags)}}}"
    generator, kinds = np.random.default_rng(0), [dtypes.F32, dtypes.S32, dtypes.C64, dtypes.PRED]

    def shapes():
        dtype, dims = generator.choice(kinds), [(), (0,), (2,), (2, 2), (2, 2), (3, 2, 0)]
        return [Shape(dtype, dims[n]) for n in generator.integers(0, 6, generator.integers(0, 6))]

    for target in list(MEANINGS) * 30:
        operands = tuple(dataclasses.replace(template.operands[0], shape=x) for x in shapes())
        op = ops.CustomCall(target, config if generator.random() < 0.5 else None)
        shape = TupleShape(tuple(shapes()))
        problem = custom_call_problem(
            dataclasses.replace(template, op=op, shape=shape, operands=operands)
        )
        assert problem is None or target in problem


def test_a_registered_function_comes_first(monkeypatch):
    monkeypatch.setattr("hlotext.libraries.custom_calls._REGISTERED", {})
    hlotext.register_custom_call("AwsNeuronGelu", np.negative)
    assert call("cpu", "AwsNeuronGelu", "f32[]", [np.float32(2)]) == [-2]
