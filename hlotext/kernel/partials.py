"""Splits a reduction into partial results and a final pass. Its init value still counts once."""

from __future__ import annotations

from dataclasses import replace

from hlotext.ir.dtypes import PRED, U8
from hlotext.kernel import index
from hlotext.kernel.expr import Expr, Load, binary
from hlotext.kernel.index import Axis
from hlotext.kernel.program import Buffer, Nest, Role, Store, volume
from hlotext.rounding import round_up


class Partials:
    """For a nest whose reductions all have a kind. Each value of `part` has results of its own."""

    def __init__(self, nest: Nest, part: Axis, name: str) -> None:
        # Parts lie in separate cache lines.
        stride = round_up(volume(nest.axes), 16)
        place = index.flatten([a.index for a in nest.axes], [a.extent for a in nest.axes])
        place += part.index * stride
        self.buffers: list[Buffer] = []
        clears, writes, adds, totals = [], [], [], []
        for number, reduction in enumerate(nest.reductions):
            (init,) = reduction.init
            (total,) = reduction.accumulators
            dtype = reduction.init[0].dtype
            stored = U8 if dtype is PRED else dtype
            buffer = Buffer(f"{name}_{number}", stored, stride * part.extent, Role.LOCAL)
            old: Expr = Load(buffer, place).ne(0) if dtype is PRED else Load(buffer, place)
            self.buffers.append(buffer)
            clears.append(Store(buffer, place, init.to(stored)))
            writes.append(Store(buffer, place, total.to(stored)))
            adds.append(Store(buffer, place, binary(str(reduction.kind), old, total).to(stored)))
            totals.append(replace(reduction, inputs=(old,)))
        self.clear = Nest(nest.axes, tuple(clears))
        self.add = replace(nest, results=tuple(adds))
        self.write = replace(nest, results=tuple(writes))
        """In place of `clear` and `add`, where a part is reduced in one go."""
        self.finish = Nest(nest.axes, (), (part,), tuple(totals), nest.results)
