"""A step of a particle simulation in JAX, with one slow line. docs/tutorial.md finds it."""

import jax
import jax.numpy as jnp
import numpy as np


def forces(x):
    offsets = x[:, None] - x[None]
    squares = (offsets**2).sum(axis=-1) + 0.01
    return (offsets / squares[..., None]).sum(axis=1)


def spacing(x):
    distances = jnp.linalg.norm(x[:, None] - x[None], axis=-1)
    nearest = jnp.sort(distances, axis=1)[:, 1]
    return nearest.mean()


@jax.jit
def step(x):
    return x + 1e-4 * forces(x), spacing(x)


x = np.random.default_rng(0).random((1000, 3), np.float32)
for _ in range(10):
    x, gap = step(x)
print(f"the mean spacing is {gap:.2f}")
