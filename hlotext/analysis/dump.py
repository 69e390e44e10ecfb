"""Writes a module after every pass that changed it, and the explorer's page about them all."""

from __future__ import annotations

from pathlib import Path

from hlotext.analysis.explorer import Explorer
from hlotext.analysis.graph import graph
from hlotext.atomic import write_text
from hlotext.ir.errors import HloError
from hlotext.ir.module import Module
from hlotext.runtime.executable import Options


class Dump:
    def __init__(self, folder: str, module: Module, device: str, options: Options) -> None:
        self._folder, self._count = Path(folder), 0
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise HloError(f"cannot make the folder {folder}: {error.strerror}") from None
        self._explorer = Explorer(module, device, options)
        self._write("input", module)

    def after_pass(self, name: str, module: Module) -> None:
        self._write(name, module)
        self._explorer.after_pass(name, module)

    def write_page(self, fused: Module | None) -> None:
        """`fused` is the result of the whole pipeline, if that is what ran."""
        if fused:
            self._explorer.add_kernels(fused)
        write_text(self._folder / "index.html", self._explorer.page())

    def _write(self, name: str, module: Module) -> None:
        stem = f"{self._count:02}-{name}"
        write_text(self._folder / f"{stem}.hlo", f"// {name}\n{module}")
        write_text(self._folder / f"{stem}.dot", f"// {name}\n{graph(module)}")
        self._count += 1
