"""The first run on a real GPU: a checklist, results against the interpreter, then times.

Every step has a process of its own, because a fault poisons a CUDA context. The log has all that
each one printed.
"""

import argparse
import concurrent.futures
import functools
import itertools
import json
import os
import shutil
import statistics
import subprocess
import sys
import threading
import time
import warnings
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(ROOT), str(ROOT / "tests")]  # The checkout need not be installed.

import cases  # noqa: E402
import numpy as np  # noqa: E402
from gpu_cases import GPU_CASES, LIBRARY_LOOP, ROUNDED_CASES, STREAMS, gelu  # noqa: E402
from gpu_report import least_bytes  # noqa: E402
from support import entry, whole_numbers  # noqa: E402

import hlotext  # noqa: E402
from hlotext.analysis.check import check_results  # noqa: E402
from hlotext.backend.gpu.runtime.device import Device  # noqa: E402
from hlotext.data.inputs import seeded_inputs  # noqa: E402
from hlotext.runtime.executable import Options  # noqa: E402

SECONDS = 450
TF32_ERROR = 5e-3
NARROW_ERROR = 2e-2
BEYOND_L2 = 256 << 20
"""Bytes of arguments that the timed calls go round, five times an H100's cache."""
MECHANISMS = GPU_CASES | ROUNDED_CASES
MECHANISMS |= {"streams": STREAMS, "conditional nodes": LIBRARY_LOOP, "GELU": gelu(0.044715)}
MEMORY_BOUND = ("softmax", "elementwise_chain", "column_reduce", "transpose_add", "layernorm_grad")


def against_interpreter(module, device, calls=1):
    run = hlotext.compile(module, device)
    for seed in range(calls):
        args = seeded_inputs(run.signature.parameters, seed)
        if problem := check_results(module, device, Options(), args, run.run(args)):
            raise SystemExit(problem.replace("\n", "; "))


def subnormals(device):
    run = hlotext.compile(hlotext.parse("f32[] multiply(f32[] x, f32[] y)"), device)
    if run(2.0**-100, 2.0**-40).view(np.uint32) != 1 << 9:
        raise SystemExit("a subnormal was flushed")


def products(device):
    for dtype, a, b in itertools.product(
        ("f16", "bf16", "f32", "f64", "c64", "c128"), (0, 1), (0, 1)
    ):
        x, y = (
            f"{dtype}[{n},96]" if axis else f"{dtype}[96,{n}]" for n, axis in ((70, a), (50, b))
        )
        text = f"dot({x} x, {y} y), lhs_contracting_dims={{{a}}}, rhs_contracting_dims={{{b}}}"
        against_interpreter(hlotext.parse(text), device)


def graphs(device):
    """The second call captures, and the later ones replay on changed inputs."""
    against_interpreter(hlotext.load(ROOT / "examples/dense_layer.hlo"), device, calls=4)
    against_interpreter(hlotext.load(ROOT / "examples/lstm.hlo"), device, calls=4)


def mechanism(device, name):
    """The generated kernel itself, whether or not it would beat a library. Later calls replay."""
    Device.holds_contests, module = False, entry(MECHANISMS[name])
    run, reference = (hlotext.compile(module, x) for x in (device, "interpreter"))
    for seed in range(3):
        args = whole_numbers(module, seed)
        error = cases.relative_error(run.run(args), reference.run(args))
        if not error <= (0 if name in GPU_CASES else NARROW_ERROR):
            raise SystemExit(f"off by {error:.2g} in call {seed}")


def contests(device):
    for name in ("convolution in TF32", "attention in one pass", "loop of products"):
        hlotext.compile(entry(MECHANISMS[name]), device)


def factorisations(device):
    test = "tests/backend/gpu/test_runtime.py", "-k", "factorisations or on_the_device or cupy"
    subprocess.run([sys.executable, "-m", "pytest", "-q", *test], cwd=ROOT, check=True)


def nan_in_bf16(device):
    run = hlotext.compile(hlotext.parse("bf16[] divide(bf16[] x, bf16[] y)"), device)
    if not np.isnan(float(run(0, 0))):
        raise SystemExit("0 / 0 is not NaN")


def transforms(device):
    for text in ("fft(f32[4,6,64] x), fft_type=RFFT", "fft(c64[4,6,33] x), fft_type=IRFFT"):
        against_interpreter(hlotext.parse(text + ", fft_length={6,64}"), device)


def examples(device):
    for path in sorted(ROOT.glob("examples/*.hlo")):
        against_interpreter(hlotext.load(path), device)


def sanitizer(device):
    if device != "gpu" or not shutil.which("compute-sanitizer"):
        return {"skipped": "it needs a GPU and compute-sanitizer"}
    for words in (["graphs"], ["mechanism", "attention in one pass"]):
        step = [sys.executable, __file__, "--one", *words]
        subprocess.run(["compute-sanitizer", "--error-exitcode=1", *step], check=True)
    return {}


