"""Ahead-of-time builds: the JIT's own code as an object, a shared library or a program."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from pathlib import Path

from hlotext.atomic import output_file, write_text
from hlotext.backend.aot.entry import write_entry
from hlotext.backend.aot.header import c_header
from hlotext.backend.aot.linker import find_linker, link
from hlotext.backend.aot.main import MainWriter
from hlotext.backend.cpu.emit.program import Program
from hlotext.backend.cpu.runtime import machine
from hlotext.backend.cpu.runtime.parts import Part
from hlotext.backend.cpu.target import CPUS, find_target
from hlotext.collector import paused_collector
from hlotext.ir import ops
from hlotext.ir.errors import HloError
from hlotext.ir.module import Instruction
from hlotext.runtime.executable import Signature
from hlotext.target import Target

_KINDS = ("object", "shared", "executable")


def write_build(
    program_for: Callable[[Target], Program],
    signature: Signature,
    path: str | os.PathLike[str],
    emit: str | None,
    target: str | None,
    cpu: str | None,
    name: str | None,
    threads: int,
) -> list[Path]:
    """The arguments after the signature are those of `hlotext.build`."""
    path = Path(path)
    emit = emit or {".o": "object", ".so": "shared", ".dylib": "shared"}.get(
        path.suffix, "executable"
    )
    if emit not in _KINDS:
        raise HloError(f"emit must be one of {', '.join(_KINDS)}, but is {emit}")
    prefix, processor = _prefix(name, path), _target(target, cpu)
    linker = None if emit == "object" else find_linker(processor)
    with paused_collector():
        program = program_for(processor)
        if program.libraries.importers:
            raise _needs_host(program.libraries.importers)
        write_entry(program, prefix, threads)
        if emit == "executable":
            MainWriter(program, signature, prefix).write()
        (code,) = machine.object_code([Part(program.unit.text())], processor)
    data = link(linker, code, emit == "shared") if linker else code
    with output_file(path) as file:
        file.write(data)
    if emit == "executable":
        path.chmod(path.stat().st_mode | 0o111)
        return [path]
    header = path.with_suffix(".h") if path.suffix != ".h" else path.with_name(path.name + ".h")
    write_text(header, c_header(prefix, signature, program.plan.temp_bytes, processor, threads))
    return [path, header]


def _prefix(name: str | None, path: Path) -> str:
    if name is None:
        stem = path.name.partition(".")[0].removeprefix(
            "lib" if path.suffix in (".so", ".dylib") else ""
        )
        name = re.sub(r"^(?![A-Za-z])", "model", re.sub(r"[^A-Za-z0-9]", "_", stem))
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name):
        raise HloError(f"the name must be a C identifier, but is {name!r}")
    return name


def _target(architecture: str | None, cpu: str | None) -> Target:
    """A named level, so that the build can test for its features when it starts."""
    architecture, system = _split(architecture or "")
    target = find_target(cpu or "portable", architecture, system)
    if cpu != "native":
        return target
    levels = CPUS[target.architecture]
    level = [name for name in levels if target.features >= set(levels[name])][-1]
    return find_target(level, architecture, system)


def _split(name: str) -> tuple[str | None, str | None]:
    """The architecture and the system of aarch64, x86_64-linux-gnu or arm64-apple-darwin."""
    found = re.search(r"-(?:unknown-|pc-|apple-)?(linux|macos|darwin)", name)
    if not found:
        return name or None, None
    return name[: found.start()], "linux" if found[1] == "linux" else "macos"


def _needs_host(found: list[Instruction]) -> HloError:
    names = [
        i.op.custom_call_target if isinstance(i.op, ops.CustomCall) else i.opcode for i in found
    ]
    listed = ", ".join(dict.fromkeys("rng" if name.startswith("rng") else name for name in names))
    return HloError(f"an ahead-of-time build has no host library for {listed}", found[0].span)
