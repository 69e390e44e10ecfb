"""What a module costs as it is written: arithmetic, memory traffic and peak memory."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from hlotext.analysis import work
from hlotext.analysis.sources import SourceLines
from hlotext.data.display import format_count, format_table
from hlotext.ir import ops
from hlotext.ir.module import Computation, Instruction, Module
from hlotext.runtime.memory import format_bytes

Cost = dict[str, Any]
_Buffers = dict[Instruction, int]


def cost(module: Module, top: int = 10) -> Cost:
    """The figures that `hlo cost --json` prints. Nothing is run."""
    lines, rows, unknown = SourceLines(module), [], 0
    for i, runs in _runs(module):
        unknown += isinstance(i.op, ops.While) and work.rounds_of(i) is None
        if not isinstance(i.op, (*work.VIEWS, *work.CALLERS)):
            rows.append((i, runs, runs * work.flops(i), runs * work.bytes_moved(i)))
    arguments = {p: p.shape.nbytes for p in module.entry.parameters}
    live = arguments | _Peaks().of(module.entry)

    def entry(i: Instruction, **figures: int) -> Cost:
        return {
            "name": i.name,
            "opcode": i.opcode,
            "shape": str(i.shape),
            **figures,
            "source": lines.any_line(i),
        }

    sent = [(i, runs, runs * work.bytes_sent(i)) for i, runs, _, _ in rows if work.bytes_sent(i)]
    # About ten operations take as long as one byte of traffic, on a processor or a GPU.
    heaviest = sorted(rows, key=lambda row: -max(row[2], 10 * row[3]))[:top]
    return {
        "kernels": len(rows),
        "flops": sum(row[2] for row in rows),
        "bytes": sum(row[3] for row in rows),
        "collective_bytes": sum(row[2] for row in sent),
        "loops_of_unknown_length": unknown,
        "peak_bytes": sum(live.values()),
        "argument_bytes": sum(arguments.values()),
        "heaviest": [entry(i, runs=runs, flops=f, bytes=b) for i, runs, f, b in heaviest],
        "collectives": [
            entry(i, runs=runs, bytes=b) for i, runs, b in sorted(sent, key=lambda r: -r[2])[:top]
        ],
        "live_at_peak": [
            entry(i, bytes=live[i]) for i in sorted(live, key=lambda i: -live[i])[:top]
        ],
    }


def _runs(module: Module) -> Iterator[tuple[Instruction, int]]:
    """A loop of unknown length counts for one round, and every branch counts."""
    runs = {module.entry: 1}
    for computation in reversed(module.computations):
        for i in computation.instructions if computation in runs else ():
            yield i, runs[computation]
            if isinstance(i.op, work.CALLERS):
                rounds = work.rounds_of(i) if isinstance(i.op, ops.While) else None
                for callee in i.op.callees:
                    runs[callee] = runs.get(callee, 0) + runs[computation] * (
                        1 if rounds is None else rounds
                    )


class _Peaks:
    """The buffers that are live when most memory is, with instructions in their written order."""

    def __init__(self) -> None:
        self._known: dict[Computation, _Buffers] = {}

    def of(self, computation: Computation) -> _Buffers:
        if computation not in self._known:
            self._known[computation] = self._find(computation)
        return self._known[computation]

    def _find(self, computation: Computation) -> _Buffers:
        instructions = computation.instructions
        last = {x: n for n, i in enumerate(instructions) for x in (*i.operands, i)}
        last[computation.root] = len(instructions)
        for i in reversed(instructions):
            if isinstance(i.op, (*work.VIEWS, ops.While)):  # Its operands live as long as it does.
                last.update((x, max(last[x], last[i])) for x in i.operands)
        sizes = {i: _own_bytes(i) for i in instructions}
        freed = [0] * (len(instructions) + 1)
        total, best, best_inner = 0, (-1, 0), _Buffers()
        for n, i in enumerate(instructions):
            total += sizes[i]
            freed[last[i]] += sizes[i]
            callees = i.op.callees if isinstance(i.op, work.CALLERS) else []
            inner = max(map(self.of, callees), key=lambda found: sum(found.values()), default={})
            here = total + sum(inner.values()) - sizes[i] * bool(inner)
            if here > best[0]:
                best, best_inner = (here, n), inner
            total -= freed[n]
        before = instructions[: best[1] + (not best_inner)]
        return {i: sizes[i] for i in before if sizes[i] and last[i] >= best[1]} | best_inner


def _own_bytes(i: Instruction) -> int:
    is_view = isinstance(i.op, (*work.VIEWS, ops.While)) and not isinstance(i.op, ops.Constant)
    return 0 if is_view else i.shape.nbytes


def describe_cost(found: Cost) -> str:
    totals = [
        ["kernels", str(found["kernels"])],
        ["FLOPs", format_count(found["flops"])],
        ["bytes moved", format_bytes(found["bytes"])],
        [
            "peak memory",
            f"{format_bytes(found['peak_bytes'])}, of which "
            f"{format_bytes(found['argument_bytes'])} arguments",
        ],
    ]
    if found["collectives"]:
        totals.append(["sent to collectives", format_bytes(found["collective_bytes"])])
    if count := found["loops_of_unknown_length"]:
        totals.append(["loops of unknown length", f"{count}, each counted for one round"])
    parts = [format_table(totals, (0, 1))]
    for key, columns in (
        ("heaviest", ("runs", "flops", "bytes")),
        ("collectives", ("runs", "bytes")),
        ("live_at_peak", ("bytes",)),
    ):
        rows = [[key.replace("_", " "), "opcode", "shape", *columns, "source"]]
        for row in found[key]:
            figures = [
                format_bytes(row[c]) if c == "bytes" else format_count(row[c]) for c in columns
            ]
            rows.append(
                [row["name"], row["opcode"], shortened(row["shape"], 32), *figures, row["source"]]
            )
        parts += [format_table(rows, (0, 1, 2, len(columns) + 3))] * bool(found[key])
    return "\n\n".join(parts)


def shortened(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 3] + "..."