def bandwidth(device):
    import cupy

    source, target = cupy.zeros(1 << 28, "f"), cupy.empty(1 << 28, "f")
    marks = []
    for _ in range(11):
        cupy.copyto(target, source)
        marks.append(cupy.cuda.get_current_stream().record())
    marks[-1].synchronize()
    seconds = cupy.cuda.get_elapsed_time(marks[0], marks[-1]) / 1e3 / (len(marks) - 1)
    name = cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()
    return {"card": name, "copy GB/s": 2 * source.nbytes / seconds / 1e9}


def results(device, name):
    module = hlotext.parse(cases.text_of(name))
    args = cases.inputs_for(module, cases.hints_of(name))
    error = cases.relative_error(
        *(hlotext.compile(module, d).run(args) for d in (device, "interpreter"))
    )
    if not error <= TF32_ERROR:
        raise SystemExit(f"off by {error:.2g}")
    return {"relative error": error}


def times(device, name):
    module = hlotext.parse(text := cases.text_of(name))
    args = cases.inputs_for(module, cases.hints_of(name))
    run = hlotext.compile(module, device)
    calls, found = [run.repeatable(args)], {}
    try:
        os.environ["JAX_PLATFORMS"] = "cuda" if device == "gpu" else "cpu"
        import xla

        calls.append(functools.partial(xla.Executable(text), xla.place(args)))
        calls[-1]()
    except Exception as error:  # Whatever a newer JAX does, our own time still counts.
        calls, found = calls[:1], {"no XLA time": str(error)[:100]}
    ours, *theirs = cases.race(*calls, rounds=3)
    found |= {"ms": ours * 1e3}
    if cases.title(name) in MEMORY_BOUND:
        copies = [run.place(args) for _ in range(-(-BEYOND_L2 // sum(x.nbytes for x in args)))]
        found["GB/s"] = least_bytes(module) / run.device_seconds(copies, 5) / 1e9
    return found | ({"over XLA": theirs[0] / ours} if theirs else {})


CHECKLIST = (subnormals, nan_in_bf16, products, graphs, transforms, factorisations, contests)
CHECKLIST += (examples, sanitizer)
STEPS = {step.__name__: step for step in (*CHECKLIST, bandwidth, mechanism, results, times)}
LOGGING = threading.Lock()


def in_own_process(flags, words, seconds):
    command = [sys.executable, "-X", "faulthandler", __file__, "--device", flags.device, "--one"]
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    try:
        done = subprocess.run(
            [*command, *words], capture_output=True, timeout=seconds, env=environment
        )
        problem = done.returncode and f"status {done.returncode}"
    except subprocess.TimeoutExpired as late:
        done, problem = late, f"took over {seconds:.0f} s"
    out, err = ((x or b"").decode(errors="replace") for x in (done.stdout, done.stderr))
    with LOGGING, flags.log.open("a") as log:
        log.write(f"===== {' '.join(words)}: {problem or 'ok'}\n{out}{err}\n")
    if problem:
        return {"error": ": ".join([problem, *err.strip().splitlines()[-1:]])}
    return json.loads(out.splitlines()[-1])


def attempt(flags, deadline, step, *name):
    seconds = min(90, deadline - time.monotonic())
    found = {"error": "no time is left"}
    if seconds > 1:
        found = in_own_process(flags, [step.__name__, *name], seconds)
    details = [f"{key}: {f'{x:.4g}' if isinstance(x, float) else x}" for key, x in found.items()]
    print(step.__name__, *map(cases.title, name), "-", "; ".join(details) or "ok", flush=True)
    return found


def summarise(timed, copy_rate):
    if ratios := [found["over XLA"] for found in timed.values() if "over XLA" in found]:
        print(
            f"{statistics.geometric_mean(ratios):.2f}x XLA over {len(ratios)} workloads; "
            "the goal is 1.5x"
        )
    for name, found in timed.items():
        if copy_rate and "GB/s" in found:
            print(
                f"{cases.title(name)}: {found['GB/s'] / copy_rate:.0%} of copy bandwidth; "
                "the goal is 80%"
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=cases.find.__doc__)
    parser.add_argument("--device", default="gpu", help="gpu-sim tries this script without a GPU")
    parser.add_argument("--log", type=Path, default=Path("gpu_check.log"))
    parser.add_argument("--one", nargs="+", help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.one:
        warnings.filterwarnings("error", category=RuntimeWarning, module="hlotext.backend.gpu")
        print(json.dumps(STEPS[flags.one[0]](flags.device, *flags.one[1:]) or {}))
        return 0
    if flags.device != "gpu":
        print(f"This is {flags.device}: no time below says anything about a GPU.")
    flags.log.write_text("")
    run = functools.partial(attempt, flags, time.monotonic() + SECONDS)
    names = cases.find(flags.cases)
    untimed = [(step,) for step in CHECKLIST] + [(mechanism, name) for name in MECHANISMS]
    untimed += [(results, name) for name in names]
    with concurrent.futures.ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        checks = list(pool.map(lambda words: run(*words), untimed))
    card = run(bandwidth) if flags.device == "gpu" else {}
    timed = {name: run(times, name) for name in names}
    summarise(timed, card.get("copy GB/s"))
    return int(any("error" in found for found in (*checks, card, *timed.values())))


if __name__ == "__main__":
    sys.exit(main())
