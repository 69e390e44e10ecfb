"""Holds compiled code against the interpreter on the random modules of a range of seeds.

A seed also picks the processor level, the threads, the disabled passes and where the arguments
lie: each starts or ends at an unreadable page, and cannot be written. Modules run in a child
process, so a crash or a hang is one more failure. Failures are shrunk and saved with their inputs.
"""

import argparse
import collections
import ctypes
import mmap
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
from random_modules import has_op, random_arguments, random_module
from support import (
    SMALL_CACHES,
    assert_same,
    compile_for,
    flat,
    low_thresholds,
    why_unavailable,
    wide,
)

import hlotext
from hlotext.analysis.shrink import shrink
from hlotext.ir import ops
from hlotext.kernel.lower import lower as lower_one
from hlotext.kernel.verifier import verify_kernel

LEVELS = ["cpu", "x86-64-v4", "x86-64-v3", "x86-64-v3", "x86-64-v2", "x86-64"]
"""AVX2 counts twice, since most machines have that and no more."""
CPU_SECONDS, WALL_SECONDS = 30, 150
"""A module that takes longer hangs. The second is for a deadlock, which takes no CPU time."""
SHRINK_SECONDS = 60
MOST_SHRUNK = 2
"""Of each kind of failure in one run: further ones are mostly the same fault again."""


class Setting(NamedTuple):
    device: str
    threads: int
    disabled: list
    has_low_thresholds: bool
    ends_at_page: bool

    @classmethod
    def of(cls, seed, devices):
        pick = random.Random(f"setting {seed}").choice
        disabled = pick([*[[]] * 8, ["fusion"], ["algsimp", "row-fusion", "sort-keys"]])
        is_low, ends_at_page = pick([False, False, True]), pick([False, True, True])
        return cls(pick(devices), pick([1, 1, 2, 3]), disabled, is_low, ends_at_page)


def guarded(array, ends_at_page):
    """A read-only copy that touches one of the two unreadable pages around it."""
    page = mmap.PAGESIZE
    inside = -(-array.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, inside + 2 * page), np.uint8)
    start = page + (inside - array.nbytes) * ends_at_page
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    protect = ctypes.CDLL(None).mprotect
    for offset, size, access in ((0, inside + 2 * page, 0), (page, inside, mmap.PROT_READ)):
        assert not protect(ctypes.c_void_p(memory.ctypes.data + offset), size, access)
    return copy


def assert_agree(module, got, wanted):
    """Exactly, but for a softmax, and for the sign of a sum of products that is zero."""
    if not has_op(module, ops.Exponential):
        assert_same(got, wanted, signed_zeros=not has_op(module, ops.Dot, ops.Convolution))
        return
    for x, y in zip(flat(got), flat(wanted), strict=True):
        if y.dtype == np.float32:
            np.testing.assert_allclose(x, y, rtol=2e-5, atol=2e-5)
        else:
            np.testing.assert_array_equal(wide(x), wide(y))


def verified(*args):
    verify_kernel(kernel := lower_one(*args))
    return kernel


def failure_of(module, seed, setting):
    """None, or the kind of failure and its details."""
    try:
        args = random_arguments(module, seed)
        wanted = hlotext.compile(module, "interpreter")(*args)
        with (
            low_thresholds(setting.has_low_thresholds),
            patch("hlotext.kernel.lower.lower", verified),
            patch("hlotext.backend.cpu.emit.effort._MOST_PUT_OFF", 2500),
        ):
            options = {"threads": setting.threads, "disable_passes": setting.disabled}
            like = SMALL_CACHES[seed % 3] if setting.has_low_thresholds else None
            run = compile_for(module, setting.device, like, **options)
        is_cpu = not setting.device.startswith("gpu")
        placed = [guarded(x, setting.ends_at_page) for x in args]
        # The second call has optimised code, and finds used scratch memory.
        results = [run(*placed), run.repeatable(placed)() if is_cpu else run(*placed)]
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1].name
        return f"{type(error).__name__} in {place}", traceback.format_exc()
    try:
        for got in results:
            assert_agree(module, got, wanted)
    except AssertionError as error:
        return "wrong result", str(error)
    return None


