"""hlorun: compile a module, run it and show its results."""

from __future__ import annotations

import argparse
import dataclasses
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from hlotext.cli.common import Parser, natural, positive, run_command
from hlotext.console import progress, report_error, tell

if TYPE_CHECKING:
    from hlotext.ir.attributes import Array
    from hlotext.ir.module import Module
    from hlotext.runtime.executable import Executable, Signature

T = TypeVar("T")


def main(words: Sequence[str] | None = None) -> int:
    parser = Parser(
        prog="hlorun", description="Compile an HLO module, run it and show its results."
    )
    flag = parser.add_argument
    flag("file", help="HLO text; - is standard input")
    parser.add_device()
    flag(
        "--input",
        action="append",
        default=[],
        metavar="FILE",
        help=".npy in order; .npz or .safetensors by name",
    )
    flag("--seed", type=natural, default=0, help="for made-up inputs, where none are given")
    flag("--output", metavar="FILE.npz", help="write the results as out0, out1, ...")
    flag("--check", action="store_true", help="hold the results against the interpreter's")
    flag("--bench", action="store_true", help="time repeated calls")
    flag("--profile", action="store_true", help="show each kernel's time")
    flag("--trace", metavar="FILE.json", help="write a timeline in Chrome's trace format")
    flag("--debug-nans", action="store_true", help="find the first NaN that reaches a result")
    flag("--dump-to", metavar="DIR", help="write the module after every pass")
    parser.add_compile_flags()
    flag(
        "--no-graphs", action="store_true", help="on a GPU, launch each kernel without CUDA graphs"
    )
    flag("--check-kernels", action="store_true", help="on gpu-sim, look for races and overruns")
    flag("--replicas", type=positive, metavar="N", help="in place of the module's replica_count")
    flag("--partitions", type=positive, metavar="N", help="in place of the module's num_partitions")
    flag("--mpi", action="store_true", help="run one device for each MPI rank")
    flags = parser.read(words)
    return run_command(lambda: _OverMpi(flags).run() if flags.mpi else _Run(flags).run())


