"""The steps that NVIDIA's libraries do."""

from __future__ import annotations

from hlotext.backend.gpu.libraries.blas import as_gemm
from hlotext.backend.gpu.libraries.calls import LibraryCall
from hlotext.backend.gpu.libraries.fft import as_transform
from hlotext.backend.gpu.libraries.solver import as_factorisation
from hlotext.ir.module import Instruction
from hlotext.target import Target


def library_call(instruction: Instruction, target: Target) -> LibraryCall | None:
    return (
        as_gemm(instruction, target) or as_transform(instruction) or as_factorisation(instruction)
    )
