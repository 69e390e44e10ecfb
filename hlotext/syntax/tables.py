"""Lark parsers for parts of grammar.lark, with their tables kept on disk."""

from __future__ import annotations

import io
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import lark

from hlotext import cache

GRAMMAR = Path(__file__).parent.parent / "grammar.lark"


def load_parser(
    starts: list[str], builder: object, lexer: Any, partner: Callable[[], object] = lambda: None
) -> lark.Lark:
    """`builder` has a method for each rule, which Lark calls while it parses.

    `partner` loads another parser. It is called if the cache is empty, so that the first parse
    builds all tables, and no later one stalls.
    """
    grammar = GRAMMAR.read_text()

    def tables() -> bytes:
        partner()
        parser = lark.Lark(grammar, parser="lalr", lexer=lexer, start=starts, transformer=builder)
        parser.save(file := io.BytesIO())
        return file.getvalue()

    # Building the tables takes longer than all else that a small command does.
    key = cache.key_of(grammar, repr((starts, lexer, type(builder))), lark.__version__, sys.version)
    return lark.Lark.load(io.BytesIO(cache.cached(key, tables)))
