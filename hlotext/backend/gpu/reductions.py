"""One result of a nest, which a team of threads may compute together."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from hlotext.backend.gpu.cuda import C_TYPES
from hlotext.backend.gpu.evaluator import Evaluator
from hlotext.backend.gpu.launches import WARP
from hlotext.backend.gpu.operations import render
from hlotext.kernel.expr import Load, is_op
from hlotext.kernel.index import Axis
from hlotext.kernel.program import Nest, Reduction, volume

_LARGEST_PACKED_BODY = 160


class Team(NamedTuple):
    """The threads that share one result's reduction."""

    size: int = 1
    rank: str = "0"
    spacing: int = 1
    """The distance between members in the block."""
    block: int = 0
    """The block's threads."""
    parts: int = 1
    part: str = "0"
    """Of the teams, in other blocks, that share the result."""


def pack_size(nest: Nest, axes: Sequence[Axis], least_packs: int) -> int:
    """How many neighbouring points a thread takes, for accesses of 16 bytes."""
    if not axes or len(nest.point_nodes) > _LARGEST_PACKED_BODY:
        return 1
    accesses: list[Load] = [*nest.loads(), *nest.stores, *nest.results]  # type: ignore[list-item]
    sizes = [x.buffer.dtype.nbytes for x in accesses if x.index.stride(axes[-1]) == 1]
    count = min(16 // max(sizes), 8) if sizes else 1
    while count > 1 and (axes[-1].extent % count or volume(axes) < count * least_packs):
        count //= 2
    return count


def emit_result(
    e: Evaluator, nest: Nest, team: Team, packs: tuple[int, int], is_active: str | None = None
) -> None:
    """The kept axes are bound. `packs` are for the last kept axis and for the last reduced one.

    Every thread of the block must come here, active or not, because the team waits for all.
    """
    code = e.code
    if not nest.reductions:
        with code.when(is_active), e.scope():
            e.store_all(nest.stores)
        return
    totals = [_new_totals(e, reduction, packs[0]) for reduction in nest.reductions]
    with code.when(is_active), e.scope():
        _start_ordered(e, nest, totals)
        first = f"{team.part} * {team.size} + {team.rank}" if team.parts > 1 else team.rank
        with code.loop(
            e.index_type, first, volume(nest.reduced) // packs[1], team.size * team.parts, "step"
        ) as step:
            e.bind_axes(nest.reduced, step, packs[1])
            if team.size > 1 and team.spacing == 1:
                e.lane_axis = nest.reduced[-1]
            for reduction, own in zip(nest.reductions, totals, strict=True):
                _accumulate(e, reduction, own, max(packs))
            e.store_all(nest.stores)
    for reduction, own in zip(nest.reductions, totals, strict=True):
        for total in own[0] if team.size > 1 else ():
            _combine(e, reduction, total, team)
    with code.when(is_active, f"{team.rank} == 0" if team.size > 1 else None), e.scope():
        for reduction, own in zip(nest.reductions, totals, strict=True):
            for accumulator, values in zip(reduction.accumulators, own, strict=True):
                e.bind(accumulator, values)
        e.store_all(nest.results)


def _new_totals(e: Evaluator, reduction: Reduction, pack: int) -> list[list[str]]:
    """A general reducer's init may load, which only an active thread can, so it is set later."""
    starts = [(x, e.value(x) if reduction.kind else "0") for x in reduction.init]
    return [
        [e.code.variable(C_TYPES[x.dtype], start, "total") for _ in range(pack)]
        for x, start in starts
    ]


def _start_ordered(e: Evaluator, nest: Nest, totals: list[list[list[str]]]) -> None:
    for reduction, own in zip(nest.reductions, totals, strict=True):
        for init, values in zip(reduction.init, own, strict=True) if reduction.kind is None else ():
            for total in values:
                e.code.do(f"{total} = {e.value(init)}")


def _accumulate(e: Evaluator, reduction: Reduction, totals: list[list[str]], points: int) -> None:
    first, dtype = reduction.inputs[0], reduction.inputs[0].dtype
    if reduction.kind is not None:
        is_product = reduction.kind == "add" and dtype.is_float and is_op(first, "mul")
        op, operands = ("fma", first.args) if is_product else (reduction.kind, (first,))
        for point in range(points):
            total = totals[0][point % len(totals[0])]
            values = [e.value(x, point) for x in operands]
            e.code.do(f"{total} = {render(op, dtype, dtype, [*values, total])}")
        return
    elements = [e.values(x) for x in reduction.inputs]
    with e.scope():
        for variable, values in zip(
            (*reduction.accumulators, *reduction.elements), totals + elements, strict=True
        ):
            e.bind(
                variable, [e.code.let(C_TYPES[variable.dtype], x, variable.name) for x in values]
            )
        for values, combined in zip(totals, reduction.combined, strict=True):
            for point, total in enumerate(values):
                e.code.do(f"{total} = {e.value(combined, point)}")


def _combine(e: Evaluator, reduction: Reduction, total: str, team: Team) -> None:
    """Leaves the team's result with its first member."""
    code, dtype, size, spacing = e.code, reduction.init[0].dtype, team.size, team.spacing

    def take(value: str) -> None:
        other = code.let(C_TYPES[dtype], value, "other")
        code.do(f"{total} = {render(str(reduction.kind), dtype, dtype, [total, other])}")

    holds, count, step = None, size, spacing
    if spacing == 1:
        code.synchronises = True
        with code.block(f"for (int distance = {min(size, WARP) // 2}; distance; distance /= 2)"):
            take(f"shuffle_xor({total}, distance)")
        if size <= WARP:
            return
        holds, count, step = f"threadIdx.x % {WARP} == 0", size // WARP, 1
    slot = f"threadIdx.x / {WARP}" if holds else "threadIdx.x"
    partials = code.shared(dtype, team.block // WARP if holds else team.block, "partials")
    with code.when(holds):
        code.do(f"{partials}[{slot}] = {total}")
    code.barrier()
    with code.when(f"{team.rank} == 0"), code.loop("int", "1", count, 1, "member") as member:
        take(f"{partials}[{slot} + {member} * {step}]")
    code.barrier()
