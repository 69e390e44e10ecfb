"""HLO's quoted strings, which hold bytes and take C's escapes."""

from __future__ import annotations

import re

_ESCAPE = re.compile(rb"\\(?:([0-3][0-7]{2}|[0-7]{1,2})|[xX]([0-9a-fA-F]{1,2})|(.))", re.DOTALL)
_LETTERS = dict(zip(b"abfnrtv", b"\a\b\f\n\r\t\v", strict=True))
_WRITTEN = {byte: f"\\{byte:03o}" for byte in (*range(32), *range(127, 256))} | {
    ord(character): "\\" + letter
    for character, letter in zip("\n\r\t\"'\\", "nrt\"'\\", strict=True)
}


def unquote(written: str) -> str:
    """The content of a quoted string. Bytes that are not UTF-8 become lone surrogates."""
    if "\\" not in written:
        return written[1:-1]
    data = _ESCAPE.sub(_escaped_byte, written[1:-1].encode(errors="surrogateescape"))
    return data.decode(errors="surrogateescape")


def _escaped_byte(escape: re.Match[bytes]) -> bytes:
    octal, hexadecimal, other = escape.groups()
    if other:
        return bytes([_LETTERS.get(other[0], other[0])])
    return bytes([int(octal, 8) if octal else int(hexadecimal, 16)])


def quote(content: str) -> str:
    """The string in double quotes, in printable ASCII."""
    return f'"{content.encode(errors="surrogateescape").decode("latin-1").translate(_WRITTEN)}"'
