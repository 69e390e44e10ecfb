"""The functions that the package publishes."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from hlotext.collector import paused_collector
from hlotext.ir.module import Module

if TYPE_CHECKING:
    from hlotext.passes.pipeline import Observer, UserPass
    from hlotext.runtime.executable import Executable


def parse(text: str | bytes, verify: bool = True, *, name: str = "<text>") -> Module:
    """Read a module from text, or from a file's bytes. Errors call it `name`."""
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
    from hlotext.backend.registry import target_of
    from hlotext.passes.pipeline import Pipeline

    _check_module(module)
    with paused_collector():
        pipeline = Pipeline(module.clone(), target_of(device), _names(disable_passes), on_change)
        if passes is None:
            return pipeline.run_all()
        pipeline.run(_names(passes) if isinstance(passes, str) else passes)
        return pipeline.module


def compile(
    module: Module,
    device: str = "cpu",
    *,
    threads: int | None = None,
    disable_passes: Sequence[str] = (),
    donate: bool = False,
    frozen: Mapping[str, Any] | None = None,
    cpu: str | None = None,
    graphs: bool = True,
    check_kernels: bool = False,
    replicas: int | None = None,
    partitions: int | None = None,
    communicator: Any = None,
) -> Executable:
    """A function of the module's arguments. docs/python.md describes the options."""
    from hlotext.backend.driver import compile_module
    from hlotext.passes.constants import freeze
    from hlotext.runtime.executable import Options

    _check_module(module)
    options = Options(
        threads, _names(disable_passes), donate, cpu, graphs=graphs, check_kernels=check_kernels
    )
    module = freeze(module, frozen) if frozen else module
    return compile_module(module, device, options, (replicas, partitions), communicator)


def _names(names: Sequence[str]) -> tuple[str, ...]:
    return tuple(filter(None, names.split(",")) if isinstance(names, str) else names)


def _check_module(module: object) -> None:
    if not isinstance(module, Module):
        raise TypeError(f"needs a module from hlotext.parse, but got a {type(module).__name__}")
