"""Files as people have them: compressed, in any Unicode encoding, pasted from a web page."""

from __future__ import annotations

import codecs
import os
import re
import sys
from typing import BinaryIO

from hlotext.ir.errors import HloError, Source, Span
from hlotext.ir.limits import MAX_FILE_BYTES
from hlotext.syntax.scanner import COMMENT, STRING, skip_gap

_HOW_TO = "from JAX, use jax.jit(f).lower(*args).as_text('hlo')"
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_FENCE = r"(?m)^[ \t]*(?:```|~~~).*$"
_ODD_SPACE = rf"({STRING}|{COMMENT})|[\u00a0\u2000-\u200b\u202f\u3000\ufeff]"
_MLIR = re.compile(r"(?:module\s+(?:@|attributes\b)|func\.func\b|#loc\d*\s*=|module\s*\{\s*func)")


def read_file(path: str | os.PathLike[str]) -> Source:
    """`-` is standard input."""
    name = os.fspath(path)
    if name == "-":
        return clean_source(decode(_read_all(sys.stdin.buffer, name), name), "<stdin>")
    if os.path.isdir(name):
        raise HloError(
            f"{name} is a folder; name one file in it. "
            "In an XLA dump, the modules are the *.before_optimizations.txt files"
        )
    try:
        _check_size(os.path.getsize(name), name)
        with open(name, "rb") as file:
            data = _read_all(file, name)
    except OSError as error:
        raise HloError(f"cannot read {name}: {error.strerror}") from None
    return clean_source(decode(data, name), name)


def _read_all(file: BinaryIO, name: str) -> bytes:
    parts, size = [], 0
    while part := file.read(1 << 24):
        parts.append(part)
        size += len(part)
        _check_size(size, name)
    return b"".join(parts)


def _check_size(size: int, name: str) -> None:
    if size > MAX_FILE_BYTES:
        raise HloError(f"{name} is larger than the limit of {MAX_FILE_BYTES >> 30} GiB")


def decode(data: bytes, name: str) -> str:
    if data.startswith(b"\x1f\x8b"):
        data = _decompress(data, name)
    if data.startswith(b"ML\xefR"):
        raise HloError(f"{name} is MLIR bytecode, not HLO text; {_HOW_TO}")
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return data.decode(encoding, errors="replace")
    head = data[:200]
    for zeros, encoding in ((head[1::2], "utf-16-le"), (head[::2], "utf-16-be")):
        if len(head) > 8 and any(head) and zeros.count(0) > 0.9 * len(zeros):
            return data.decode(encoding, errors="replace")
    if re.search(rb"[\x00-\x08\x0e-\x19\x1c-\x1f]", data[:4096]):
        kind = "a binary HloProto" if data.startswith(b"\n") else "a binary file"
        raise HloError(
            f"{name} is {kind}, not HLO text; dump with --xla_dump_hlo_as_text, or {_HOW_TO}"
        )
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")  # Only comments and strings can differ.


def _decompress(data: bytes, name: str) -> bytes:
    import gzip
    import io
    import zlib

    try:
        with gzip.open(io.BytesIO(data)) as file:
            return _read_all(file, name)  # type: ignore[arg-type]
    except (OSError, EOFError, zlib.error) as error:
        raise HloError(f"{name} is a damaged or cut-off gzip file: {error}") from None


def clean_source(text: str, name: str) -> Source:
    """Drops what is no part of the module. Every line keeps its number."""
    text = text.removeprefix("\ufeff").removesuffix("\x1a")
    if "\x1b" in text:  # Colours, from a terminal's log.
        text = re.sub(r"\x1b\[[0-9;]*[mK]", "", text)
    if "\r" in text:
        text = re.sub(r"\r+\n?", "\n", text)
    if not text.isascii():
        text = re.sub(_ODD_SPACE, lambda match: match[1] or " ", text)
    if "```" in text or "~~~" in text:
        text = _inside_fence(text)
    source = Source(name, text)
    start = skip_gap(text, 0, len(text))
    if start == len(text):
        raise HloError(f"{name} is empty: it holds no module")
    if _MLIR.match(text, start):
        message = f"this is StableHLO or other MLIR, not HLO text; {_HOW_TO}"
        raise HloError(message, Span(source, start, start + 1))
    return source


def _inside_fence(text: str) -> str:
    fences = list(re.finditer(_FENCE, text))
    if not fences or re.search(r"(?m)^\s*(?:HloModule|ENTRY)\b", text[: fences[0].start()]):
        return text
    start, end = fences[0].end(), fences[1].start() if fences[1:] else len(text)
    return "\n" * text.count("\n", 0, start) + text[start:end]
