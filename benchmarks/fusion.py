"""What fusion gains: hlotext fused, unfused, and op by op in the interpreter."""

import functools
import sys

import cases

import hlotext

DEFAULT = [
    "mnist_softmax",
    "tiny_ops_parser",
    "softmax",
    "layernorm_grad",
    "causal_attention",
    "mlp_adam",
]


def main():
    cases.print_head(
        "workload", "fused ms", "over unfused", "over interpreter", "kernels", "scratch KiB"
    )
    for name in cases.find(sys.argv[1:] or DEFAULT):
        module = hlotext.parse(cases.text_of(name))
        args, choices = cases.inputs_for(module, cases.hints_of(name)), (["fusion"], [])
        runs = [hlotext.compile(module, disable_passes=off) for off in choices]
        kernels = [
            hlotext.cost(hlotext.optimize(module, disable_passes=off))["kernels"] for off in choices
        ]
        every = [*runs, hlotext.compile(module, "interpreter")]
        unfused, fused, interpreted = cases.race(*(functools.partial(run, *args) for run in every))
        pairs = (kernels, [run.temp_bytes >> 10 for run in runs])
        changes = [f"{before:,} → {after:,}" for before, after in pairs]
        cases.print_row(
            cases.title(name), fused * 1e3, unfused / fused, interpreted / fused, *changes
        )


if __name__ == "__main__":
    main()
