"""What can be counted without a GPU. It exits 1 if a kernel spills registers on sm_90."""

import re
import sys

import cases

import hlotext
from hlotext.backend.gpu import nvrtc
from hlotext.compiler import compilation_of
from hlotext.runtime.executable import Options


def least_bytes(module):
    signature = hlotext.Signature.of(module)
    return sum(x.nbytes for x in [*dict(signature.parameters).values(), *signature.results])


def main():
    cases.print_head(
        "workload",
        "launches",
        "MiB moved",
        "over arguments and results",
        "coalesced",
        "blocks",
        "spills",
    )
    spilled = 0
    for name in cases.find(sys.argv[1:]):
        module = hlotext.parse(cases.text_of(name))
        program = compilation_of(module, "gpu", Options()).program
        steps, log = program.traffic(), nvrtc.compile_cuda(program.source(), "sm_90").log
        moved = sum(step.runs * step.nbytes for step in steps)
        coalesced = sum(step.runs * step.nbytes for step in steps if step.is_coalesced)
        spills = sum(map(int, re.findall(r"(\d+) bytes spill stores", log)))
        spilled += spills
        figures = moved / 2**20, moved / least_bytes(module), f"{coalesced / moved:.0%}"
        blocks = max(steps, key=lambda step: step.nbytes).blocks or "library"
        cases.print_row(
            cases.title(name), sum(step.runs for step in steps), *figures, blocks, spills
        )
    return int(bool(spilled))


if __name__ == "__main__":
    sys.exit(main())
