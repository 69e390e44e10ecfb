"""The custom calls that JAX lowers to on a CPU, against jaxlib's own."""

import numpy as np
import pytest
import scipy.sparse
from support import compile_for, entry

import hlotext

jax = pytest.importorskip("jax")
linalg = jax.lax.linalg
TYPES = ["float32", "float64", "complex64", "complex128"]
DEVICES = ["interpreter", "cpu"]


@pytest.fixture(autouse=True)
def double_precision():
    with jax.enable_x64(True):
        yield


def normal(dtype, *dims):
    x = np.random.default_rng(len(dims)).standard_normal((*dims, 2)).view(complex)[..., 0]
    return (x if "complex" in dtype else x.real).astype(dtype)


def lowered(function, *args):
    return hlotext.parse(jax.jit(function, keep_unused=True).lower(*args).as_text("hlo"))


def assert_as_jax(function, *args, **options):
    module, wanted = lowered(function, *args), jax.tree.leaves(jax.jit(function)(*args))
    assert "custom-call" in str(module)
    for device in DEVICES:
        got = compile_for(module, device, **options).run(list(args))
        for number, (x, y) in enumerate(zip(got, wanted, strict=True)):
            tolerance = 500 * np.finfo(y.dtype).eps if y.dtype.kind in "fc" else 0
            about = f"result {number} on {device}"
            np.testing.assert_allclose(x, y, tolerance, tolerance, err_msg=about, strict=True)


def up_to_phase(results):
    """From 0.12, jaxlib has a LAPACK of its own, which gives vectors other signs than SciPy's."""
    return results if jax.__version_info__ < (0, 12) else jax.tree.map(abs, results)


