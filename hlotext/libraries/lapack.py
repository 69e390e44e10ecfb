"""The `lapack_*_ffi` custom calls of jax.numpy.linalg and jax.scipy.linalg, through SciPy."""

from __future__ import annotations

import importlib.util
import math
import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from hlotext.ir import dtypes, ops
from hlotext.ir.attributes import Array, Dims
from hlotext.ir.errors import HloError
from hlotext.ir.module import Instruction
from hlotext.ir.shapes import Shape

if TYPE_CHECKING:
    from hlotext.libraries import HostFunction

_SETTING = re.compile(r"(\w+) *= *(true|false|-?\d+)(?: *: *(\w+))?")
_TYPES = {"s": dtypes.F32, "d": dtypes.F64, "c": dtypes.C64, "z": dtypes.C128}
COMPLEX_NAMES = {"orgqr": "ungqr", "ormqr": "unmqr", "syevd": "heevd", "sytrd": "hetrd"}
_BLOCK = 64
"""Workspace of this many rows lets LAPACK take its blocked algorithms."""
_NOT_FINITE = -4
"""The `info` that jaxlib gives for a matrix with NaN or infinity, on which LAPACK may not end."""

Native = Callable[..., Any]
Config = dict[str, Any]
Results = Sequence[Any]
"""Those of one matrix, in the custom call's order. None stands for one that was not asked for."""


def _getrf(getrf: Native, _: Config, a: Array) -> Results:
    lu, pivots, info = getrf(a)
    return lu, pivots + 1, info  # SciPy counts from 0, LAPACK and JAX from 1.


def _potrf(potrf: Native, config: Config, a: Array) -> Results:
    # The transposes are in LAPACK's own order, so here and in trsm nothing is reordered.
    factor, info = potrf(a.T, lower=config["uplo"] != "L", clean=False)
    return factor.T, info


def _trsm(trsm: Native, config: Config, a: Array, b: Array, alpha: Any = 1) -> Results:
    flags = {
        "side": config["side"] != "R",
        "lower": config["uplo"] != "L",
        "trans_a": "NTC".index(config["trans_x"]),
        "diag": config["diag"] == "U",
    }
    return (trsm(alpha, a.T, b.T, **flags).T,)


def _geqrf(geqrf: Native, _: Config, a: Array) -> Results:
    qr, tau, *_rest = geqrf(a, lwork=_BLOCK * a.shape[1])
    return qr, tau


def _geqp3(geqp3: Native, _: Config, a: Array, leading_columns: Array) -> Results:
    if leading_columns.any():
        raise ValueError("SciPy's geqp3 cannot hold columns in place")
    qr, pivots, tau, *_rest = geqp3(a, lwork=_BLOCK * (a.shape[1] + 1))
    return qr, pivots, tau


def _orgqr(orgqr: Native, _: Config, a: Array, tau: Array) -> Results:
    if not tau.size:
        return (np.eye(*a.shape),)
    return (orgqr(a, tau, lwork=_BLOCK * a.shape[1])[0],)


def _ormqr(ormqr: Native, config: Config, a: Array, tau: Array, c: Array) -> Results:
    if not tau.size:
        return (c,)
    side = "L" if config["left"] else "R"
    transpose = ("C" if a.dtype.kind == "c" else "T") if config["transpose"] else "N"
    return (ormqr(side, transpose, a[:, : tau.size], tau, c, _BLOCK * max(c.shape))[0],)


def _syevd(syevd: Native, config: Config, a: Array) -> Results:
    wants_vectors = config["mode"] == "V"
    values, vectors, info = syevd(a, compute_v=wants_vectors, lower=config["uplo"] == "L")
    return vectors if wants_vectors else None, values, info


def _geev(geev: Native, config: Config, a: Array) -> Results:
    is_real = a.dtype.kind == "f"
    if not np.isfinite(a).all():
        return *[None] * (3 + is_real), _NOT_FINITE
    wanted = config["compute_left"] == "V", config["compute_right"] == "V"
    *values, left, right, info = geev(a, *wanted, lwork=_BLOCK * len(a))
    vectors = [
        (_unpack_pairs(packed, values[1]) if is_real else packed) if is_wanted else None
        for packed, is_wanted in zip((left, right), wanted, strict=True)
    ]
    return *values, *vectors, info


