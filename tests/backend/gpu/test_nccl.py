"""Collectives that stay on the card, on gpu-sim's model of NCCL."""

import importlib.util
from pathlib import Path

import pytest
from support import REDUCERS, command, needs, require_device

pytestmark = [
    pytest.mark.skipif(not importlib.util.find_spec("mpi4py"), reason="needs mpi4py"),
    needs("mpiexec"),
]


def test_each_collective_is_right_and_takes_its_route():
    require_device("gpu-sim")
    script = Path(__file__).with_name("nccl_ranks.py")
    assert command("mpiexec", "-n", 2, "python", "-m", "mpi4py", script).stdout.count("right") == 2


def test_a_failure_on_one_rank_names_nccl_and_ends_all():
    require_device("gpu-sim")
    text = f"""HloModule m, replica_count=2 {REDUCERS} ENTRY main {{
      x = f32[2] parameter(0) y = f32[2] all-reduce(x), replica_groups={{}}, to_apply=add_f32 }}"""
    script = f"""
import hlotext
from hlotext.backend.gpu.runtime.simulator.nccl import Nccl, require
from mpi4py.MPI import COMM_WORLD as world
if world.rank == 1:
    Nccl.ncclCommInitRank = lambda *_: require(False, "no network")
hlotext.compile(hlotext.parse({text!r}), "gpu-sim", communicator=world)([1, 2])"""
    done = command("mpiexec", "-n", 2, "python", "-c", script, status=1)
    assert "rank 1 failed" in done.stderr
    assert "NCCL cannot do y: ncclCommInitRank failed" in done.stderr
