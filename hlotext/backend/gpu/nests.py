"""Schedules for a nest on its own: plain loops, and row, column and two-pass reductions."""

from __future__ import annotations

from hlotext.backend.gpu.launches import (
    BLOCK,
    MULTIPROCESSORS,
    WARP,
    Launches,
    global_thread,
    power_of_two_above,
)
from hlotext.backend.gpu.reductions import Team, emit_result, pack_size
from hlotext.kernel.index import Axis
from hlotext.kernel.partials import Partials
from hlotext.kernel.program import Nest, volume
from hlotext.rounding import ceil_div

_FULL_BLOCKS = 4 * MULTIPROCESSORS
_FULL_THREADS = _FULL_BLOCKS * BLOCK
_LEAST_STEPS = 4
"""For each thread of a team, so that combining does not outweigh reducing."""


def emit_nest(launches: Launches, nest: Nest, may_split: bool = True) -> None:
    results, length = volume(nest.axes), volume(nest.reduced)
    if length < 8 or not all(reduction.kind for reduction in nest.reductions):
        _emit_loop(launches, nest)
    elif _reads_along_rows(nest):
        _emit_teams(launches, nest, True, may_split)
    elif length >= WARP and results < _FULL_THREADS:
        _emit_teams(launches, nest, False, may_split)
    else:
        _emit_loop(launches, nest)


def _reads_along_rows(nest: Nest) -> bool:
    """Whether more of the data is contiguous along the reduced axis than along the kept one."""
    if not nest.axes:
        return True
    along, across = (
        sum(x.buffer.size for x in nest.loads() if x.index.stride(axes[-1]) in (1, 2, -1))
        for axes in (nest.reduced, nest.axes)
    )
    return along > across or (along == across and volume(nest.axes) < WARP)


def _emit_loop(launches: Launches, nest: Nest) -> None:
    pack = pack_size(nest, nest.axes, MULTIPROCESSORS * BLOCK)
    count = volume(nest.axes) // pack
    threads = min(BLOCK, ceil_div(count, WARP) * WARP)
    with launches.function("loop", ceil_div(count, threads), threads) as e:
        thread = global_thread(e, threads)
        e.bind_axes(nest.axes, thread, pack)
        e.lane_axis = nest.axes[-1] if nest.axes else None
        emit_result(e, nest, Team(), (pack, 1), f"{thread} < {count}" if count % threads else None)


def _emit_teams(launches: Launches, nest: Nest, along_rows: bool, may_split: bool) -> None:
    if along_rows:
        packs = 1, pack_size(nest, nest.reduced, WARP)
        steps, results = volume(nest.reduced) // packs[1], volume(nest.axes)
        size = min(
            BLOCK,
            max(power_of_two_above(steps // _LEAST_STEPS), min(WARP, power_of_two_above(steps))),
        )
    else:
        packs = pack_size(nest, nest.axes, WARP), 1
        steps, results = volume(nest.reduced), volume(nest.axes) // packs[0]
        size = BLOCK // min(WARP, power_of_two_above(results))
    teams = BLOCK // size
    blocks = ceil_div(results, teams)
    parts = (
        min(ceil_div(_FULL_BLOCKS, blocks), steps // (size * 2 * _LEAST_STEPS))
        if may_split and blocks < MULTIPROCESSORS * 2
        else 1
    )
    part = Axis("part", max(parts, 1))
    partials = Partials(nest, part, "partial") if parts > 1 else None
    for buffer in partials.buffers if partials else ():
        launches.share(buffer)
    about = f"{'row' if along_rows else 'column'} reduction" + ", first of two passes" * (parts > 1)
    with launches.function(about, blocks * part.extent, BLOCK) as e:
        code, index = e.code, e.index_type
        member, team = (f"% {size}", f"/ {size}") if along_rows else (f"/ {teams}", f"% {teams}")
        block = f"{index}(blockIdx.x % {blocks})" if partials else f"{index}(blockIdx.x)"
        result = code.let(index, f"{block} * {teams} + threadIdx.x {team}", "result")
        own_part = code.let(index, f"blockIdx.x / {blocks}", "part") if partials else "0"
        e.bind_axes(nest.axes, result, packs[0])
        e.bind_axis(part, own_part)
        e.lane_axis = nest.axes[-1] if nest.axes else None
        rank = code.let(index, f"threadIdx.x {member}", "rank")
        members = Team(size, rank, 1 if along_rows else teams, BLOCK, part.extent, own_part)
        is_active = f"{result} < {results}" if results % teams else None
        emit_result(e, partials.write if partials else nest, members, packs, is_active)
    if partials:
        emit_nest(launches, partials.finish, may_split=False)
