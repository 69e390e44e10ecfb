"""The CPU backend: a module becomes one native function, through LLVM."""

from __future__ import annotations

import dataclasses

from hlotext.backend.cpu.emit.program import Program
from hlotext.backend.cpu.runtime import machine
from hlotext.backend.cpu.runtime.executable import CpuExecutable
from hlotext.backend.cpu.target import (
    check_runs_here,
    find_target,
)
from hlotext.ir.errors import HloError
from hlotext.ir.module import Module
from hlotext.passes.pipeline import Pipeline
from hlotext.plan.report import describe_plan
from hlotext.runtime.donation import donations
from hlotext.runtime.executable import Executable, Options, Signature
from hlotext.runtime.processors import MAX_THREADS, usable_threads
from hlotext.target import Target


class CpuBackend:
    def target(self, options: Options) -> Target:
        threads = min(options.threads or usable_threads(), MAX_THREADS)
        return dataclasses.replace(find_target(options.cpu), threads=threads)

    def compile(self, module: Module, options: Options) -> Executable:
        check_runs_here(find_target(options.cpu))
        return CpuExecutable(Signature.of(module), cpu_program(module, options), options)

    def stage(self, module: Module, name: str, options: Options) -> str:
        if name not in ("buffer-assignment", "llvm", "asm"):
            raise HloError(
                f"the cpu device has no stage {name}; it has buffer-assignment, llvm and asm"
            )
        program = cpu_program(module, options)
        if name == "buffer-assignment":
            return describe_plan(program.plan)
        text = program.unit.text()
        return text if name == "llvm" else machine.assembly(text, program.target)


def cpu_program(module: Module, options: Options, target: Target | None = None) -> Program:
    target = target or CpuBackend().target(options)
    fused = Pipeline(module.clone(), target, options.disable_passes).run_all()
    threads = min(options.threads or usable_threads(), MAX_THREADS)
    return Program(fused, target, threads, donations(module, options), options.profile)
