"""Shapes of arrays and tuples."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from hlotext.ir.dtypes import DType

UNBOUNDED = -1
"""The size of a dimension that is written `?`."""
COMBINED = -1
"""The size in a tile that is written `*`: this axis is merged into the next before tiling."""


@dataclass(frozen=True, slots=True)
class Layout:
    minor_to_major: tuple[int, ...]
    details: str = ""
    """What follows the colon, as written. The fields below hold the parts that place elements."""
    tiles: tuple[tuple[int, ...], ...] = ()
    """`T(8,128)(2,1)`. Each tile splits the last of the axes that the one before it left."""
    element_bits: int = 0
    """`E(4)`: narrow elements are packed. Without it each takes whole bytes."""
    tail_alignment: int = 1
    """`L(1024)`: after tiling, the number of elements is padded to a multiple of this."""

    def __str__(self) -> str:
        order = ",".join(map(str, self.minor_to_major))
        return f"{{{order}:{self.details}}}" if self.details else f"{{{order}}}"


@dataclass(frozen=True, slots=True)
class Shape:
    """An array, or a token. Equality and str() leave the layout out."""

    dtype: DType
    dims: tuple[int, ...] = ()
    dynamic: frozenset[int] = frozenset()
    """The axes whose entry in dims is a bound, or UNBOUNDED."""
    layout: Layout | None = field(default=None, compare=False)
    is_buffer: bool = False
    """Written `b(f32[4])`."""

    @property
    def rank(self) -> int:
        return len(self.dims)

    @property
    def size(self) -> int:
        return math.prod(self.dims)

    @property
    def nbytes(self) -> int:
        return math.prod(self.dims) * self.dtype.nbytes

    def with_dtype(self, dtype: DType) -> Shape:
        return Shape(dtype, self.dims, self.dynamic)

    def with_dims(self, dims: Iterable[int]) -> Shape:
        return Shape(self.dtype, tuple(dims))

    def leaves(self) -> list[Shape]:
        return [self]

    def __str__(self) -> str:
        text = f"{self.dtype}[{','.join(map(self._dimension_text, range(self.rank)))}]"
        return f"b({text})" if self.is_buffer else text

    def _dimension_text(self, axis: int) -> str:
        size = self.dims[axis]
        if axis not in self.dynamic:
            return str(size)
        return "?" if size == UNBOUNDED else f"<={size}"


@dataclass(frozen=True, slots=True)
class TupleShape:
    elements: tuple[AnyShape, ...]
    depth: int = field(init=False, compare=False, repr=False)
    count: int = field(init=False, compare=False, repr=False)
    """Of the elements at all levels. Tuples share their elements, so a walk may be far slower."""

    def __post_init__(self) -> None:
        depth, count = 1, len(self.elements)
        for element in self.elements:
            if type(element) is TupleShape:
                depth, count = max(depth, element.depth + 1), count + element.count
        object.__setattr__(self, "depth", depth)
        object.__setattr__(self, "count", count)

    @property
    def nbytes(self) -> int:
        return sum(leaf.nbytes for leaf in self.leaves())

    def leaves(self) -> list[Shape]:
        """The arrays and tokens inside, depth first."""
        return [leaf for element in self.elements for leaf in element.leaves()]

    def __str__(self) -> str:
        return f"({', '.join(map(str, self.elements))})"


AnyShape = Shape | TupleShape


def data_leaves(shape: AnyShape) -> list[Shape]:
    """The arrays inside, without the tokens."""
    return [leaf for leaf in shape.leaves() if leaf.dtype.has_data]
