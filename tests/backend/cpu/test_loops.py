"""Loops as JAX writes them are single kernels, and give the interpreter's results."""

import numpy as np
import pytest
from support import EAGER, GOLDEN, compile_for, flat, output_after_ctrl_c

import hlotext
from hlotext.compiler import compilation_of
from hlotext.plan.steps import Loop, all_steps
from hlotext.runtime.executable import Options

jax = pytest.importorskip("jax")
jnp, lax = jax.numpy, jax.lax


def newton(a):
    def step(state):
        x, _, n = state
        return x - (x**3 + x - a) / (3 * x * x + 1), x, n + 1

    def goes_on(state):
        return (jnp.max(jnp.abs(state[0] - state[1])) > 1e-2) & (state[2] < 50)

    return lax.while_loop(goes_on, step, (jnp.ones_like(a), jnp.zeros_like(a), 0))[0]


def lorenz(x, p):
    def step(x, _):
        slopes = [p[0] * (x[1] - x[0]), x[0] * (p[1] - x[2]) - x[1], x[0] * x[1] - p[2] * x[2]]
        return x + 0.01 * jnp.stack(slopes), x[0]

    return lax.scan(step, x, None, 20)


def kalman(a, ys):
    def step(state, y):
        mean, spread = 0.3 * a @ state[0], 0.1 * a @ state[1] @ a.T + jnp.eye(3)
        gain = spread[:, 0] / (spread[0, 0] + 1)
        return (mean + gain * (y - mean[0]), spread - jnp.outer(gain, spread[0])), mean

    return lax.scan(step, (jnp.zeros(3), jnp.eye(3)), ys)[1]


def branching(x):
    def step(n, x):
        return lax.cond(x[0] > 0, lambda: x * 0.5 - 1, lambda: x.at[n % 4].add(2.0))

    return lax.fori_loop(0, 30, step, x)


def swapping(x):
    inner = lambda _, s: (s[1], s[0] + 0.5 * s[1])  # noqa: E731
    return lax.fori_loop(0, 9, lambda _, s: lax.fori_loop(0, 11, inner, s[::-1]), (x, -x))


def recurrent(w, h, xs):
    return lax.scan(lambda h, x: (jnp.tanh(0.1 * h @ w + x),) * 2, h, xs)


PROGRAMS = {
    "newton": (newton, [(5,)]),
    "a batch of newton": (jax.vmap(newton), [(101, 5)]),
    "lorenz": (lorenz, [(3,), (3,)]),
    "a batch of lorenz": (jax.vmap(lorenz), [(77, 3), (77, 3)]),
    "kalman": (kalman, [(3, 3), (20,)]),
    "a batch of kalman": (jax.vmap(kalman), [(33, 3, 3), (33, 20)]),
    "a batch with one matrix": (jax.vmap(kalman, (None, 0)), [(3, 3), (33, 20)]),
    "branches": (branching, [(4,)]),
    "nested, with swaps": (swapping, [(2,)]),
    "nested over rows": (swapping, [(5003,)]),
    "recurrent": (recurrent, [(32, 32), (101, 32), (12, 101, 32)]),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_loop_is_one_kernel(name):
    function, shapes = PROGRAMS[name]
    generator = np.random.default_rng(0)
    args = [generator.standard_normal(dims, np.float32) for dims in shapes]
    module = hlotext.parse(jax.jit(function).lower(*args).as_text("hlo"))
    made = compilation_of(module, "cpu", Options())
    assert not any(isinstance(step, Loop) for step in all_steps(made.plan.steps))
    assert ("lanes:" in made.text("schedule")) == name.startswith(("a batch", "nested over"))
    wanted = flat(compile_for(module, "interpreter")(*args))
    fused = hlotext.parse(str(made.fused))
    for run in (compile_for(module, "cpu", EAGER, threads=3), compile_for(fused, "cpu", threads=1)):
        for x, y in zip(flat(run(*args)), wanted, strict=True):
            np.testing.assert_allclose(x, y, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("row", [0, 99_999])
def test_ctrl_c_stops_a_row_that_never_ends_on_any_thread(row):
    text = (GOLDEN / "kernels/batched_loop.hlo").read_text().replace("1000", "100000")
    script = f"""
import signal, numpy as np, hlotext
signal.signal(signal.SIGINT, signal.default_int_handler)
run, x = hlotext.compile(hlotext.parse({text!r}), threads=2), np.full(100000, 16, np.float32)
run(x)
try:
    print(flush=True)
    run(np.where(np.arange(x.size) == {row}, np.inf, x))
except KeyboardInterrupt:
    print(run(x)[{row}])"""
    assert output_after_ctrl_c(script) == b"2.0\n"
