"""Random valid modules. Their floats stay small whole numbers, so all devices agree exactly.

Only a softmax is inexact, and nothing but a result is made from one.
"""

import math
import random

import numpy as np

from hlotext.ir import dtypes, ops
from hlotext.ir.attributes import ConvolutionLabels, Padding, SliceRange, WindowDimension
from hlotext.ir.emitter import Emitter
from hlotext.ir.errors import ShapeError
from hlotext.ir.module import Module
from hlotext.ir.shapes import Layout, Shape

SIZES = [1, 1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 9, 11, 15, 16, 17, 19, 31, 32, 33, 48, 65, 130]
SMALL_SIZES = [1, 2, 2, 3, 3, 4, 5, 6, 7]
"""Less than one vector, so that masks are constants."""
LARGE_SIZES = [2, 3, 64, 97, 128, 200, 255, 256, 257, 385, 513, 1025, 4099, 33_000]
"""On both sides of the sizes of tiles, and enough for several threads."""
COMMON_TYPES = (
    ["f32"] * 8
    + ["s32"] * 3
    + ["f64", "bf16", "f16", "s8", "u8", "u16", "u32", "s64", "u64", "pred"]
)
RARE_TYPES = [
    *["c64"] * 10,
    *["c128"] * 2,
    *("s4", "u4", "s2", "u2", "s16"),
    *("f8e5m2", "f8e4m3fn", "f8e4m3fnuz", "f8e3m4", "f4e2m1fn"),
]
TILES = [(((4,),), "T(4)"), (((2, 4),), "T(2,4)"), (((4, 3), (2, 1)), "T(4,3)(2,1)")]
INDEX_TYPES = ["s32", "s32", "s8", "u8", "s64", "u32", "u64"]
MOST_ELEMENTS = 12_000
MOST_LARGE_ELEMENTS = 130_000
"""A sum of this many complex products of eights is still exact in f32."""


def random_module(seed, is_for_xla=False):
    """XLA differs on purpose in a few corners, such as init values that are no identity."""
    source = random.Random(seed)
    sizes = source.choices([SIZES, SMALL_SIZES, LARGE_SIZES], [65, 30, 5])[0]
    is_large = sizes is LARGE_SIZES
    emptiness = 0.12 if source.random() < 0.15 and not is_for_xla else 0
    maker = Maker(source, is_for_xla, sizes, emptiness)
    maker.fresh(maker.dims(), maker.dtype())
    maker.grow(source.randint(1, 4 if is_large else source.choice([3, 6, 14])))
    used = {x for i in maker.instructions for x in i.operands}
    results = [x for x in maker.values if x not in used or source.random() < 0.1][-6:]
    if source.random() < (0.3 if is_large else 0.04) and not is_for_xla:
        results += maker.attention(maker.values[-1])
    return Module(f"random_{seed}", maker.finish("main", maker.tuple(results)))


def has_op(module, *kinds):
    return any(isinstance(i.op, kinds) for c in module.computations for i in c.instructions)


def random_arguments(module, seed, has_specials=True):
    generator, arrays = np.random.default_rng(seed), []
    # BLAS scales a complex product by 1 + 0i, which turns an infinite part into NaN.
    types = {leaf.dtype for i in module.entry.instructions for leaf in i.shape.leaves()}
    if any(t.is_complex for t in types) and has_op(module, ops.Dot, ops.Convolution):
        has_specials = False
    for parameter in module.entry.parameters:
        dtype, dims = parameter.dtype, parameter.dims
        is_special = has_specials and generator.random() < 0.2
        values = _random_values(generator, dtype.component, dims, is_special).astype(dtype.numpy)
        if dtype.is_complex:
            values.imag = _random_values(generator, dtype.component, dims, is_special)
        arrays.append(values)
    return arrays


