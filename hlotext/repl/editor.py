"""`:edit`: the module in the user's own editor."""

from __future__ import annotations

import os
import shlex
import subprocess
import tempfile
from pathlib import Path

from hlotext.api import load
from hlotext.atomic import write_text
from hlotext.ir.errors import HloError
from hlotext.ir.module import Module

_NEW_MODULE = "HloModule repl\n\nENTRY main {\n  ROOT x = f32[4] parameter(0)\n}\n"


class Editor:
    """Keeps a draft with a mistake in it, and opens it again for as long as its module stands."""

    def __init__(self) -> None:
        self._draft: tuple[Module | None, Path] | None = None

    def edit(self, module: Module | None) -> Module | None:
        """None if the text was left as it was."""
        text = str(module) if module else _NEW_MODULE
        if self._draft and self._draft[0] is module and self._draft[1].is_file():
            path = self._draft[1]
        else:
            descriptor, name = tempfile.mkstemp(".hlo", "edit-")
            os.close(descriptor)
            write_text(path := Path(name), text)
        self._draft = module, path
        try:
            _run_editor(path)
            is_same = module and path.read_bytes() == text.encode(errors="surrogateescape")
            edited = None if is_same else load(path)
        except (HloError, OSError) as error:
            message, at = (
                (error.message, error.at) if isinstance(error, HloError) else (error, None)
            )
            kept = f"the module is as it was; your text stays in {path}, and :edit opens it again"
            raise HloError(str(message), at, (None, kept)) from None
        path.unlink()
        return edited


def _run_editor(path: Path) -> None:
    editor = os.environ.get("VISUAL") or os.environ.get("EDITOR") or "vi"
    status = subprocess.call(f"{editor} {shlex.quote(str(path))}", shell=True)
    if status:
        raise HloError(f"the editor {editor} ended with status {status}; $EDITOR names it")
