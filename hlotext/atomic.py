"""Writes a file whole or not at all."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from hlotext.ir.errors import HloError


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    if path.exists() and not path.is_file():  # A pipe or a device cannot be replaced.
        with path.open("wb") as file:
            yield file
        return
    path = path.resolve()
    draft = path.with_name(f".{path.name[:100]}.{os.urandom(4).hex()}.part")
    try:
        with draft.open("xb") as file:
            yield file
        if path.exists():
            draft.chmod(path.stat().st_mode)
        draft.replace(path)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


@contextlib.contextmanager
def output_file(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """As `replacing`, for a file that the user asked for."""
    try:
        with replacing(Path(path)) as file:
            yield file
    except OSError as error:
        raise HloError(f"cannot write {os.fspath(path)}: {error.strerror}") from None


def write_text(path: str | os.PathLike[str], text: str) -> None:
    with output_file(path) as file:
        file.write(text.encode(errors="surrogateescape"))
