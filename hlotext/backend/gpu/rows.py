"""Whole-row kernels: a team of threads takes one row through every stage, in shared memory."""

from __future__ import annotations

import collections
from dataclasses import replace

from hlotext.backend.gpu.cuda import C_TYPES
from hlotext.backend.gpu.evaluator import Evaluator, Window
from hlotext.backend.gpu.launches import BLOCK, MULTIPROCESSORS, WARP, Launches, power_of_two_above
from hlotext.backend.gpu.reductions import Team, emit_result, pack_size
from hlotext.kernel import index
from hlotext.kernel.expr import Load, Substitution
from hlotext.kernel.index import Axis, Index
from hlotext.kernel.program import Buffer, Kernel, Nest, Role, Store, volume

_SHARED_BYTES = 42 << 10
"""Of the 48 KiB that any card gives a block. The rest is for combining partial results."""
_POINTS_PER_THREAD = 8


def emit_rows(launches: Launches, kernel: Kernel) -> None:
    rows, count = kernel.rows, volume(kernel.rows)
    row = index.flatten([axis.index for axis in rows], [axis.extent for axis in rows])
    nests = [_without_rows(stage, rows) for stage in kernel.stages if isinstance(stage, Nest)]
    nests, locals_ = _with_inputs_kept(nests, kernel, row)
    size = min(
        max(power_of_two_above(max(n.points for n in nests) // _POINTS_PER_THREAD), WARP), BLOCK
    )
    row_bytes = sum(buffer.nbytes // count + 16 for buffer in locals_)
    most = min(BLOCK // size, _SHARED_BYTES // max(row_bytes, 1), count // MULTIPROCESSORS)
    teams = max(n for n in range(1, max(most, 1) + 1) if count % n == 0)
    with launches.function(f"{len(nests)} stages over each row", count // teams, size * teams) as e:
        code = e.code
        team = code.let("int", f"threadIdx.x / {size}", "team")
        rank = code.let("int", f"threadIdx.x % {size}", "rank")
        e.bind_axes(
            rows, code.let(e.index_type, f"{e.index_type}(blockIdx.x) * {teams} + {team}", "row")
        )
        for buffer in locals_:
            share = buffer.size // count
            memory = code.shared(buffer.dtype, share * teams, buffer.name)
            pointer = code.variable(
                f"{C_TYPES[buffer.dtype]}* const", f"{memory} + {team} * {share}", "own"
            )
            e.windows[buffer] = Window(pointer, row * share, share)
        for nest in nests:
            _emit_stage(e, nest, Team(size, rank, 1, size * teams))
            if nest is not nests[-1]:
                code.barrier()


def _without_rows(nest: Nest, rows: tuple[Axis, ...]) -> Nest:
    return replace(nest, axes=tuple(axis for axis in nest.axes if axis not in rows))


def _with_inputs_kept(
    nests: list[Nest], kernel: Kernel, row: Index
) -> tuple[list[Nest], list[Buffer]]:
    """An input whose row is read several times is fetched once, where there is room for it."""
    count, locals_ = volume(kernel.rows), list(kernel.locals)
    loads: dict[Buffer, list[Load]] = collections.defaultdict(list)
    for load in (load for nest in nests for load in dict.fromkeys(nest.loads())):
        loads[load.buffer].append(load)
    for buffer, found in loads.items() if count > 1 else ():
        share = buffer.size // count
        room = _SHARED_BYTES - sum(x.nbytes // count + 16 for x in locals_)
        places = [load.index - row * share for load in found]
        is_own = buffer.size % count == 0 and all(at.low >= 0 and at.high < share for at in places)
        if (
            buffer.role is Role.INPUT
            and len(found) > 1
            and is_own
            and 1 < share <= room // buffer.dtype.nbytes
        ):
            locals_.append(kept := replace(buffer, name=f"kept_{buffer.name}", role=Role.LOCAL))
            change = Substitution({}, buffers={buffer: kept})
            axis = Axis("i", share)
            at = row * share + axis.index
            nests = [
                Nest((axis,), (Store(kept, at, Load(buffer, at)),)),
                *(n.substitute(change, n.axes, n.reduced) for n in nests),
            ]
    return nests, locals_


def _emit_stage(e: Evaluator, nest: Nest, team: Team) -> None:
    results = volume(nest.axes)
    in_any_order = nest.reduced and all(reduction.kind for reduction in nest.reductions)
    together = bool(in_any_order) and 8 * results <= min(team.size, volume(nest.reduced) * 2)
    pack = pack_size(nest, nest.reduced if together else nest.axes, team.size)
    first, stop, step = ("0", results, 1) if together else (team.rank, results // pack, team.size)
    with e.code.loop(e.index_type, first, stop, step, "result") as result, e.scope():
        e.bind_axes(nest.axes, result, 1 if together else pack)
        e.lane_axis = nest.axes[-1] if nest.axes and not together else None
        emit_result(e, nest, team if together else Team(), (1, pack) if together else (pack, 1))
