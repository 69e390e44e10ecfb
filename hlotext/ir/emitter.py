"""A builder with a short method for each op that passes often write."""

from __future__ import annotations

import builtins
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from hlotext.ir import dtypes, metadata, ops
from hlotext.ir.attributes import Padding, SliceRange
from hlotext.ir.builder import Builder
from hlotext.ir.dtypes import DType
from hlotext.ir.module import NO_ANNOTATIONS, Computation, Instruction
from hlotext.ir.placement import placement
from hlotext.ir.shapes import AnyShape, Shape, TupleShape

Operand = Instruction | complex
"""A number stands for an array of it, like the other operand."""
State = Sequence[Instruction]


class Emitter(Builder):
    def emit(self, op: ops.Op, shape: AnyShape, *operands: Instruction) -> Instruction:
        return self.add(op, *operands, shape=shape)

    def inline(
        self, computation: Computation, arguments: State, call: Mapping[str, Any] = NO_ANNOTATIONS
    ) -> Instruction:
        """`call` holds the annotations of the call, whose scope and source line the copies take."""
        return self.copy_instructions(computation, arguments, call)[computation.root]

    def copy_instructions(
        self, computation: Computation, arguments: State, call: Mapping[str, Any] = NO_ANNOTATIONS
    ) -> dict[Instruction, Instruction]:
        copies: dict[Instruction, Instruction] = {}
        for old in computation.instructions:
            op, operands = old.op, builtins.tuple([copies[x] for x in old.operands])
            if isinstance(op, ops.Parameter):
                copies[old] = arguments[op.number]
            elif isinstance(op, ops.GetTupleElement) and isinstance(operands[0].op, ops.Tuple):
                copies[old] = operands[0].operands[op.index]
            else:
                if isinstance(op, ops.Bitcast):
                    operands = (self.in_layout_of(old.operands[0], *operands),)
                notes = metadata.inside_call(old.annotations, call)
                new = Instruction(old.name, old.shape, op, operands, notes, old.span)
                copies[old] = self.append(new)
        return copies

    def in_layout_of(self, old: Instruction, new: Instruction) -> Instruction:
        """A bitcast's value depends on its operand's layout, so that must outlive a rewrite."""
        if placement(old.array) == placement(new.array):
            return new
        # Not by `append`, where a rule could drop the copy again.
        self.instructions.append(Instruction("copy", old.shape, ops.Copy(), (new,), span=old.span))
        return self.instructions[-1]

    def computation(
        self, name: str, shapes: Iterable[AnyShape], build: Callable[..., Instruction]
    ) -> Computation:
        """`build` takes a new emitter and the parameters, and gives the root."""
        inner = Emitter(self.origin)
        return inner.finish(name, build(inner, *map(inner.parameter, shapes)))

    def loop(
        self,
        state: State,
        goes_on: Callable[[Emitter, State], Instruction],
        step: Callable[[Emitter, State], State],
        names: builtins.tuple[str, str] = ("condition", "body"),
    ) -> list[Instruction]:
        start = self.tuple(state)
        condition = self.computation(
            names[0], [start.shape], lambda b, x: goes_on(b, b.elements(x))
        )
        body = self.computation(
            names[1], [start.shape], lambda b, x: b.tuple(step(b, b.elements(x)))
        )
        return self.elements(self.emit(ops.While(condition, body), start.shape, start))

    def counted_loop(
        self, count: int, state: State, step: Callable[[Emitter, Instruction, State], State]
    ) -> list[Instruction]:
        """`step` also gets the number of the round, from 0."""
        return self.loop(
            [self.scalar(0, index_type(count)), *state],
            lambda b, s: b.compare("LT", s[0], count),
            lambda b, s: [b.plus(s[0], 1), *step(b, s[0], s[1:])],
        )[1:]

    def tuple(self, elements: Iterable[Instruction]) -> Instruction:
        return self.add(ops.Tuple(), *elements)

    def one_or_tuple(self, shape: AnyShape, elements: State) -> Instruction:
        return self.tuple(elements) if isinstance(shape, TupleShape) else elements[0]

    def element(self, x: Instruction, index: int) -> Instruction:
        if isinstance(x.op, ops.Tuple):
            return x.operands[index]
        return self.add(ops.GetTupleElement(index), x)

    def element_shapes(self, x: Instruction) -> Sequence[AnyShape]:
        return x.shape.elements if isinstance(x.shape, TupleShape) else [x.shape]

    def elements(self, x: Instruction) -> list[Instruction]:
        """Those of a tuple; an array is its own only element."""
        if isinstance(x.shape, Shape):
            return [x]
        return [self.element(x, index) for index in range(len(x.shape.elements))]

    def leaves(self, x: Instruction) -> list[Instruction]:
        if isinstance(x.shape, Shape):
            return [x]
        return [leaf for element in self.elements(x) for leaf in self.leaves(element)]

    def nest(self, shape: AnyShape, leaves: Iterable[Instruction]) -> Instruction:
        remaining = iter(leaves)
        if isinstance(shape, Shape):
            return next(remaining)
        return self.tuple([self.nest(element, remaining) for element in shape.elements])

    def zeros(self, shape: AnyShape) -> Instruction:
        if isinstance(shape, TupleShape):
            return self.tuple([self.zeros(element) for element in shape.elements])
        if not shape.dtype.has_data:
            return self.add(ops.AfterAll())
        return self.full(0, shape.dtype, shape.dims)

    def full(self, value: complex, dtype: DType, dims: Sequence[int]) -> Instruction:
        return self.broadcast(self.scalar(value, dtype), dims)

    def full_like(self, x: Instruction, value: complex) -> Instruction:
        return self.full(value, x.dtype, x.dims)

    def iota(self, dtype: DType, dims: Sequence[int], axis: int) -> Instruction:
        return self.emit(ops.Iota(axis), Shape(dtype, builtins.tuple(dims)))

    def positions(self, dtype: DType, dims: Sequence[int]) -> Instruction:
        """Each element's row-major offset."""
        return self.reshape(self.iota(dtype, [int(np.prod(dims))], 0), dims)

    def broadcast(
        self, x: Instruction, dims: Sequence[int], axes: Iterable[int] = ()
    ) -> Instruction:
        op, shape = ops.Broadcast(builtins.tuple(axes)), x.array.with_dims(dims)
        if shape.dims == x.dims and op.dimensions == builtins.tuple(range(shape.rank)):
            return x
        return self.emit(op, shape, x)

    def reshape(self, x: Instruction, dims: Iterable[int]) -> Instruction:
        shape = x.array.with_dims(dims)
        return x if shape.dims == x.dims else self.emit(ops.Reshape(), shape, x)

    def transpose(self, x: Instruction, order: Iterable[int]) -> Instruction:
        axes = builtins.tuple(order)
        return x if list(axes) == sorted(axes) else self.add(ops.Transpose(axes), x)

    def slice(self, x: Instruction, ranges: Iterable[SliceRange]) -> Instruction:
        op = ops.Slice(builtins.tuple(ranges))
        shape = op.infer([x.shape], None)
        return x if shape.dims == x.dims else self.emit(op, shape, x)

    def slice_axis(self, x: Instruction, axis: int, *bounds: int) -> Instruction:
        ranges = [SliceRange(0, size) for size in x.dims]
        ranges[axis] = SliceRange(*bounds)
        return self.slice(x, ranges)

    def pad_axis(self, x: Instruction, value: Instruction, axis: int, *amounts: int) -> Instruction:
        padding = [Padding(*amounts) if a == axis else Padding() for a in range(len(x.dims))]
        return self.add(ops.Pad(builtins.tuple(padding)), x, value) if any(amounts) else x

    def concatenate(self, parts: State, axis: int) -> Instruction:
        return self.add(ops.Concatenate((axis,)), *parts)

    def take(self, x: Instruction, axis: int, index: Instruction) -> Instruction:
        """One slice, without the axis."""
        sizes = (*x.dims[:axis], 1, *x.dims[axis + 1 :])
        window = self.add(ops.DynamicSlice(sizes), x, *self._starts(x, axis, index))
        return self.reshape(window, x.dims[:axis] + x.dims[axis + 1 :])

    def put(self, x: Instruction, axis: int, index: Instruction, part: Instruction) -> Instruction:
        window = self.reshape(part, (*x.dims[:axis], 1, *x.dims[axis + 1 :]))
        return self.add(ops.DynamicUpdateSlice(), x, window, *self._starts(x, axis, index))

    def _starts(self, x: Instruction, axis: int, index: Instruction) -> list[Instruction]:
        zero = self.scalar(0, index.dtype)
        return [index if a == axis else zero for a in range(len(x.dims))]

    def take_along(self, x: Instruction, axis: int, indices: Instruction) -> Instruction:
        """As NumPy's take_along_axis."""
        rank = len(x.dims)
        others = builtins.tuple(a for a in range(rank) if a != axis)
        op = ops.Gather((), (axis,), (axis,), rank, (1,) * rank, others, others)
        return self.add(op, x, indices)

    def convert(self, x: Instruction, dtype: DType) -> Instruction:
        return x if x.dtype is dtype else self.emit(ops.Convert(), x.array.with_dtype(dtype), x)

    def bitcast_convert(self, x: Instruction, dtype: DType) -> Instruction:
        op = ops.BitcastConvert()
        return x if x.dtype is dtype else self.emit(op, op.infer([x.shape], Shape(dtype)), x)

    def like(self, x: Instruction, value: Operand) -> Instruction:
        if not isinstance(value, Instruction):
            return self.full_like(x, value)
        return value if value.dims else self.broadcast(value, x.dims)

    def binary(self, op: ops.Op, x: Instruction, y: Operand) -> Instruction:
        return self.add(op, x, self.like(x, y))

    def plus(self, x: Instruction, y: Operand) -> Instruction:
        return self.binary(ops.Add(), x, y)

    def minus(self, x: Instruction, y: Operand) -> Instruction:
        return self.binary(ops.Subtract(), x, y)

    def multiply(self, x: Instruction, y: Operand) -> Instruction:
        return self.binary(ops.Multiply(), x, y)

    def divide(self, x: Instruction, y: Operand) -> Instruction:
        return self.binary(ops.Divide(), x, y)

    def both(self, x: Instruction, y: Operand) -> Instruction:
        return self.binary(ops.And(), x, y)

    def either(self, x: Instruction, y: Operand) -> Instruction:
        return self.binary(ops.Or(), x, y)

    def xor(self, x: Instruction, y: Operand) -> Instruction:
        return self.binary(ops.Xor(), x, y)

    def shift_left(self, x: Instruction, y: Operand) -> Instruction:
        return self.binary(ops.ShiftLeft(), x, y)

    def shift_right(self, x: Instruction, y: Operand) -> Instruction:
        return self.binary(ops.ShiftRightLogical(), x, y)

    def compare(self, direction: str, x: Instruction, y: Operand) -> Instruction:
        return self.binary(ops.Compare(direction), x, y)

    def select(self, condition: Instruction, x: Instruction, y: Operand) -> Instruction:
        return self.add(ops.Select(), condition, x, self.like(x, y))

    def reducer(self, op: ops.Op, dtype: DType) -> Computation:
        return self.computation(op.opcode, [Shape(dtype)] * 2, lambda b, x, y: b.add(op, x, y))

    def reduce(self, op: ops.Op, x: Instruction, axes: Iterable[int]) -> Instruction:
        """For an op whose identity is zero."""
        reduce = ops.Reduce(builtins.tuple(axes), self.reducer(op, x.dtype))
        return self.add(reduce, x, self.scalar(0, x.dtype))

    def sum(self, x: Instruction, axes: Iterable[int]) -> Instruction:
        return self.reduce(ops.Add(), x, axes)


def index_type(size: int) -> DType:
    return dtypes.S32 if size <= dtypes.S32.max else dtypes.S64
