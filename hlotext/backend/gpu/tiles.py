"""Schedules that pass tiles through shared memory: transposes, and products that cuBLAS lacks."""

from __future__ import annotations

from collections.abc import Sequence

from hlotext.backend.gpu.cuda import C_TYPES, literal
from hlotext.backend.gpu.evaluator import Evaluator
from hlotext.backend.gpu.launches import BLOCK, WARP, Launches
from hlotext.backend.gpu.operations import render
from hlotext.kernel.expr import Expr, Load, walk
from hlotext.kernel.index import Axis
from hlotext.kernel.products import Product
from hlotext.kernel.program import Nest, volume
from hlotext.rounding import ceil_div

SHORTEST_SIDE = 16
_MOST_TILES = 4
_SIDE, _EACH, _DEPTH = 64, 4, 16
"""A block makes 64 x 64 results, 4 x 4 a thread, from 16 terms at a time."""


def transposed_loads(nest: Nest) -> tuple[Axis, list[Load]] | None:
    """Loads that are contiguous along another axis than the stores are, and that axis."""
    if nest.reductions or len(nest.axes) < 2 or nest.axes[-1].extent < SHORTEST_SIDE:
        return None
    far = [
        x for x in nest.loads() if x.guard is None and abs(x.index.stride(nest.axes[-1]) or 0) > 2
    ]
    for axis in nest.axes[:-1]:
        loads = [x for x in far if x.index.stride(axis) == 1 and not x.index.data()]
        if loads and axis.extent >= SHORTEST_SIDE:
            return axis, loads[:_MOST_TILES]
    return None


def _corner(e: Evaluator, outer: Sequence[Axis], extents: tuple[int, int], side: int) -> list[str]:
    """Binds the outer axes, and gives the first row and column of this block's tile."""
    down, across = (ceil_div(extent, side) for extent in extents)
    block = f"{e.index_type}(blockIdx.x)"
    e.bind_axes(outer, e.code.let(e.index_type, f"{block} / {down * across}", "outer"))
    texts = f"{block} / {across} % {down} * {side}", f"{block} % {across} * {side}"
    return [
        e.code.let(e.index_type, text, hint)
        for text, hint in zip(texts, ("top", "left"), strict=True)
    ]


def _inside(place: str, extent: int, side: int) -> str | None:
    return f"{place} < {extent}" if extent % side else None


