"""Trains a small Flax model and prints its losses. It knows nothing of hlotext."""

import flax.linen as nn
import jax
import numpy as np
import optax


class Model(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.max_pool(nn.relu(nn.Conv(4, (3, 3))(x)), (2, 2), (2, 2))
        return nn.Dense(3)(nn.LayerNorm()(x.reshape(len(x), -1)))


def loss_of(weights):
    logits = Model().apply(weights, images)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


@jax.jit(donate_argnums=(0, 1))
def step(weights, state):
    loss, gradients = jax.value_and_grad(loss_of)(weights)
    updates, state = optimiser.update(gradients, state)
    return optax.apply_updates(weights, updates), state, loss


images, labels = np.random.default_rng(0).normal(size=(12, 8, 8, 1)), np.arange(12) % 3
optimiser = optax.sgd(0.02, momentum=0.5)
weights = jax.jit(Model().init)(jax.random.key(0), images)
state = optimiser.init(weights)
for _ in range(8):
    weights, state, loss = step(weights, state)
    print(loss)
