"""hloopt: run passes on a module, or show a later stage of its compilation."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from typing import TYPE_CHECKING

from hlotext.cli.common import Parser, name_list, run_command
from hlotext.console import print_changes, progress

if TYPE_CHECKING:
    from hlotext.ir.module import Module
    from hlotext.runtime.executable import Options

_STAGES = ("hlo", "kernel", "schedule", "buffer-assignment", "llvm", "asm", "cuda", "ptx")
_SEPARATOR = "// -----"


def main(words: Sequence[str] | None = None) -> int:
    parser = Parser(
        prog="hloopt", description="Run passes on an HLO module, or show its generated code."
    )
    flag = parser.add_argument
    parser.add_file(is_optional=True)
    flag("--passes", type=name_list, metavar="A,B", help="run these in place of the whole pipeline")
    flag("--list-passes", action="store_true")
    flag("--print-changes", action="store_true", help="show what each pass changed")
    parser.add_device()
    flag("--stage", choices=_STAGES, default="hlo", type=lambda name: name.replace("_", "-"))
    flag("--cpu", help="generate code for this processor, such as x86-64-v3")
    flag(
        "--split-input-file",
        action="store_true",
        help=f"the file holds modules between {_SEPARATOR} lines",
    )
    flag("--dump-to", metavar="DIR", help="write the module after every pass")
    parser.add_compile_flags()
    flag("-o", "--output", metavar="FILE")
    flags = parser.read(words)
    if flags.file is None and not flags.list_passes:
        parser.error("needs a file, or --list-passes")
    if flags.module and flags.split_input_file:
        parser.error("--split-input-file takes every module, and --module only one")
    if flags.passes is not None and flags.stage != "hlo":
        parser.error("--passes goes with --stage=hlo; for a later stage use --disable-passes")
    return run_command(lambda: _run(flags))


def _run(flags: argparse.Namespace) -> int:
    from hlotext.atomic import write_text
    from hlotext.passes.pipeline import describe_passes
    from hlotext.readers import read, read_parts

    if flags.list_passes:
        print(describe_passes())
        return 0
    parts = (
        read_parts(flags.file, _SEPARATOR)
        if flags.split_input_file
        else [read(flags.file, flags.module).module]
    )
    text = f"\n{_SEPARATOR}\n\n".join(_stage(part, flags) for part in parts)
    if flags.output in (None, "-"):
        print(text, end="")
    else:
        write_text(flags.output, text)
    return 0


def _stage(module: Module, flags: argparse.Namespace) -> str:
    from hlotext.backend.registry import check_device
    from hlotext.compiler import stage_text
    from hlotext.data.constants import fill_constants
    from hlotext.runtime.executable import Options

    check_device(flags.device)
    options = Options(flags.threads, flags.disable_passes, cpu=flags.cpu, strict=flags.strict)
    module = fill_constants(module, 0) if flags.fill_constants else module
    if flags.stage == "hlo" or flags.print_changes or flags.dump_to:
        optimized = optimize_and_dump(module, flags.passes, flags, options, flags.print_changes)
        if flags.stage == "hlo":
            return str(optimized)
    with progress("compiling"):
        return stage_text(module, flags.device, flags.stage, options)


def optimize_and_dump(
    module: Module,
    passes: Sequence[str] | None,
    flags: argparse.Namespace,
    options: Options,
    shows_changes: bool = False,
) -> Module:
    from hlotext.analysis.diff import changed_lines
    from hlotext.compiler import optimize
    from hlotext.ir.printer import print_module

    dump = None
    if flags.dump_to:
        from hlotext.analysis.dump import Dump

        dump = Dump(flags.dump_to, module, flags.device, options)
    texts = [print_module(module, brief=True)] if shows_changes else []

    def on_change(name: str, changed: Module) -> None:
        if dump:
            dump.after_pass(name, changed)
        if shows_changes:
            texts.append(print_module(changed, brief=True))
            print(f"// {name}")
            print_changes([*changed_lines(texts.pop(0), texts[0]), ""])

    with progress("optimising"):
        result = optimize(module, passes, flags.device, options, on_change)
        if dump:
            dump.write_page(result if passes is None else None)
    return result
