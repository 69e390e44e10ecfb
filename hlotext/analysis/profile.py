"""Measured times: of whole calls, of each kernel, and as a timeline."""

from __future__ import annotations

import json
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

from hlotext.analysis import work
from hlotext.analysis.sources import SourceLines
from hlotext.backend.driver import compile_module
from hlotext.data.display import format_seconds, format_table
from hlotext.ir.module import Module
from hlotext.ir.ops.rules import counted
from hlotext.runtime.executable import Options
from hlotext.runtime.memory import format_bytes
from hlotext.runtime.timing import Event

SIMULATED = "gpu-sim runs CUDA C on the host for testing: its times say nothing about a GPU"
_MOST_ROWS = 25


def time_calls(
    call: Callable[[], object], goes_on: Callable[[bool], bool] = bool, seconds: float = 0.5
) -> list[float]:
    """`goes_on` lets several processes agree on when to stop."""
    times: list[float] = []
    while goes_on(
        len(times) < 3 or (sum(times[-1:]) * len(times) < seconds and len(times) < 100_000)
    ):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return times


def describe_times(times: Sequence[float], device: str) -> str:
    text = f"median {format_seconds(statistics.median(times))}, best {format_seconds(min(times))}"
    return f"{text} in {len(times)} calls on {device}" + f"\n{SIMULATED}" * (device == "gpu-sim")


class Profile:
    """The steps of one call. `str` gives the table."""

    def __init__(self, module: Module, device: str, events: list[Event]) -> None:
        self._lines, self._device, self._events = SourceLines(module), device, events

    def _figures(self, event: Event) -> dict[str, Any]:
        i = event.instruction
        if i is None:
            return {"flops": 0, "bytes": 2 * event.copied_bytes, "sent_bytes": 0, "source": ""}
        figures = {
            "flops": work.flops(i),
            "bytes": work.bytes_moved(i),
            "sent_bytes": work.bytes_sent(i),
        }
        return {**figures, "source": self._lines.any_line(i)}

    def kernels(self) -> list[dict[str, Any]]:
        """Totals for each kernel, the slowest first."""
        rows: dict[object, dict[str, Any]] = {}
        for event in self._events:
            key = event.instruction or event.name
            if key not in rows:
                rows[key] = {"name": event.name, "calls": 0, "seconds": 0.0, **self._figures(event)}
            rows[key]["calls"] += 1
            rows[key]["seconds"] += event.end - event.start
        for row in rows.values():
            row.update({key: row[key] * row["calls"] for key in ("flops", "bytes", "sent_bytes")})
        return sorted(rows.values(), key=lambda row: -row["seconds"])

    def chrome_trace(self) -> str:
        origin, known, events = min((e.start for e in self._events), default=0), {}, []
        for event in self._events:
            key = event.instruction or event.name
            if key not in known:
                known[key] = self._figures(event)
            times = {"ts": (event.start - origin) * 1e6, "dur": (event.end - event.start) * 1e6}
            events.append(
                {"name": event.name, "ph": "X", "pid": 0, "tid": 0, **times, "args": known[key]}
            )
        title = SIMULATED if self._device == "gpu-sim" else self._device
        return json.dumps(
            {
                "traceEvents": [
                    {"name": "process_name", "ph": "M", "pid": 0, "args": {"name": title}},
                    *events,
                ]
            }
        )

    def __str__(self) -> str:
        kernels = self.kernels()
        total = sum(row["seconds"] for row in kernels)
        rows = [["kernel", "calls", "time", "share", "GFLOP/s", "GB/s", "source"]]
        for row in kernels[:_MOST_ROWS]:
            seconds, sent = max(row["seconds"], 1e-9), row["sent_bytes"]
            name = row["name"] + f" (sends {format_bytes(sent)})" * bool(sent)
            rates = [f"{row[key] / seconds / 1e9:.1f}" for key in ("flops", "bytes")]
            share = f"{row['seconds'] / max(total, 1e-9):.0%}"
            rows.append(
                [
                    name,
                    str(row["calls"]),
                    format_seconds(row["seconds"]),
                    share,
                    *rates,
                    row["source"],
                ]
            )
        lines = [
            format_table(rows, (0, 6)),
            f"{counted(len(kernels), 'kernel')}, {format_seconds(total)} in all",
        ]
        return "\n".join(lines + [SIMULATED] * (self._device == "gpu-sim"))


def profile(module: Module, *args: Any, device: str = "cpu") -> Profile:
    executable = compile_module(module, device, Options(profile=True))
    arrays = executable.signature.flatten(args)
    executable.run(arrays)
    return Profile(module, device, executable.timed_run(arrays))
