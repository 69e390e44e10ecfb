"""Errors that input can cause, and the places in the user's text that they point to."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True, eq=False)
class Source:
    """The text that a module was read from."""

    name: str
    text: str


class Span(NamedTuple):
    """Characters start to end of a source."""

    source: Source
    start: int
    end: int

    @property
    def line(self) -> int:
        return self.source.text.count("\n", 0, self.start) + 1

    @property
    def column(self) -> int:
        return self.start - self.source.text.rfind("\n", 0, self.start)

    @property
    def location(self) -> str:
        return f"{self.source.name}:{self.line}:{self.column}"


class HloError(Exception):
    """Base of every error that input can cause."""

    def __init__(
        self, message: str, at: Span | None = None, note: tuple[Span | None, str] | None = None
    ) -> None:
        super().__init__(message)
        self.message = message
        self.at = at
        self.note = note

    def __str__(self) -> str:
        return f"{self.at.location}: error: {self.message}" if self.at else self.message


class ShapeError(HloError):
    """An op's shape rule refused its operands. The verifier adds the place."""

    def __init__(
        self,
        message: str,
        at: Span | None = None,
        note: tuple[Span | None, str] | None = None,
        operand: int | None = None,
    ) -> None:
        super().__init__(message, at, note)
        self.operand = operand
        """The number of the operand that is at fault, if one is."""