def emit_transpose(launches: Launches, nest: Nest, along: Axis, loads: list[Load]) -> None:
    last = nest.axes[-1]
    outer = [axis for axis in nest.axes[:-1] if axis is not along]
    blocks = volume(outer) * ceil_div(along.extent, WARP) * ceil_div(last.extent, WARP)
    with launches.function("tiled transpose", blocks, BLOCK) as e:
        code = e.code
        corner = dict(
            zip((along, last), _corner(e, outer, (along.extent, last.extent), WARP), strict=True)
        )
        # The odd row length keeps the lanes that read a column in different banks.
        tiles = {load: code.shared(load.dtype, WARP * (WARP + 1), "tile") for load in loads}
        lane = code.let("int", f"threadIdx.x % {WARP}", "lane")
        for lanes, lines in ((along, last), (last, along)):
            with (
                code.loop("int", f"threadIdx.x / {WARP}", WARP, BLOCK // WARP, "line") as line,
                e.scope(),
            ):
                within, e.lane_axis = {lanes: lane, lines: line}, lanes
                places = {
                    a: code.let(e.index_type, f"{corner[a]} + {at}", a.name)
                    for a, at in within.items()
                }
                cell = f"{within[last]} * {WARP + 1} + {within[along]}"
                for axis, place in places.items():
                    e.bind_axis(axis, place)
                with code.when(
                    *(_inside(place, axis.extent, WARP) for axis, place in places.items())
                ):
                    for load, tile in tiles.items():
                        if lanes is along:
                            code.do(f"{tile}[{cell}] = {e.value(load)}")
                        else:
                            e.bind(load, [f"{tile}[{cell}]"])
                    e.store_all(nest.stores if lanes is last else ())
            if lanes is along:
                code.barrier()


def emit_product(launches: Launches, product: Product) -> None:
    nest, dtype = product.nest, product.left.dtype
    extents = volume(product.rows), volume(product.columns)
    blocks = volume(product.batch) * ceil_div(extents[0], _SIDE) * ceil_div(extents[1], _SIDE)
    with launches.function("tiled product", blocks, BLOCK) as e:
        code, stride = e.code, _SIDE // _EACH
        top, left = _corner(e, product.batch, extents, _SIDE)
        y, x = (code.let("int", f"threadIdx.x {op} {stride}", hint) for op, hint in ("/y", "%x"))
        tiles = [code.shared(dtype, _DEPTH * (_SIDE + 1), hint) for hint in ("lefts", "rights")]
        sums = code.fresh("sums")
        code.do(f"{C_TYPES[dtype]} {sums}[{_EACH}][{_EACH}] = {{}}")
        with code.loop(e.index_type, "0", volume(nest.reduced), _DEPTH, "depth") as depth:
            _fill(e, tiles[0], product.left, (product.rows, top), (nest.reduced, depth))
            _fill(e, tiles[1], product.right, (product.columns, left), (nest.reduced, depth))
            code.barrier()
            with (
                code.loop("int", "0", _DEPTH, 1, "k") as k,
                code.loop("int", "0", _EACH, 1, "m") as m,
                code.loop("int", "0", _EACH, 1, "n") as n,
            ):
                a, b = (
                    f"{t}[{k} * {_SIDE + 1} + {at} + {i} * {stride}]"
                    for t, at, i in zip(tiles, (y, x), (m, n), strict=True)
                )
                total = f"{sums}[{m}][{n}]"
                fused = render("fma", dtype, dtype, [a, b, total]) if dtype.is_float else None
                added = render("add", dtype, dtype, [total, render("mul", dtype, dtype, [a, b])])
                code.do(f"{total} = {fused or added}")
            code.barrier()
        with code.loop("int", "0", _EACH, 1, "m") as m, code.loop("int", "0", _EACH, 1, "n") as n:
            row, column = (
                code.let(e.index_type, text, hint)
                for text, hint in (
                    (f"{top} + {y} + {m} * {stride}", "row"),
                    (f"{left} + {x} + {n} * {stride}", "column"),
                )
            )
            with code.when(_inside(row, extents[0], _SIDE), _inside(column, extents[1], _SIDE)):
                e.bind_axes(product.rows, row)
                e.bind_axes(product.columns, column)
                e.lane_axis = product.columns[-1]
                e.bind(nest.reductions[0].accumulators[0], [f"{sums}[{m}][{n}]"])
                e.store_all(nest.results)


def _fill(
    e: Evaluator,
    tile: str,
    factor: Expr,
    side: tuple[Sequence[Axis], str],
    depth: tuple[Sequence[Axis], str],
) -> None:
    """Terms past the edge are zero in both factors, so they add nothing."""
    code = e.code
    reads_along_depth = any(
        x.index.stride(depth[0][-1]) == 1 for x in walk([factor]) if isinstance(x, Load)
    )
    with code.loop("int", "threadIdx.x", _SIDE * _DEPTH, BLOCK, "cell") as cell, e.scope():
        texts = (
            (f"{cell} / {_DEPTH}", f"{cell} % {_DEPTH}")
            if reads_along_depth
            else (f"{cell} % {_SIDE}", f"{cell} / {_SIDE}")
        )
        line, term = (
            code.let("int", text, hint) for text, hint in zip(texts, ("line", "term"), strict=True)
        )
        target, tests = f"{tile}[{term} * {_SIDE + 1} + {line}]", []
        for (axes, start), offset, size in ((side, line, _SIDE), (depth, term, _DEPTH)):
            place = code.let(e.index_type, f"{start} + {offset}", "place")
            e.bind_axes(axes, place)
            tests.append(_inside(place, volume(axes), size))
        e.lane_axis = (depth if reads_along_depth else side)[0][-1]
        if any(tests):
            code.do(f"{target} = {literal(0.0 if factor.dtype.is_float else 0, factor.dtype)}")
        with code.when(*tests):
            code.do(f"{target} = {e.value(factor)}")
