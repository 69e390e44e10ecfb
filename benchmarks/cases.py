"""The modules to time, their inputs, and one process for each."""

import json
import math
import os
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import hlotext

WORKLOADS = Path(__file__).with_name("workloads")


def find(words):
    """Each word is a file, a folder, `variants`, or the name of a workload or a variant."""
    names = []
    for word in words or [WORKLOADS]:
        if word == "variants":
            from variants import VARIANTS

            names += VARIANTS
        elif Path(word).is_dir():
            names += map(str, sorted(Path(word).glob("*.hlo")))
        else:
            own = WORKLOADS / f"{word}.hlo"
            names.append(str(own) if own.exists() else word)
    return names


def title(name):
    return Path(name).name.removesuffix(".hlo")


def text_of(name):
    if not name.endswith(".hlo"):
        from variants import lowered

        return lowered(name)
    # The same arguments serve every call, so neither side may consume them.
    return re.sub(r", input_output_alias=\{.*?\) \}", "", Path(name).read_text(), count=1)


def hints_of(name):
    """NAME.json may name the weights, give ranges for parameters, and set the tolerance."""
    path = Path(name).with_suffix(".json")
    return json.loads(path.read_text()) if path.exists() else {}


def inputs_for(module, hints):
    generator, parameters = np.random.default_rng(1), hlotext.Signature.of(module).parameters
    return [
        np.asarray(_values(generator, name, shape, hints)).astype(shape.dtype.numpy)
        for name, shape in parameters
    ]


def _values(generator, name, shape, hints):
    for pattern, (low, high) in hints.get("ranges", {}).items():
        if re.match(pattern, name):
            return generator.uniform(low, high, shape.dims)
    if not shape.dtype.is_float:
        return generator.integers(0, 2 if shape.dtype.is_pred else 1 << 20, shape.dims)
    is_weight = re.match(hints.get("weights", r"w[_.]"), name)
    fan_in = math.prod(shape.dims[:-1]) if is_weight else 1
    return generator.standard_normal(shape.dims) / math.sqrt(fan_in)


def relative_error(results, wanted):
    """The worst over the results: the L2 norm for floats, and else the share that differs."""
    errors = [0.0]
    for x, y in zip(results, wanted, strict=True):
        if y.dtype.kind in "biu":
            errors.append(np.count_nonzero(x != y) / max(y.size, 1))
        else:
            x, y = x.astype(complex), y.astype(complex)
            errors.append(np.linalg.norm(x - y) / (np.linalg.norm(y) or 1))
    return float(np.max(errors))


def timed(work):
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def race(*calls, rounds=5, seconds=0.08):
    """The median seconds of each call. They take turns, so noise falls on all alike."""
    medians = [[] for _ in calls]
    for _ in range(rounds):
        for call, own in zip(calls, medians, strict=True):
            time.sleep(0.02)  # The other side's threads stop spinning.
            times, end = [], time.perf_counter() + seconds
            while not times or time.perf_counter() < end:
                times.append(timed(call)[1])
            own.append(statistics.median(times))
    return [statistics.median(own) for own in medians]


def in_own_process(script, *words, seconds=300, **environment):
    """The JSON on the script's last line of output, or {"error": why}."""
    command = [sys.executable, script, *words]
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, timeout=seconds, env=os.environ | environment
        )
    except subprocess.TimeoutExpired:
        return {"error": f"took over {seconds:.0f} s"}
    if done.returncode:
        return {"error": (done.stderr.strip() or f"status {done.returncode}").splitlines()[-1]}
    return json.loads(done.stdout.splitlines()[-1])


def print_row(*cells):
    texts = [
        f"{x:,.0f}"
        if isinstance(x, float) and x >= 100
        else f"{x:.3g}"
        if isinstance(x, float)
        else str(x)
        for x in cells
    ]
    print(f"| {' | '.join(texts)} |", flush=True)


def print_head(*titles):
    print_row(*titles)
    print("|---" + "|--:" * (len(titles) - 1) + "|")
