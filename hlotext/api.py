"""The functions that the package publishes."""

from __future__ import annotations

import os

from hlotext.collector import paused_collector
from hlotext.ir import verifier
from hlotext.ir.errors import Source
from hlotext.ir.module import Module
from hlotext.syntax import files


def parse(text: str | bytes, verify: bool = True, *, name: str = "<text>") -> Module:
    """Read HLO text. Errors call it `name`."""
    if isinstance(text, bytes):
        text = files.decode(text, name)
    return module_from(files.clean_source(text, name), verify)


def load(path: str | os.PathLike[str], verify: bool = True) -> Module:
    """Read a file of HLO text; `-` is standard input."""
    return module_from(files.read_file(path), verify)


def module_from(source: Source, verify: bool = True) -> Module:
    from hlotext.syntax.parser import check_entry_layout, parse_source

    with paused_collector():
        module = parse_source(source)
        if verify:
            verifier.verify(module)
            check_entry_layout(module)
    return module


def compile(module: Module, device: str = "cpu") -> Executable:
    from hlotext.backend.executable import Options
    from hlotext.backend.registry import find_backend
    from hlotext.backend.support import check_runnable

    check_runnable(module)
    with paused_collector():
        return find_backend(device).compile(module, Options())