def in_child(function, items):
    """Each item with what the function returns for it. After a crash a new child goes on."""
    context, waiting = multiprocessing.get_context("fork"), list(items)

    def work(pipe):
        for item in waiting:
            signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
            signal.alarm(WALL_SECONDS)
            outcome = function(item)
            signal.alarm(0)
            pipe.send(outcome)

    while waiting:
        reader, writer = context.Pipe(duplex=False)
        child = context.Process(target=work, args=(writer,))
        child.start()
        writer.close()
        try:
            while waiting:
                outcome = reader.recv()
                yield waiting.pop(0), outcome
        except EOFError:
            child.join()
            code = child.exitcode
            yield waiting.pop(0), (signal.Signals(-code).name if code < 0 else f"exit {code}", "")
        finally:
            child.kill()
            child.join()


def shrunk(module, seed, setting, kind):
    deadline = time.monotonic() + SHRINK_SECONDS

    def has_fault(candidate):
        if time.monotonic() > deadline:
            return False
        ((_, failure),) = in_child(lambda m: failure_of(m, seed, setting), [candidate])
        return failure is not None and failure[0] == kind

    try:
        return shrink(module, has_fault)
    except hlotext.HloError:  # It did not fail again.
        return module


def save(folder, seed, setting, module, failure):
    notes = [f"seed {seed}: {failure[0]}", str(setting), *failure[1].splitlines()]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{seed}.hlo").write_text("".join(f"// {x}\n" for x in notes) + str(module))
    inputs = {f"arg{n}": wide(x) for n, x in enumerate(random_arguments(module, seed))}
    np.savez(folder / f"{seed}.npz", **inputs)


def fuzz(seeds, devices, folder, seconds):
    """Counts the outcomes by kind."""
    counts, failures, deadline = collections.Counter(), [], time.monotonic() + seconds
    for device in set(devices):  # Children then start with the imports and the runtime in place.
        compile_for(hlotext.parse("f32[] negate(f32[] x)"), device, threads=1)
    outcomes = in_child(lambda n: failure_of(random_module(n), n, Setting.of(n, devices)), seeds)
    for seed, failure in outcomes:
        counts[failure[0] if failure else "passed"] += 1
        if failure:
            print(f"seed {seed}: {failure[0]} on {Setting.of(seed, devices).device}", flush=True)
            failures.append((seed, failure, counts[failure[0]] <= MOST_SHRUNK))
        if time.monotonic() > deadline:
            outcomes.close()
    for seed, failure, is_first in failures:
        module, setting = random_module(seed), Setting.of(seed, devices)
        module = shrunk(module, seed, setting, failure[0]) if is_first else module
        save(folder, seed, setting, module, failure)
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int, help="the first seed")
    parser.add_argument("count", type=int, help="how many modules to run")
    parser.add_argument(
        "--device", action="append", help="a device or x86 level; default: all levels"
    )
    parser.add_argument("--seconds", type=float, default=np.inf, help="stop early after this long")
    parser.add_argument("--save", type=Path, default=Path("failures"), help="where failures go")
    options = parser.parse_args()
    seeds = range(options.first, options.first + options.count)
    with tempfile.TemporaryDirectory() as cache:
        os.environ["HLOTEXT_CACHE_DIR"] = cache
        devices = options.device or [level for level in LEVELS if not why_unavailable(level)]
        counts = fuzz(seeds, devices, options.save, options.seconds)
    print(f"{counts.total()} modules from seed {options.first}: {dict(counts)}")
    return int(counts.total() != counts["passed"])


if __name__ == "__main__":
    sys.exit(main())