def every_routine(square, tall):
    wide, (reflectors, taus) = tall.mT, jax.numpy.linalg.qr(tall, mode="raw")
    n, definite = (
        square.shape[-1],
        square @ square.conj().mT + 5 * np.eye(square.shape[-1], dtype="f"),
    )
    diagonals = square[..., 0], square[..., n // 2] + 4, square[..., -1]
    by_qr = linalg.SvdAlgorithm.QR
    return [
        [linalg.lu(x)[:2] for x in (tall, wide)],
        [linalg.qr(x, pivoting=p, full_matrices=p) for x in (tall, wide) for p in (False, True)],
        linalg.ormqr(reflectors.mT, taus, tall, left=True, transpose=True),
        linalg.cholesky(definite),
        linalg.triangular_solve(definite, wide, left_side=True, lower=True),
        linalg.triangular_solve(definite, tall, transpose_a=True, conjugate_a=True),
        up_to_phase(linalg.eigh(square, lower=False, symmetrize_input=False)),
        up_to_phase(linalg.eig(square)),
        linalg.eig(square, compute_left_eigenvectors=False, compute_right_eigenvectors=False),
        up_to_phase([linalg.svd(tall), linalg.svd(wide, full_matrices=False, algorithm=by_qr)]),
        linalg.svd(tall, compute_uv=False),
        [up_to_phase(linalg.schur(square)), linalg.hessenberg(square), linalg.tridiagonal(square)],
        linalg.tridiagonal_solve(*diagonals, wide),
    ]


@pytest.mark.parametrize(
    ("dtype", "batch", "n"),
    [("float32", (2,), 5), ("float64", (), 1), ("complex64", (), 4), ("complex128", (2, 2), 3)],
)
def test_lapack(dtype, batch, n):
    args = normal(dtype, *batch, n, n), normal(dtype, *batch, n + 3, n)
    assert_as_jax(every_routine, *args, threads=3)


def test_a_batch_that_is_spread_over_threads():
    """Not against jaxlib, whose own threads can wait for each other for ever on such a batch."""
    x = normal("float64", 3, 40, 12, 9)
    u, s, vt = hlotext.compile(lowered(jax.numpy.linalg.svd, x), threads=3)(x)
    np.testing.assert_allclose(u[..., :9] * s[..., None, :] @ vt, x, atol=1e-13)


def test_a_matrix_with_nan_spoils_only_its_own_results():
    x = normal("float32", 3, 4, 4)
    x[1, 2, 0] = np.nan
    assert_as_jax(lambda x: up_to_phase((linalg.svd(x), linalg.eig(x))), x)


def test_the_scratch_memory_of_lapack_is_counted():
    n = 200
    module = entry(
        f"""x = f64[{n},{n}] parameter(0)
        y = (f64[{n},{n}], f64[{n}], s32[]) custom-call(x), custom_call_target="lapack_dsyevd_ffi",
        backend_config={{mode = 86 : ui8, uplo = 76 : ui8}}"""
    )
    # The matrix by columns, and the 2 n^2 that LAPACK's manual asks for.
    assert 3 * 8 * n * n <= hlotext.compile(module).temp_bytes < 4 * 8 * n * n


@pytest.mark.parametrize(
    ("routine", "operands", "config", "message"),
    [
        ("potrf", ["2,3"], "uplo = 76 : ui8", r"needs f32\[2,2\]"),
        ("potrf", ["2,2"], "uplo = 88 : ui8", "does not support uplo = X"),
        ("potrf", ["2,2"], "", "needs uplo"),
        ("orgqr", ["2,3", "1"], "", "as many rows"),
        ("gehrd", ["2,2"], "low = 1 : i32, high = 3 : i32", "does not support high = 3"),
        ("syevd", ["40000,40000"], "mode = 86 : ui8, uplo = 76 : ui8", "too large"),
        ("syevd", ["2,2"], "mode = 86 : ui8, uplo = 76 : ui8", "has 3 results, not 1"),
    ],
)
def test_a_call_that_lapack_would_reject(routine, operands, config, message):
    listed = ", ".join(f"f32[{dims}] x{n}" for n, dims in enumerate(operands))
    eigen = "(f32[40000,40000], f32[40000], s32[])"
    result = eigen if message == "too large" else "f32[2,2]"
    call = f'{result} custom-call({listed}), custom_call_target="lapack_s{routine}_ffi"'
    with pytest.raises(hlotext.HloError, match=message):
        hlotext.compile(hlotext.parse(f"{call}, backend_config={{{config}}}"))


@pytest.mark.parametrize("dtype", ["float32", "complex128", "int32"])
def test_sparse_products(dtype):
    from jax.experimental.sparse import BCSR

    dense = 3 * normal("float64" if dtype == "int32" else dtype, 400, 70)
    matrix = scipy.sparse.csr_array(np.where(abs(dense) > 3, dense, 0).astype(dtype))

    def products(values, columns, starts, x):
        a = BCSR((values, columns, starts), shape=dense.shape)
        return a @ x[:, 0], a @ x[:, :3], a @ x

    parts = map(np.asarray, (matrix.data, matrix.indices, matrix.indptr))
    assert_as_jax(products, *parts, dense[:70].astype(dtype), threads=3)


@pytest.mark.parametrize("device", DEVICES)
def test_sparse_indices_outside_the_arrays_count_for_nothing(device):
    module = hlotext.parse(
        "f32[3] custom-call(f32[3] a, s32[4] b, s32[3] c, f32[2] d), "
        'custom_call_target="cpu_csr_sparse_dense_ffi"'
    )
    got = compile_for(module, device)([1, 2, 3], [-5, 2, 1, 99], [0, -1, 1], [10, 100])
    assert got.tolist() == [10, 0, 300]


@pytest.mark.parametrize("dtype", TYPES)
def test_tridiagonal_solve_with_perturbed_pivots(dtype):
    def solve(*args):
        return linalg.tridiagonal_solve(*args, perturb_singular=True)

    for n in (1, 2, 7):
        assert_as_jax(solve, *normal(dtype, 3, 4, n), normal(dtype, 4, n, 2))
    ones = np.ones(2, dtype)
    assert_as_jax(solve, ones, ones, ones, np.array([[1], [2]], dtype))


def test_a_sink_keeps_nothing_from_running(device):
    def sinks(x):
        jax.lax.dce_sink(x + 1, prevent_mlir_dce=True)
        return 2 * x

    assert compile_for(lowered(sinks, 1.0), device)(4.0) == 8


def test_callbacks_outside_jax(device):
    def guarded(x):
        jax.debug.print("{}", x, ordered=True)
        jax.debug.print("{}", x)
        return jax.lax.cond(x < 0, lambda: jax.pure_callback(np.abs, x, x), lambda: x + 1)

    run = compile_for(lowered(guarded, 1.0), device)
    assert run(1.0)[-1] == 2
    with pytest.raises(hlotext.HloError, match=r"reached pure_callback.*xla_ffi_python_cpu"):
        run(-1.0)
