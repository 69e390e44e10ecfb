"""A whole module for the GPU: its CUDA C, its plan, and what can be counted without running it."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from hlotext.backend.gpu.launches import ALIGNMENT, Launch
from hlotext.backend.gpu.routines import Gemm, Kernels, as_gemm
from hlotext.ir.aliases import Alias
from hlotext.ir.module import Instruction, Module
from hlotext.kernel.lower import kernel_name, lower, structure_of
from hlotext.libraries import is_host_call
from hlotext.plan import make_plan
from hlotext.plan.steps import Copy, Loop, Run, Step, arrays_of, blocks_of

_CACHED_BYTES = 64 << 10
"""How a buffer this small is read does not matter."""


class Traffic(NamedTuple):
    """One launch, library call or copy."""

    name: str
    runs: int
    nbytes: int
    blocks: int | None = None
    is_coalesced: bool = True


class Program:
    def __init__(
        self,
        module: Module,
        donated: Sequence[Alias] = (),
        has_cublas_for: frozenset[str] | None = None,
    ) -> None:
        self._routines: dict[Hashable, Kernels] = {}
        self._library_types = has_cublas_for
        self.plan = make_plan(module, self._routine_for, is_host_call, ALIGNMENT, donated)
        self.functions: list[Launch] = [
            x for r in self._routines.values() for x in r.launches.all if x.source
        ]

    def _routine_for(self, instruction: Instruction) -> Kernels | Gemm:
        gemm = as_gemm(instruction)
        if gemm and (self._library_types is None or gemm.a.dtype.name in self._library_types):
            return gemm
        key = structure_of(instruction)
        if key not in self._routines:
            self._routines[key] = Kernels(
                lower(instruction, kernel_name(instruction, len(self._routines)))
            )
        return self._routines[key]

    def source(self) -> str:
        prelude = Path(__file__).with_name("prelude.h").read_text()
        return "\n".join([prelude, *(function.source for function in self.functions)])

    def traffic(self) -> list[Traffic]:
        """A loop of unknown length counts for one round, and every branch counts."""
        return list(_traffic(self.plan.steps, 1))


def _traffic(steps: list[Step], runs: int) -> Iterator[Traffic]:
    for step in steps:
        if isinstance(step, Run) and isinstance(step.routine, Kernels):
            for launch in (x for x in step.routine.launches.all if x.blocks):
                is_coalesced = all(
                    x.is_coalesced or x.buffer.nbytes <= _CACHED_BYTES for x in launch.accesses
                )
                yield Traffic(
                    launch.name,
                    runs,
                    sum(x.nbytes for x in launch.accesses),
                    launch.blocks,
                    is_coalesced,
                )
        elif not blocks_of(step):
            name = "copy" if isinstance(step, Copy) else step.instruction.opcode
            yield Traffic(name, runs, sum(x.nbytes for group in arrays_of(step) for x in group))
        rounds = step.trip_count if isinstance(step, Loop) and step.trip_count is not None else 1
        for block in blocks_of(step):
            yield from _traffic(block, runs * rounds)
