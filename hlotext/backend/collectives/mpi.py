"""One device for each MPI rank, through mpi4py."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np

from hlotext.backend.support import Requested, with_devices
from hlotext.ir.attributes import Array, Dims
from hlotext.ir.errors import HloError
from hlotext.ir.groups import Counts
from hlotext.ir.module import Module
from hlotext.ir.ops.rules import counted
from hlotext.libraries.collectives.world import Cards
from hlotext.runtime.executable import Executable, Options
from hlotext.runtime.processors import usable_threads
from hlotext.runtime.timing import Event

T = TypeVar("T")

_OPERATIONS = {
    **{"add": "SUM", "multiply": "PROD", "maximum": "MAX", "minimum": "MIN"},
    **{"and": "BAND", "or": "BOR", "xor": "BXOR"},
}

_SECONDS_TO_FORWARD = 0.5
"""A launcher drops the output that it has not forwarded when an abort arrives, and never says
when it is through. This is many time slices of a busy machine, and little to a job that failed."""


def import_mpi() -> Any:
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        reason = str(error).partition("\n")[0]
        raise HloError(
            f"MPI cannot be loaded ({reason}); install it with: pip install 'hlotext[mpi]', "
            "and an MPI library such as mpich"
        ) from None
    return MPI


def agreed(communicator: Any, work: Callable[[], T]) -> T:
    """The work's result. If it fails on any rank, every rank raises the same error."""
    results, failure = [], None
    try:
        results.append(work())
    except HloError as error:
        failure = str(error) if error.at else error.message
    except MemoryError:
        failure = "out of memory"
    flag = np.array([failure is not None], np.int32)
    communicator.Allreduce(import_mpi().IN_PLACE, flag)
    if not flag[0]:
        return results[0]
    failures = communicator.allgather(failure)
    rank = next(rank for rank, text in enumerate(failures) if text is not None)
    raise HloError(
        failures[rank] if len(set(failures)) == 1 else f"on rank {rank}: {failures[rank]}"
    )


@contextlib.contextmanager
def ending_all_on_error(communicator: Any) -> Iterator[None]:
    """The other ranks may be waiting in a collective, which only an abort ends."""
    try:
        yield
    except BaseException as error:
        text = str(error) or type(error).__name__
        print(f"hlotext: rank {communicator.rank} failed: {text}", file=sys.stderr, flush=True)
        time.sleep(_SECONDS_TO_FORWARD)
        communicator.Abort(1)
        os._exit(1)  # MPICH's abort returns before its launcher has ended this process.


class MpiWorld:
    def __init__(self, communicator: Any, counts: Counts) -> None:
        self.counts, self._mpi = counts, import_mpi()
        self.cards: Cards | None = None
        self._all = communicator.Dup()
        self._groups = {tuple(range(communicator.size)): self._all}

    @property
    def device(self) -> int:
        return int(self._all.rank)

    def _among(self, group: Dims) -> Any:
        if group not in self._groups:
            self._groups[group] = self._all.Create_group(self._all.group.Incl(group))
        return self._groups[group]

    def all_gather(self, group: Dims, x: Array, parts: Array) -> None:
        self._among(group).Allgather(_bytes(x), _bytes(parts))

    def all_to_all(self, group: Dims, sent: Array, received: Array) -> None:
        self._among(group).Alltoall(_bytes(sent), _bytes(received))

    def all_reduce(self, group: Dims, opcode: str, x: Array, result: Array) -> None:
        self._among(group).Allreduce(x, result, getattr(self._mpi, _OPERATIONS[opcode]))

    def reduce_scatter(self, group: Dims, opcode: str, parts: Array, result: Array) -> None:
        self._among(group).Reduce_scatter_block(
            parts, result, getattr(self._mpi, _OPERATIONS[opcode])
        )

    def broadcast(self, group: Dims, x: Array, result: Array) -> None:
        result[...] = x
        self._among(group).Bcast(_bytes(result))

    def permute(self, source: int | None, target: int | None, x: Array, result: Array) -> None:
        source, target = (
            self._mpi.PROC_NULL if rank is None else rank for rank in (source, target)
        )
        self._all.Sendrecv(_bytes(x), target, recvbuf=_bytes(result), source=source)


def _bytes(x: Array) -> Array:
    return x.reshape(-1).view(np.uint8)


class RankExecutable(Executable):
    def __init__(self, one: Executable, communicator: Any) -> None:
        super().__init__(one.signature, one.temp_bytes)
        self._one, self._communicator = one, communicator

    def __call__(self, *args: Any) -> Any:
        return self.signature.nest(
            self.run(agreed(self._communicator, lambda: self.signature.flatten(args)))
        )

    def run(self, arrays: list[Array]) -> list[Array]:
        with ending_all_on_error(self._communicator):
            results = self._one.run(arrays)
        return results

    def timed_run(self, arrays: list[Array]) -> list[Event]:
        with ending_all_on_error(self._communicator):
            events = self._one.timed_run(arrays)
        return events


def compile_for_ranks(
    compile_one: Callable[[Module, Options], Executable],
    find_card: Callable[[Options], str | None],
    module: Module,
    options: Options,
    requested: Requested,
    communicator: Any,
) -> Executable:
    module = agreed(communicator, lambda: with_devices(module, requested))
    replicas, partitions = counts = module.device_counts
    if replicas * partitions != communicator.size:
        raise HloError(
            f"the module is for {counted(replicas * partitions, 'device')} "
            f"({counted(replicas, 'replica')} of {counted(partitions, 'partition')}), but MPI has "
            f"{counted(communicator.size, 'rank')}; change mpiexec -n, --replicas or --partitions"
        )
    threads = options.threads or _threads_of_a_rank(communicator)
    world = MpiWorld(communicator, counts)
    options = dataclasses.replace(options, threads=threads, world=world)
    world.cards = _own_cards(communicator, agreed(communicator, lambda: find_card(options)))
    return RankExecutable(agreed(communicator, lambda: compile_one(module, options)), communicator)


def _own_cards(communicator: Any, mine: str | None) -> Cards | None:
    """Every rank comes to the same answer. NCCL refuses two ranks on one card."""
    names = tuple(communicator.allgather(mine))
    if None in names or len(set(names)) < len(names):
        return None
    known: dict[tuple[str, ...], Cards] = communicator.Get_attr(_cards_key()) or {}
    if names not in known:
        known[names] = Cards(communicator.Dup())
        communicator.Set_attr(_cards_key(), known)
    return known[names]


@functools.cache
def _cards_key() -> int:
    return int(import_mpi().Comm.Create_keyval())


def _threads_of_a_rank(communicator: Any) -> int:
    """Ranks on one host share its processors, unless the launcher has bound each to its own."""
    neighbours = communicator.Split_type(import_mpi().COMM_TYPE_SHARED)
    mine = os.sched_getaffinity(0) if sys.platform == "linux" else {0}
    sharing = sum(bool(mine & theirs) for theirs in neighbours.allgather(mine))
    neighbours.Free()
    return max(1, usable_threads() // sharing)
