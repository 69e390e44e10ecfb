"""Makes bounded dynamic dimensions static: arrays stay at their bounds, with sizes beside them.

Where a computation takes or gives a dynamic array, it then has the tuple (array, sizes...).
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from hlotext.ir import ops
from hlotext.ir.attributes import WindowDimension
from hlotext.ir.dtypes import PRED, S32, S64
from hlotext.ir.emitter import Emitter
from hlotext.ir.errors import HloError
from hlotext.ir.module import Computation, Instruction, Module
from hlotext.ir.ops.base import Trait
from hlotext.ir.patterns import simple_reducer
from hlotext.ir.shapes import AnyShape, Shape, TupleShape
from hlotext.libraries.custom_calls import is_annotation
from hlotext.passes.algebra.arithmetic import right_identity
from hlotext.passes.queries import other_axes

Sizes = dict[int, Instruction]
Tree = Any
"""A Padded, or a tuple of trees."""

_PASS_THROUGH = (ops.Copy, ops.OptBarrier, ops.Domain, ops.AddDependency)


class Padded(NamedTuple):
    data: Instruction
    sizes: Sizes
    """The s32 size of each axis that is not known to be at its bound."""


def pad_dynamic_shapes(module: Module) -> Module:
    entry = _padded(module.entry, module.entry.root.shape)
    padded = dataclasses.replace(module, entry=entry, declared=[])
    padded.forget_signature()
    return padded


def _static(shape: AnyShape, with_sizes: bool = False) -> AnyShape:
    if isinstance(shape, TupleShape):
        return TupleShape(tuple(_static(element, with_sizes) for element in shape.elements))
    array = Shape(shape.dtype, shape.dims, layout=shape.layout)
    return (
        TupleShape((array, *[Shape(S32)] * len(shape.dynamic)))
        if with_sizes and shape.dynamic
        else array
    )


def _padded(
    computation: Computation, result: AnyShape, takes: AnyShape | None = None
) -> Computation:
    b = _Padder()
    shapes = [takes or p.shape for p in computation.parameters]
    names = [p.name for p in computation.parameters]
    arguments = [
        b.unpack(b.parameter(_static(s, True), n), s) for s, n in zip(shapes, names, strict=True)
    ]
    return b.finish(computation.name, b.pack(b.run(computation, arguments), result))


class _Padder(Emitter):
    def unpack(self, x: Instruction, shape: AnyShape) -> Tree:
        if isinstance(shape, TupleShape):
            return tuple(map(self.unpack, self.elements(x), shape.elements))
        data, *sizes = self.elements(x)
        return Padded(data, dict(zip(sorted(shape.dynamic), sizes, strict=False)))

    def pack(self, tree: Tree, shape: AnyShape) -> Instruction:
        if isinstance(shape, TupleShape):
            return self.tuple(map(self.pack, tree, shape.elements))
        data = self.masked(tree, set(tree.sizes) - shape.dynamic, 0)
        return (
            self.tuple([data, *(self.size(tree, a) for a in sorted(shape.dynamic))])
            if shape.dynamic
            else data
        )

    def size(self, x: Padded, axis: int) -> Instruction:
        return x.sizes.get(axis) or self.scalar(x.data.dims[axis], S32)

    def clamp(self, size: Instruction, bound: int) -> Instruction:
        return self.binary(ops.Minimum(), self.binary(ops.Maximum(), size, 0), bound)

    def masked(self, x: Padded, axes: Iterable[int], filler: Any) -> Instruction:
        data = x.data
        for axis in x.sizes.keys() & axes:
            data = self.select(
                self.compare("LT", self.iota(S32, data.dims, axis), x.sizes[axis]), data, filler
            )
        return data

    def shared(self, *all_sizes: Sizes) -> Sizes:
        found: Sizes = {}
        for sizes in all_sizes:
            for axis, size in sizes.items():
                found[axis] = self.add(ops.Minimum(), found[axis], size) if axis in found else size
        return found

    def run(self, computation: Computation, arguments: Sequence[Tree]) -> Tree:
        trees: dict[Instruction, Tree] = {}
        for i in computation.instructions:
            self.origin = i
            is_parameter = isinstance(i.op, ops.Parameter)
            trees[i] = (
                arguments[vars(i.op)["number"]]
                if is_parameter
                else self._one(i, [trees[x] for x in i.operands])
            )
        return trees[computation.root]

    def _one(self, i: Instruction, xs: list[Tree]) -> Tree:
        match op := i.op:
            case ops.Tuple():
                return tuple(xs)
            case ops.GetTupleElement():
                return xs[0][op.index]
            case ops.Call() | ops.Fusion():
                return self.run(op.callees[0], xs)
            case ops.While():
                callees = (
                    _padded(op.condition, Shape(PRED), i.shape),
                    _padded(op.body, i.shape, i.shape),
                )
                return self.unpack(
                    self.add(ops.While(*callees), self.pack(xs[0], i.shape)), i.shape
                )
            case ops.Conditional():
                shapes = [x.shape for x in i.operands]
                branches = tuple(map(_padded, op.callees, [i.shape] * len(xs), shapes[1:]))
                return self.unpack(
                    self.add(ops.Conditional(branches), *map(self.pack, xs, shapes)), i.shape
                )
            case ops.GetDimensionSize():
                return Padded(self.size(xs[0], op.dimensions[0]), {})
            case ops.SetDimensionSize():
                (axis,), x = op.dimensions, xs[0]
                return Padded(
                    self.masked(x, [axis], 0),
                    x.sizes | {axis: self.clamp(xs[1].data, i.dims[axis])},
                )
            case ops.DynamicReshape():
                return self._regrouped(
                    xs[0], i, {a: self.clamp(x.data, i.dims[a]) for a, x in enumerate(xs[1:])}
                )
        if isinstance(op, _PASS_THROUGH) or (is_annotation(i) and i.shape == i.operands[0].shape):
            return xs[0]
        if not any(map(_has_sizes, xs)):
            return self._like(
                i, [self.pack(x, _static(y.shape)) for x, y in zip(xs, i.operands, strict=True)], {}
            )
        return self._dynamic(i, xs)

    def _like(self, i: Instruction, operands: Sequence[Instruction], sizes: Sizes) -> Tree:
        def with_sizes(tree: Tree) -> Tree:
            return (
                Padded(tree.data, sizes)
                if isinstance(tree, Padded)
                else tuple(map(with_sizes, tree))
            )

        result = self.add(i.op, *operands, shape=_static(i.shape), name=i.name)
        return with_sizes(self.unpack(result, result.shape))

    def _dynamic(self, i: Instruction, xs: list[Padded]) -> Tree:
        op, x = i.op, xs[0]
        if Trait.ELEMENTWISE in op.traits or isinstance(op, ops.Map | ops.BitcastConvert):
            return self._like(i, [y.data for y in xs], self.shared(*(y.sizes for y in xs)))
        rule = getattr(self, f"_{i.opcode.replace('-', '_')}", None)
        found = rule(i, op, *xs) if rule and isinstance(x, Padded) else None
        if found is None:
            message = (
                f"this {i.opcode} of a dynamic size cannot be compiled; use --device=interpreter"
            )
            raise HloError(message, i.span)
        return found

    def _broadcast(self, i: Instruction, op: ops.Broadcast, x: Padded) -> Tree:
        return self._like(i, [x.data], {op.dimensions[a]: size for a, size in x.sizes.items()})

    def _transpose(self, i: Instruction, op: ops.Transpose, x: Padded) -> Tree:
        return self._like(i, [x.data], _picked(x.sizes, op.dimensions))

    def _reshape(self, i: Instruction, op: ops.Reshape, x: Padded) -> Tree:
        if not i.dims or not i.array.size:
            return self._like(i, [x.data], {})
        sizes: Sizes = {}
        for axis, size in x.sizes.items():
            target = ops.reshaped_axis(op, x.data.array, i.array, axis)
            whole = self.convert(sizes.get(target) or self.scalar(i.dims[target], S32), S64)
            sizes[target] = self.convert(
                self.divide(self.multiply(whole, self.convert(size, S64)), x.data.dims[axis]), S32
            )
        return self._regrouped(x, i, sizes)

    def _regrouped(self, x: Padded, i: Instruction, sizes: Sizes) -> Padded:
        """Element n of the real elements, in row-major order, stays element n."""
        dims, old = i.dims, x.data.dims
        rank, source = self.full(0, S32, dims), self.full(0, S32, dims)
        for axis, bound in enumerate(dims):
            rank = self.plus(
                self.multiply(rank, sizes.get(axis, bound)), self.iota(S32, dims, axis)
            )
        for axis in reversed(range(len(old))):
            size = self.size(x, axis)
            digit = self.binary(ops.Remainder(), rank, size)
            source = self.plus(source, self.multiply(digit, math.prod(old[axis + 1 :])))
            rank = self.divide(rank, size)
        gather = ops.Gather((), (0,), (0,), len(dims), (1,))
        data = self.add(gather, self.reshape(x.data, [math.prod(old)]), source)
        return Padded(self.select(self.compare("EQ", rank, 0), data, 0), sizes)

    def _slice(self, i: Instruction, op: ops.Slice, x: Padded) -> Tree:
        sizes = {
            axis: self.clamp(
                self.divide(self.plus(size, r.stride - 1 - r.start), r.stride), i.dims[axis]
            )
            for axis, size in x.sizes.items()
            if (r := op.slice[axis]) and (i.dims[axis] > 1 or axis in i.array.dynamic)
        }
        return self._like(i, [x.data], sizes)

    def _pad(self, i: Instruction, op: ops.Pad, x: Padded, value: Padded) -> Tree:
        sizes = {}
        for axis, size in x.sizes.items():
            low, high, interior = op.padding[axis]
            gaps = self.multiply(self.binary(ops.Maximum(), self.plus(size, -1), 0), interior)
            sizes[axis] = self.clamp(self.plus(self.plus(size, gaps), low + high), i.dims[axis])
        return self._like(i, [self.masked(x, x.sizes, value.data), value.data], sizes)

    def _reverse(self, i: Instruction, op: ops.Reverse, x: Padded) -> Tree:
        data = x.data
        for axis in op.dimensions:
            last = self.like(
                places := self.iota(S32, i.dims, axis), self.plus(self.size(x, axis), -1)
            )
            data = self.take_along(data, axis, self.minus(last, places))
        return Padded(data, x.sizes)

    def _concatenate(self, i: Instruction, op: ops.Concatenate, *xs: Padded) -> Tree:
        (axis,), data, end = op.dimensions, self.zeros(_static(i.shape)), self.scalar(0, S32)
        for x in xs:
            data = self.add(ops.DynamicUpdateSlice(), data, x.data, *self._starts(data, axis, end))
            end = self.plus(end, self.size(x, axis))
        sizes = self.shared(*(x.sizes for x in xs))
        return Padded(data, sizes | {axis: end} if axis in sizes else sizes)

    def _starts_within(
        self, x: Padded, starts: Sequence[Padded], window: Padded | Sequence[int]
    ) -> list[Instruction]:
        found = []
        for axis, start in enumerate(starts):
            extent = self.size(window, axis) if isinstance(window, Padded) else window[axis]
            room = self.convert(self.minus(self.size(x, axis), extent), S64)
            unsigned = self.binary(ops.Minimum(), start.data, min(start.data.dtype.max, S32.max))
            found.append(self.add(ops.Minimum(), self.convert(unsigned, S64), room))
        return found

    def _dynamic_slice(
        self, i: Instruction, op: ops.DynamicSlice, x: Padded, *starts: Padded
    ) -> Tree:
        sizes = {
            a: self.clamp(size, i.dims[a]) for a, size in x.sizes.items() if a in i.array.dynamic
        }
        return self._like(i, [x.data, *self._starts_within(x, starts, i.dims)], sizes)

    def _dynamic_update_slice(
        self, i: Instruction, op: ops.Op, x: Padded, y: Padded, *starts: Padded
    ) -> Tree:
        data, inside = y.data, self.full(True, PRED, i.dims)
        for axis, start in enumerate(self._starts_within(x, starts, y)):
            places = self.minus(self.iota(S64, i.dims, axis), self.binary(ops.Maximum(), start, 0))
            before_end = self.compare("LT", places, self.convert(self.size(y, axis), S64))
            inside = self.both(inside, self.both(self.compare("GE", places, 0), before_end))
            dims = (*i.dims[: axis + 1], *data.dims[axis + 1 :])
            data = self.take_along(
                data,
                axis,
                self.minus(self.iota(S64, dims, axis), self.binary(ops.Maximum(), start, 0)),
            )
        return Padded(self.select(inside, data, x.data), x.sizes)

    def _gather(self, i: Instruction, op: ops.Gather, x: Padded, indices: Padded) -> Tree:
        starts, vector = self.convert(indices.data, S64), op.index_vector_dim
        for entry, axis in enumerate(op.start_index_map):
            room = self.convert(self.plus(self.size(x, axis), -op.slice_sizes[axis]), S64)
            clamped = self.binary(ops.Minimum(), starts, room)
            is_vector = vector < len(starts.dims)
            is_other = (
                self.compare("NE", self.iota(S32, starts.dims, vector), entry)
                if is_vector
                else None
            )
            starts = self.select(is_other, starts, clamped) if is_other else clamped
        batch = zip(
            other_axes(len(i.dims), op.offset_dims),
            other_axes(len(starts.dims), [vector]),
            strict=True,
        )
        sizes = {target: indices.sizes[axis] for target, axis in batch if axis in indices.sizes}
        kept = other_axes(len(x.data.dims), op.collapsed_slice_dims, op.operand_batching_dims)
        for target, axis in zip(op.offset_dims, kept, strict=True):
            sizes |= {target: self.clamp(x.sizes[axis], i.dims[target])} if axis in x.sizes else {}
        return self._like(i, [x.data, starts], sizes)

    def _scatter(self, i: Instruction, op: ops.Scatter, *xs: Padded) -> Tree:
        count = len(xs) // 2
        if xs[-1].sizes.keys() & op.update_window_dims and not xs[0].sizes:
            return None
        wide = Padded(self.convert(xs[count].data, S64), xs[count].sizes)
        data = [
            self.masked(wide, wide.sizes, -1) if n == count else x.data for n, x in enumerate(xs)
        ]
        return self._like(i, data, xs[0].sizes)

    def _reduce(self, i: Instruction, op: ops.Reduce, *xs: Padded) -> Tree:
        inputs, inits = xs[: len(xs) // 2], [x.data for x in xs[len(xs) // 2 :]]
        sizes, simple = self.shared(*(x.sizes for x in inputs)), simple_reducer(op.to_apply)
        fillers = [right_identity(simple, inits[0].dtype)] if simple else inits
        data = [
            self.masked(Padded(x.data, sizes), op.dimensions, y)
            for x, y in zip(inputs, fillers, strict=True)
        ]
        return self._like(
            i, data + inits, _picked(sizes, other_axes(len(data[0].dims), op.dimensions))
        )

    def _window_places(self, size: Instruction, w: WindowDimension, bound: int) -> Instruction:
        spread = self.binary(
            ops.Maximum(), self.plus(self.multiply(self.plus(size, -1), w.lhs_dilate), 1), 0
        )
        extra = w.pad_low + w.pad_high - (w.size - 1) * w.rhs_dilate - 1 + w.stride
        return self.clamp(self.divide(self.plus(spread, extra), w.stride), bound)

    def _reduce_window(self, i: Instruction, op: ops.ReduceWindow, *xs: Padded) -> Tree:
        inputs = xs[: len(xs) // 2]
        inits = [x.data for x in xs[len(xs) // 2 :]]
        dims = i.shape.leaves()[0].dims
        data = [self.masked(x, x.sizes, init) for x, init in zip(inputs, inits, strict=True)]
        sizes = {
            a: self._window_places(size, op.window[a], dims[a]) for a, size in xs[0].sizes.items()
        }
        return self._like(i, data + inits, sizes)

    def _convolution(self, i: Instruction, op: ops.Convolution, x: Padded, kernel: Padded) -> Tree:
        at = op.dim_labels
        if kernel.sizes or at.input_feature in x.sizes or op.batch_group_count > 1:
            return None
        sizes = {at.output_batch: x.sizes[at.input_batch]} if at.input_batch in x.sizes else {}
        for axis, target, w in zip(at.input_spatial, at.output_spatial, op.window, strict=True):
            sizes |= (
                {target: self._window_places(x.sizes[axis], w, i.dims[target])}
                if axis in x.sizes
                else {}
            )
        return self._like(i, [self.masked(x, at.input_spatial, 0), kernel.data], sizes)

    def _dot(self, i: Instruction, op: ops.Dot, lhs: Padded, rhs: Padded) -> Tree:
        sides = (
            (lhs, op.lhs_batch_dims, op.lhs_contracting_dims),
            (rhs, op.rhs_batch_dims, op.rhs_contracting_dims),
        )
        summed = self.shared(*(_picked(x.sizes, contracting) for x, _, contracting in sides))
        sizes = self.shared(*(_picked(x.sizes, batch) for x, batch, _ in sides))
        data, used = [], len(op.lhs_batch_dims)
        for x, batch, contracting in sides:
            data.append(
                self.masked(
                    Padded(x.data, {contracting[n]: s for n, s in summed.items()}), contracting, 0
                )
            )
            free = other_axes(len(x.data.dims), batch, contracting)
            sizes |= {used + n: size for n, size in _picked(x.sizes, free).items()}
            used += len(free)
        return self._like(i, data, sizes)

    def _sort(self, i: Instruction, op: ops.Sort, *xs: Padded) -> Tree:
        sizes, (axis,) = self.shared(*(x.sizes for x in xs)), op.dimensions
        is_real = self.compare(
            "LT", self.iota(S32, xs[0].data.dims, axis), self.size(Padded(xs[0].data, sizes), axis)
        )

        def real_ones_first(b: Emitter, *scalars: Instruction) -> Instruction:
            *pairs, left, right = scalars
            return b.select(right, b.both(left, b.inline(op.to_apply, pairs)), left)

        shapes = [p.shape for p in op.to_apply.parameters] + [Shape(PRED)] * 2
        sort = op.replace(to_apply=self.computation("compare", shapes, real_ones_first))
        results = [
            Padded(y, sizes)
            for y in self.elements(self.add(sort, *(x.data for x in xs), is_real))[:-1]
        ]
        return tuple(results) if len(xs) > 1 else results[0]


def _picked(sizes: Sizes, axes: Sequence[int]) -> Sizes:
    return {place: sizes[axis] for place, axis in enumerate(axes) if axis in sizes}


def _has_sizes(tree: Tree) -> bool:
    return bool(tree.sizes) if isinstance(tree, Padded) else any(map(_has_sizes, tree))
