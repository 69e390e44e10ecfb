"""python benchmarks/growth.py [NAME...]: how the time to parse and compile grows with a module.

Each kind of module is made at one size and at ten times that, and compiled without the cache.
"""

import os
import sys
import tempfile
import time

import hlotext

MOST_GROWTH = 15
"""Ten times the module may take this many times as long."""
X = "f32[64]"


def chain(count):
    """Each value uses the one before it."""
    lines = [f"v{n} = {('tanh', 'sine')[n % 2]}(v{n - 1})" for n in range(1, count)]
    return [f"v0 = {X} parameter(0)", *lines]


def reusing_chain(count):
    """Each value also uses one from half as far along."""
    kinds = ("add", "multiply", "subtract")
    lines = [f"v{n} = {kinds[n % 3]}(v{n - 1}, v{n // 2})" for n in range(1, count)]
    return [f"v0 = {X} parameter(0)", *lines]


def parameters(count):
    return [f"p{n} = {X} parameter({n})" for n in range(count)]


def sum_of_parameters(count):
    sums = [f"s{n} = add(s{n - 1}, p{n})" for n in range(1, count)]
    return [*parameters(count), "s0 = negate(p0)", *sums]


def concatenate(count):
    operands = ", ".join(f"p{n}" for n in range(count))
    return [*parameters(count), f"all = concatenate({operands}), dimensions={{0}}"]


def concatenate_of_results(count):
    """As a stack of values that were just computed, with work after it."""
    parts = [f"q{n} = multiply(p{n}, p{n // 2})" for n in range(count)]
    operands = ", ".join(f"q{n}" for n in range(count))
    joined = f"all = concatenate({operands}), dimensions={{0}}"
    return [*parameters(count), *parts, joined, "y = negate(all)"]


def many_results(count):
    """As an optimiser's step, which updates each parameter by itself."""
    updates = [f"u{n} = multiply(p{n}, p{n})" for n in range(count)]
    return [
        *parameters(count),
        *updates,
        f"all = tuple({', '.join(f'u{n}' for n in range(count))})",
    ]


def shuffles(count):
    lines = ["v0 = f32[6,35] parameter(0)"]
    for n in range(1, count):
        lines += [
            f"t{n} = transpose(v{n - 1}), dimensions={{1,0}}",
            f"v{n} = f32[6,35] reshape(t{n})",
        ]
    return lines


SIZES = {
    chain: 300,
    reusing_chain: 500,
    sum_of_parameters: 500,
    concatenate: 300,
    concatenate_of_results: 300,
    many_results: 300,
    shuffles: 20,
}


def seconds(lines):
    text = "ENTRY main {\n" + "\n".join(lines) + "\n}"
    with tempfile.TemporaryDirectory() as folder:
        os.environ["HLOTEXT_CACHE_DIR"] = folder
        start = time.process_time()
        hlotext.compile(hlotext.parse(text))
        return time.process_time() - start


def main(names):
    seconds(chain(3))  # The imports and the shared runtime.
    print("| module | size | CPU seconds | ten times the size | growth |\n|---|---|---|---|---|")
    worst = 0
    for make, size in SIZES.items():
        if names and make.__name__ not in names:
            continue
        small, large = min(seconds(make(size)) for _ in range(2)), seconds(make(10 * size))
        worst = max(worst, large / small)
        print(
            f"| {make.__name__} | {size} | {small:.2f} | {large:.2f} | {large / small:.1f} |",
            flush=True,
        )
    return int(worst > MOST_GROWTH)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
