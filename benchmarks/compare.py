"""Races hlotext against XLA on the same text. Ratios are XLA's figure over hlotext's."""

import argparse
import json
import os
import statistics
import tempfile

import cases
import numpy as np

import hlotext

CAP = 20
"""No ratio counts for more in a mean."""
LEAST_BYTES = 256 << 10
WARM_UP = "HloModule m\nENTRY e { a = f32[3] parameter(0) ROOT b = f32[3] add(a, a) }"
# With these glibc keeps freed memory, so a result that is allocated again takes no page faults.
NO_FAULTS = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(1 << 33),
    "MALLOC_ARENA_MAX": "1",
}


def measure(name):
    import xla

    text, hints = cases.text_of(name), cases.hints_of(name)
    xla.Executable(WARM_UP)
    hlotext.compile(hlotext.parse(WARM_UP))
    theirs, their_compile = cases.timed(lambda: xla.Executable(text))
    ours, our_compile = cases.timed(lambda: hlotext.compile(hlotext.parse(text)))
    args = cases.inputs_for(hlotext.parse(text), hints)
    resident = xla.place(args)
    wanted, their_first = cases.timed(lambda: theirs(resident))
    got, our_first = cases.timed(lambda: ours.run(args))
    error = cases.relative_error(got, [np.asarray(x) for x in wanted])
    if not error <= hints.get("tolerance", 3e-2 if "bf16" in name else 1e-4):
        raise SystemExit(f"the results are off by {error:.2g}")
    their_time, our_time = cases.race(lambda: theirs(resident), lambda: ours(*args))
    their_compile += max(their_first - their_time, 0)
    our_compile += max(our_first - our_time, 0)
    scratch = max(theirs.temp_bytes, LEAST_BYTES) / max(ours.temp_bytes, LEAST_BYTES)
    ratios = {
        "run": their_time / our_time,
        "compile": their_compile / our_compile,
        "scratch": scratch,
    }
    return {"XLA ms": their_time * 1e3, "hlotext ms": our_time * 1e3, **ratios}


def figures_of(name, also_without_faults):
    with tempfile.TemporaryDirectory() as cache:
        found = cases.in_own_process(__file__, "--one", name, HLOTEXT_CACHE_DIR=cache)
        if also_without_faults and "error" not in found:
            other = cases.in_own_process(
                __file__, "--one", name, HLOTEXT_CACHE_DIR=cache, **NO_FAULTS
            )
            return other if "error" in other else found | {"run, no faults": other["run"]}
    return found


def draw_chart(path, rows):
    from matplotlib import pyplot, ticker

    names = sorted(rows, key=lambda name: rows[name]["run"])
    pyplot.rcParams.update({"svg.fonttype": "none", "font.size": 9})
    figure, axes = pyplot.subplots(figsize=(8, 0.2 * len(names) + 1), layout="constrained")
    axes.barh(names, [rows[name]["run"] - 1 for name in names], left=1, color="#3b75af")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlabel="XLA's time over hlotext's", ylim=(-1, len(names)))
    axes.set_xticks([1, 2, 5, 10, 20], minor=False)
    axes.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}x"))
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=cases.find.__doc__)
    parser.add_argument("--allocation", action="store_true", help="race again without page faults")
    parser.add_argument("--chart", metavar="OUT.svg")
    parser.add_argument("--one", help=argparse.SUPPRESS)
    flags = parser.parse_args()
    os.environ["JAX_PLATFORMS"] = "cpu"
    if flags.one:
        print(json.dumps(measure(flags.one)))
        return 0
    ratios = ["run", *["run, no faults"] * flags.allocation, "compile", "scratch"]
    columns, rows, names = ["XLA ms", "hlotext ms", *ratios], {}, cases.find(flags.cases)
    cases.print_head("workload", *columns)
    for name in names:
        found = figures_of(name, flags.allocation)
        if "error" in found:
            cases.print_row(cases.title(name), f"FAILED: {found['error']}")
        else:
            rows[cases.title(name)] = found
            cases.print_row(cases.title(name), *(found[column] for column in columns))
    if rows:
        means = [statistics.geometric_mean(min(x[r], CAP) for x in rows.values()) for r in ratios]
        cases.print_row("**geometric mean**", "", "", *means)
    if flags.chart:
        draw_chart(flags.chart, rows)
    return int(len(rows) < len(names))


if __name__ == "__main__":
    raise SystemExit(main())
