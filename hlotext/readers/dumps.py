"""Folders of modules: what --xla_dump_to, HLOTEXT_DUMP and JAX_DUMP_IR_TO write."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from hlotext.ir.errors import HloError
from hlotext.readers.choice import Label, choose

_BEFORE, _AFTER = "before_optimizations", "after_optimizations"
_XLA_FILE = re.compile(
    rf"""(?:.*\.)?module_(?P<number>[0-9]{{1,18}})\.(?P<name>.+?)\.
    (?:(?P<before>{_BEFORE})
      |(?P<after>(?:sm_\d+\.\d+[a-z]?_gpu_|[^.]*_)?{_AFTER})
      |(?P<step>\d{{4,9}})\.(?P<pipeline>[^.]+)\.after_(?P<pass>.+?)(?P<next>\.before_.+?)?)
    \.(?P<form>txt|hlo\.pb)(?:\.gz)?""",
    re.VERBOSE,
)
_SNAPSHOT = re.compile(
    r"(?:.*\.)?module_(?P<number>[0-9]{1,18})\.(?P<name>.+?)\.(?:hlo_)?snapshot\.-?[0-9]+\.pb(?:\.gz)?"
)
_SNAPSHOTS = 3
"""Their place: after the optimised module."""
_OTHER_FILE = re.compile(
    r"(?:(?:module_|jax_ir)(?P<number>[0-9]{1,18})[._])?(?P<name>.+)\.(?:hlo|mlir|mlirbc)(?:\.gz)?"
)


class PassDump(NamedTuple):
    name: str
    """Of the pass after which the file was written."""
    path: Path


class _Dump(NamedTuple):
    place: tuple[int, int]
    """Before, among or after the passes, and XLA's number for the pass or a snapshot's time."""
    is_proto: bool
    name: str
    path: Path


def pass_dumps(folder: str | os.PathLike[str], module: str | None = None) -> list[PassDump]:
    """One module's files in XLA's order, each as text where it is there in both forms."""
    first: dict[tuple[int, int], _Dump] = {}
    for dump in _chosen(Path(folder), module):
        if dump.place[0] != _SNAPSHOTS:
            first.setdefault(dump.place, dump)
    return [PassDump(dump.name, dump.path) for dump in first.values()]


class Files(NamedTuple):
    forms: list[Path]
    """The module as XLA first saw it, in each form that the folder has. Text comes first."""
    snapshot: Path | None
    """Of its first run."""


def earliest_files(folder: Path, module: str | None) -> Files:
    dumps = _chosen(folder, module)
    paths = [dump.path for dump in dumps if dump.place == dumps[0].place]
    stem, is_before, _ = paths[0].name.partition(f".{_BEFORE}.")
    stablehlo = folder / stem / "module.mlir"
    snapshot = next((dump.path for dump in dumps if dump.place[0] == _SNAPSHOTS), None)
    return Files([*paths, stablehlo] if is_before and stablehlo.is_file() else paths, snapshot)


def _chosen(folder: Path, word: str | None) -> list[_Dump]:
    try:
        modules = _modules(folder)
        keys = sorted(modules)
        labels = [Label(*key, _summary(modules[key])) for key in keys]
    except OSError as error:
        raise HloError(f"cannot read {error.filename}: {error.strerror}") from None
    if not modules:
        raise HloError(
            f"{folder} is a folder with no module in it: "
            "none of XLA's module_*.txt or .pb files, and no .hlo or .mlir file"
        )
    return modules[keys[choose(labels, word, str(folder))]]


def _modules(folder: Path) -> dict[tuple[int, str], list[_Dump]]:
    modules: defaultdict[tuple[int, str], list[_Dump]] = defaultdict(list)
    others: dict[tuple[int, str], list[_Dump]] = {}
    for path in sorted(path for path in folder.iterdir() if path.is_file()):
        if match := _XLA_FILE.fullmatch(path.name):
            modules[int(match["number"]), match["name"]].append(_xla_dump(match, path))
        elif match := _SNAPSHOT.fullmatch(path.name):
            dump = _Dump((_SNAPSHOTS, path.stat().st_mtime_ns), True, "snapshot", path)
            modules[int(match["number"]), match["name"]].append(dump)
        elif (match := _OTHER_FILE.fullmatch(path.name)) and not path.name.startswith("."):
            key = int(match["number"] or len(others) + 1), match["name"]
            others.setdefault(key, [_Dump((0, 0), False, _BEFORE, path)])
    return {key: sorted(dumps) for key, dumps in (modules or others).items()}


def _xla_dump(match: re.Match[str], path: Path) -> _Dump:
    is_proto = match["form"] != "txt"
    if not match["step"]:
        place, name = (0, _BEFORE) if match["before"] else (2, _AFTER)
        return _Dump((place, 0), is_proto, name, path)
    name = match["pass"]
    if name == "pipeline-start":
        name = f"start of {match['pipeline']}"
    elif not match["next"]:  # A pass that dumps its own steps stands where the pipeline would.
        name = match["pipeline"]
    return _Dump((1, int(match["step"])), is_proto, name, path)


def _summary(dumps: list[_Dump]) -> str:
    passes = len({dump.place for dump in dumps if dump.place[0] == 1})
    return f"{dumps[0].path.stat().st_size:,} bytes" + f", and after {passes} passes" * bool(passes)
