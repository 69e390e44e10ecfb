"""Where one entry at the prompt ends."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from hlotext.syntax.scanner import COMMENT, STRING

_IGNORED = re.compile(f"{STRING}|{COMMENT}")
_HAS_HEADER = re.compile(r"\s*HloModule\b")


def _depth(code: str) -> int:
    return sum(map(code.count, "{([")) - sum(map(code.count, "})]"))


def is_complete(text: str) -> bool:
    """Brackets are closed, no comma dangles, and a module has reached the end of its entry."""
    if text.lstrip().startswith(":"):
        return True
    code = _IGNORED.sub(lambda match: "" if match[0][0] == "/" else '""', text).rstrip()
    if _HAS_HEADER.match(code) and not re.search(r"(?s)\bENTRY\b.*\{", code):
        return False
    return _depth(code) <= 0 and not code.endswith((",", "=")) and "/*" not in code


def statements(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    """Each with the number of its first line. A command ends whatever is unfinished before it."""
    pending: list[str] = []
    first = depth = 0
    for number, line in enumerate(lines, 1):
        if pending and line.lstrip().startswith(":"):
            yield first, "\n".join(pending)
            pending = []
        if not pending:
            first, depth = number, 0
        pending.append(line.rstrip("\n"))
        depth += _depth(_IGNORED.sub("", line))
        if (depth <= 0 or line.lstrip().startswith(":")) and is_complete("\n".join(pending)):
            yield first, "\n".join(pending)
            pending = []
    if pending:
        yield first, "\n".join(pending)
