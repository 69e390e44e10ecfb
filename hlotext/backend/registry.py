"""Find a backend by the name of its device."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any, Protocol

from hlotext.ir.errors import HloError
from hlotext.ir.module import Module
from hlotext.runtime.executable import Executable, Options

if TYPE_CHECKING:
    from importlib.metadata import EntryPoints

    from hlotext.backend.generator import Generator

ENTRY_POINT_GROUP = "hlotext.backends"

# The same as in pyproject.toml. Scanning the installed packages would slow every start,
# and finds nothing in a checkout that is not installed.
BUILT_IN = {
    "cpu": "hlotext.backend.cpu:CpuBackend",
    "gpu": "hlotext.backend.gpu:GpuBackend",
    "gpu-sim": "hlotext.backend.gpu:SimulatorBackend",
    "interpreter": "hlotext.interpreter:InterpreterBackend",
}


class Backend(Protocol):
    """The published kind of backend: a class that takes no arguments and has these methods.

    It gets the verified module as the user wrote it, runs what passes it wants, and leaves the
    module unchanged. It raises HloError for what it cannot do.
    """

    def compile(self, module: Module, options: Options) -> Executable: ...

    def stage(self, module: Module, name: str, options: Options) -> str:
        """The text of one step of the compilation. It needs no device to be present."""


def find_backend(device: str) -> Backend | Generator[Any, Any]:
    name = device.replace("_", "-")
    if name in BUILT_IN:
        path, _, attribute = BUILT_IN[name].partition(":")
        backend: Backend | Generator[Any, Any] = getattr(importlib.import_module(path), attribute)()
        return backend
    for entry_point in _entry_points():
        if entry_point.name.replace("_", "-") == name:
            try:
                installed: Backend = entry_point.load()()
            except Exception as error:
                message = f"the backend of device {device!r} ({entry_point.value}) failed to load"
                raise HloError(f"{message}: {error}") from error
            return installed
    raise _unknown(device)


def check_device(device: str) -> None:
    """Without loading its backend."""
    if device not in BUILT_IN and device not in [name.replace("_", "-") for name in device_names()]:
        raise _unknown(device)


def _unknown(device: str) -> HloError:
    return HloError(f"there is no device {device!r}; the devices are {', '.join(device_names())}")


def device_names() -> list[str]:
    return sorted({*BUILT_IN, *_entry_points().names})


def _entry_points() -> EntryPoints:
    from importlib.metadata import entry_points

    return entry_points(group=ENTRY_POINT_GROUP)
