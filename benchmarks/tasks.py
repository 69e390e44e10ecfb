"""How well the CPU's kernels would fill many cores, counted from their schedules and not timed."""

import argparse

import cases

import hlotext
from hlotext.compiler import compilation_of
from hlotext.rounding import ceil_div
from hlotext.runtime.executable import Options


def phases_of(name, threads):
    """The tasks of each phase. A kernel counts once, however often it runs."""
    made = compilation_of(hlotext.parse(cases.text_of(name)), "cpu", Options(threads=threads))
    return [phase.tasks for schedule in made.schedules.values() for phase in schedule.phases]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=cases.find.__doc__)
    parser.add_argument("--threads", type=int, default=64)
    flags = parser.parse_args()
    cases.print_head("workload", "million cycles", "tasks", "busy cores")
    for name in cases.find(flags.cases):
        phases = phases_of(name, flags.threads)
        work = sum(x.cycles for x in phases)
        wait = sum(x.cycles / x.total * ceil_div(x.total, x.threads) for x in phases)
        if work:
            largest = max(phases, key=lambda x: x.cycles)
            cases.print_row(cases.title(name), work / 1e6, largest.total, work / wait)


if __name__ == "__main__":
    main()
