"""A contraction's axes as the batch, the rows and the columns of a matrix product."""

from __future__ import annotations

from typing import NamedTuple

from hlotext.kernel.expr import Expr
from hlotext.kernel.index import Axis
from hlotext.kernel.program import Contraction, Nest, volume


class Product(NamedTuple):
    nest: Contraction
    left: Expr
    right: Expr
    batch: list[Axis]
    rows: list[Axis]
    """The axes that only the left factor has."""
    columns: list[Axis]


def as_product(nest: Nest, shortest_side: int, row_axis: Axis | None = None) -> Product | None:
    """The columns are the side that the result has in a row, unless a row axis is named."""
    if not isinstance(nest, Contraction):
        return None
    left, right = nest.left, nest.right
    only_left, only_right = (
        [axis for axis in nest.axes if axis in one.depends and axis not in other.depends]
        for one, other in ((left, right), (right, left))
    )
    if min(volume(only_left), volume(only_right), volume(nest.reduced)) < shortest_side:
        return None
    if row_axis in only_right if row_axis else nest.axes[-1] in only_left:
        left, right, only_left, only_right = right, left, only_right, only_left
    batch = [axis for axis in nest.axes if axis not in only_left + only_right]
    return Product(nest, left, right, batch, only_left, only_right)
