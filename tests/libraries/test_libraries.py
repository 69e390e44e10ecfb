"""FFT and LAPACK where they are generated code. The interpreter calls NumPy and SciPy for them."""

import itertools
import random

import numpy as np
import pytest
from hypothesis import given, strategies
from support import COMPILED, EAGER, compile_for, entry, listed, require_device

import hlotext
from hlotext.libraries import custom_calls

LENGTHS = [1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 22, 26, 34, 35, 64, 90, 19, 23, 38]


def transform(kind, bits, batch, lengths):
    dims = [*batch, *lengths[:-1], lengths[-1] // 2 + 1 if kind == "IRFFT" else lengths[-1]]
    dtype = f"f{bits}" if kind == "RFFT" else f"c{2 * bits}"
    call = f"fft({dtype}[{listed(dims)}] x), fft_type={kind}, fft_length={{{listed(lengths)}}}"
    return hlotext.parse(call)


def normal_arguments(module):
    generator, args = np.random.default_rng(0), []
    for _, shape in hlotext.Signature.of(module).parameters:
        x = generator.standard_normal((*shape.dims, 2)).view(complex)[..., 0]
        args.append((x if shape.dtype.is_complex else x.real).astype(shape.dtype.numpy))
    return args


def assert_transforms(module, name, **options):
    (x,) = normal_arguments(module)
    got, wanted = compile_for(module, name, **options)(x), compile_for(module, "interpreter")(x)
    assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
    assert abs(got - wanted).max() <= 8 * np.finfo(x.dtype).eps * max(abs(wanted).max(), 1)


@pytest.mark.parametrize("name", COMPILED)
@given(seed=strategies.integers(0, 2**32))
def test_fft(name, seed):
    require_device(name)
    pick = random.Random(seed)
    lengths = pick.choices(LENGTHS, k=pick.choice([1, 1, 2, 3]))
    batch = pick.choices([1, 2, 3, 5, 8, 17, 37], k=pick.randint(0, 2 if len(lengths) == 1 else 1))
    kind = pick.choice(["FFT", "IFFT", "RFFT", "IRFFT"])
    module = transform(kind, pick.choice([32, 64]), batch, lengths)
    like = pick.choice([EAGER, EAGER, EAGER | {"l2_bytes": 256}])
    assert_transforms(module, name, like=like, threads=pick.randint(1, 3))


@pytest.mark.parametrize("kind", ["FFT", "IFFT", "RFFT", "IRFFT"])
@pytest.mark.parametrize(
    ("batch", "length"),
    [(1, 1 << 16), (19, 12000), (1, 1 << 17), (9, 1009), (3, 514), (1, 16381), (1, 16411)],
)
def test_long_fft(kind, batch, length):
    assert_transforms(transform(kind, 32, [batch], [length]), "cpu")


def test_a_nan_stays_in_its_own_line():
    module = transform("RFFT", 32, [9], [24])
    (x,) = normal_arguments(module)
    x[4, 7] = np.nan
    assert list(np.isnan(hlotext.compile(module)(x)).any(axis=1)) == [n == 4 for n in range(9)]


def lapack_call(routine, bits, shapes, results, **letters):
    pytest.importorskip("scipy")
    body = [f"x{n} = f{bits}[5,8,{listed(dims)}] parameter({n})" for n, dims in enumerate(shapes)]
    settings = ", ".join(f"{name} = {ord(letter)} : ui8" for name, letter in letters.items())
    operands = listed(f"x{n}" for n in range(len(shapes)))
    return entry(
        f"""{" ".join(body)} y = {results} custom-call({operands}),
        custom_call_target="lapack_{"s" if bits == 32 else "d"}{routine}_ffi",
        backend_config={{{settings}}}"""
    )


def assert_expands_to_the_same(module, device, *args):
    assert "custom-call" not in str(hlotext.optimize(module, device="gpu"))
    got, wanted = (compile_for(module, name).run(list(args)) for name in (device, "interpreter"))
    for x, y in zip(got, wanted, strict=True):
        tolerance = 100 * np.finfo(x.dtype).eps if x.dtype.kind == "f" else 0
        np.testing.assert_allclose(x, y, rtol=tolerance, atol=tolerance, strict=True)
    return got


@pytest.mark.parametrize("device", COMPILED, indirect=True)
@pytest.mark.parametrize(("bits", "m", "n"), [(32, 1, 1), (32, 4, 4), (64, 16, 9), (64, 3, 7)])
def test_small_lu(device, bits, m, n):
    results = f"(f{bits}[5,8,{m},{n}], s32[5,8,{min(m, n)}], s32[5,8])"
    module = lapack_call("getrf", bits, [(m, n)], results)
    (a,) = normal_arguments(module)
    a[0, 0], a[0, 1, :, min(m, n) // 2], a[0, 2, :, 0] = 0, 0, (-1) ** np.arange(m)
    info = assert_expands_to_the_same(module, device, a)[2]
    assert list(info[0, :3]) == [1, min(m, n) // 2 + 1, 0]


@pytest.mark.parametrize("device", COMPILED, indirect=True)
@pytest.mark.parametrize(("bits", "n", "uplo"), [(32, 1, "L"), (32, 6, "U"), (64, 16, "L")])
def test_small_cholesky(device, bits, n, uplo):
    module = lapack_call("potrf", bits, [(n, n)], f"(f{bits}[5,8,{n},{n}], s32[5,8])", uplo=uplo)
    (a,) = normal_arguments(module)
    a += (n + 5) * np.eye(n)
    a[0, 0], a[0, 1, n // 2, n // 2] = 0, -1
    info = assert_expands_to_the_same(module, device, a)[1]
    assert list(info[0, :3]) == [1, n // 2 + 1, 0]


@pytest.mark.parametrize("device", ["cpu", "gpu-sim", "gpu"], indirect=True)
def test_small_triangular_solves(device):
    for side, uplo, trans, diag in itertools.product("LR", "LU", "NT", "NU"):
        dims = (5, 3) if side == "L" else (3, 5)
        letters = {"side": side, "uplo": uplo, "trans_x": trans, "diag": diag}
        module = lapack_call("trsm", 64, [(5, 5), dims], f"f64[5,8,{listed(dims)}]", **letters)
        a, b = normal_arguments(module)
        unread = np.tri(5, k=0 if diag == "U" else -1, dtype=bool)
        a = np.where(unread if uplo == "U" else unread.T, np.nan, a + 6 * np.eye(5))
        assert_expands_to_the_same(module, device, a, b)


def test_a_registered_function_replaces_even_a_small_call(monkeypatch):
    module = lapack_call("potrf", 32, [(2, 2)], "(f32[5,8,2,2], s32[5,8])", uplo="L")
    monkeypatch.setattr(custom_calls, "_REGISTERED", {})
    hlotext.register_custom_call("lapack_spotrf_ffi", lambda a: (-a, np.zeros((5, 8), np.int32)))
    (a,) = normal_arguments(module)
    np.testing.assert_array_equal(hlotext.compile(module)(a)[0], -a)


def test_a_small_call_with_wrong_results_is_reported():
    module = lapack_call("potrf", 32, [(2, 2)], "(f32[5,8,2,3], s32[5,8])", uplo="L")
    with pytest.raises(hlotext.HloError, match=r"does not fit f32\[5,8,2,3\]"):
        hlotext.compile(module)(*normal_arguments(module))
