"""The functions that the package publishes."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from hlotext.collector import paused_collector
from hlotext.ir.errors import HloError
from hlotext.ir.module import Module

if TYPE_CHECKING:
    from pathlib import Path

    from hlotext.backend.cpu.emit.program import Program
    from hlotext.passes.pipeline import Observer, UserPass
    from hlotext.runtime.executable import Executable
    from hlotext.target import Target


def parse(text: str | bytes, verify: bool = True, *, name: str = "<text>") -> Module:
    """Read a module from text, or from a file's bytes. Errors call it `name`."""
    with paused_collector():
        from hlotext.readers import read_text

        return read_text(text, name, verify=verify).module


def load(path: str | os.PathLike[str], verify: bool = True, *, module: str | None = None) -> Module:
    """Read a file or a dump folder; `-` is standard input. `module` picks one of several."""
    from hlotext.readers import read

    return read(path, module, verify).module


def optimize(
    module: Module,
    passes: Sequence[str | UserPass] | None = None,
    *,
    device: str = "cpu",
    disable_passes: Sequence[str] = (),
    on_change: Observer | None = None,
) -> Module:
    """A new module, after the whole pipeline or the given passes.

    `on_change` is called with the pass's name and the module after each pass that changed it.
    """
    _check_module(module)
    with paused_collector():
        from hlotext import compiler
        from hlotext.runtime.executable import Options

        options = Options(disable_passes=_names(disable_passes))
        passes = _names(passes) if isinstance(passes, str) else passes
        return compiler.optimize(module, passes, device, options, on_change)


def compile(
    module: Module,
    device: str = "cpu",
    *,
    threads: int | None = None,
    disable_passes: Sequence[str] = (),
    donate: bool = False,
    frozen: Mapping[str, Any] | None = None,
    cpu: str | None = None,
    strict: bool = False,
    graphs: bool = True,
    check_kernels: bool = False,
    replicas: int | None = None,
    partitions: int | None = None,
    communicator: Any = None,
) -> Executable:
    """A function of the module's arguments. docs/python.md describes the options."""
    _check_module(module)
    with paused_collector():
        from hlotext.compiler import compile_module
        from hlotext.runtime.executable import Options

        options = Options(
            threads,
            _names(disable_passes),
            donate,
            cpu,
            graphs=graphs,
            check_kernels=check_kernels,
            strict=strict,
        )
        module = _frozen(module, frozen)
    return compile_module(module, device, options, (replicas, partitions), communicator)


def build(
    module: Module,
    path: str | os.PathLike[str],
    *,
    emit: str | None = None,
    target: str | None = None,
    cpu: str | None = None,
    name: str | None = None,
    threads: int = 1,
    frozen: Mapping[str, Any] | None = None,
    strict: bool = False,
) -> list[Path]:
    """Write the build, and beside an object or a library its C header. Gives the files."""
    _check_module(module)
    with paused_collector():
        from hlotext.backend.aot import write_build
        from hlotext.backend.cpu import CpuBackend
        from hlotext.backend.support import with_devices
        from hlotext.compiler import generate
        from hlotext.runtime.executable import Options, Signature

    module, options = with_devices(_frozen(module, frozen)), Options(threads)
    if module.device_counts != (1, 1):
        raise HloError("an ahead-of-time build is for one device, but the module has several")
    signature = Signature.of(module)
    if signature.has_dynamic_sizes:
        raise HloError("an ahead-of-time build needs parameters and results of static sizes")

    def program_for(processor: Target) -> Program:
        processor = dataclasses.replace(processor, threads=threads, strict=strict)
        program: Program = generate(module, CpuBackend(), processor, options).program
        return program

    return write_build(program_for, signature, path, emit, target, cpu, name, threads)


def _frozen(module: Module, values: Mapping[str, Any] | None) -> Module:
    if not values:
        return module
    from hlotext.data.constants import freeze

    return freeze(module, values)


def _names(names: Sequence[str]) -> tuple[str, ...]:
    return tuple(filter(None, names.split(",")) if isinstance(names, str) else names)


def _check_module(module: object) -> None:
    if not isinstance(module, Module):
        raise TypeError(f"needs a module from hlotext.parse, but got a {type(module).__name__}")
