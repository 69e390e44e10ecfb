"""Picks a nest's vector axis, by an estimate of the cycles that each choice would take."""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from hlotext.backend.cpu.emit.evaluator import MAX_SHUFFLED_STRIDE
from hlotext.backend.cpu.emit.transposes import block_size
from hlotext.kernel.expr import MATH, Apply, Load
from hlotext.kernel.index import Axis, Dependencies, Index
from hlotext.kernel.program import Nest
from hlotext.rounding import ceil_div
from hlotext.target import Target

_OP_CYCLES = 0.4
_WEIGHTS = {**dict.fromkeys(MATH, 20), "div": 6, "sqrt": 8, "rem": 20}
_ACROSS_LANES_CYCLES = 8
_LIGHT_WORK = 12
_FEW_REPEATS = 8
_WORTH_WIDENING = 1 << 24
"""Operations in all. A wider body takes longer to compile."""


class Schedule(NamedTuple):
    kept: list[Axis]
    reduced: list[Axis]
    """The loops, outermost first."""
    vector: Axis | None
    width: int
    """Several registers' worth, where that hides latency."""
    cycles: float
    transposed: Axis | None
    """An axis along which some loads are contiguous. They go through a transposed tile."""
    prefetches: bool
    """A long body fills the processor's window, so it no longer reaches the next loads early."""


def choose_schedule(nest: Nest, counts: Mapping[Axis, int], target: Target) -> Schedule:
    """`counts` has the number of rounds for the axes that are not whole."""
    model = _Model(nest, counts, target)
    in_any_order = all(reduction.kind for reduction in nest.reductions)
    axes = (*nest.axes, *(nest.reduced if in_any_order else ()))
    candidates = [axis for axis in reversed(axes) if model.counts[axis] > 1]
    return min(map(model.schedule, [*candidates, None]), key=lambda schedule: schedule.cycles)


def is_transposable(load: Load, along: Axis, vector: Axis) -> bool:
    stride = load.index.stride(vector)
    is_far = stride is not None and abs(stride) > MAX_SHUFFLED_STRIDE
    return is_far and load.guard is None and load.index.stride(along) == 1


class _Model:
    def __init__(self, nest: Nest, counts: Mapping[Axis, int], target: Target) -> None:
        self._nest, self._target = nest, target
        self.counts = {axis: counts.get(axis, axis.extent) for axis in (*nest.axes, *nest.reduced)}
        self._loads = list(dict.fromkeys(nest.loads()))
        self._work: collections.Counter[Dependencies] = collections.Counter()
        sizes: collections.Counter[int] = collections.Counter()
        for node in dict.fromkeys([*nest.point_nodes, *nest.result_nodes]):
            if isinstance(node, Apply):
                self._work[node.depends] += _WEIGHTS.get(node.op, 1)
            if node.depends and not node.dtype.is_pred:
                sizes[node.dtype.nbytes] += 1
        # Lanes fit the widest type that makes up a fair part of the work.
        common = [size for size, count in sizes.items() if 4 * count >= sizes.total()]
        self._lanes = target.vector_bytes // max([*common, 2] if common else [4])

    def schedule(self, vector: Axis | None) -> Schedule:
        nest = self._nest
        kept, reduced = (
            sorted(axes, key=lambda axis: axis is vector) for axes in (nest.axes, nest.reduced)
        )
        if vector in reduced:
            kept.sort(key=self._repeats_largest_load)
        rounds, total = dict[object, int](), 1
        for axis in (*kept, *reduced):
            total *= ceil_div(self.counts[axis], self._lanes if axis is vector else 1)
            rounds[axis] = total
        results = rounds[kept[-1]] if kept else 1

        def times(depends: Dependencies) -> int:
            return max(
                (rounds.get(x, 1 if isinstance(x, Axis) else results) for x in depends), default=1
            )

        transposed = self._transposed(kept, vector)
        cycles = sum(_OP_CYCLES * work * times(depends) for depends, work in self._work.items())
        for load in self._loads:
            is_tiled = vector and transposed and is_transposable(load, transposed, vector)
            cost = (
                4
                if is_tiled
                else self._access(
                    load.index, vector, load.guard is not None and vector in load.guard.depends
                )
            )
            cycles += cost * times(load.depends)
        for stores, count in ((nest.stores, total), (nest.results, results)):
            cycles += sum(2 * count * self._access(store.index, vector) for store in stores)
        cycles += len(nest.reductions) * (
            total + results * _ACROSS_LANES_CYCLES * (vector in reduced)
        )
        is_long = self._work_along(vector) > _LIGHT_WORK
        return Schedule(kept, reduced, vector, self._width(vector), cycles, transposed, is_long)

    def _repeats_largest_load(self, axis: Axis) -> bool:
        """Such an axis is better as an inner loop, which finds the load's row in the cache."""
        largest = max(self._loads, key=lambda load: load.buffer.nbytes, default=None)
        return largest is not None and axis not in largest.depends and axis.extent <= _FEW_REPEATS

    def _access(self, index: Index, vector: Axis | None, is_masked: bool = False) -> float:
        stride = index.stride(vector) if vector else 0
        if vector is None or stride == 1 or (stride == 0 and not is_masked):
            return 1.0 if stride else 0.5
        if stride == 2 or (stride and abs(stride) <= MAX_SHUFFLED_STRIDE and not is_masked):
            return 1.5 * abs(stride)
        return 1.5 * min(self._lanes, self.counts[vector])

    def _transposed(self, kept: Sequence[Axis], vector: Axis | None) -> Axis | None:
        if vector is None or self._nest.reductions:
            return None
        for load in self._loads:
            least = block_size(load.dtype, self._target)
            for axis in kept[:-1]:
                is_large = min(self.counts[axis], self.counts[vector]) >= least
                if is_large and is_transposable(load, axis, vector):
                    return axis
        return None

    def _work_along(self, vector: Axis | None) -> int:
        work = sum(count for depends, count in self._work.items() if vector in depends)
        return work + 2 * sum(vector in load.depends for load in self._loads)

    def _registers(self, vector: Axis) -> int:
        """How many independent vectors a round takes, so that none waits for its own last step."""
        work, nest = self._work_along(vector), self._nest
        if any(self._access(load.index, vector) > 2 for load in self._loads):
            return 1
        is_heavy = work > 2 * _LIGHT_WORK and work * nest.points >= _WORTH_WIDENING
        if is_heavy and len(nest.reductions) <= (1 if self._target.has_few_registers else 0):
            return 4
        if nest.reductions:
            return 4 if work <= _LIGHT_WORK and len(nest.reductions) < 3 else 2 if work <= 40 else 1
        return 2 if work <= 4 else 1

    def _width(self, vector: Axis | None) -> int:
        if vector is None:
            return 1
        registers = self._registers(vector)
        count = self.counts[vector]
        while registers > 1 and count < self._lanes * registers:
            registers //= 2
        return min(self._lanes * registers, 64, 1 << (count - 1).bit_length())
