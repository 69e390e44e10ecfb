"""`:help OPCODE`: an op's meaning, its attributes, and an example that is run on the spot."""

from __future__ import annotations

import dataclasses
import inspect
import re
from collections.abc import Callable
from pathlib import Path

from hlotext.ir import ops
from hlotext.ir.dtypes import Kind
from hlotext.ir.ops.elementwise import Elementwise


def explain_op(opcode: str, run: Callable[[str], str]) -> str:
    kind = ops.BY_OPCODE[opcode]
    lines = f"{opcode}: {inspect.cleandoc(kind.__doc__ or '')}".splitlines()
    names = [
        name if f.default is dataclasses.MISSING else f"[{name}]" for name, f in kind.fields.items()
    ]
    if names and kind not in (ops.Parameter, ops.Constant):
        lines.append(f"Attributes: {' '.join(names)}")
    script = example_of(opcode)
    return "\n".join(
        [
            *(f"// {line}".rstrip() for line in lines),
            script,
            *(f"// {line}" for line in run(script).splitlines()),
        ]
    )


def example_of(opcode: str) -> str:
    """One line of op_examples.hlo, after the lines that it refers to."""
    text = Path(__file__).with_name("op_examples.hlo").read_text()
    lines = {
        line.split()[0]: line for line in text.splitlines() if line and not line.startswith("//")
    }
    found = (line for line in lines.values() if re.match(rf"\S+ = (?:.*? )?{opcode}\(", line))
    last = next(found, None) or _elementwise_example(opcode)
    needed = [last]
    for name, line in reversed(lines.items()):
        if line is not last and any(
            re.search(rf"[(=,{{] ?{name}\b(?![=(\[-])", user) for user in needed
        ):
            needed.append(line)
    return "\n".join(reversed(needed))


def _elementwise_example(opcode: str) -> str:
    kind = ops.BY_OPCODE[opcode]
    assert issubclass(kind, Elementwise), opcode
    operands = ("xs", "ys") if Kind.FLOAT in kind.accepts else ("ints", "counts")
    return f"result = {opcode}({', '.join(operands[: kind.arity])})"
