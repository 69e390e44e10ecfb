"""Links an object with whatever C compiler is at hand."""

from __future__ import annotations

import importlib.util
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from hlotext.backend.cpu.target import Target, architecture_named
from hlotext.ir.errors import HloError


class Linker(NamedTuple):
    command: list[str]
    is_static: bool = False
    """A program for another machine then needs no libraries there, nor under an emulator."""


def find_linker(target: Target) -> Linker:
    machine = target.triple.partition("-")[0]
    is_native = (
        sys.platform == "linux" and architecture_named(platform.machine()) == target.architecture
    )
    for name in ["cc", "gcc", "clang"] * is_native + [f"{machine}-linux-gnu-gcc"]:
        if shutil.which(name):
            return Linker([name], not is_native)
    if importlib.util.find_spec("ziglang"):
        triple = f"{machine}-linux-{'gnu' if is_native else 'musl'}"
        return Linker([sys.executable, "-m", "ziglang", "cc", "-target", triple])
    package = "gcc" if is_native else f"gcc-{target.architecture}-linux-gnu"
    raise HloError(
        f"there is no linker for {target.architecture}; install {package}, or run: pip "
        "install ziglang. "
        "--emit=object needs none"
    )


def link(linker: Linker, code: bytes, is_shared: bool) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        source, result = Path(folder) / "model.o", Path(folder) / "model"
        source.write_bytes(code)
        kind = ["-shared"] if is_shared else ["-static"] * linker.is_static
        command = [*linker.command, *kind, "-s", str(source), "-o", str(result), "-lm", "-pthread"]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise HloError(
                f"{linker.command[0]} could not link the build:\n{done.stderr.strip()[:2000]}"
            )
        return result.read_bytes()
