"""Finds the modules in a text, and drops what surrounds them.

A module starts at its header or, without one, at the first line that looks like HLO. What stands
before it on that line is a log's prefix or a comment's mark if the following lines have it too.
The scanner finds where a module ends. Every line keeps its number.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from hlotext.ir.errors import HloError, Source, Span
from hlotext.ir.strings import unquote
from hlotext.syntax.parser import has_computations
from hlotext.syntax.scanner import NAME, skip_gap

_SHAPE = r"[(\s]*+[a-z]\w*+\["
_HEADER = re.compile(
    rf"HloModule[ \t]++%?({NAME}):?(?=[ \t]*+(?:[,\n/]|\\n|\Z|ENTRY\b|%?{NAME} ?[{{(]))"
)
_STARTS_AS_HLO = re.compile(
    rf"(?i:hlo_?mod)|(?:ROOT\s++)?(?:%?{NAME}\s*+=\s*+)?(?:{_SHAPE}|{NAME}\({_SHAPE})"
)
_FIRST_LINE = re.compile(
    rf"""(?<![\w.%-])(?:ENTRY[ ]++%?{NAME}[ ]*+[{{(]
    |%?{NAME}[ ]*+(?:\{{[ ]*+$|\(%?{NAME}:{_SHAPE}|\(\)[ ]->{_SHAPE})
    |(?:ROOT[ ]++)?%?{NAME}[ ]*+={_SHAPE})""",
    re.VERBOSE | re.MULTILINE,
)
_MLIR = re.compile(
    r"\bmodule\s++(?:@|attributes\b|\{\s*+(?:func|sdy|stablehlo)\.)|\bfunc\.func\b|#loc\d*+ = "
    r'|"builtin\.module"'
)
_FENCE = re.compile(r"""(?m)^[ \t]*+(?:```|~~~|\"\"\"|''')""")
_ENTRY = re.compile(r"ENTRY[ \t]")
_LONGEST_PREFIX = 400
"""Characters. A log's time, thread and path fit easily; more is a line of some other kind."""


class Found(NamedTuple):
    """A stretch of text that starts with a module."""

    name: str
    text: Span
    is_mlir: bool = False


def find_modules(source: Source) -> list[Found]:
    text, end = source.text, len(source.text)
    first = skip_gap(text, 0, end)
    if _MLIR.match(text, first):
        return [Found("module", Span(source, first, end), is_mlir=True)]
    headers = list(_headers(text, first))
    if headers:
        ends = [header.start() for header in headers[1:]] + [end]
        pairs = zip(headers, ends, strict=True)
        return [Found(header[1], Span(source, header.start(), end)) for header, end in pairs]
    if first == end:
        raise HloError(f"{source.name} is empty: it holds no module")
    if not (has_computations(text) or _STARTS_AS_HLO.match(text, first)):
        if line := _MLIR.search(text, first):
            return [Found("module", Span(source, line.start(), end), is_mlir=True)]
        if line := _FIRST_LINE.search(text, first):
            first = line.start()
    return [Found("module", Span(source, first, end))]


def _headers(text: str, first: int) -> Iterator[re.Match[str]]:
    """Not those in comments, nor those in the strings of another module."""
    found = list(_HEADER.finditer(text, first if first < len(text) else 0))
    quotes = braces = counted = 0
    for header in found:
        if first < len(text) and _prefix_at(text, header.start()).lstrip().startswith("//"):
            continue
        if counted:
            between = text[counted : header.start()]
            quotes += between.count('"') - between.count('\\"')
            braces += between.count("{") - between.count("}")
        counted = header.end()
        if not (quotes % 2 and braces > 0):
            quotes = braces = 0
            yield header


def _prefix_at(text: str, position: int) -> str:
    return text[max(0, position - _LONGEST_PREFIX) : position].rpartition("\n")[2]


def module_text(found: Found) -> Span:
    """The module alone, in a source whose other lines are blank where that is needed."""
    source, start, end = found.text
    own_prefix, text = _prefix_at(source.text, start), source.text[start:end]
    if own_prefix.rstrip().endswith(("'", '"')) and "\\n" in text.partition("\n")[0]:
        plain = _unescaped(text, own_prefix.rstrip()[-1])
    else:
        plain = _without_prefix(text, own_prefix) if own_prefix.strip() else text
    if "<BLANKLINE>" in plain:  # As a doctest writes an empty line.
        plain = plain.replace("<BLANKLINE>", "")
    if any(mark in plain for mark in ("```", "~~~", '"""', "'''")) and (
        fence := _FENCE.search(plain)
    ):
        plain = plain[: fence.start()]
    if found.is_mlir:
        plain = _up_to_mlir_end(plain)
    if plain == text:
        return found.text
    before = "\n" * source.text.count("\n", 0, start) + " " * len(own_prefix)
    return Span(Source(source.name, before + plain), len(before), len(before + plain))


def _unescaped(text: str, quote: str) -> str:
    """A string as Python's prompt or JSON shows it. It stays one line."""
    content = re.match(rf"(?>(?:[^\\{quote}]++|\\.)*)", text)
    assert content is not None
    return unquote(f'"{content[0]}"').replace("\n", " ")


def _without_prefix(text: str, own_prefix: str) -> str:
    """A message may put words of its own before the first line, so ENTRY's line is asked first."""
    first, newline, rest = text.partition("\n")
    entry = _ENTRY.search(rest)
    # Failing that: the first line's prefix, less one word after another from its end.
    ends = [word.end() for word in re.finditer(r"\S+", own_prefix)]
    samples = [_prefix_at(rest, entry.start())] if entry else []
    for sample in [*samples, *(own_prefix[:end] for end in reversed(ends))]:
        if sample.strip() and (prefix := _pattern_of(sample)).match(rest):
            return first + newline + prefix.sub(lambda match: " " * len(match[0]), rest)
    return text


def _pattern_of(prefix: str) -> re.Pattern[str]:
    """From line to line the numbers change, and with them the padding."""
    parts = [
        "[0-9a-fx]++" if re.fullmatch(r"[0-9a-fx]*[0-9][0-9a-fx]*", part) else re.escape(part)
        for part in re.findall(r"(?<![a-z])[0-9a-fx]++(?![a-z])|[0-9]+|\S", prefix)
    ]
    return re.compile(r"(?m)^[ \t]*+" + r"[ \t]*+".join(parts))


def _up_to_mlir_end(text: str) -> str:
    """Its last line closes the module or defines a location."""
    ends = [
        match.end() for match in re.finditer(r"(?m)^[ \t]*+(?:\}(?: loc\(.*\))?|#loc.*|#-\})", text)
    ]
    is_whole = ends and "%" not in text[ends[-1] :]
    return text[: ends[-1]] if is_whole else text
