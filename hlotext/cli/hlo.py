"""hlo: the REPL, and the tools around it."""

from __future__ import annotations

import argparse
import json
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import hlotext
from hlotext.atomic import write_text
from hlotext.cli.common import Parser, natural, positive, run_command
from hlotext.console import print_changes, progress, tell
from hlotext.ir.errors import HloError

if TYPE_CHECKING:
    from hlotext.ir.module import Module

_TOOLS = {
    "graph": "draw a module",
    "cost": "count FLOPs, bytes and peak memory",
    "diff": "compare two modules by structure",
    "shrink": "cut a module down around a fault",
    "aot": "build an object, a library or a program",
}


def main(words: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if words is None else words)
    if words and words[0] in _TOOLS:
        parser = Parser(prog=f"hlo {words[0]}", description=_TOOLS[words[0]].capitalize() + ".")
        declare, tool = _COMMANDS[words[0]]
        declare(parser)
        flags = parser.read(words[1:])
        return run_command(lambda: tool(flags))
    tools = "\n".join(f"  hlo {name:7} {about}" for name, about in _TOOLS.items())
    parser = Parser(
        prog="hlo",
        description="The hlo> REPL. From a pipe it runs a script.",
        epilog=f"other tools, each with its own --help:\n{tools}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("file", nargs="?", help="a module to load first")
    parser.add_device()
    flags = parser.read(words)
    from hlotext.repl import run_repl

    return run_command(lambda: run_repl(flags.file, flags.device))


def _module_flags(parser: Parser) -> None:
    parser.add_argument("file", help="HLO text; - is standard input")
    parser.add_argument("--optimize", action="store_true", help="run hlotext's passes first")
    parser.add_device()


def _module(flags: argparse.Namespace) -> Module:
    with progress("reading"):
        module = hlotext.load(flags.file)
        return hlotext.optimize(module, device=flags.device) if flags.optimize else module


def _graph_flags(parser: Parser) -> None:
    _module_flags(parser)
    parser.add_argument(
        "-o", "--output", metavar="OUT.dot|.svg", help="the default is DOT on standard output"
    )
    parser.add_argument(
        "--around", metavar="NAME", help="draw only this instruction's neighbourhood"
    )
    parser.add_argument("--radius", type=natural, default=2, help="of that neighbourhood")


def _graph(flags: argparse.Namespace) -> int:
    from hlotext.analysis.graph import write_graph

    dot = hlotext.graph(_module(flags), flags.around, flags.radius)
    if flags.output in (None, "-"):
        print(dot, end="")
    else:
        with progress("drawing"):
            write_graph(flags.output, dot)
    return 0


def _cost_flags(parser: Parser) -> None:
    _module_flags(parser)
    parser.add_argument("--json", action="store_true")
    parser.add_argument(
        "--top", type=natural, default=10, metavar="N", help="the length of each list"
    )


def _cost(flags: argparse.Namespace) -> int:
    from hlotext.analysis.cost import describe_cost

    found = hlotext.cost(_module(flags), flags.top)
    print(json.dumps(found, indent=2) if flags.json else describe_cost(found))
    return 0


def _diff_flags(parser: Parser) -> None:
    parser.add_argument("old")
    parser.add_argument("new")


def _diff(flags: argparse.Namespace) -> int:
    with progress("comparing"):
        found = hlotext.diff(hlotext.load(flags.old), hlotext.load(flags.new))
    print_changes(found.splitlines())
    return int(bool(found))


def _shrink_flags(parser: Parser) -> None:
    parser.add_argument("file")
    about = "gets a file's path as its last argument, and exits non-zero while the fault is there"
    parser.add_argument("--script", required=True, metavar="CMD", help=about)
    parser.add_argument("-o", "--output", required=True, metavar="OUT")
    parser.add_argument(
        "--timeout",
        type=positive,
        default=300,
        metavar="SECONDS",
        help="a longer run shows no fault",
    )


def _shrink(flags: argparse.Namespace) -> int:
    from hlotext.analysis.shrink import size_of

    module = hlotext.load(flags.file)
    with tempfile.TemporaryDirectory() as folder, progress("shrinking"):
        path = Path(folder) / "candidate.hlo"

        def has_fault(candidate: Module) -> bool:
            write_text(path, str(candidate))
            if found := _script_fails(flags.script, path, flags.timeout):
                write_text(flags.output, str(candidate))  # So that Ctrl-C keeps the best so far.
            return found

        small = hlotext.shrink(module, has_fault)
    tell(f"wrote {flags.output}: {size_of(small)} instructions, down from {size_of(module)}")
    return 0


def _script_fails(script: str, path: Path, seconds: int) -> bool:
    command, quiet = f"{script} {shlex.quote(str(path))}", subprocess.DEVNULL
    try:
        done = subprocess.run(
            command, shell=True, stdin=quiet, stdout=quiet, stderr=subprocess.PIPE, timeout=seconds
        )
    except subprocess.TimeoutExpired:
        return False
    if done.returncode in (126, 127):
        raise HloError(f"the script cannot be run: {done.stderr.decode(errors='replace').strip()}")
    return done.returncode != 0


def _aot_flags(parser: Parser) -> None:
    flag = parser.add_argument
    flag("file")
    flag("-o", "--output", required=True, metavar="OUT")
    flag(
        "--emit",
        choices=("object", "shared", "executable"),
        help="the default follows OUT: .o, .so, or else a program",
    )
    flag("--target", help="x86-64 or aarch64; the default is this machine's")
    flag("--cpu", help="such as x86-64-v3 or native; the default runs on any")
    flag("--name", help="the prefix of the C names; the default is from OUT")
    flag(
        "--freeze",
        action="append",
        default=[],
        metavar="FILE",
        help="parameters to make constants: .npz or .safetensors",
    )
    flag(
        "--threads",
        type=positive,
        default=1,
        metavar="N",
        help="the default is 1, which starts no threads",
    )


def _aot(flags: argparse.Namespace) -> int:
    from hlotext.data.inputs import converted, match_names

    module, frozen = hlotext.load(flags.file), {}
    parameters = hlotext.Signature.of(module).parameters
    for path in flags.freeze:
        for number, source, array in match_names(hlotext.load_arrays(path), parameters, path):
            frozen[parameters[number][0]] = converted(source, array, *parameters[number], tell)
    options = {key: getattr(flags, key) for key in ("emit", "target", "cpu", "name", "threads")}
    with progress("building"):
        written = hlotext.build(module, flags.output, frozen=frozen, **options)
    tell(f"wrote {' and '.join(map(str, written))}")
    return 0


_COMMANDS = {
    "graph": (_graph_flags, _graph),
    "cost": (_cost_flags, _cost),
    "diff": (_diff_flags, _diff),
    "shrink": (_shrink_flags, _shrink),
    "aot": (_aot_flags, _aot),
}
