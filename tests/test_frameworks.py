"""Modules from TensorFlow and JAX, against the answers of those frameworks."""

import json
import string

import numpy as np
import pytest
from hypothesis import given, strategies
from random_modules import random_module
from support import ROOT, command, compile_for

import hlotext


@pytest.fixture
def jax(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    jax = pytest.importorskip("jax")
    jax.config.update("jax_platforms", "cpu")
    before = jax.config.jax_enable_x64
    jax.config.update("jax_enable_x64", True)
    yield jax
    jax.config.update("jax_enable_x64", before)


def test_a_keras_training_step(device):
    stored = hlotext.load_arrays(ROOT / "tests/data/keras_step.npz")
    args, wanted = (
        [x for key, x in stored.items() if key.startswith(kind)] for kind in ("arg", "out")
    )
    results = compile_for(hlotext.load(ROOT / "tests/data/keras_step.hlo"), device)(*args)
    for got, x in zip(results, wanted, strict=True):
        np.testing.assert_allclose(got, x, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64", "complex128"])
@pytest.mark.parametrize("device", ["interpreter", "cpu", "gpu-sim", "gpu"], indirect=True)
def test_lapack_and_fft(jax, device, dtype):
    linalg = jax.numpy.linalg

    def everything(x):
        square = x @ x.conj().mT
        q, r = linalg.qr(x)
        u, s, v = linalg.svd(x)
        values, vectors = linalg.eigh(square)
        roots, directions = linalg.eig(x)
        rebuilt = q @ r, u * s[:, None] @ v, vectors * values[:, None] @ vectors.conj().mT
        rest = x @ directions - directions * roots[:, None]
        return (
            linalg.solve(x, square),
            linalg.cholesky(square),
            *rebuilt,
            rest,
            jax.numpy.fft.fft2(x),
        )

    real, imaginary = np.random.default_rng(0).standard_normal((2, 2, 5, 5))
    x = (real + 4 * np.eye(5) + (1j * imaginary if "complex" in dtype else 0)).astype(dtype)
    module = hlotext.parse(jax.jit(everything).lower(x).as_text("hlo"))
    for got, wanted in zip(compile_for(module, device)(x), everything(x), strict=True):
        np.testing.assert_allclose(got, wanted, atol=1000 * np.finfo(dtype).eps)


@given(seed=strategies.integers(0, 2**32))
def test_xla_parses_what_the_passes_write(jax, seed):
    import xla

    optimised = hlotext.optimize(random_module(seed, is_for_xla=True))
    assert xla.parse(str(optimised)).name == optimised.name


def test_gpt2_on_a_tiny_random_model(jax, tmp_path, monkeypatch):
    save_file = pytest.importorskip("safetensors.numpy").save_file
    monkeypatch.syspath_prepend(folder := ROOT / "examples/gpt2")
    from checkpoint import weight_shapes

    letters = ["Ġ", "th", *string.ascii_letters]
    config = {
        "n_embd": 64,
        "n_head": 2,
        "n_layer": 2,
        "n_positions": 64,
        "layer_norm_epsilon": 1e-5,
    }
    config["vocab_size"], generator = len(letters), np.random.default_rng(0)
    weights = {
        name: generator.standard_normal(dims, np.float32)
        for name, dims in weight_shapes(config).items()
    }
    save_file(weights, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "vocab.json").write_text(json.dumps({x: n for n, x in enumerate(letters)}))
    (tmp_path / "merges.txt").write_text("#version\nt h\n")

    def script(name, *words):
        return command("python", folder / name, "--model=.", *words, cwd=tmp_path).stdout

    script("export.py", "--context=40", "--prompt-length=8")
    assert len(set(script("generate.py", "the cat", "--tokens=20").removeprefix("the cat"))) > 3
    assert "the 20 tokens are equal" in script("compare.py", "the cat", "--tokens=20")
