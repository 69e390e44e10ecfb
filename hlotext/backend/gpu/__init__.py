"""The GPU backend: CUDA C, run by CuPy or by the simulator."""

from __future__ import annotations

from hlotext.backend.gpu import nvrtc
from hlotext.backend.gpu.device import Device
from hlotext.backend.gpu.executable import GpuExecutable
from hlotext.backend.gpu.program import Program
from hlotext.ir.errors import HloError
from hlotext.ir.module import Module
from hlotext.passes.pipeline import Pipeline
from hlotext.plan.report import describe_plan
from hlotext.runtime.donation import donations
from hlotext.runtime.executable import Executable, Options, Signature


def gpu_program(
    module: Module, options: Options, library_types: frozenset[str] | None = None
) -> Program:
    fused = Pipeline(module.clone(), "gpu", options.disable_passes).run_all()
    return Program(fused, donations(module, options), library_types)


class GpuBackend:
    def device(self, options: Options) -> Device:
        from hlotext.backend.gpu.cupy_device import CupyDevice

        return CupyDevice()

    def compile(self, module: Module, options: Options) -> Executable:
        device = self.device(options)
        program = gpu_program(module, options, device.library_types)
        return GpuExecutable(Signature.of(module), program, device, options)

    def stage(self, module: Module, name: str, options: Options) -> str:
        if name not in ("buffer-assignment", "cuda", "ptx"):
            raise HloError(
                f"the gpu device has no stage {name}; it has buffer-assignment, cuda and ptx"
            )
        program = gpu_program(module, options)
        if name == "buffer-assignment":
            return describe_plan(program.plan, {"fft": "cuFFT"})
        return (
            program.source()
            if name == "cuda"
            else nvrtc.compile_cuda(program.source(), "compute_90").code.decode()
        )


class SimulatorBackend(GpuBackend):
    def device(self, options: Options) -> Device:
        from hlotext.backend.gpu.simulator import SimulatedDevice

        return SimulatedDevice(options.check_kernels)
