"""The hlo> REPL."""

from __future__ import annotations

import sys
from collections.abc import Iterable

from hlotext.cli.common import progress, report_error
from hlotext.ir.errors import HloError
from hlotext.repl.commands import Quit, Reply, execute
from hlotext.repl.statements import statements
from hlotext.repl.workspace import Workspace


def run_repl(path: str | None, device: str) -> int:
    workspace = Workspace()
    workspace.choose_device(device)
    if sys.stdin.isatty() and sys.stdout.isatty():
        from hlotext.repl.terminal import Terminal

        return Terminal(workspace).run(path)
    if path:
        print(execute(workspace, f":load {path!r}").text)
    from hlotext.syntax.files import decode

    lines = (
        sys.stdin
        if sys.stdin.isatty()
        else decode(sys.stdin.buffer.read(), "the script").splitlines()
    )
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


def attempt(workspace: Workspace, statement: str, line_number: int = 1) -> Reply | None:
    """None after a failure, which is reported and leaves the workspace as it was."""
    before = workspace.snapshot()
    try:
        with progress("working"):
            return execute(workspace, statement, line_number)
    except Quit:
        raise
    except HloError as error:
        report_error(error)
    except KeyboardInterrupt:
        if not sys.stdin.isatty():
            raise
        print("interrupted", file=sys.stderr)
    except Exception as error:  # Not even a fault of ours may cost the user their work.
        report_error(f"internal error: {type(error).__name__}: {error}")
    workspace.restore(before)
    return None
