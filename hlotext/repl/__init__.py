"""The hlo> REPL."""

from __future__ import annotations

import shlex
import sys
from collections.abc import Iterable

from hlotext.repl.commands import Quit, attempt, execute
from hlotext.repl.statements import statements
from hlotext.repl.workspace import Workspace
from hlotext.runtime.executable import Options


def run_repl(path: str | None, module: str | None, device: str, options: Options) -> int:
    workspace = Workspace(options)
    first = f":load {shlex.join(filter(None, (path, module)))}" if path else ""
    workspace.choose_device(device)
    if sys.stdin.isatty() and sys.stdout.isatty():
        from hlotext.repl.terminal import Terminal

        return Terminal(workspace).run(first)
    if path:
        print(execute(workspace, first).text)
    from hlotext.readers.files import decode

    lines = sys.stdin if sys.stdin.isatty() else decode(sys.stdin.buffer.read()).splitlines()
    return _run_script(workspace, lines)


def _run_script(workspace: Workspace, lines: Iterable[str]) -> int:
    status = 0
    for line_number, statement in statements(lines):
        try:
            reply = attempt(workspace, statement, line_number)
        except Quit:
            break
        if reply is None:
            status = 1
        elif reply.text:
            print(reply.text.rstrip("\n"), flush=True)
    return status
