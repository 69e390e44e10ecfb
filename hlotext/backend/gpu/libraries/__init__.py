"""The steps that NVIDIA's libraries do."""

from __future__ import annotations

from hlotext.backend.gpu.libraries.blas import as_gemm
from hlotext.backend.gpu.libraries.calls import LibraryCall
from hlotext.backend.gpu.libraries.fft import as_transform
from hlotext.backend.gpu.libraries.nccl import as_collective
from hlotext.backend.gpu.libraries.solver import as_factorisation
from hlotext.ir.module import Instruction
from hlotext.libraries.collectives.world import World
from hlotext.target import Target


def library_call(
    instruction: Instruction, target: Target, world: World | None = None
) -> LibraryCall | None:
    return (
        as_gemm(instruction, target)
        or as_transform(instruction)
        or as_factorisation(instruction)
        or as_collective(instruction, world)
    )
