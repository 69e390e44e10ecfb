"""What the commands and the REPL say on a terminal: messages, coloured changes and progress."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from hlotext.ir.errors import HloError

_PROGRESS_DELAY = 1.0
"""Seconds. Shorter work ends before anyone wonders, and then rich is never imported."""


def _has_colour(stream: Any) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def tell(message: str) -> None:
    with contextlib.suppress(OSError):  # The command reports that when it ends.
        print(end="", flush=True)  # In one log, the two streams then keep their order.
    print(message, file=sys.stderr)


def report_error(error: HloError | str) -> None:
    text = str(error)
    text = text if "error: " in text.partition("\n")[0] else f"error: {text}"
    tell(text.replace("error:", "\x1b[1;31merror:\x1b[0m", 1) if _has_colour(sys.stderr) else text)


def print_changes(lines: Sequence[str]) -> None:
    colours = {"+": "32", "-": "31", "@": "36"} if _has_colour(sys.stdout) else {}
    for line in lines:
        print(f"\x1b[{colours[line[:1]]}m{line}\x1b[0m" if line[:1] in colours else line)


@contextlib.contextmanager
def progress(activity: str) -> Iterator[None]:
    """On a terminal, shows a spinner and the time once the work has taken a second."""
    if not sys.stderr.isatty():
        yield
        return
    done = threading.Event()
    thread = threading.Thread(target=_spin, args=(activity, done), daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _spin(activity: str, done: threading.Event) -> None:
    if done.wait(_PROGRESS_DELAY):
        return
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    with Progress(
        *columns, console=Console(stderr=True), transient=True, redirect_stdout=False
    ) as display:
        display.add_task(activity)
        done.wait()
