"""Finds the first instruction that makes a NaN which reaches a result.

Every NaN carries a mark that says where it was made, so one that a select drops blames nothing.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hlotext.analysis.sources import SourceLines, op_name
from hlotext.analysis.work import CALLERS
from hlotext.backend.driver import prepared
from hlotext.data.display import show_array
from hlotext.interpreter.machine import Interpreter, Value, arrays_of
from hlotext.ir import dtypes, ops
from hlotext.ir.attributes import Array
from hlotext.ir.errors import HloError
from hlotext.ir.module import Instruction, Module
from hlotext.ir.ops.base import Trait
from hlotext.ir.shapes import Shape
from hlotext.runtime.executable import Options, Signature, nest
from hlotext.syntax.header import device_counts
from hlotext.syntax.printer import Printer

_CLEAN = np.int64(2**63 - 1)
_INDEX_BITS = 36
"""A mark is the number of an origin, then the element's row-major index. Earlier marks are less."""
_PASS_ON = (
    *CALLERS,
    ops.Fusion,
    ops.Tuple,
    ops.GetTupleElement,
    ops.Copy,
    ops.OptBarrier,
    ops.AsyncDone,
)
_MOVE = (
    *(ops.Broadcast, ops.Reshape, ops.Transpose, ops.Slice, ops.Reverse, ops.Concatenate, ops.Pad),
    *(ops.DynamicSlice, ops.DynamicUpdateSlice, ops.Gather, ops.Select),
)


class _Marked(np.ndarray):
    marks: Array | None = None


@dataclass(frozen=True)
class NanOrigin:
    """`str` gives the report."""

    name: str
    index: tuple[int, ...]
    _report: str

    def __str__(self) -> str:
        return self._report


def _is_inexact(x: Array) -> bool:
    dtype = dtypes.from_numpy(x.dtype)
    return dtype is not None and (dtype.is_float or dtype.is_complex)


def _marks(x: Array) -> Array:
    marks = getattr(x, "marks", None)
    return np.broadcast_to(_CLEAN, x.shape) if marks is None else marks


class _Tracer(Interpreter):
    def __init__(self) -> None:
        super().__init__(Options())
        self._plain = Interpreter(Options())
        self.origins: list[tuple[Instruction, list[Array], tuple[int, ...]]] = []

    def evaluate(self, instruction: Instruction, operands: Sequence[Value]) -> Value:
        if isinstance(instruction.op, _PASS_ON):
            return super().evaluate(instruction, operands)
        marked = arrays_of(tuple(operands))
        plain = iter(map(np.asarray, marked))
        result = self._plain.evaluate(
            instruction, [nest(x.shape, plain) for x in instruction.operands]
        )
        return nest(
            instruction.shape, (self.mark(instruction, marked, x) for x in arrays_of(result))
        )

    def mark(self, i: Instruction, operands: list[Array], result: Array) -> Array:
        if not _is_inexact(result) or not (is_nan := np.isnan(result)).any():
            return result
        marks = np.where(is_nan, self._inherited(i, operands), _CLEAN)
        if (is_new := is_nan & (marks == _CLEAN)).any():
            own = np.arange(result.size).reshape(result.shape) + (len(self.origins) << _INDEX_BITS)
            self.origins.append((i, list(map(np.asarray, operands)), result.shape))
            marks = np.where(is_new, own, marks)
        marked = result.view(_Marked)
        marked.marks = marks
        return marked

    def _inherited(self, i: Instruction, operands: list[Array]) -> Any:
        op, marks = i.op, [_marks(x) for x in operands]
        if isinstance(op, _MOVE):
            moved = [
                m if _is_inexact(x) else np.asarray(x) for x, m in zip(operands, marks, strict=True)
            ]
            return self._plain.evaluate(i, moved)
        if Trait.ELEMENTWISE in op.traits:
            return functools.reduce(np.minimum, marks)
        if isinstance(op, ops.Reduce) and isinstance(i.shape, Shape):
            return np.minimum(marks[0].min(op.dimensions, initial=_CLEAN), marks[1])
        if isinstance(op, ops.Dot):
            return _through_dot(op, *marks)
        return min((m.min(initial=_CLEAN) for m in marks), default=_CLEAN)


def _through_dot(op: ops.Dot, lhs: Array, rhs: Array) -> Array:
    sides, count = [], len(op.lhs_batch_dims)
    for x, batch, summed in (
        (lhs, op.lhs_batch_dims, op.lhs_contracting_dims),
        (rhs, op.rhs_batch_dims, op.rhs_contracting_dims),
    ):
        ordered = np.moveaxis(x, summed + batch, range(len(summed) + count))
        sides.append(np.asarray(ordered.min(tuple(range(len(summed))), initial=_CLEAN)))
    left, right = sides
    spread_left = left.reshape(left.shape + (1,) * (right.ndim - count))
    spread_right = np.expand_dims(right, tuple(range(count, left.ndim)))
    return np.asarray(np.minimum(spread_left, spread_right))


def first_nan(module: Module, *args: Any) -> NanOrigin | None:
    """None if no result holds a NaN."""
    if device_counts(module) != (1, 1):
        raise HloError("the search for a NaN runs on one device, but the module has several")
    prepared(module, "interpreter", Options())
    tracer, flat = _Tracer(), iter(Signature.of(module).flatten(args))
    with np.errstate(all="ignore"):
        arguments = [
            nest(p.shape, (tracer.mark(p, [], x) for x in flat)) for p in module.entry.parameters
        ]
        results = arrays_of(tracer.call(module.entry, arguments))
    mark = int(min((_marks(x).min(initial=_CLEAN) for x in results), default=_CLEAN))
    if mark == _CLEAN:
        return None
    instruction, operands, dims = tracer.origins[mark >> _INDEX_BITS]
    index = tuple(map(int, np.unravel_index(mark % (1 << _INDEX_BITS), dims)))
    return NanOrigin(instruction.name, index, _report(module, instruction, operands, index))


def _report(module: Module, i: Instruction, operands: list[Array], index: tuple[int, ...]) -> str:
    owner = next(c for c in module.computations if i in c.instructions)
    verb = "makes" if operands else "holds"
    lines = [
        f"{i.span.location + ': ' if i.span else ''}{i.name}, in {owner.name}, {verb} the "
        "first NaN "
        f"that reaches a result" + f", at {list(index)}" * bool(index),
        f"  {Printer(module.computations, brief=True).instruction(i)}",
    ]
    for x, value in zip(i.operands, operands, strict=False):
        if Trait.ELEMENTWISE in i.op.traits and value.ndim:
            lines.append(f"  {x.name}{list(index)} = {value[index]}")
        else:
            lines.append(f"  {x.name} = {show_array(value)}")
    found = [text for text in (SourceLines(module).python_line(i), op_name(i)) if text]
    return "\n".join(lines + [f"  from {', '.join(found)}"] * bool(found))
