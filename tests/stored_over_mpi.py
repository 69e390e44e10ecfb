"""mpiexec -n N python -m mpi4py tests/stored_over_mpi.py CASE.hlo...

Each rank runs its slice of the arguments in CASE.npz, and must give its slice of the results.
"""

import sys
from pathlib import Path

import numpy as np
from mpi4py.MPI import COMM_WORLD

import hlotext

for path in map(Path, sys.argv[1:]):
    run = hlotext.compile(hlotext.load(path), communicator=COMM_WORLD)
    stored, rank = hlotext.load_arrays(path.with_suffix(".npz")), COMM_WORLD.rank
    args = [stored[f"arg{n}"][rank, ...] for n in range(len(run.signature.parameters))]
    for number, result in enumerate(run.signature.flat_results(run(*args))):
        np.testing.assert_allclose(result, stored[f"out{number}"][rank], rtol=1e-5, atol=1e-6)
    if rank == 0:
        print(f"{path.name} is right on {COMM_WORLD.size} ranks")
