"""Attention on tensor cores. A warp takes 16 queries through all the keys, a tile at a time.

Scores, weights and results are all in the layout of mma.sync's sums (see tiles.py), so a thread has
parts of two rows, its `half`s, and a quad has the whole of them.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from hlotext.backend.gpu.emit.cuda import C_TYPES, below, literal
from hlotext.backend.gpu.emit.evaluator import Evaluator, Window
from hlotext.backend.gpu.emit.functions import Functions
from hlotext.backend.gpu.emit.operations import render
from hlotext.backend.gpu.emit.tiles import Span, Tile, assign_all, left_operand, multiply, pipelined
from hlotext.backend.gpu.hardware import MMA_COLUMNS, MMA_ROWS, QUAD, WARP, mma_depth
from hlotext.backend.gpu.schedule.kinds import Streaming
from hlotext.backend.gpu.schedule.nests import flat
from hlotext.backend.gpu.schedule.streaming import Online, StreamProgram
from hlotext.ir.dtypes import F32, U32, DType
from hlotext.kernel.program import Kernel, Nest, Reduction, Role, volume
from hlotext.rounding import ceil_div, round_up

_BUFFERS = 2
"""One tile is used while the next arrives. A third would not fit on the smaller cards."""
_LOWEST = literal(-3.4028234663852886e38, F32)
"""A running maximum starts finite, so that keys that are masked with -inf weigh 0, and not NaN."""


def emit_streaming(functions: Functions, kernel: Kernel, schedule: Streaming) -> None:
    program = StreamProgram(kernel)
    tiles, batch = ceil_div(program.query.extent, schedule.queries), volume(kernel.rows[:-1])
    threads = schedule.queries // MMA_ROWS * WARP
    with functions.launch("streaming over keys", batch * tiles, threads, is_large=True) as e:
        e.count_lanes(program.query.extent, tiles * schedule.queries)
        e.bind_axes(kernel.rows[:-1], e.code.let(e.index_type, f"block / {tiles}", "batch"))
        top = e.code.let(
            e.index_type, f"{e.index_type}(block % {tiles}) * {schedule.queries}", "top"
        )
        _StreamEmitter(e, program, schedule, top, threads).emit()


class _StreamEmitter:
    def __init__(
        self, e: Evaluator, program: StreamProgram, schedule: Streaming, top: str, threads: int
    ) -> None:
        self._e, self._code, self._program, self._schedule = e, e.code, program, schedule
        self._top, self._threads, code = top, threads, e.code
        self._quad = code.let("int", f"threadIdx.x % {WARP} / {QUAD}", "quad")
        self._pair = code.let("int", f"threadIdx.x % {QUAD} * 2", "pair")
        self._own = code.let("int", f"threadIdx.x / {WARP} * {MMA_ROWS} + {self._quad}", "own")
        first, last, units = program.scores, program.weighted, schedule.units
        depth = Span(first.nest.reduced, round_up(volume(first.nest.reduced), mma_depth(units[0])))
        self._depth_steps, self._key_steps = (
            depth.size // mma_depth(units[0]),
            schedule.keys // MMA_COLUMNS,
        )
        self._queries = self._fetch_queries(depth)
        keys, self._width = (
            Span([program.key], schedule.keys),
            ceil_div(volume(last.columns), MMA_COLUMNS),
        )
        self._keys = Tile(e, first.right, keys, depth, schedule.key_staging, units[0], _BUFFERS)
        width = Span(last.columns, self._width * MMA_COLUMNS)
        self._values = Tile(e, last.right, width, keys, schedule.value_staging, units[1], _BUFFERS)
        self._of_rows = {x: code.array(C_TYPES[x.dtype], x.name, 2, 1) for x in program.of_rows}

    def emit(self) -> None:
        online = self._program.online(self._schedule.units[1]) if self._schedule.is_online else None
        if online is None:
            self._as_written()
            return
        # One pass differs only in rounding, if all is finite. If not, the block starts again.
        code, doubts = self._code, self._code.shared(U32, 1, "doubts")
        with code.when("threadIdx.x == 0"):
            code.do(f"{doubts}[0] = 0")
        with code.block():
            is_finite = self._in_one_pass(online)
            code.do(f"if (!{is_finite}) atomicAdd({doubts}, 1u)")
        code.barrier()
        with code.when(f"{doubts}[0]"):
            self._as_written()

    def _fetch_queries(self, depth: Span) -> str:
        code, schedule, unit = self._code, self._schedule, self._schedule.units[0]
        registers, side = (
            code.array("u32", "queries", self._depth_steps, 4),
            Span([self._program.query], schedule.queries),
        )
        with code.block():
            tile = Tile(
                self._e, self._program.scores.left, side, depth, schedule.query_staging, unit
            )
            tile.fill("0", self._top, "0", self._threads)
            code.do("commit_copies()")
            code.do("wait_for_copies<0>()")
            code.barrier()
            with code.unrolled(self._depth_steps, "k") as k:
                term = f"{k} * {mma_depth(unit)} + {self._pair}"
                halves = [tile.words("0", f"{self._own} + {n}", term) for n in (0, MMA_ROWS // 2)]
                assign_all(code, f"{registers}[{k}]", left_operand(*halves))
            code.barrier()
        return registers

    @contextlib.contextmanager
    def _each_row(self) -> Iterator[tuple[str, str | None]]:
        """Gives the half, and the test that its row exists."""
        e, program = self._e, self._program
        with self._code.unrolled(2, "half") as half, e.scope():
            row = self._code.let(
                e.index_type, f"{self._top} + {self._own} + {half} * {MMA_ROWS // 2}", "row"
            )
            e.bind_axis(program.query, row)
            origin = flat(program.kernel.rows)
            for x, array in self._of_rows.items():
                e.windows[x] = Window(
                    f"{array}[{half}]", origin, 1, True, False, x.role is Role.OUTPUT
                )
            yield half, below(row, program.query.extent, self._schedule.queries)

    @contextlib.contextmanager
    def _each_score(
        self, scores: str, start: str, half: str, exists: str | None
    ) -> Iterator[tuple[str, str]]:
        """Gives a score's variable, and the test that it exists."""
        e, code, key = self._e, self._code, self._program.key
        with code.unrolled(self._key_steps, "n") as n, code.unrolled(2, "odd") as odd, e.scope():
            at = code.let(
                e.index_type, f"{start} + {n} * {MMA_COLUMNS} + {self._pair} + {odd}", "key"
            )
            cell, e.lane_axis = f"{scores}[{n}][2 * {half} + {odd}]", key
            e.bind_axis(key, at)
            e.bind(self._program.score, [cell])
            yield (
                cell,
                " && ".join(filter(None, (exists, below(at, key.extent, self._schedule.keys))))
                or "true",
            )

    @contextlib.contextmanager
    def _each_tile(self, with_values: bool) -> Iterator[tuple[str, str, str]]:
        """Gives the scores, their first key, and the buffer of their values."""
        code, size, unit, index = (
            self._code,
            self._schedule.keys,
            self._schedule.units[0],
            self._e.index_type,
        )

        def fill(buffer: str, step: str) -> None:
            self._keys.fill(buffer, f"{index}({step}) * {size}", "0", self._threads)
            if with_values:
                self._values.fill(buffer, "0", f"{index}({step}) * {size}", self._threads)

        steps = str(ceil_div(self._program.key.extent, size))
        with pipelined(code, steps, _BUFFERS, fill) as (buffer, step):
            scores, b = code.array("float", "scores", self._key_steps, 4), code.array("u32", "b", 2)
            with (
                code.unrolled(self._depth_steps, "k") as k,
                code.unrolled(self._key_steps, "n") as n,
            ):
                place, term = (
                    f"{n} * {MMA_COLUMNS} + {self._quad}",
                    f"{k} * {mma_depth(unit)} + {self._pair}",
                )
                assign_all(code, b, self._keys.words(buffer, place, term))
                multiply(code, unit, f"{scores}[{n}]", f"{self._queries}[{k}]", b)
            yield scores, code.let(index, f"{index}({step}) * {size}", "start"), buffer

    def _add_weighted(self, sums: str, weights: str, buffer: str) -> None:
        code, unit = self._code, self._schedule.units[1]
        a, b = code.array("u32", "a", 4), code.array("u32", "b", 2)
        with code.unrolled(self._schedule.keys // mma_depth(unit), "k") as k:
            if unit == "tf32":
                halves = [[f"to_tf32({weights}[{k}][{at + n}])" for n in (0, 1)] for at in (0, 2)]
            else:
                tiles = [f"{weights}[2 * {k} + {n}]" for n in (0, 1)]
                halves = [
                    [f"to_{unit}_pair({x}[{at}], {x}[{at + 1}])" for x in tiles] for at in (0, 2)
                ]
            assign_all(code, a, left_operand(*halves))
            with code.unrolled(self._width, "n") as n:
                place, term = (
                    f"{n} * {MMA_COLUMNS} + {self._quad}",
                    f"{k} * {mma_depth(unit)} + {self._pair}",
                )
                assign_all(code, b, self._values.words(buffer, place, term))
                multiply(code, unit, f"{sums}[{n}]", a, b)

    def _new_totals(self, reductions: Sequence[Reduction]) -> dict[Reduction, str]:
        totals = {r: self._code.array(C_TYPES[r.init[0].dtype], "totals", 2) for r in reductions}
        for reduction, array in totals.items():
            assign_all(self._code, array, [self._e.value(reduction.init[0])] * 2)
        return totals

    def _merge(self, kind: str | None, dtype: DType, total: str, value: str) -> None:
        self._code.do(f"{total} = {render(str(kind), dtype, dtype, [total, value])}")

    def _over_quad(self, kind: str | None, dtype: DType, total: str) -> None:
        for distance in (1, 2):
            self._merge(
                kind,
                dtype,
                total,
                self._code.let(C_TYPES[dtype], f"shuffle_xor({total}, {distance})", "other"),
            )

    def _finish_row(self, nest: Nest, totals: dict[Reduction, str], exists: str | None) -> None:
        with self._code.when(exists or "true"), self._e.scope():
            for reduction in nest.reductions:
                self._e.bind(reduction.accumulators[0], [totals[reduction]])
            self._e.store_all((*nest.stores, *nest.results), f"{self._pair} == 0")

    @contextlib.contextmanager
    def _each_result(self, sums: str, half: str, exists: str | None) -> Iterator[str]:
        """Gives a sum's variable, and stores the result from what it then holds."""
        e, code, product = self._e, self._code, self._program.weighted
        with code.unrolled(self._width, "n") as n, code.unrolled(2, "odd") as odd, e.scope():
            column = code.let(e.index_type, f"{n} * {MMA_COLUMNS} + {self._pair} + {odd}", "column")
            with code.when(exists, below(column, volume(product.columns), MMA_COLUMNS)):
                yield (cell := f"{sums}[{n}][2 * {half} + {odd}]")
                e.bind_axes(product.columns, column)
                e.lane_axis = product.columns[-1]
                e.bind(product.nest.reductions[0].accumulators[0], [cell])
                e.store_all(product.nest.results)

    def _as_written(self) -> None:
        e, code = self._e, self._code
        for nest in self._program.between:
            totals = self._reduce(nest.reductions) if nest.reductions else {}
            with self._each_row() as (half, exists):
                for reduction, array in totals.items():
                    self._over_quad(reduction.kind, reduction.init[0].dtype, f"{array}[{half}]")
                self._finish_row(nest, {r: f"{x}[{half}]" for r, x in totals.items()}, exists)
        sums = code.array("float", "sums", self._width, 4)
        with self._each_tile(True) as (scores, start, buffer):
            with self._each_row() as row, self._each_score(scores, start, *row) as (cell, is_real):
                with code.when(is_real):
                    code.do(f"{cell} = {e.value(self._program.weighted.left)}")
                code.do(f"else {cell} = 0")
            self._add_weighted(sums, scores, buffer)
        with self._each_row() as row, self._each_result(sums, *row):
            pass

    def _reduce(self, reductions: Sequence[Reduction]) -> dict[Reduction, str]:
        """Each tile's terms are added up first, so that a long sum's error stays small."""
        totals = self._new_totals(reductions)
        with self._each_tile(False) as (scores, start, _), self._each_row() as (half, exists):
            parts = self._new_totals(reductions)
            with (
                self._each_score(scores, start, half, exists) as (_, is_real),
                self._code.when(is_real),
            ):
                for r, part in parts.items():
                    self._merge(r.kind, r.init[0].dtype, f"{part}[0]", self._e.value(r.inputs[0]))
            for r, part in parts.items():
                self._merge(r.kind, r.init[0].dtype, f"{totals[r]}[{half}]", f"{part}[0]")
        return totals

    def _in_one_pass(self, online: Online) -> str:
        """Gives whether all of this thread's sums were finite."""
        code, between = self._code, self._program.between
        early = self._new_totals(
            [r for x in between for r in x.reductions if r.inputs[0] is not online.exponential]
        )
        sums = code.array("float", "sums", self._width, 4)
        peaks, masses = code.array("float", "peaks", 2), code.array("float", "masses", 2)
        assign_all(code, peaks, [_LOWEST] * 2)
        with self._each_tile(True) as (scores, start, buffer):
            with self._each_row() as (half, exists):
                peak = code.variable("float", f"{peaks}[{half}]", "peak")
                with self._each_score(scores, start, half, exists) as (cell, is_real):
                    with code.when(is_real):
                        for r, array in early.items():
                            self._merge(
                                r.kind,
                                r.init[0].dtype,
                                f"{array}[{half}]",
                                self._e.value(r.inputs[0]),
                            )
                        code.do(f"{cell} = {self._e.value(online.x)}")
                    code.do(f"else {cell} = -infinity<float>()")
                    self._merge("max", F32, peak, cell)
                self._over_quad("max", F32, peak)
                self._rescale(scores, sums, half, peak, f"{peaks}[{half}]", f"{masses}[{half}]")
            self._add_weighted(sums, scores, buffer)
        return self._finish_online(online, early, sums, peaks, masses)

    def _rescale(self, scores: str, sums: str, half: str, peak: str, old: str, mass: str) -> None:
        """Turns the scores into weights, and shrinks the sums so far to match the new peak."""
        code = self._code
        shrink, part = (
            code.let("float", f"expf({old} - {peak})", "shrink"),
            code.variable("float", "0", "part"),
        )
        with code.unrolled(self._key_steps, "n") as n, code.unrolled(2, "odd") as odd:
            cell = f"{scores}[{n}][2 * {half} + {odd}]"
            code.do(f"{part} += {cell} = expf({cell} - {peak})")
        with code.unrolled(self._width, "n") as n, code.unrolled(2, "odd") as odd:
            code.do(f"{sums}[{n}][2 * {half} + {odd}] *= {shrink}")
        code.do(f"{mass} = fmaf({mass}, {shrink}, {part})")
        code.do(f"{old} = {peak}")

    def _finish_online(
        self, online: Online, early: dict[Reduction, str], sums: str, peaks: str, masses: str
    ) -> str:
        e, code = self._e, self._code
        zero = code.variable(
            "float", "0", "zero"
        )  # It stays one as it takes 0 x for each finite x.
        with self._each_row() as (half, exists):
            self._over_quad("add", F32, f"{masses}[{half}]")
            for r, array in early.items():
                self._over_quad(r.kind, r.init[0].dtype, f"{array}[{half}]")

            def as_shifted(value: str) -> str:
                with e.scope():
                    factor = f"expf({peaks}[{half}] - {e.value(online.shift)})"
                shifted = code.let("float", f"{value} * {factor}", "shifted")
                code.do(f"{zero} = fmaf({shifted}, 0, {zero})")
                return shifted

            with code.when(exists):
                for nest in self._program.between:
                    own = {
                        r: f"{early[r]}[{half}]" if r in early else as_shifted(f"{masses}[{half}]")
                        for r in nest.reductions
                    }
                    self._finish_row(nest, own, None)
                factor = as_shifted("1.0f")
                if online.scale and online.by is not None:
                    factor = code.let(
                        "float",
                        render(online.scale, F32, F32, [factor, e.value(online.by)]),
                        "factor",
                    )
                with self._each_result(sums, half, None) as cell:
                    code.do(f"{cell} *= {factor}")
                    code.do(f"{zero} = fmaf({cell}, 0, {zero})")
        return f"({zero} == 0)"
