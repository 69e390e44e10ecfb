"""Runs Lark over the scanner's tokens, and gives a tree in which nothing is resolved yet."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import lark
import lark.lexer

from hlotext.ir.errors import HloError, Source, Span
from hlotext.syntax.scanner import Scanner, Token
from hlotext.syntax.tables import load_parser
from hlotext.syntax.values import value_parser

_STARTS = [
    "module",
    "lone",
    "excerpt",
    "body",
    "one_shape",
    "shapes",
    "program_shape",
    "names",
    "callees",
]
_DESCRIPTIONS = {
    "MODULE": "HloModule",
    "HEAD": "a computation",
    "TARGET": "an instruction (name = ...)",
    "SHAPE": "a shape",
    "CALL": "an opcode with its operands",
    "NAME": "an operand",
    "LABEL": "a parameter (name: shape)",
    "ATTRIBUTE": "an attribute (, key=value)",
    "_ARROW": "'->'",
    "COMMA": "','",
    "RPAR": "')'",
    "LBRACE": "'{'",
    "RBRACE": "'}'",
}


class TupleNode(NamedTuple):
    elements: list[ShapeNode]


ShapeNode = Token | TupleNode


class LongCall(NamedTuple):
    opcode: Token
    operands: list[OperandNode | InstructionNode]


class OperandNode(NamedTuple):
    shape: ShapeNode | None
    name: Token


class InstructionNode(NamedTuple):
    target: Token | None
    shape: ShapeNode | None
    call: Token | LongCall
    attributes: list[Token]


class ComputationNode(NamedTuple):
    head: Token
    result: ShapeNode | None
    instructions: list[InstructionNode]
    attributes: list[Token]


class ModuleNode(NamedTuple):
    header: tuple[Token, list[Token]] | None
    tables: Token | None
    computations: list[ComputationNode]


class _Nodes:
    """One method for each rule of the grammar. Lark calls them while it parses."""

    computations = attributes = body = excerpt = shapes = program_shape = names = callees = list
    header = tuple
    module = ModuleNode._make
    computation = ComputationNode._make
    operand = OperandNode._make
    tuple_shape = TupleNode

    def instruction(self, parts: list[Any]) -> InstructionNode:
        return InstructionNode(parts[0], parts[1], parts[2], parts[3:])

    lone = instruction

    def nested(self, parts: list[Any]) -> InstructionNode:
        return InstructionNode(None, parts[0], parts[1], [])

    def long_call(self, parts: list[Any]) -> LongCall:
        return LongCall(parts[0], parts[1:])

    def signature(self, parts: list[Any]) -> Any:
        return parts[-1]  # XLA checks only the result.

    one_shape = signature


class _ScannerAsLexer(lark.lexer.Lexer):
    def __init__(self, _configuration: Any) -> None:
        pass

    def lex(self, scanner: Any) -> Iterator[Any]:  # type: ignore[override]
        tokens: Iterator[Any] = iter(scanner)
        return tokens


@functools.cache
def _parser() -> lark.Lark:
    return load_parser(_STARTS, _Nodes(), _ScannerAsLexer, partner=value_parser)


def read_tree(span: Span, rule: str) -> Any:
    """The node for a span of text, read as one of the grammar's start rules."""
    scanner: Any = Scanner(span.source, span.start, span.end, inside=rule != "module")
    try:
        return _parser().parse(scanner, start=rule)
    except lark.UnexpectedToken as error:
        raise _syntax_error(span, error.token, error.expected) from None


def _syntax_error(whole: Span, token: Any, expected: set[str]) -> HloError:
    source = whole.source
    choices = [text for name, text in _DESCRIPTIONS.items() if name in expected]
    needed = " or ".join(choices) or "the end"
    if not isinstance(token, Token):
        end = len(source.text[: whole.end].rstrip())
        message = f"the text ends where {needed} is needed; is it cut off?"
        return HloError(message, at=Span(source, end, end))
    found = source.text[token.start : token.end].partition("\n")[0]
    found = found if len(found) <= 40 else found[:37] + "..."
    message = f"needs {needed}, but found '{found}'{_hint(source, token, expected)}"
    return HloError(message, at=Span(source, token.start, token.end))


def _hint(source: Source, token: Token, expected: set[str]) -> str:
    if token.type == "RBRACE" and expected == {"TARGET"}:
        return "; a computation cannot be empty"
    if token.type == "NAME" and "CALL" in expected:
        rest = source.text[token.end : token.end + 80]
        return "; this [ is never closed" if re.match(r"\[", rest) else ""
    return ""
