"""JAX's tridiagonal solve that perturbs tiny pivots, as inverse iteration needs.

It is Gaussian elimination that exchanges rows by their scaled pivots, like LAPACK's lagtf. Then,
like lagts, it moves a pivot away from zero for as long as dividing by it would overflow.
"""

from __future__ import annotations

import numpy as np

from hlotext.ir import dtypes
from hlotext.ir.attributes import Array
from hlotext.ir.shapes import Shape

TARGET = "tridiagonal_solve_perturbed_ffi"
_TYPES = (dtypes.F32, dtypes.F64, dtypes.C64, dtypes.C128)


def problem(operands: list[Shape], results: list[Shape]) -> str | None:
    if len(operands) == 4 and (b := operands[3]).rank >= 2 and b.dtype in _TYPES:
        wanted = [(b.dtype, b.dims[:-1])] * 3 + [(b.dtype, b.dims)] * 2
        if [(x.dtype, x.dims) for x in operands + results] == wanted:
            return None
    return "must take three diagonals [..., n] and right-hand sides [..., n, k], and give those"


def solve(operands: list[Array]) -> list[Array]:
    b = operands[3]
    if not b.size:
        return [b]
    # Each equation is a row of three coefficients and its right-hand sides, for the whole batch.
    rows = np.concatenate([np.stack(operands[:3], -1), b], -1).reshape(
        -1, *b.shape[-2:-1], 3 + b.shape[-1]
    )
    rows = np.moveaxis(rows, 0, -1).copy()
    rows[-1, 2] = 0
    with np.errstate(all="ignore"):
        _eliminate(rows)
        return [np.moveaxis(_substitute(rows), -1, 0).reshape(b.shape)]


def _eliminate(rows: Array) -> None:
    """Afterwards each row's coefficients start at the diagonal."""
    rows[0, :2], rows[0, 2] = rows[0, 1:3].copy(), 0
    scale = abs(rows[0, :2]).sum(0)
    for k in range(len(rows) - 1):
        this, below = rows[k], rows[k + 1]
        scale_below = abs(below[:3]).sum(0)
        size = np.where(this[0] == 0, 0, abs(this[0]) / scale)
        is_exchanged = (below[0] != 0) & ~(abs(below[0]) / scale_below <= size)
        pivot, rest = np.where(is_exchanged, (below, this), (this, below))
        rest = np.where(below[0] == 0, rest, rest - rest[0] / pivot[0] * pivot)
        rows[k], rows[k + 1] = pivot, rest
        rows[k + 1, :2], rows[k + 1, 2] = rest[1:3], 0
        scale = np.where(is_exchanged, abs(rest[1:3]).sum(0), scale_below)


def _substitute(rows: Array) -> Array:
    n, limits = len(rows), np.finfo(rows.dtype)
    step = np.maximum(limits.eps * abs(rows[:, :3]).max((0, 1)), limits.tiny)
    x = np.zeros((n + 2, *rows[0, 3:].shape), rows.dtype)
    for k in reversed(range(n)):
        pivot, rest = rows[k, 0], rows[k, 3:] - rows[k, 1] * x[k + 1] - rows[k, 2] * x[k + 2]
        least, change = abs(rest).max(0) * limits.tiny, np.copysign(step, pivot.real)
        while (overflows := (pivot == 0) | (abs(pivot) < np.minimum(least, 1))).any():
            pivot, change = np.where(overflows, pivot + change, pivot), 2 * change
        # A complex division squares its divisor, so a subnormal one is scaled first.
        factor = np.where(abs(pivot) < limits.tiny, 1 / limits.tiny, 1).astype(step.dtype)
        x[k] = rest * factor / (pivot * factor)
    return x[:n]