def _unpack_pairs(packed: Array, imaginary_values: Array) -> Array:
    """Real geev keeps a conjugate pair of vectors as two columns: real and imaginary part."""
    vectors = packed.astype(complex)
    first = np.flatnonzero(imaginary_values > 0)
    vectors[:, first] += 1j * packed[:, first + 1]
    vectors[:, first + 1] = vectors[:, first].conj()
    return vectors


def _svd(svd: Native, config: Config, a: Array) -> Results:
    if not np.isfinite(a).all():
        return a, None, None, None, _NOT_FINITE
    wants_vectors = config["mode"] != "N"
    u, s, vt, info = svd(a, compute_uv=wants_vectors, full_matrices=config["mode"] == "A")
    return (a, s, u, vt, info) if wants_vectors else (a, s, None, None, info)


def _gees(gees: Native, config: Config, a: Array) -> Results:
    if config["sort"] != "N":
        raise ValueError("sorting the eigenvalues is not supported")
    if not np.isfinite(a).all():
        return *[None] * (4 + (a.dtype.kind == "f")), _NOT_FINITE
    wants_vectors = config["mode"] == "V"
    form, count, *values, vectors, _, info = gees(lambda *_: 0, a, compute_v=wants_vectors)
    return form, vectors if wants_vectors else None, *values, count, info


def _gehrd(gehrd: Native, config: Config, a: Array) -> Results:
    if len(a) == 1:
        return a, None, 0
    return tuple(gehrd(a, config["low"] - 1, config["high"] - 1, lwork=_BLOCK * len(a)))


def _sytrd(sytrd: Native, config: Config, a: Array) -> Results:
    if len(a) == 1:
        return a, a[0].real, None, None, 0
    return tuple(sytrd(a, lower=config["uplo"] == "L", lwork=_BLOCK * len(a)))


def _gtsv(gtsv: Native, _: Config, below: Array, middle: Array, above: Array, b: Array) -> Results:
    # JAX pads the outer diagonals to the length of the middle one.
    if len(middle) == 1:
        return below, middle, above, b / middle, int(middle[0] == 0)
    new_below, middle, new_above, x, info = gtsv(below[1:], middle, above[:-1], b)
    return np.append(below[0], new_below), middle, np.append(new_above, above[-1]), x, info


class _Routine(NamedTuple):
    run: Callable[..., Results]
    operand_ranks: tuple[int, ...]
    """Without the batch dimensions."""
    settings: tuple[str, ...] = ()


_ROUTINES = {
    "gees": _Routine(_gees, (2,), ("mode", "sort")),
    "geev": _Routine(_geev, (2,), ("compute_left", "compute_right")),
    "gehrd": _Routine(_gehrd, (2,), ("low", "high")),
    "geqp3": _Routine(_geqp3, (2, 1)),
    "geqrf": _Routine(_geqrf, (2,)),
    "gesdd": _Routine(_svd, (2,), ("mode",)),
    "gesvd": _Routine(_svd, (2,), ("mode",)),
    "getrf": _Routine(_getrf, (2,)),
    "gtsv": _Routine(_gtsv, (1, 1, 1, 2)),
    "orgqr": _Routine(_orgqr, (2, 1)),
    "ormqr": _Routine(_ormqr, (2, 1, 2), ("left", "transpose")),
    "potrf": _Routine(_potrf, (2,), ("uplo",)),
    "syevd": _Routine(_syevd, (2,), ("mode", "uplo")),
    "sytrd": _Routine(_sytrd, (2,), ("uplo",)),
    "trsm": _Routine(_trsm, (2, 2), ("side", "uplo", "trans_x", "diag")),
}
_BY_TARGET = {
    f"lapack_{letter}{COMPLEX_NAMES.get(name, name) if dtype.is_complex else name}_ffi": routine
    for name, routine in _ROUTINES.items()
    for letter, dtype in _TYPES.items()
}


