"""Leads from an instruction back to a line of the user's Python, or of the HLO text."""

from __future__ import annotations

import re

from hlotext.data.display import printable
from hlotext.ir import ops
from hlotext.ir.errors import HloError, suggestion
from hlotext.ir.module import Computation, Instruction, Module
from hlotext.ir.strings import unquote
from hlotext.syntax.scanner import STRING

_FIELD = re.compile(rf"(\w+)=({STRING}|\d+)")


def _fields(text: str) -> dict[str, str]:
    return {
        key: value if value.isdigit() else unquote(value) for key, value in _FIELD.findall(text)
    }


class SourceLines:
    def __init__(self, module: Module) -> None:
        self._tables: dict[str, dict[str, str]] = {}
        rows: dict[str, str] = {}
        for line in module.source_tables.splitlines():
            if row := re.fullmatch(r"(\d+)\s*(.*)", line):
                rows[row[1]] = row[2]
            else:
                rows = self._tables.setdefault(line, {})

    def _row(self, table: str, number: str | None) -> str:
        return self._tables.get(table, {}).get(number or "", "")

    def python_line(self, instruction: Instruction) -> str | None:
        metadata = _fields(instruction.annotations.get("metadata", ""))
        if "source_file" in metadata:
            return printable(f"{metadata['source_file']}:{metadata.get('source_line', '?')}")
        frame = _fields(self._row("StackFrames", metadata.get("stack_frame_id")))
        place = _fields(self._row("FileLocations", frame.get("file_location_id")))
        if name := self._row("FileNames", place.get("file_name_id")):
            return printable(f"{unquote(name)}:{place.get('line', '?')}")
        if isinstance(instruction.op, ops.Fusion):
            return next(
                filter(None, map(self.python_line, reversed(instruction.op.calls.instructions))),
                None,
            )
        return None

    def any_line(self, instruction: Instruction) -> str:
        span = instruction.span
        return self.python_line(instruction) or (f"{span.source.name}:{span.line}" if span else "")


def op_name(instruction: Instruction) -> str | None:
    name = _fields(instruction.annotations.get("metadata", "")).get("op_name")
    return name and printable(name)


def find_instruction(module: Module, name: str) -> tuple[Computation, Instruction]:
    """The entry's if it has one of that name. `computation/name` picks another."""
    owner, _, name = name.replace("%", "").rpartition("/")
    computations = [c for c in (module.entry, *module.computations) if owner in ("", c.name)]
    for computation in computations:
        for instruction in computation.instructions:
            if instruction.name == name:
                return computation, instruction
    hint = suggestion(name, (i.name for c in computations for i in c.instructions))
    raise HloError(f"there is no instruction named {name}{hint}")