def _random_values(generator, dtype, dims, is_special):
    values = np.array(generator.integers(-4, 9, dims))
    if dtype.is_pred:
        return np.asarray(values > 2)
    values = values.astype(dtype.numpy)
    if not is_special:
        return values
    ends = [np.nan, np.inf, -np.inf, -0.0] if dtype.is_float else [dtype.min, dtype.max]
    specials = np.array(ends, dtype.numpy)[generator.integers(len(ends), size=dims)]
    return np.where(generator.random(dims) < generator.choice([0.02, 0.3]), specials, values)


class Maker(Emitter):
    def __init__(self, source, is_for_xla, sizes, emptiness, depth=0):
        super().__init__()
        self.random, self.is_for_xla, self.depth = source, is_for_xla, depth
        self.sizes, self.is_large, self.emptiness = sizes, sizes is LARGE_SIZES, emptiness
        self.most = MOST_LARGE_ELEMENTS if self.is_large else MOST_ELEMENTS
        self.values = []

    def grow(self, count):
        steps = [getattr(self, name) for name in dir(self) if name.startswith("step_")]
        steps += (
            [self.step_binary] * 5 + [self.step_pad] * 2 + [self.step_scatter, self.step_argmax]
        )
        steps += [self.step_reduce, self.step_normalise, self.step_dot, self.step_update] * 2
        for _ in range(count):
            x = self.values[-1] if self.random.random() < 0.6 else self.random.choice(self.values)
            try:
                made = self.random.choice(steps)(x)
            except ShapeError:
                continue
            made = made if isinstance(made, list) else [made]
            self.values += [y for y in made if y and self.fits(y.dims)]

    def fits(self, dims):
        """An empty array counts as if it were not, since a reduction can drop its empty axis."""
        return math.prod(size or 1 for size in dims) <= self.most

    def add(self, op, *operands, shape=None, name=None):
        shape = shape or op.infer([x.shape for x in operands], None)
        is_new = operands and not isinstance(op, ops.Tuple)
        if is_new and any(leaf.size > 4 * self.most for leaf in shape.leaves()):
            raise ShapeError("too large to be quick")
        return super().add(op, *operands, shape=shape, name=name)

    def dtype(self):
        is_rare = self.random.random() < 0.3 and not self.is_for_xla
        return dtypes.named(self.random.choice(RARE_TYPES if is_rare else COMMON_TYPES))

    def or_empty(self, size):
        return 0 if self.random.random() < self.emptiness else size

    def size(self):
        return self.or_empty(self.random.choice(self.sizes))

    def dims(self):
        while True:
            dims = [self.size() for _ in range(self.random.choice([0, 1, 2, 2, 2, 3, 3, 4]))]
            if self.fits([*dims, 1 if self.is_large else 2]):
                return tuple(dims)

    def axes(self, x):
        return tuple(axis for axis in range(len(x.dims)) if self.random.random() < 0.5)

    def shuffled(self, items):
        return self.random.sample(list(items), len(items))

    def fresh(self, dims, dtype):
        if self.depth:
            return self.convert(
                self.binary(ops.Remainder(), self.positions(dtypes.S32, dims), 5), dtype
            )
        self.values.append(self.parameter(Shape(dtype, tuple(dims))))
        return self.values[-1]

    def other(self, dims, dtype):
        """An old value of this size, a broadcast, a constant or a new one."""
        dims, choice = tuple(dims), self.random.random()
        fitting = [
            x
            for x in self.values
            if x.array.size == math.prod(dims) and x.dtype.is_complex <= dtype.is_complex
        ]
        if fitting and choice < 0.55:
            return self.reshape(self.retyped(self.random.choice(fitting), dtype), dims)
        if choice < 0.7:
            axes = [axis for axis in range(len(dims)) if self.random.random() < 0.5]
            return self.broadcast(self.fresh([dims[a] for a in axes], dtype), dims, axes)
        return (
            self.full(self.random.choice([0, 1, 1]), dtype, dims)
            if choice < 0.8
            else self.fresh(dims, dtype)
        )

    def retyped(self, x, dtype):
        if x.dtype.is_integer and (dtype.is_float or dtype.is_complex) and x.dtype.bits >= 8:
            x = self.both(x, 7)
        return self.convert(x, dtype)

    def small(self, x):
        if x.dtype.is_complex:
            return self.add(
                ops.Complex(), *(self.small(self.add(op, x)) for op in (ops.Real(), ops.Imag()))
            )
        return (
            self.add(ops.Clamp(), self.scalar(-8, x.dtype), x, self.scalar(8, x.dtype))
            if x.dtype.is_float
            else x
        )

    def index(self, dims=(), dtype=None):
        return self.fresh(dims, dtype or dtypes.named(self.random.choice(INDEX_TYPES)))

    def combiner(self, dtype):
        """An op and an init value."""
        op = self.random.choice(
            [ops.Add(), ops.Add(), *[ops.Maximum(), ops.Minimum()] * (not dtype.is_complex)]
        )
        low, high = (
            (-math.inf, math.inf)
            if dtype.is_float
            else (dtype.min, dtype.max)
            if dtype.bits
            else (0, 0)
        )
        identity = {ops.Add(): 0, ops.Maximum(): low, ops.Minimum(): high}[op]
        lacks_infinity = dtype.is_float and "fn" in dtype.name
        is_odd = (not self.is_for_xla and self.random.random() < 0.2) or lacks_infinity
        return self.reducer(op, dtype), self.scalar(1 if is_odd else identity, dtype)

    def window(self, sizes, is_plain=False):
        pick, rare = self.random.choice, [1] if is_plain else [1, 1, 1, 2]
        pads = [0, 0, 1, 2] + [-1] * (not is_plain)
        return tuple(
            WindowDimension(
                size, pick([1, 1, 2, 3]), pick(pads), pick(pads), pick(rare), pick(rare)
            )
            for size in sizes
        )

    def step_binary(self, x):
        names = (
            ["add", "multiply"]
            + ["subtract"] * (not x.dtype.is_pred)
            + ["maximum", "minimum"] * (not x.dtype.is_complex)
        )
        if x.dtype.is_integer:
            names += [
                "divide",
                "remainder",
                "xor",
                "and",
                "shift-left",
                "shift-right-arithmetic",
                "shift-right-logical",
            ]
        pair = self.shuffled([x, self.other(x.dims, x.dtype)])
        return self.small(self.add(ops.BY_OPCODE[self.random.choice(names)](), *pair))

    def step_unary(self, x):
        names = ["negate", "not", "popcnt", "count-leading-zeros", "floor"] + ["abs", "sign"] * (
            x.dtype.is_signed or x.dtype.is_float
        )
        names = ["negate", "real", "imag"] if x.dtype.is_complex else names
        return self.add(ops.BY_OPCODE[self.random.choice(names)](), x)

    def step_select(self, x):
        direction = self.random.choice(["EQ", "NE"] + ["LT", "GE"] * (not x.dtype.is_complex))
        return self.select(
            self.compare(direction, x, self.other(x.dims, x.dtype)), x, self.other(x.dims, x.dtype)
        )

    def step_convert(self, x):
        return None if x.dtype.is_complex else self.retyped(x, self.dtype())

    def step_complex(self, x):
        is_part = x.dtype in (dtypes.F32, dtypes.F64) and not self.is_for_xla
        return self.add(ops.Complex(), x, self.other(x.dims, x.dtype)) if is_part else None

    def step_bits(self, x):
        if not x.dtype.is_integer or self.is_for_xla:
            return None
        return self.bitcast_convert(x, dtypes.named(self.random.choice(["u4", "s8", "u16", "s64"])))

    def step_bitcast(self, x):
        def laid_out(dims):
            tiles, text = self.random.choice([((), ""), ((), ""), *TILES])
            order = tuple(self.shuffled(range(len(dims))))
            return Shape(x.dtype, dims, layout=Layout(order, text, tiles) if dims or text else None)

        if self.is_for_xla or x.array.size > 1000:
            return None
        stored = self.emit(ops.Copy(), laid_out(x.dims), x)
        moved = self.emit(ops.Bitcast(), laid_out(self.step_reshape(x).dims), stored)
        return self.emit(ops.Copy(), Shape(x.dtype, moved.dims), moved)

    def step_map(self, x):
        scalars = [Shape(x.dtype)] * 2
        op = ops.Map(
            dimensions=tuple(range(len(x.dims))),
            to_apply=self.computation("mapped", scalars, lambda b, p, q: b.plus(p, q)),
        )
        return self.small(self.add(op, x, self.other(x.dims, x.dtype)))

    def step_iota(self, x):
        if not x.dims:
            return None
        counts = self.both(self.iota(dtypes.S32, x.dims, self.random.randrange(len(x.dims))), 7)
        return self.small(self.plus(x, self.convert(counts, x.dtype)))

    def step_transpose(self, x):
        return self.transpose(x, self.shuffled(range(len(x.dims))))

    def step_reshape(self, x):
        rest, dims = x.array.size, []
        for _ in range(self.random.randint(0, 3)):
            dims.append(
                self.random.choice([n for n in range(1, min(rest or 5, 200) + 1) if rest % n == 0])
            )
            rest //= dims[-1]
        return self.reshape(x, self.shuffled([*dims, rest]))

    def step_broadcast(self, x):
        at, dims = self.random.randint(0, len(x.dims)), list(x.dims)
        dims.insert(at, self.size())
        return (
            self.broadcast(x, dims, [a for a in range(len(dims)) if a != at])
            if len(dims) < 6
            else None
        )

    def step_reverse(self, x):
        return self.add(ops.Reverse(self.axes(x)), x)

    def step_slice(self, x):
        pick = self.random.randint
        starts = [pick(0, size // 2) * pick(0, 1) for size in x.dims]
        return self.slice(
            x,
            [
                SliceRange(
                    s,
                    s + self.or_empty(n - s - pick(0, (n - s) // 2)),
                    self.random.choice([1, 1, 1, 2, 3]),
                )
                for s, n in zip(starts, x.dims, strict=True)
            ],
        )

    def step_pad(self, x):
        if not x.dims:
            return None
        padding = [
            Padding(
                *self.random.choices([0, 0, 0, 1, 3, -1], k=2), self.random.choice([0, 0, 0, 1, 2])
            )
            for _ in x.dims
        ]
        if self.random.random() < 0.5:  # As most programs pad: with zeros, at the ends of an axis.
            ends = self.random.choices([0, 1, 2, 3, 6], k=2)
            return self.pad_axis(x, self.scalar(0, x.dtype), len(x.dims) - 1, *ends)
        return self.add(ops.Pad(tuple(padding)), x, self.other((), x.dtype))

    def step_concatenate(self, x):
        if not x.dims:
            return None
        axis = self.random.randrange(len(x.dims))
        sizes = self.random.choices([1, 2, x.dims[axis]], k=self.random.choice([1, 1, 2, 5]))
        sizes = map(self.or_empty, sizes)
        parts = [self.other((*x.dims[:axis], size, *x.dims[axis + 1 :]), x.dtype) for size in sizes]
        return self.concatenate(self.shuffled([x, *parts]), axis)

    def part_of(self, x):
        return tuple(
            self.or_empty(self.random.choice([size, self.random.randint(min(1, size), size)]))
            for size in x.dims
        )

    def starts(self, x):
        dtype = dtypes.named(self.random.choice(INDEX_TYPES))
        return [self.index((), dtype) for _ in x.dims]

    def step_dynamic_slice(self, x):
        is_nested = self.is_for_xla and isinstance(x.op, ops.DynamicSlice)
        return (
            self.add(ops.DynamicSlice(self.part_of(x)), x, *self.starts(x))
            if x.dims and not is_nested
            else None
        )

    def step_update(self, x):
        sizes = self.part_of(x)
        if not x.dims:
            return None
        own = self.add(ops.DynamicSlice(sizes), x, *self.starts(x))
        update = self.random.choice(
            [own, self.add(ops.Reverse(self.axes(x)), own), self.other(sizes, x.dtype)]
        )
        return self.add(ops.DynamicUpdateSlice(), x, update, *self.starts(x))

    def step_guarded_update(self, x):
        sides = [x, x]
        for _ in range(self.random.choice([1, 1, 2, 3])):
            side = self.random.random() < 0.25
            update = self.random.choice([self.step_update, self.scattered])
            sides[side] = update(sides[side]) or sides[side]
        axes = self.random.choice([(), self.axes(x)])
        flags = self.index([x.dims[axis] for axis in axes], dtypes.PRED)
        return self.small(self.select(self.broadcast(flags, x.dims, axes), *self.shuffled(sides)))

    def indexing(self, x):
        """A gather and its indices."""
        order, sizes = self.shuffled(range(len(x.dims))), list(self.part_of(x))
        batching = tuple(order[: self.random.choice([0, 0, 1]) * (len(order) > 1)])
        mapped = tuple(order[len(batching) :][: self.random.choice([0, 1, 1, 1, 2, 2])])
        collapsed = tuple(sorted(axis for axis in mapped if self.random.random() < 0.6))
        for axis in collapsed + batching:
            sizes[axis] = 1
        batch = [
            *(x.dims[axis] for axis in batching),
            *map(self.or_empty, self.random.choices([1, 2, 5, 17], k=self.random.randint(0, 2))),
        ]
        vector = self.random.randint(len(batching), len(batch))
        kept = len(sizes) - len(collapsed + batching)
        offsets = tuple(sorted(self.random.sample(range(len(batch) + kept), kept)))
        gather = ops.Gather(
            offsets, collapsed, mapped, vector, tuple(sizes), batching, (0,) * len(batching)
        )
        is_implied = len(mapped) == 1 and vector == len(batch) and self.random.random() < 0.5
        return gather, self.index(
            [*batch[:vector], *[len(mapped)] * (not is_implied), *batch[vector:]]
        )

    def step_gather(self, x):
        gather, indices = self.indexing(x)
        return self.add(gather, x, indices)

    def step_scatter(self, x):
        return (y := self.scattered(x)) and self.small(y)

    def scattered(self, x):
        if x.dtype.is_float and x.dtype.bits < 32:
            return None  # A narrow float would round differently in each order.
        g, indices = self.indexing(x)
        dims = g.infer([x.shape, indices.shape], None).dims
        fields = g.offset_dims, g.collapsed_slice_dims, g.start_index_map, g.index_vector_dim
        combiner = self.combiner(x.dtype)[0]
        windows = math.prod(n for axis, n in enumerate(dims) if axis not in g.offset_dims)
        if windows == 1 and self.random.random() < 0.5:  # Of several, any could be the last.
            combiner = self.computation("set", [Shape(x.dtype)] * 2, lambda b, old, new: new)
        scatter = ops.Scatter(
            *fields,
            combiner,
            g.operand_batching_dims,
            g.start_indices_batching_dims,
        )
        return self.add(scatter, x, indices, self.other(dims, x.dtype)) if self.fits(dims) else None

    def reduced(self, x, axes):
        reducer, init = self.combiner(x.dtype)
        if self.is_for_xla and x.dtype.is_float and x.dtype.bits < 32:
            return self.convert(self.reduced(self.convert(x, dtypes.F32), axes), x.dtype)
        return self.small(self.add(ops.Reduce(axes, reducer), x, init))

    def step_reduce(self, x):
        return self.reduced(x, self.axes(x))

    def step_normalise(self, x):
        kept = self.random.randint(0, max(len(x.dims) - 1, 0))
        rows = self.reduced(x, tuple(range(kept, len(x.dims))))
        return self.small(self.plus(x, self.broadcast(rows, x.dims, range(kept))))

    def step_argmax(self, x):
        is_float = x.dtype.is_float and x.dtype.bits >= 16
        if not x.dims or not (x.dtype.is_integer or is_float):
            return None

        def first_greatest(b, best, best_at, value, at):
            wins = b.either(b.compare("GT", best, value), b.compare("NE", best, best))
            keeps = b.either(
                wins, b.both(b.compare("EQ", best, value), b.compare("LT", best_at, at))
            )
            return b.tuple([b.select(wins, best, value), b.select(keeps, best_at, at)])

        axis = self.random.randrange(len(x.dims))
        reducer = self.computation(
            "argmax", [Shape(x.dtype), Shape(dtypes.S32)] * 2, first_greatest
        )
        least = -math.inf if is_float else x.dtype.min
        inits = self.scalar(least, x.dtype), self.scalar(2**31 - 1, dtypes.S32)
        return self.elements(
            self.add(ops.Reduce((axis,), reducer), x, self.iota(dtypes.S32, x.dims, axis), *inits)
        )

    def step_window(self, x):
        window = self.window([self.random.choice([1, 1, 2, 3]) for _ in x.dims[:3]]) + (
            WindowDimension(),
        ) * (len(x.dims) - 3)
        if x.dims and 0 < x.dims[-1] < 200 and self.random.random() < 0.3:
            window = (
                *[WindowDimension()] * (len(x.dims) - 1),
                WindowDimension(x.dims[-1], pad_low=x.dims[-1] - 1),
            )
        reducer, init = self.combiner(x.dtype)
        is_narrow = self.is_for_xla and x.dtype.is_float and x.dtype.bits < 32
        return (
            None if is_narrow else self.small(self.add(ops.ReduceWindow(window, reducer), x, init))
        )

    def step_unpool(self, x):
        if x.dtype not in (dtypes.S32, dtypes.S8) or not 0 < len(x.dims) < 4:
            return None
        window = self.window([self.random.choice([1, 2, 3]) for _ in x.dims], is_plain=True)
        select = self.computation(
            "select", [Shape(x.dtype)] * 2, lambda b, p, q: b.compare("GE", p, q)
        )
        source = self.other(ops.rules.window_positions(x.dims, window), x.dtype)
        return self.add(
            ops.SelectAndScatter(window, select, self.reducer(ops.Add(), x.dtype)),
            x,
            source,
            self.scalar(0, x.dtype),
        )

    def step_dot(self, x):
        order = (
            self.shuffled(range(len(x.dims)))
            if self.random.random() < 0.5
            else list(range(len(x.dims)))[::-1]
        )
        summed = order[: self.random.choice([1, 1, 1, 2, 0])]
        batch = order[len(summed) :][::-1][: self.random.choice([0, 0, 1])]
        sizes = [x.dims[axis] for axis in batch + summed]
        sizes += [self.size() for _ in range(self.random.choice([0, 1, 1, 1, 2]))]
        places = self.shuffled(range(len(sizes)))
        if not self.fits(sizes) or (self.is_for_xla and x.dtype.is_pred):
            return None
        y = self.other([sizes[places.index(axis)] for axis in range(len(sizes))], x.dtype)
        dot = ops.Dot(
            tuple(summed),
            tuple(places[len(batch) :][: len(summed)]),
            tuple(batch),
            tuple(places[: len(batch)]),
        )
        return self.small(self.add(dot, x, y))

    def step_convolution(self, x):
        rank = len(x.dims)
        if not 2 <= rank <= 4 or x.dtype.is_pred:
            return None
        usual = [
            [0, rank - 1, *range(1, rank - 1)],
            [rank - 2, rank - 1, *range(rank - 2)],
            [0, rank - 1, *range(1, rank - 1)],
        ]
        orders = (
            usual if self.random.random() < 0.5 else [self.shuffled(range(rank)) for _ in range(3)]
        )
        labels = ConvolutionLabels(
            *[part for order in orders for part in (*order[:2], tuple(order[2:]))]
        )
        window = tuple(
            w._replace(rhs_reversal=self.random.random() < 0.2)
            for w in self.window(self.random.choices([1, 2, 3], k=rank - 2))
        )
        by_batch = self.random.random() < 0.15
        split = x.dims[orders[0][not by_batch]]
        groups = self.random.choice(
            [1, 1, self.random.choice([n for n in range(1, (split or 2) + 1) if split % n == 0])]
        )
        counts = (1, groups) if by_batch else (groups, 1)
        sizes = [
            x.dims[labels.input_feature] // counts[0],
            groups * self.or_empty(self.random.choice([1, 2, 5, 16, 20])),
            *(w.size for w in window),
        ]
        kernel = self.other([sizes[orders[1].index(axis)] for axis in range(rank)], x.dtype)
        return self.small(self.add(ops.Convolution(window, labels, *counts), x, kernel))

    def step_sort(self, x):
        if not x.dims or x.dtype.is_complex or x.array.size > MOST_ELEMENTS:
            return None
        if x.dtype.is_float:
            x = self.select(self.compare("EQ", x, x), x, 1)  # With a NaN there is no order.
        direction, has_two_keys = self.random.choice(["LT", "GT"]), self.random.random() < 0.3

        def less(b, p, q, r, s):
            first = b.compare(direction, p, q)
            return (
                b.either(first, b.both(b.compare("EQ", p, q), b.compare("LT", r, s)))
                if has_two_keys
                else first
            )

        comparator = self.computation("less", [Shape(x.dtype)] * 2 + [Shape(dtypes.S32)] * 2, less)
        sort = ops.Sort((self.random.randrange(len(x.dims)),), comparator, True)
        return self.elements(self.add(sort, x, self.other(x.dims, dtypes.S32)))

    def step_top_k(self, x):
        if not x.dims or not x.dtype.is_integer or self.is_for_xla:
            return None
        k = self.or_empty(min(x.dims[-1], self.random.choice([1, 2, 5, 40])))
        return self.elements(self.add(ops.Topk(k, self.random.random() < 0.7), x))

    def attention(self, x):
        """softmax(x @ keys) and its product with values, or only one of the two."""
        if not 2 <= len(x.dims) <= 3 or x.dtype.is_complex:
            return []
        *batch, rows, depth = x.dims
        length, last, paired = self.size(), len(x.dims) - 1, tuple(range(len(batch)))
        if not self.fits([*batch, max(rows, depth), length]):
            return []
        keys, values = (self.fresh([*batch, length, depth], dtypes.F32) for _ in range(2))
        queries = self.small(self.retyped(x, dtypes.F32))
        scores = self.add(ops.Dot((last,), (last,), paired, paired), queries, keys)
        scores = self.multiply(scores, 1 / 64)
        if self.random.random() < 0.4:
            row, column = (self.iota(dtypes.S32, scores.dims, axis) for axis in (last - 1, last))
            is_seen = self.compare(self.random.choice(["GE", "GT", "LE"]), row, column)
            scores = self.select(is_seen, scores, -math.inf)
        greatest = ops.Reduce((last,), self.reducer(ops.Maximum(), dtypes.F32))
        top = self.add(greatest, scores, self.scalar(-math.inf, dtypes.F32))
        shifted = self.minus(scores, self.broadcast(top, scores.dims, range(last)))
        powers = self.add(ops.Exponential(), shifted)
        total = self.broadcast(self.sum(powers, [last]), scores.dims, range(last))
        weights = self.divide(powers, total)
        mixed = self.add(ops.Dot((last,), (last - 1,), paired, paired), weights, values)
        return self.random.choice([[mixed], [mixed], [weights], [mixed, weights]])

    def inner(self, name, like, finish):
        """A computation from a tuple like these values to another such tuple."""
        maker = Maker(self.random, self.is_for_xla, self.sizes, self.emptiness, self.depth + 1)
        state = maker.elements(maker.parameter(self.tuple(like).shape))
        maker.values = [x for x in state if x.dims] or list(state)
        maker.grow(self.random.randint(0, 4))
        same = [[y for y in [*state, *maker.values] if y.shape == x.shape] for x in like]
        results = [
            self.random.choice([found[-1], found[-1], self.random.choice(found)]) for found in same
        ]
        return maker.finish(name, maker.tuple(finish(maker, state, results)))

    def step_while(self, x):
        if self.depth > 1:
            return None
        limit = (
            self.binary(ops.And(), self.index((), dtypes.S32), 3)
            if self.random.random() < 0.4
            else self.scalar(self.random.choice([0, 1, 2, 3, 9]), dtypes.S32)
        )
        state = [
            self.scalar(0, dtypes.S32),
            limit,
            x,
            self.other(x.dims, x.dtype),
            self.random.choice(self.values),
        ]
        body = self.inner("body", state, lambda b, old, new: [b.plus(old[0], 1), old[1], *new[2:]])
        start = self.tuple(state)
        condition = self.computation(
            "condition", [start.shape], lambda b, s: b.compare("LT", *b.elements(s)[:2])
        )
        return self.elements(self.add(ops.While(condition, body), start))[2:]

    def step_batched_while(self, x):
        """As vmap writes a loop: it goes on while any member does, and the others stand still."""
        if self.depth or not x.dims:
            return None
        state = [self.both(self.index(x.dims[:1], dtypes.S32), 7), x, self.other(x.dims, x.dtype)]

        def finish(b, old, new):
            goes_on = b.compare("GT", old[0], 0)
            return [
                b.select(b.broadcast(goes_on, y.dims, [0]), y, kept)
                for y, kept in zip([b.minus(old[0], 1), *new[1:]], old, strict=True)
            ]

        def any_goes_on(b, s):
            return b.reduce(ops.Or(), b.compare("GT", b.element(s, 0), 0), [0])

        start = self.tuple(state)
        condition = self.computation("condition", [start.shape], any_goes_on)
        return self.elements(
            self.add(ops.While(condition, self.inner("body", state, finish)), start)
        )[1:]

    def step_scan(self, x):
        """A loop over the rows of x, which carries one row and writes each to a stack."""
        if self.depth or not x.dims or not 0 < x.dims[0] <= 130:
            return None
        carry, guard = (
            self.other(x.dims[1:], x.dtype),
            self.random.choice([None, "select", "branch"]),
        )
        step = self.inner(
            "step", [carry, carry], lambda b, old, new: [b.small(b.plus(*new)), new[1]]
        )

        def one_round(b, at, state):
            rows, stack, old = state
            new, row = b.elements(b.add(ops.Call(step), b.tuple([old, b.take(rows, 0, at)])))
            is_kept = b.compare("NE", b.both(at, 3), 1)
            if guard == "branch":
                given = b.tuple([stack, at, row])
                writes = b.computation(
                    "writes",
                    [given.shape],
                    lambda c, s: c.put(c.element(s, 0), 0, *c.elements(s)[1:]),
                )
                skips = b.computation("skips", [stack.shape], lambda c, s: s)
                return [rows, b.add(ops.Conditional((writes, skips)), is_kept, given, stack), new]
            written = b.put(stack, 0, at, row)
            return [
                rows,
                b.select(b.like(stack, is_kept), written, stack) if guard else written,
                new,
            ]

        return self.counted_loop(x.dims[0], [x, self.other(x.dims, x.dtype), carry], one_round)[1:]

    def step_conditional(self, x):
        if self.depth > 1:
            return None
        state, count = [x, self.other(x.dims, x.dtype)], self.random.choice([2, 2, 3])
        branches = tuple(self.inner("branch", state, lambda b, old, new: new) for _ in range(count))
        selector = self.index((), dtypes.PRED if count == 2 else dtypes.S32)
        return self.elements(
            self.add(
                ops.Conditional(branches),
                selector,
                *[self.tuple(self.shuffled(state)) for _ in branches],
            )
        )
