"""A whole module for the GPU: its CUDA C, its plan, and what can be counted without running it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from hlotext.backend.gpu.launches import ALIGNMENT, Launch
from hlotext.backend.gpu.routines import Gemm, Kernels, as_gemm
from hlotext.ir import dtypes
from hlotext.ir.module import Instruction
from hlotext.kernel.program import Kernel
from hlotext.libraries import is_host_call
from hlotext.plan.steps import Copy, Loop, Plan, Run, Step, arrays_of, blocks_of
from hlotext.target import Target

_CACHED_BYTES = 64 << 10
"""How a buffer this small is read does not matter."""


class Traffic(NamedTuple):
    """One launch, library call or copy."""

    name: str
    runs: int
    nbytes: int
    blocks: int | None = None
    is_coalesced: bool = True


def library_gemm(instruction: Instruction, target: Target) -> Gemm | None:
    gemm = as_gemm(instruction)
    if gemm and gemm.a.dtype is dtypes.BF16 and "cublas-bf16" not in target.libraries:
        return None
    return gemm


class Program:
    alignment = ALIGNMENT

    def __init__(self, kernels: Mapping[Instruction, Kernel], target: Target) -> None:
        self.target, self._kernels = target, kernels
        self._routines = {kernel: Kernels(kernel) for kernel in dict.fromkeys(kernels.values())}
        self.functions: list[Launch] = [
            x for r in self._routines.values() for x in r.launches.all if x.source
        ]

    def link(self, plan: Plan) -> None:
        self.plan = plan

    def is_on_host(self, instruction: Instruction) -> bool:
        return is_host_call(instruction)

    def host_scratch(self, instruction: Instruction) -> int:
        return 0

    def routine_for(self, instruction: Instruction) -> Kernels | Gemm:
        return library_gemm(instruction, self.target) or self._routines[self._kernels[instruction]]

    def kernel_sources(self) -> dict[str, str]:
        return {
            routine.name: "\n".join(x.source for x in routine.launches.all if x.source)
            for routine in self._routines.values()
        }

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
