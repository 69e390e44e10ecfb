"""The CPU backend: a module becomes one native function, through LLVM."""

from __future__ import annotations

from hlotext.backend.cpu import machine
from hlotext.backend.cpu.executable import CpuExecutable
from hlotext.backend.cpu.program import Program
from hlotext.backend.cpu.target import MAX_THREADS, check_runs_here, find_target, usable_threads
from hlotext.backend.donation import donations
from hlotext.backend.executable import Executable, Options, Signature
from hlotext.backend.plan.report import describe_plan
from hlotext.ir.errors import HloError
from hlotext.ir.module import Module
from hlotext.passes.pipeline import Pipeline


class CpuBackend:
    def compile(self, module: Module, options: Options) -> Executable:
        check_runs_here(find_target(options.cpu))
        return CpuExecutable(Signature.of(module), _program(module, options), options)

    def stage(self, module: Module, name: str, options: Options) -> str:
        if name not in ("buffer-assignment", "llvm", "asm"):
            raise HloError(f"the cpu device has no stage {name}; it has buffer-assignment, llvm and asm")
        program = _program(module, options)
        if name == "buffer-assignment":
            return describe_plan(program.plan)
        text = program.unit.text()
        return text if name == "llvm" else machine.assembly(text, program.target)


def _program(module: Module, options: Options) -> Program:
    fused = Pipeline(module.clone(), "cpu", options.disable_passes).run_all()
    threads = min(options.threads or usable_threads(), MAX_THREADS)
    return Program(fused, find_target(options.cpu), threads, donations(module, options), options.profile)
