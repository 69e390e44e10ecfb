"""Writes a loop over blocks of keys, whose body computes a softmax's values for one block.

Every value there has the same axes: the batch, the queries, the keys. So all its steps work on the
same rows, and while-fusion can run the whole loop for a few rows at a time.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from hlotext.ir import dtypes, ops
from hlotext.ir.dtypes import DType
from hlotext.ir.emitter import Emitter, index_type
from hlotext.ir.module import Computation, Instruction
from hlotext.ir.patterns import accumulation_type
from hlotext.ir.shapes import Shape, TupleShape
from hlotext.passes.queries import is_elementwise, replaced
from hlotext.passes.streaming.labels import Labels, Value, arranged
from hlotext.passes.streaming.softmax import Product, Softmax, Sum
from hlotext.rounding import ceil_div

Import = Callable[[Instruction], Instruction]
"""From an instruction of the softmax's own computation to its value in another."""


class Scope(Emitter):
    """A computation whose one parameter is a tuple, which grows by what it reads from outside."""

    def __init__(self, outer: Emitter, outer_import: Import) -> None:
        super().__init__(outer.origin)
        self._outer_import, self._imported = outer_import, dict[Instruction, Instruction]()
        self.tuple_parameter = self.parameter(TupleShape(()))
        self.arguments: list[Instruction] = []
        self.received: list[Instruction] = []

    def receive(self, argument: Instruction) -> Instruction:
        self.arguments.append(argument)
        self.tuple_parameter.shape = TupleShape(tuple(x.shape for x in self.arguments))
        self.received.append(self.element(self.tuple_parameter, len(self.received)))
        return self.received[-1]

    def imported(self, x: Instruction) -> Instruction:
        if isinstance(x.op, ops.Constant) and x.array.size == 1:
            return self.emit(x.op, x.shape)
        if x not in self._imported:
            self._imported[x] = self.receive(self._outer_import(x))
        return self._imported[x]


class KeyLoop(Scope):
    """The last block is moved back to end with the keys, so it may overlap the one before."""

    def __init__(self, outer: Emitter, outer_import: Import, softmax: Softmax, size: int) -> None:
        super().__init__(outer, outer_import)
        self._outer, self._softmax, self._size = outer, softmax, size
        self._key, self._batch = softmax.key, softmax.batch
        self._labels = (*softmax.rows, softmax.key)
        self._dims = (*(label.size for label in softmax.rows), size)
        self._rounds = ceil_div(self._key.size, size)
        self._round = self.receive(outer.scalar(0, index_type(self._key.size + size)))
        start = self.multiply(self._round, size)
        self._start = self.binary(ops.Minimum(), start, self._key.size - size)
        self.known: dict[Value, Instruction] = {}

    def run(self, ends: Sequence[Instruction]) -> list[Instruction]:
        """`ends` are the next values of the first variables received. Gives their last."""
        state = [self.plus(self._round, 1), *ends, *self.received[1 + len(ends) :]]
        body, outer = self.finish("keys", self.tuple(state)), self._outer
        start = outer.tuple(self.arguments)
        loop = outer.emit(ops.While(self._condition(), body), start.shape, start)
        return [outer.element(loop, 1 + number) for number in range(len(ends))]

    def _condition(self) -> Computation:
        def goes_on(b: Emitter, state: Instruction) -> Instruction:
            return b.compare("LT", b.element(state, 0), self._rounds)

        return self.computation("more_keys", [self.tuple_parameter.shape], goes_on)

    def block(self, value: Value) -> Instruction:
        if value not in self.known:
            self.known[value] = self._compute(value)
        return self.known[value]

    def _compute(self, value: Value) -> Instruction:
        i = value.instruction
        if product := self._softmax.products.get(value):
            return self._scores(i, product)
        if value not in self._softmax.parts:
            return self._read(value, self._labels)
        operands = [self.block(x) for x in self._softmax.parts[value]]
        if not is_elementwise(i):
            return operands[0]
        self.origin = i
        return self.add(i.op, *operands, shape=Shape(i.dtype, self._dims), name=i.name)

    def _read(self, value: Value, wanted: Labels) -> Instruction:
        i, axes = value
        if isinstance(i.op, ops.Iota) and axes[i.op.iota_dimension] == (self._key,):
            return self.convert(self._positions(wanted), i.dtype)
        key_axis = axes.index((self._key,)) if (self._key,) in axes else None
        dims = i.dims if key_axis is None else replaced(i.dims, key_axis, self._size)
        if isinstance(i.op, ops.Iota):
            x = self.iota(i.dtype, dims, i.op.iota_dimension)
        elif key_axis is None:
            x = self.imported(i)
        else:
            zero = self.scalar(0, self._start.dtype)
            starts = [self._start if axis == key_axis else zero for axis in range(len(dims))]
            x = self.add(ops.DynamicSlice(dims), self.imported(i), *starts)
        return arranged(self, x, value.labels, wanted, {self._key: self._size})

    def _positions(self, wanted: Labels) -> Instruction:
        dims = [self._size if label is self._key else label.size for label in wanted]
        return self.plus(self.iota(self._start.dtype, dims, wanted.index(self._key)), self._start)

    def _scores(self, dot: Instruction, product: Product) -> Instruction:
        self.origin, batch, rank = dot, tuple(range(len(self._batch))), len(self._dims) - 1
        queries = self._read(product.queries, (*self._softmax.rows, *product.summed))
        keys = self._read(product.keys, (*self._batch, self._key, *product.summed))
        op = dot.op.replace(
            lhs_batch_dims=batch,
            rhs_batch_dims=batch,
            lhs_contracting_dims=tuple(range(rank, len(queries.dims))),
            rhs_contracting_dims=tuple(range(len(batch) + 1, len(keys.dims))),
        )
        return self.add(op, queries, keys, shape=Shape(dot.dtype, self._dims), name=dot.name)

    def counted_once(self, weights: Instruction) -> Instruction:
        """A key that is in two blocks gets half its weight in each.

        A weight of zero in one of them would turn an infinite value into NaN.
        """
        if not (overlap := self._rounds * self._size - self._key.size):
            return weights
        offsets = self.minus(self._positions(self._labels), self._key.size - self._size)
        unsigned = dtypes.U32 if offsets.dtype is dtypes.S32 else dtypes.U64
        is_twice = self.compare("LT", self.convert(offsets, unsigned), overlap)
        return self.multiply(weights, self.select(is_twice, self.full_like(weights, 0.5), 1))

    def partial_sum(self, total: Sum, weights: Instruction) -> Instruction:
        """Of this block's keys, with the axes of `labels_of`."""
        i, rank = total.result.instruction, len(self._dims) - 1
        self.origin, dtype, labels = i, sum_type(total), labels_of(self._softmax, total)
        if total.values is None:
            return self.sum(self.convert(weights, dtype), [rank])
        values = self._read(total.values, (*self._batch, self._key, *labels[rank:]))
        batch = tuple(range(len(self._batch)))
        op = i.op.replace(
            lhs_batch_dims=batch,
            rhs_batch_dims=batch,
            lhs_contracting_dims=(rank,),
            rhs_contracting_dims=(len(batch),),
        )
        shape = Shape(dtype, tuple(label.size for label in labels))
        return self.add(op, weights, values, shape=shape, name=i.name)


def labels_of(softmax: Softmax, total: Sum) -> Labels:
    """The rows, and then what only the values have."""
    rows = softmax.rows
    return rows + tuple(label for label in total.result.labels if label not in rows)


def sum_type(total: Sum) -> DType:
    return accumulation_type(total.result.instruction)
