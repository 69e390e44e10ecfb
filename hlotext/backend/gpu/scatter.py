"""Scatter: a thread for each updated element, with atomics where updates may meet."""

from __future__ import annotations

from hlotext.backend.gpu.cuda import C_TYPES
from hlotext.backend.gpu.evaluator import Evaluator
from hlotext.backend.gpu.launches import BLOCK, Launches, global_thread
from hlotext.kernel.expr import Expr, Load, is_op, walk
from hlotext.kernel.index import Axis
from hlotext.kernel.program import Scatter, Store, volume
from hlotext.rounding import ceil_div


def emit_scatter(launches: Launches, scatter: Scatter) -> None:
    spread: tuple[Axis, ...] = (*scatter.axes, *scatter.window)
    in_turn: tuple[Axis, ...] = ()
    if not scatter.unique and len(scatter.targets) > 1:
        # No atomic covers several arrays, so one thread takes all the updates that may meet.
        spread, in_turn = (
            (scatter.window, scatter.axes) if scatter.corner is not None else ((), spread)
        )
    count = volume(spread)
    with launches.function("scatter", ceil_div(count, BLOCK), BLOCK) as e:
        code, thread = e.code, global_thread(e, BLOCK)
        e.bind_axes(spread, thread)
        e.lane_axis = spread[-1] if spread else None
        with (
            code.when(f"{thread} < {count}"),
            code.loop(e.index_type, "0", volume(in_turn), 1, "turn") as turn,
        ):
            e.bind_axes(in_turn, turn)
            with code.when(e.value(scatter.guard)):
                if scatter.unique or in_turn:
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
    e.note(store.buffer, store.index)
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
