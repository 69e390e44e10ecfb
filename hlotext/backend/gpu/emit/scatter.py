"""Scatter: a thread for each updated element, with atomics where updates may meet."""

from __future__ import annotations

from hlotext.backend.gpu.emit.cuda import C_TYPES
from hlotext.backend.gpu.emit.evaluator import Evaluator
from hlotext.backend.gpu.emit.functions import Functions, global_thread
from hlotext.backend.gpu.hardware import BLOCK
from hlotext.backend.gpu.schedule.kinds import Updates
from hlotext.kernel.expr import Expr, Load, is_op, walk
from hlotext.kernel.program import Scatter, Store, volume
from hlotext.rounding import ceil_div, round_up


def emit_scatter(functions: Functions, scatter: Scatter, schedule: Updates) -> None:
    spread = scatter.axes * schedule.spreads_updates + scatter.window * schedule.spreads_window
    in_turn = [axis for axis in (*scatter.axes, *scatter.window) if axis not in spread]
    count = volume(spread)
    with functions.launch("scatter", ceil_div(count, BLOCK), BLOCK) as e:
        e.count_lanes(count, round_up(count, BLOCK))
        code, thread = e.code, global_thread(e, BLOCK)
        e.bind_axes(spread, thread)
        e.lane_axis = spread[-1] if spread else None
        with (
            code.when(f"{thread} < {count}"),
            code.loop(e.index_type, "0", volume(in_turn), 1, "turn") as turn,
        ):
            e.bind_axes(in_turn, turn)
            with code.when(e.value(scatter.guard)):
                if not schedule.is_atomic:
                    for current, store in zip(scatter.current, scatter.targets, strict=True):
                        e.bind(current, e.values(Load(store.buffer, store.index)))
                    e.store_all(scatter.targets)
                else:
                    _atomically(e, scatter.current[0], scatter.targets[0])


def _atomically(e: Evaluator, current: Expr, store: Store) -> None:
    code, dtype, value = e.code, store.buffer.dtype, store.value
    for node in walk([value, *store.index.data()]):
        if current not in node.depends:
            e.values(node)
    e.note(store.buffer, store.index, is_write=True)
    type_, word = C_TYPES[dtype], "u64" if dtype.bits == 64 else "u32"
    address = code.variable(
        f"{type_}* const", "&" + e.element(store.buffer, store.index), "address"
    )
    addends = [x for x in value.args if current not in x.depends]
    if dtype.bits >= 32 and any(x is current for x in value.args[is_op(value, "fma") * 2 :]):
        cast = type_ if dtype.is_float else word
        if len(addends) == len(value.args) - 1 and (is_op(value, "add") or is_op(value, "fma")):
            product = " * ".join(f"{cast}({e.value(x)})" for x in addends)
            code.do(f"atomicAdd(({cast}*){address}, {product})")
            return
    shift = code.let("int", f"(u64){address} % 4 * 8" if dtype.bits < 32 else "0", "shift")
    place = code.variable(f"{word}* const", f"({word}*)((u8*){address} - {shift} / 8)", "word")
    seen, bits = code.variable(word, "0", "seen"), f"u{dtype.bits}"
    with code.block("while (true)"):
        e.bind(
            current, [code.let(type_, f"bit_cast<{type_}>({bits}({seen} >> {shift}))", "current")]
        )
        others = f"{seen} & ~({word}({bits}(-1)) << {shift})"
        new = code.let(
            word,
            f"({others}) | {word}(bit_cast<{bits}>({type_}({e.value(value)}))) << {shift}",
            "new",
        )
        found = code.let(word, f"atomicCAS({place}, {seen}, {new})", "found")
        code.do(f"if ({found} == {seen}) break")
        code.do(f"{seen} = {found}")
