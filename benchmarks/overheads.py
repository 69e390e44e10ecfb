"""Start-up, parsing, growth with a module's length, and scratch memory against the real peak."""

import argparse
import functools
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import cases

import hlotext

EXAMPLE = Path(__file__).parent.parent / "examples/softmax.hlo"


def status_mib(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def with_peak(work):
    """The seconds that it takes, and by how many MiB it raises the process's memory at most."""
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = status_mib("VmRSS")
    return cases.timed(work)[1], status_mib("VmHWM") - before


def chain(length):
    ops = ("add", "multiply", "subtract", "maximum")
    lines = [
        f"v{n + 1} = f32[8] {ops[n * n // 7 % 4]}(v{n}, v{max(n - 1 - n % 3, 0)})"
        for n in range(int(length))
    ]
    text = "ENTRY main {\nv0 = f32[8] parameter(0)\n" + "\n".join(lines) + "\n}"
    hlotext.compile(hlotext.load(EXAMPLE))
    return with_peak(lambda: hlotext.compile(hlotext.parse(text))([0.5] * 8))


def memory(name):
    module = hlotext.parse(cases.text_of(name))
    args, run = cases.inputs_for(module, cases.hints_of(name)), hlotext.compile(module)
    results = sum(shape.nbytes for shape in run.signature.results)
    return run.temp_bytes / 2**20, results / 2**20, with_peak(lambda: run(*args))[1]


def measured(what, argument):
    with tempfile.TemporaryDirectory() as cache:
        # A low threshold makes malloc map fresh pages, so that every allocation shows.
        environment = {"HLOTEXT_CACHE_DIR": cache, "MALLOC_MMAP_THRESHOLD_": "65536"}
        found = cases.in_own_process(__file__, "--one", what, argument, **environment)
    if "error" in found:
        sys.exit(found["error"])
    return found


def start_up():
    commands = (
        [Path(sys.executable).with_name("hlorun"), EXAMPLE],
        [sys.executable, "-c", "import jax"],
    )
    # An installed package has its bytecode.
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}
    start = functools.partial(subprocess.run, check=True, capture_output=True, env=environment)
    ours, theirs = cases.race(
        *(functools.partial(start, command) for command in commands), rounds=9
    )
    print(f"hlorun starts and runs in {ours:.2f} s, {ours / theirs:.2f} of `import jax`")


def parsing(path):
    import xla

    text = path.read_text()
    ours, theirs = cases.race(lambda: hlotext.parse(text), lambda: xla.parse(text))
    print(
        f"{len(text) / 1e6:.1f} MB parse and verify in {ours:.2f} s, {ours / theirs:.1f}x "
        "XLA's parser"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dump", nargs="?", type=Path, help="a large module to parse")
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.one:
        print(json.dumps({"chain": chain, "memory": memory}[flags.one[0]](flags.one[1])))
        return
    start_up()
    parsing(flags.dump or cases.WORKLOADS / "tiny_ops_parser.hlo")
    cases.print_head("chain", "seconds", "MiB")
    for length in (10_000, 100_000):
        cases.print_row(f"{length:,} instructions", *measured("chain", str(length)))
    cases.print_head("workload", "temp_bytes MiB", "results MiB", "measured peak MiB")
    for name in cases.find(
        ["gpt2_block", "causal_attention", "attention_long", "conv_training", "cross_entropy"]
    ):
        cases.print_row(cases.title(name), *measured("memory", name))


if __name__ == "__main__":
    main()
