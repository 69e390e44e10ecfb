"""Writes a module after every pass that changed it, and a page that steps through them."""

from __future__ import annotations

import base64
import difflib
import json
from pathlib import Path

from hlotext.analysis.graph import graph, to_svg
from hlotext.atomic import write_text
from hlotext.ir.errors import HloError
from hlotext.ir.module import Module
from hlotext.ir.printer import print_module

_MOST_PAGE_NODES = 400
_MOST_DIFFED_LINES = 20_000


def changed_lines(before: str, after: str, context: int = 2) -> list[str]:
    old, new = before.splitlines(), after.splitlines()
    if len(old) + len(new) > _MOST_DIFFED_LINES:  # difflib is quadratic.
        kept = set(old) & set(new)
        return [
            sign + line
            for sign, lines in (("-", old), ("+", new))
            for line in lines
            if line not in kept
        ]
    return list(difflib.unified_diff(old, new, n=context, lineterm=""))[2:]


class Dump:
    def __init__(self, folder: str, module: Module) -> None:
        self._folder, self._title = Path(folder), module.name
        self._steps: list[dict[str, object]] = []
        self._last = ""
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise HloError(f"cannot make the folder {folder}: {error.strerror}") from None
        self("input", module)

    def __call__(self, name: str, module: Module) -> None:
        stem, dot = f"{len(self._steps):02}-{name}", graph(module)
        write_text(self._folder / f"{stem}.hlo", f"// {name}\n{module}")
        write_text(self._folder / f"{stem}.dot", f"// {name}\n{dot}")
        text = print_module(module, brief=True)
        step = {"name": stem, "text": text, "changes": changed_lines(self._last or text, text)}
        try:
            self._steps.append(
                {**step, "svg": base64.b64encode(to_svg(dot, _MOST_PAGE_NODES).encode()).decode()}
            )
        except HloError as error:
            self._steps.append(
                {**step, "note": f"No picture here ({error}). The graph is in {stem}.dot."}
            )
        self._last = text

    def write_page(self) -> None:
        # With every < escaped, no text can close the script element that holds it.
        data = json.dumps({"title": self._title, "steps": self._steps}).replace("<", "\\u003c")
        template = Path(__file__).with_name("passes.html").read_text()
        write_text(self._folder / "index.html", template.replace("@DATA@", data))
