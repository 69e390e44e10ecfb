"""The most arithmetic and memory traffic that a device reaches, as two small modules measure it."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from hlotext.analysis.bench import time_calls
from hlotext.api import parse
from hlotext.compiler import compile_module
from hlotext.ir import dtypes
from hlotext.ir.module import Module
from hlotext.runtime.executable import Options

_SIZES = {"cpu": (1024, 64 << 20), "gpu": (8192, 512 << 20)}
"""The side of a product that keeps every unit busy, and bytes that no cache holds twice."""
_SECONDS = 0.1
"""The best of a few calls is steady."""


class Limits(NamedTuple):
    """In one second."""

    flops: float
    nbytes: float


def measure_limits(module: Module, device: str, options: Options) -> Limits | None:
    """In f64 for a module that has such arrays, and else in f32. None on a simulated device."""
    if device not in _SIZES:
        return None
    shapes = (x for c in module.computations for i in c.instructions for x in i.shape.leaves())
    is_double = any(shape.dtype.component is dtypes.F64 and shape.size > 1 for shape in shapes)
    dtype = dtypes.F64 if is_double else dtypes.F32
    side, nbytes = _SIZES[device]
    matrix, vector = f"{dtype}[{side},{side}]", f"{dtype}[{nbytes // dtype.nbytes}]"
    product = f"dot({matrix} a, {matrix} b), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}"
    return Limits(
        2 * side**3 / _best_time(product, device, options),
        3 * nbytes / _best_time(f"add({vector} a, {vector} b)", device, options),
    )


def _best_time(text: str, device: str, options: Options) -> float:
    run = compile_module(parse(text), device, Options(options.threads))
    arrays = [np.ones(shape.dims, shape.dtype.numpy) for _, shape in run.signature.parameters]
    return min(time_calls(run.repeatable(arrays), seconds=_SECONDS))
