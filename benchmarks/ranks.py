"""MPI: the overhead of a collective, and the scaling of a training step. Run with mpiexec -n 2."""

import functools
import statistics
from pathlib import Path

import cases
import numpy as np
from mpi4py.MPI import COMM_SELF, COMM_WORLD

import hlotext

SUM = "sum { a = f32[] parameter(0) b = f32[] parameter(1) ROOT c = add(a, b) }"
BATCH = 4096


def median_seconds(calls, count):
    """Every rank makes the same calls in the same order."""
    times = [[cases.timed(call)[1] for call in calls] for _ in range(count)]
    return [statistics.median(own) for own in zip(*times, strict=True)]


def overhead(size):
    body = (
        f"x = f32[{size}] parameter(0) "
        f"y = f32[{size}] all-reduce(x), replica_groups={{}}, to_apply=sum"
    )
    module, x = hlotext.parse(f"{SUM} ENTRY main {{ {body} }}"), np.ones(size, np.float32)
    run = hlotext.compile(module, replicas=COMM_WORLD.size, communicator=COMM_WORLD)
    plain = functools.partial(COMM_WORLD.Allreduce, x, np.empty_like(x))
    return median_seconds([plain, functools.partial(run, x)], 300)


def training_step(communicator):
    """The example's MLP, made wider, on this communicator's share of one batch."""
    text = (Path(__file__).parent.parent / "examples/data_parallel_mlp.hlo").read_text()
    rows = BATCH // communicator.size
    for old, new in {
        "[8,6]": f"[{rows},512]",
        "[8,2]": f"[{rows},64]",
        "[6,16]": "[512,1024]",
        "[16,2]": "[1024,64]",
    }.items():
        text = text.replace(old, new)
    module = hlotext.parse(text)
    run = hlotext.compile(module, threads=1, replicas=communicator.size, communicator=communicator)
    return functools.partial(run, *cases.inputs_for(module, {"weights": "w"}))


def main():
    rows = [
        (f"{size * 4:,} bytes", *(1e6 * x for x in overhead(size)))
        for size in (16, 1 << 14, 1 << 22)
    ]
    alone = training_step(COMM_SELF) if COMM_WORLD.rank == 0 else lambda: None
    one, _, all_ranks = median_seconds([alone, COMM_WORLD.Barrier, training_step(COMM_WORLD)], 30)
    if COMM_WORLD.rank == 0:
        cases.print_head("all-reduce of", "mpi4py µs", "hlotext µs")
        for row in rows:
            cases.print_row(*row)
        print(
            f"A training step takes {one * 1e3:.1f} ms on one rank, and "
            f"{all_ranks * 1e3:.1f} ms on {COMM_WORLD.size}"
        )


if __name__ == "__main__":
    main()