def knows(target: str) -> bool:
    return target in _BY_TARGET


def problem(target: str, instruction: Instruction) -> str | None:
    """Why this call cannot run, if it cannot."""
    routine, dtype = _BY_TARGET[target], _TYPES[_native_name(target)[0]]
    shapes = [leaf for operand in instruction.operands for leaf in operand.shape.leaves()]
    ranks = routine.operand_ranks
    if routine.run is _trsm and len(shapes) == 3 and not shapes[2].rank:
        shapes.pop()  # Older versions of JAX pass the factor alpha.
    batches = {s.dims[: s.rank - rank] for s, rank in zip(shapes, ranks, strict=False)}
    if (
        len(shapes) != len(ranks)
        or len(batches) != 1
        or shapes[0].dtype is not dtype
        or any(shape.rank < rank for shape, rank in zip(shapes, ranks, strict=True))
    ):
        listed = ", ".join(map(str, ranks))
        return (
            f"custom call {target!r} takes {dtype} operands of rank {listed} after the same batch"
        )
    if missing := [name for name in routine.settings if name not in settings(instruction)]:
        return f"custom call {target!r} needs {', '.join(missing)} in its backend_config"
    if importlib.util.find_spec("scipy") is None:
        return "LAPACK calls need SciPy; install it with: pip install 'hlotext[lapack]'"
    return None


def lapack_function(target: str, instruction: Instruction) -> HostFunction:
    from scipy.linalg import blas, lapack

    routine, config = _BY_TARGET[target], settings(instruction)
    native = getattr(blas if routine.run is _trsm else lapack, _native_name(target))
    shapes = instruction.shape.leaves()
    operands = [leaf for operand in instruction.operands for leaf in operand.shape.leaves()]
    batch = operands[0].dims[: -routine.operand_ranks[0]]
    count = math.prod(batch)
    is_empty = any(not x.size for x in operands if x.rank == len(batch) + 2)

    def run_batch(arguments: list[Array]) -> list[Array]:
        if is_empty:
            return [np.zeros(shape.dims, shape.dtype.numpy) for shape in shapes]
        if not batch:
            found = [routine.run(native, config, *arguments)]
        else:
            matrices = [
                x.reshape(count, *x.shape[len(batch) :]) if x.ndim else [x] * count
                for x in arguments
            ]
            found = [routine.run(native, config, *one) for one in zip(*matrices, strict=True)]
        if len(found[0]) != len(shapes):
            raise ValueError(f"it has {len(found[0])} results, not {len(shapes)}")
        each = zip(shapes, zip(*found, strict=True), strict=True)
        return [_stacked(values, batch, shape) for shape, values in each]

    def call(arguments: list[Array]) -> list[Array]:
        try:
            with np.errstate(all="ignore"):
                return run_batch(arguments)
        except MemoryError:
            raise
        except Exception as error:  # Each of SciPy's wrappers has an error class of its own.
            raise HloError(f"custom call {target!r} failed: {error}", instruction.span) from error

    return call


def _stacked(values: Results, batch: Dims, shape: Shape) -> Array:
    dtype, dims = shape.dtype.numpy, shape.dims[len(batch) :]
    values = [np.zeros(dims, dtype) if value is None else value for value in values]
    result: Array = np.asarray(values if batch else values[0], dtype)
    if batch + result.shape[bool(batch) :] != shape.dims:
        raise ValueError(f"one of its results does not fit {shape}")
    return result.reshape(shape.dims) if batch else result


def _native_name(target: str) -> str:
    return target.removeprefix("lapack_").removesuffix("_ffi")


def settings(instruction: Instruction) -> Config:
    """The settings in `{uplo = 76 : ui8, left = true}`. A ui8 is one of LAPACK's letters."""
    config: Config = {}
    assert isinstance(instruction.op, ops.CustomCall)
    for name, value, kind in _SETTING.findall(instruction.op.config):
        if value in ("true", "false"):
            config[name] = value == "true"
        else:
            config[name] = chr(int(value) % 256) if kind == "ui8" else int(value)
    return config
