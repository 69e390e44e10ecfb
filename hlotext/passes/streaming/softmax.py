"""Finds sums that a softmax weighs: attention, logsumexp, mixtures.

    peak = max(s) over the keys          s is made by elementwise ops and matrix products
    e = exp(s - shift)                   shift has one value a row, and needs the peak
    sum(w) or dot(w, values)             w is linear in e

Nothing here depends on how such a sum is then computed.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hlotext.ir import dtypes, ops
from hlotext.ir.module import Computation, Instruction
from hlotext.ir.patterns import simple_reducer
from hlotext.ir.shapes import Shape
from hlotext.passes.queries import is_elementwise, other_axes, uniform_value
from hlotext.passes.streaming.labels import (
    Label,
    Labels,
    Value,
    as_user_of,
    is_view,
    joined,
    new_axes,
    operands_of,
)

_FLOATS = (dtypes.F16, dtypes.BF16, dtypes.F32, dtypes.F64)
"""In a narrower type a weight that is not yet divided by the sum would round quite differently."""
_MAX_PARTS = 200
"""JAX's attention with every kind of mask has about 60. They are visited by recursion."""
_MAX_SHIFTS = 2
"""exp(log_softmax(s)) has the peak, and the logarithm of the sum."""
_FEW_ROWS = 16
"""An array of no more rows, such as a mask of padding, is best computed once, ahead of the rest."""


class NoMatch(Exception):
    pass


class Product(NamedTuple):
    """A dot that gives scores. Only its `keys` operand has the key axis."""

    queries: Value
    keys: Value
    summed: Labels


class Scale(NamedTuple):
    """A value for each row that is known only after the last key, such as the sum of e."""

    op: ops.Op
    by: Value


class Source(NamedTuple):
    """Where weights come from."""

    exponential: Value
    shifts: tuple[Value, ...]
    """What was subtracted from the scores, in order."""
    scales: tuple[Scale, ...] = ()


class Sum(NamedTuple):
    result: Value
    weights: Value
    values: Value | None
    """The other operand of a dot; None for a reduce."""
    source: Source


def is_peak(i: Instruction) -> bool:
    """Whether it is the maximum along one axis."""
    if not isinstance(i.op, ops.Reduce) or not isinstance(i.shape, Shape):
        return False
    count = sum(i.operands[0].dims[axis] > 1 for axis in i.op.dimensions)
    is_maximum = isinstance(simple_reducer(i.op.to_apply), ops.Maximum)
    return count == 1 and is_maximum and i.dtype in _FLOATS


