"""What a kernel is: buffers, and stages that are loop nests, a scatter or a sort."""

from __future__ import annotations

import enum
import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property

from hlotext.ir.dtypes import DType
from hlotext.kernel.expr import (
    Const,
    Expr,
    IndexValue,
    Load,
    Substitution,
    Variable,
    binary,
    is_op,
    walk,
)
from hlotext.kernel.index import Axis, Index


class Role(enum.Enum):
    INPUT = "input"
    OUTPUT = "output"
    LOCAL = "local"
    """Passes between the stages of one row. It is indexed as the whole array, but a row only
    touches its own equal share, so a backend keeps just the rows that are in flight."""


@dataclass(eq=False)
class Buffer:
    """Flat memory of a machine type. A complex array is pairs of floats, a pred is a u8."""

    name: str
    dtype: DType
    size: int
    role: Role

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.nbytes


@dataclass(frozen=True, eq=False)
class Store:
    buffer: Buffer
    index: Index
    value: Expr

    def substitute(self, change: Substitution) -> Store:
        return Store(self.buffer, change.index(self.index), change(self.value))


@dataclass(frozen=True, eq=False)
class Reduction:
    """accumulators = init; then for each point, elements = inputs and accumulators = combined."""

    accumulators: tuple[Variable, ...]
    elements: tuple[Variable, ...]
    combined: tuple[Expr, ...]
    init: tuple[Expr, ...]
    inputs: tuple[Expr, ...]
    kind: str | None = None
    """The one binary op that combines, if it is that simple. Then init is its identity, and the
    points may be taken in any order and any number of parts. Otherwise they keep their order and
    init counts once, though neighbouring parts may be combined with each other."""

    def substitute(self, change: Substitution) -> Reduction:
        init, inputs = tuple(map(change, self.init)), tuple(map(change, self.inputs))
        return replace(self, init=init, inputs=inputs)


def simple_reduction(kind: str, value: Expr) -> Reduction:
    total, element = Variable("total", value.dtype), Variable("element", value.dtype)
    combined = binary(kind, total, element)
    init = identity(kind, value.dtype)
    return Reduction((total,), (element,), (combined,), (init,), (value,), kind)


def identity(kind: str, dtype: DType) -> Const:
    low, high = (-math.inf, math.inf) if dtype.is_float else (dtype.min, dtype.max)
    values = {"add": -0.0, "mul": 1, "max": low, "min": high, "and": -1, "or": 0, "xor": 0}
    return Const(values[kind], dtype)


@dataclass(frozen=True, eq=False)
class Nest:
    """
    for each point of axes, in any order:
        for each point of reduced:
            do the stores, and feed the reductions
        do the results, which read the reductions' accumulators

    Without reductions there are only axes and stores. At one point, all loads come before any
    store. In a kernel with rows, every row axis is in axes, or every row axis is in reduced.
    """

    axes: tuple[Axis, ...]
    stores: tuple[Store, ...]
    reduced: tuple[Axis, ...] = ()
    reductions: tuple[Reduction, ...] = ()
    results: tuple[Store, ...] = ()

    @property
    def points(self) -> int:
        return volume(self.axes) * volume(self.reduced)

    @property
    def factors(self) -> tuple[Expr, Expr] | None:
        """The two sides, if the nest is a sum of products and nothing else."""
        if len(self.reductions) != 1 or self.stores or self.reductions[0].kind != "add":
            return None
        product = self.reductions[0].inputs[0]
        return (product.args[0], product.args[1]) if is_op(product, "mul") else None

    @cached_property
    def point_nodes(self) -> list[Expr]:
        """Every expression that the innermost loop needs."""
        inputs = [value for reduction in self.reductions for value in reduction.inputs]
        return walk([*store_roots(self.stores), *inputs])

    @cached_property
    def result_nodes(self) -> list[Expr]:
        init = [value for reduction in self.reductions for value in reduction.init]
        return walk([*store_roots(self.results), *init])

    def loads(self) -> list[Load]:
        return [n for n in (*self.point_nodes, *self.result_nodes) if isinstance(n, Load)]

    def indexes(self) -> list[Index]:
        nodes = (*self.point_nodes, *self.result_nodes)
        read = [node.index for node in nodes if isinstance(node, Load | IndexValue)]
        return read + [store.index for store in (*self.stores, *self.results)]

    def substitute(
        self, change: Substitution, axes: Iterable[Axis], reduced: Iterable[Axis]
    ) -> Nest:
        return Nest(
            tuple(axes),
            tuple(store.substitute(change) for store in self.stores),
            tuple(reduced),
            tuple(reduction.substitute(change) for reduction in self.reductions),
            tuple(store.substitute(change) for store in self.results),
        )