class _Run:
    def __init__(self, flags: argparse.Namespace) -> None:
        from hlotext.runtime.executable import Options

        self.flags = flags
        self.options = Options(
            flags.threads,
            flags.disable_passes,
            graphs=not flags.no_graphs,
            check_kernels=flags.check_kernels,
        )
        self.communicator: Any = None
        self.is_first = True

    def run(self) -> int:
        flags = self.flags
        module = self.together(self._load)
        signature = self._whole_signature(module)
        self.on_first(lambda: self._prepare_outputs(module, signature))
        start = time.perf_counter()
        executable = self._compile(module, profile=False)
        compile_seconds = time.perf_counter() - start
        arrays = self.together(lambda: self._inputs(signature))
        with progress("running"):
            results = self.collect(executable.run(self.own(arrays)))
        if self.is_first:
            self._show(results)
        if flags.bench:
            self._bench(executable, self.own(arrays), compile_seconds)
        if flags.profile or flags.trace:
            self._profile(module, self.own(arrays))
        return self.on_first(lambda: self._judge(module, arrays, results)) or 0

    def together(self, work: Callable[[], T]) -> T:
        return work()

    def on_first(self, work: Callable[[], T]) -> T | None:
        return self.together(lambda: work() if self.is_first else None)

    def own(self, arrays: list[Array]) -> list[Array]:
        return arrays

    def collect(self, results: list[Array]) -> list[Array]:
        return results

    def agree(self, goes_on: bool) -> bool:
        return goes_on

    def say(self, message: str) -> None:
        if self.is_first:
            tell(message)

    def _load(self) -> Module:
        from hlotext.api import load
        from hlotext.backend.driver import is_unpartitioned, with_devices

        flags = self.flags
        with progress("reading"):
            module = load(flags.file)
        if flags.fill_constants:
            from hlotext.passes.constants import fill_constants

            module = fill_constants(module, flags.seed)
            self.say("constants that the dump left out are made up, so the results mean nothing")
        if not flags.partitions and is_unpartitioned(module):
            self.say(
                "the module has sharding annotations but is not partitioned: it runs as one device"
            )
        return with_devices(module, (flags.replicas, flags.partitions))

    def _whole_signature(self, module: Module) -> Signature:
        from hlotext.backend.support import check_runnable
        from hlotext.runtime.executable import Signature
        from hlotext.syntax.header import device_counts

        check_runnable(module)
        replicas, partitions = device_counts(module)
        if replicas * partitions == 1:
            return Signature.of(module)
        from hlotext.backend.collectives.embedded import stacked_signature

        self.say(
            f"{replicas * partitions} devices: every array has a leading axis with one "
            "slice for each"
        )
        return stacked_signature(Signature.of(module), replicas * partitions)

    def _prepare_outputs(self, module: Module, signature: Signature) -> None:
        from hlotext.data.files import check_output_name

        for path in filter(None, (self.flags.output, self.flags.trace)):
            check_output_name(path, len(signature.results))
        if self.flags.dump_to:
            from hlotext.cli.hloopt import optimize_and_dump

            optimize_and_dump(module, None, self.flags)

    def _inputs(self, signature: Signature) -> list[Array]:
        from hlotext.data.inputs import read_inputs, seeded_inputs

        if self.flags.input or not signature.parameters:
            return read_inputs(self.flags.input, signature.parameters, self.say)
        self.say(f"no --input given: the inputs are made up from seed {self.flags.seed}")
        return seeded_inputs(signature.parameters, self.flags.seed)

    def _compile(self, module: Module, profile: bool) -> Executable:
        from hlotext.backend.driver import compile_module

        options = dataclasses.replace(self.options, profile=profile)
        counts = (self.flags.replicas, self.flags.partitions)
        with progress("compiling"):
            return compile_module(module, self.flags.device, options, counts, self.communicator)

    def _show(self, results: list[Array]) -> None:
        from hlotext.data.display import show_array

        for number, result in enumerate(results):
            print(f"out{number} = {show_array(result)}")

    def _bench(self, executable: Executable, arrays: list[Array], compile_seconds: float) -> None:
        from hlotext.analysis.profile import describe_times, time_calls
        from hlotext.data.display import format_seconds
        from hlotext.runtime.memory import format_bytes

        with progress("timing"):
            times = time_calls(executable.repeatable(arrays), self.agree)
        if self.is_first:
            print(describe_times(times, self.flags.device))
            print(
                f"compiled in {format_seconds(compile_seconds)}; scratch memory "
                f"{format_bytes(executable.temp_bytes)}"
            )

    def _profile(self, module: Module, arrays: list[Array]) -> None:
        from hlotext.analysis.profile import Profile
        from hlotext.atomic import write_text

        executable = self._compile(module, profile=True)
        with progress("profiling"):
            executable.run(arrays)
            found = Profile(module, self.flags.device, executable.timed_run(arrays))
        if self.flags.profile and self.is_first:
            print(found)
        if self.flags.trace:
            self.on_first(lambda: write_text(self.flags.trace, found.chrome_trace()))

    def _judge(self, module: Module, arrays: list[Array], results: list[Array]) -> int:
        flags, status = self.flags, 0
        if flags.output:
            from hlotext.data.files import save_results

            save_results(flags.output, results)
        if flags.debug_nans:
            from hlotext.analysis.nans import first_nan

            with progress("searching for a NaN"):
                origin = first_nan(module, *arrays)
            tell(str(origin or "no NaN reaches a result"))
            status = int(origin is not None)
        if flags.check:
            from hlotext.analysis.check import check_results

            with progress("checking"):
                problem = check_results(module, flags.device, self.options, arrays, results)
            if problem:
                report_error(f"the check failed: {problem}")
                return 1
            tell("check passed: the interpreter agrees")
        return status


class _OverMpi(_Run):
    def __init__(self, flags: argparse.Namespace) -> None:
        from hlotext.backend.collectives.mpi import import_mpi

        super().__init__(flags)
        self.communicator = import_mpi().COMM_WORLD
        self.is_first = self.communicator.rank == 0

    def run(self) -> int:
        from hlotext.ir.errors import HloError

        try:
            return super().run()
        except HloError:
            if self.is_first:
                raise
            return 1  # Every rank has the same error, and one message is enough.

    def together(self, work: Callable[[], T]) -> T:
        from hlotext.backend.collectives.mpi import agreed

        return agreed(self.communicator, work)

    def _inputs(self, signature: Signature) -> list[Array]:
        arrays, rank = super()._inputs(signature), self.communicator.rank
        keeps_all = self.communicator.size == 1 or (self.is_first and self.flags.check)
        return arrays if keeps_all else [x[rank : rank + 1].copy() for x in arrays]

    def own(self, arrays: list[Array]) -> list[Array]:
        return arrays if self.communicator.size == 1 else [x[0, ...] for x in arrays]

    def collect(self, results: list[Array]) -> list[Array]:
        import numpy as np

        if self.communicator.size == 1:
            return results
        gathered = self.communicator.gather(results) or []
        return [np.stack(parts) for parts in zip(*gathered, strict=True)]

    def agree(self, goes_on: bool) -> bool:
        return bool(self.communicator.bcast(goes_on))