class Softmax:
    """Raises NoMatch unless the scores and the weights serve nothing but the peak and the sums."""

    def __init__(self, peak: Instruction, computation: Computation) -> None:
        assert isinstance(peak.op, ops.Reduce)
        axes = new_axes(peak.operands[0].dims)
        self.scores = Value(peak.operands[0], axes)
        self.peak = Value(peak, _without(axes, peak.op.dimensions))
        self.key: Label = joined([axes[axis] for axis in peak.op.dimensions])[0]
        self.later = _dependents(peak, computation)
        """The peak, and all that needs it."""
        self._users, self._root = computation.users(), computation.root
        self.sources = list(self._find_sources(_without_views(self.scores), ()))
        if not self.sources:
            raise NoMatch
        self.sums: list[Sum] = []
        self.unscaled: dict[Value, Value] = {}
        """For weights that are scaled, the weights before that."""
        for source in self.sources:
            self._follow(source.exponential, source, 0)
        self.parts: dict[Value, list[Value]] = {}
        """What is computed for a block of keys as it is for all, with its operands."""
        self.products: dict[Value, Product] = {}
        for value in (self.scores, *(x.weights for x in self.sums)):
            self._collect(value)
        self._check_nothing_escapes()

    @property
    def batch(self) -> Labels:
        """The rows' labels that keys or values have too: each has matrices of its own."""
        operands = [x.keys for x in self.products.values()] + [x.values for x in self.sums]
        shared = {label for x in operands if x for label in x.labels}
        return tuple(label for label in self.peak.labels if label in shared)

    @property
    def rows(self) -> Labels:
        batch = self.batch
        return batch + tuple(label for label in self.peak.labels if label not in batch)

    def _find_sources(self, value: Value, shifts: tuple[Value, ...]) -> Iterator[Source]:
        for x, user in self._readers(value):
            if isinstance(user.op, ops.Exponential) and shifts:
                yield Source(Value(user, x.axes), shifts)
            elif isinstance(user.op, ops.Subtract) and len(shifts) < _MAX_SHIFTS:
                first, second = user.operands
                if first is x.instruction and second in self.later:
                    shift = self._row_value(Value(second, x.axes))
                    yield from self._find_sources(Value(user, x.axes), (*shifts, shift))

    def _readers(self, value: Value) -> Iterator[tuple[Value, Instruction]]:
        """The users of the value and of its views, each with the one that it reads."""
        waiting = [value]
        for x in waiting:
            for user in self._users[x.instruction]:
                if is_view(user) and (view := as_user_of(x, user)):
                    waiting.append(view)
                else:
                    yield x, user

    def _row_value(self, value: Value) -> Value:
        """What was broadcast along the keys."""
        while self.key in value.labels:
            operands = operands_of(value)
            if not operands or is_elementwise(value.instruction):
                raise NoMatch
            value = operands[0]
        return value

    def _follow(self, weights: Value, source: Source, depth: int) -> None:
        x = weights.instruction
        if x.dtype not in _FLOATS or not self._users[x] or depth > _MAX_PARTS:
            raise NoMatch
        for user in dict.fromkeys(self._users[x]):
            if user.operands.count(x) > 1:
                raise NoMatch
            if isinstance(user.op, ops.Reduce):
                self.sums.append(self._reduction(user, user.op, weights, source))
            elif isinstance(user.op, ops.Dot):
                self.sums.append(self._weighted(user, user.op, weights, source))
            elif (following := as_user_of(weights, user)) and _is_linear(user, x):
                late = [y for y in user.operands if y is not x and y in self.later]
                if late and isinstance(user.op, ops.Select):
                    raise NoMatch
                new = [Scale(user.op, self._row_value(Value(y, weights.axes))) for y in late]
                if new:
                    self.unscaled[following] = weights
                self._follow(following, source._replace(scales=(*source.scales, *new)), depth + 1)
            else:
                raise NoMatch

    def _reduction(
        self, reduce: Instruction, op: ops.Reduce, weights: Value, source: Source
    ) -> Sum:
        is_sum = isinstance(simple_reducer(op.to_apply), ops.Add)
        summed = joined([weights.axes[axis] for axis in op.dimensions])
        if not is_sum or summed != (self.key,) or uniform_value(reduce.operands[1]) != 0:
            raise NoMatch
        return Sum(Value(reduce, _without(weights.axes, op.dimensions)), weights, None, source)

    def _weighted(self, dot: Instruction, op: ops.Dot, weights: Value, source: Source) -> Sum:
        side = dot.operands.index(weights.instruction)
        sides = [
            (op.lhs_batch_dims, op.lhs_contracting_dims),
            (op.rhs_batch_dims, op.rhs_contracting_dims),
        ]
        (batch, summed), other = sides[side], dot.operands[1 - side]
        is_over_keys = joined([weights.axes[axis] for axis in summed]) == (self.key,)
        is_float = dot.dtype in _FLOATS and other.dtype in _FLOATS
        if not is_over_keys or not is_float or other in self.later or not other.shape.nbytes:
            raise NoMatch
        axes, paired = list(new_axes(other.dims)), sum(sides[1 - side], ())
        for theirs, own in zip(paired, batch + summed, strict=True):
            axes[theirs] = weights.axes[own]
        free = [_without(weights.axes, batch + summed), _without(axes, paired)]
        result = (*(weights.axes[axis] for axis in batch), *free[side], *free[1 - side])
        return Sum(Value(dot, result), weights, Value(other, tuple(axes)), source)

    def _collect(self, value: Value) -> None:
        if value in self.parts or value in self.products or self.key not in value.labels:
            return
        i = value.instruction
        if (self.key,) not in value.axes or len(self.parts) > _MAX_PARTS:
            raise NoMatch
        is_small = i.array.size <= _FEW_ROWS * self.key.size
        if is_small and i.array.size < self.scores.instruction.array.size:
            return
        if isinstance(i.op, ops.Dot) and (product := self._product(value, i.op)):
            self.products[value] = product
        elif (operands := operands_of(value)) and all(map(self._has_key_apart, operands)):
            self.parts[value] = operands
            for operand in operands:
                self._collect(operand)
        elif i in self.later:
            raise NoMatch

    def _has_key_apart(self, value: Value) -> bool:
        return self.key not in value.labels or (self.key,) in value.axes

    def _product(self, value: Value, op: ops.Dot) -> Product | None:
        dot, count = value.instruction, len(op.lhs_batch_dims)
        summed = new_axes([dot.operands[0].dims[axis] for axis in op.lhs_contracting_dims])
        free, operands = iter(value.axes[count:]), []
        for x, paired in (
            (dot.operands[0], op.lhs_batch_dims + op.lhs_contracting_dims),
            (dot.operands[1], op.rhs_batch_dims + op.rhs_contracting_dims),
        ):
            known = dict(zip(paired, value.axes[:count] + summed, strict=True))
            axes = [known[axis] if axis in known else next(free) for axis in range(len(x.dims))]
            operands.append(Value(x, tuple(axes)))
        queries, keys = sorted(operands, key=lambda x: self.key in x.labels)
        is_product = self.key not in queries.labels and keys.instruction.shape.nbytes
        return Product(queries, keys, joined(summed)) if is_product else None

    def _check_nothing_escapes(self) -> None:
        """Scores that exist whole for another user would only be computed twice."""
        inside = {x.instruction for x in (*self.parts, self.peak, *(y.result for y in self.sums))}
        waiting = [x.instruction for x in (*self.products, *(y.exponential for y in self.sources))]
        seen, ends = set(waiting), {x.result.instruction for x in self.sums}
        for i in waiting:
            if i is self._root or not inside.issuperset(self._users[i]):
                raise NoMatch
            new = set(self._users[i]) - seen - ends - {self.peak.instruction}
            seen |= new
            waiting += new


def _without_views(value: Value) -> Value:
    while is_view(value.instruction) and (operands := operands_of(value)):
        value = operands[0]
    return value


def _is_linear(user: Instruction, x: Instruction) -> bool:
    """Whether scaling a row of x scales that row of the user alike."""
    match user.op:
        case ops.Reshape() | ops.Transpose() | ops.Convert() | ops.Multiply():
            return True
        case ops.Divide():
            return user.operands[0] is x
        case ops.Select():
            return all(y is x or uniform_value(y) == 0 for y in user.operands[1:])
    return False


def _without(axes: Sequence[Labels], removed: Sequence[int]) -> tuple[Labels, ...]:
    return tuple(axes[axis] for axis in other_axes(len(axes), removed))


def _dependents(first: Instruction, computation: Computation) -> set[Instruction]:
    found = {first}
    for i in computation.instructions:
        if not found.isdisjoint(i.operands):
            found.add(i)
    return found


def size_of(labels: Labels) -> int:
    return math.prod(label.size for label in labels)
