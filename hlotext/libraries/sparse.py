"""JAX's product of a matrix in compressed sparse rows with a dense vector or matrix."""

from __future__ import annotations

import numpy as np

from hlotext.ir import dtypes
from hlotext.ir.attributes import Array
from hlotext.ir.shapes import Shape

TARGET = "cpu_csr_sparse_dense_ffi"
_INDEX_TYPES = (dtypes.S32, dtypes.S64)
_VALUE_TYPES = (*_INDEX_TYPES, dtypes.F32, dtypes.F64, dtypes.C64, dtypes.C128)


def problem(operands: list[Shape], results: list[Shape]) -> str | None:
    if len(operands) == 4 and len(results) == 1:
        (values, starts, columns, dense), (result,) = operands, results
        if (
            values.dtype is dense.dtype is result.dtype in _VALUE_TYPES
            and starts.dtype is columns.dtype in _INDEX_TYPES
            and values.dims == columns.dims == (values.size,)
            and dense.rank in (1, 2)
            and result.dims == (starts.size - 1, *dense.dims[1:])
        ):
            return None
    return "must take values[n], starts[rows + 1], columns[n] and a dense vector or matrix"


def multiply(operands: list[Array]) -> list[Array]:
    """An entry outside the matrix counts for nothing: JAX pads with those."""
    values, starts, columns, dense = operands
    bounds = np.clip(starts.ravel(), 0, len(values))
    counts = np.maximum(np.diff(bounds), 0)
    rows = np.repeat(np.arange(len(counts)), counts)
    entries = np.arange(len(rows)) + (bounds[:-1] - np.cumsum(counts) + counts)[rows]
    is_inside = (columns[entries] >= 0) & (columns[entries] < len(dense))
    rows, entries = rows[is_inside], entries[is_inside]
    result = np.zeros((len(counts), *dense.shape[1:]), dense.dtype)
    with np.errstate(all="ignore"):
        np.add.at(result, rows, (dense[columns[entries]].T * values[entries]).T)
    return [result]