@dataclass(frozen=True, eq=False)
class Scatter:
    """
    for each point of axes, and of window:
        if guard: current = the elements at the targets; do the targets, whose values read current

    The points of one window never meet. Those of different windows may, unless unique is set.
    Indexes are in bounds where the guard holds, and the guard does not depend on the window.
    """

    axes: tuple[Axis, ...]
    window: tuple[Axis, ...]
    guard: Expr
    current: tuple[Variable, ...]
    targets: tuple[Store, ...]
    unique: bool
    corner: Index | None
    """The offset of the window's first element, if windows are either the same or disjoint."""


@dataclass(frozen=True, eq=False)
class Sort:
    """A stable sort of each row of `left.extent` elements.

    `less` says whether element `left` of the row goes before element `right`. Once the order is
    known, `moves` put the element that was at `right` into the place `left`.
    """

    row: Axis
    left: Axis
    right: Axis
    less: Expr
    moves: tuple[Store, ...]
    is_plain: bool
    """There is one array, of an unsigned machine type, and it is sorted in ascending order."""


Stage = Nest | Scatter | Sort


@dataclass(eq=False)
class Kernel:
    """For each point of rows, in any order, the stages run one after the other.

    A Scatter or a Sort is always its kernel's only stage.
    """

    name: str
    inputs: list[Buffer]
    outputs: list[Buffer]
    stages: list[Stage]
    rows: tuple[Axis, ...] = ()
    locals: list[Buffer] = field(default_factory=list)
    updates: dict[int, int] = field(default_factory=dict)
    """Outputs that are only partly written, and for each the operand that it starts out as.
    The plan sees to that, and the kernel does not read the input for it."""

    @cached_property
    def read(self) -> set[Buffer]:
        """The buffers that some stage loads from."""
        return {load.buffer for stage in self.stages for load in stage_loads(stage)}

    def may_share(self, output: Buffer, source: Buffer) -> bool:
        """Whether the output can take the input's memory: each element is read only by the point
        that then overwrites it."""
        if output.nbytes != source.nbytes or output.dtype.nbytes != source.dtype.nbytes:
            return False
        readers = [s for s in self.stages if any(x.buffer is source for x in stage_loads(s))]
        if len(readers) != 1 or not isinstance(nest := readers[0], Nest):
            return False
        levels = [(nest.stores, nest.point_nodes), (nest.results, nest.result_nodes)]
        for stores, nodes in levels:
            written = [store.index for store in stores if store.buffer is output]
            loads = [node for node in nodes if isinstance(node, Load) and node.buffer is source]
            if any(load.index not in written for load in loads):
                return False
        return True


def stage_loads(stage: Stage) -> list[Load]:
    if isinstance(stage, Nest):
        return stage.loads()
    if isinstance(stage, Scatter):
        roots = [stage.guard, *store_roots(stage.targets)]
    else:
        roots = [stage.less, *store_roots(stage.moves)]
    return [node for node in walk(roots) if isinstance(node, Load)]


def store_roots(stores: Iterable[Store]) -> list[Expr]:
    return [root for store in stores for root in (store.value, *store.index.data())]


def volume(axes: Iterable[Axis]) -> int:
    return math.prod(axis.extent for axis in axes)
