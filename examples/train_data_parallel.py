"""Trains data_parallel_mlp.hlo on four devices: in one process, or with --mpi on four ranks."""

import sys
from pathlib import Path

import numpy as np

import hlotext

DEVICES, STEPS = 4, 200


def problem():
    """Starting weights, and 32 examples of a function to learn."""
    generator = np.random.default_rng(0)
    w1, w2, x = (
        generator.standard_normal(dims, np.float32) for dims in ((6, 16), (16, 2), (32, 6))
    )
    return w1 / 4, w2 / 4, x, np.sin(x[:, :2])


def train(step, w1, w2, x, y):
    losses = []
    for _ in range(STEPS):
        loss, w1, w2 = step(w1, w2, x, y)
        losses.append(float(loss.flat[0]))
    return losses, w1, w2


def main():
    module = hlotext.load(Path(__file__).with_name("data_parallel_mlp.hlo"))
    w1, w2, x, y = problem()
    xs, ys, rank = x.reshape(DEVICES, 8, 6), y.reshape(DEVICES, 8, 2), 0
    if "--mpi" in sys.argv:
        from mpi4py.MPI import COMM_WORLD

        rank = COMM_WORLD.rank  # Each rank passes only its own arrays.
        losses, *_ = train(
            hlotext.compile(module, communicator=COMM_WORLD), w1, w2, xs[rank], ys[rank]
        )
    else:
        copies = [np.stack([w] * DEVICES) for w in (w1, w2)]
        losses, *_ = train(hlotext.compile(module), *copies, xs, ys)
    if rank == 0:
        print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f} in {STEPS} steps")


if __name__ == "__main__":
    main()
