"""Matrix products on cuBLASLt, with what it can do to the result on the way out."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from hlotext.backend.gpu.hardware import ACCESS_BYTES
from hlotext.backend.gpu.libraries.api import Api, CudaError, Library, handle_from
from hlotext.backend.gpu.libraries.calls import WORKSPACE_BYTES, Enqueue, LibraryCall, Session
from hlotext.ir import dtypes, ops
from hlotext.ir.dtypes import DType
from hlotext.ir.module import Instruction
from hlotext.ir.patterns import accumulation_type, allows_tf32
from hlotext.passes.fusion import roles
from hlotext.passes.fusion.epilogues import library_product
from hlotext.target import Target

CUBLAS_LT = Library(
    "cublasLt",
    "cublasLt.h",
    {
        "cublasLtCreate": "p",
        "cublasLtMatmulDescCreate": "pii",
        "cublasLtMatmulDescSetAttribute": "pipq",
        "cublasLtMatmulDescDestroy": "p",
        "cublasLtMatrixLayoutCreate": "piqqq",
        "cublasLtMatrixLayoutSetAttribute": "pipq",
        "cublasLtMatrixLayoutDestroy": "p",
        "cublasLtMatmulPreferenceCreate": "p",
        "cublasLtMatmulPreferenceSetAttribute": "pipq",
        "cublasLtMatmulPreferenceDestroy": "p",
        "cublasLtMatmulAlgoGetHeuristic": "pppppppipp",
        "cublasLtMatmul": "ppppppppppppppqp",
    },
)
DATA_TYPES = {
    dtypes.F32: 0,
    dtypes.F64: 1,
    dtypes.F16: 2,
    dtypes.C64: 4,
    dtypes.C128: 5,
    dtypes.BF16: 14,
}
"""cudaDataType_t."""
COMPUTE_32F, COMPUTE_64F, COMPUTE_TF32 = 68, 70, 77
TRANSA, TRANSB, EPILOGUE, BIAS_POINTER = 3, 4, 7, 8
BATCH_COUNT, BATCH_STRIDE = 5, 6
PLAIN, BIAS, GELU = 1, 4, 32
_MAX_WORKSPACE, _REDUCTION_SCHEMES, _ALIGNMENTS = 1, 3, (5, 6, 7, 8)
_IN_COMPUTE_TYPE = 2
"""Otherwise the parts of a 16-bit product may be added in 16 bits."""
HEURISTIC_BYTES = 96
"""A cublasLtMatmulHeuristicResult_t, which starts with the algorithm."""


class Matrix(NamedTuple):
    """As it is stored, in column-major order."""

    dtype: DType
    rows: int
    columns: int
    leading: int
    batch_stride: int
    is_transposed: bool = False


@dataclass(eq=False)
class Gemm(LibraryCall):
    """D = A B in column-major order, which is why A is HLO's right operand."""

    a: Matrix
    b: Matrix
    d: Matrix
    batch: int
    compute: int
    scalar: DType
    """The type of alpha and beta."""
    operands: tuple[int, int, int | None, int | None]
    """The numbers of A, B, the bias and the addend C among the instruction's operands."""
    has_gelu: bool
    name = "cublasLtMatmul"

    def prepare(self, session: Session) -> Enqueue:
        lt, handle = session.api(CUBLAS_LT), session.handle(CUBLAS_LT, "cublasLtCreate")
        a, b, bias, addend = self.operands
        product = self._description(lt, session)
        layout_a, layout_b, layout_d = (
            self._layout(lt, session, x) for x in (self.a, self.b, self.d)
        )
        algorithm = _algorithm(lt, handle, product, layout_a, layout_b, layout_d, layout_d)
        part = ctypes.c_double if self.scalar.component is dtypes.F64 else ctypes.c_float
        alpha, beta = (part * 2)(1, 0), (part * 2)(addend is not None, 0)

        def enqueue(stream: int, at: Sequence[int]) -> None:
            if bias is not None:
                _set(lt.cublasLtMatmulDescSetAttribute, product, BIAS_POINTER, at[bias], 8)
            factors = alpha, at[a], layout_a, at[b], layout_b
            sums = beta, at[-1 if addend is None else addend], layout_d, at[-1], layout_d
            workspace = session.workspace(stream), WORKSPACE_BYTES
            lt.cublasLtMatmul(
                handle, product, *factors, *sums, algorithm, *workspace, session.stream(stream)
            )

        return enqueue

    def _description(self, lt: Api, session: Session) -> int:
        product = handle_from(lt.cublasLtMatmulDescCreate, self.compute, DATA_TYPES[self.scalar])
        session.on_close(lt.cublasLtMatmulDescDestroy, product)
        epilogue = BIAS * (self.operands[2] is not None) + GELU * self.has_gelu or PLAIN
        settings = {TRANSA: self.a.is_transposed, TRANSB: self.b.is_transposed, EPILOGUE: epilogue}
        for attribute, value in settings.items():
            _set(lt.cublasLtMatmulDescSetAttribute, product, attribute, value)
        return product

    def _layout(self, lt: Api, session: Session, x: Matrix) -> int:
        layout = handle_from(
            lt.cublasLtMatrixLayoutCreate, DATA_TYPES[x.dtype], x.rows, x.columns, x.leading
        )
        session.on_close(lt.cublasLtMatrixLayoutDestroy, layout)
        if self.batch > 1:
            _set(lt.cublasLtMatrixLayoutSetAttribute, layout, BATCH_COUNT, self.batch)
            _set(lt.cublasLtMatrixLayoutSetAttribute, layout, BATCH_STRIDE, x.batch_stride, 8)
        return layout


def _set(
    setter: Callable[..., None], owner: int, attribute: int, value: int, nbytes: int = 4
) -> None:
    setter(owner, attribute, value.to_bytes(nbytes, "little"), nbytes)


def _algorithm(lt: Api, handle: int, *descriptors: int) -> ctypes.Array[ctypes.c_uint64]:
    wishes, setter = (
        handle_from(lt.cublasLtMatmulPreferenceCreate),
        lt.cublasLtMatmulPreferenceSetAttribute,
    )
    _set(setter, wishes, _MAX_WORKSPACE, WORKSPACE_BYTES, 8)
    _set(setter, wishes, _REDUCTION_SCHEMES, _IN_COMPUTE_TYPE)
    for attribute in _ALIGNMENTS:
        _set(setter, wishes, attribute, ACCESS_BYTES)  # All that an argument promises.
    best, count = (ctypes.c_uint64 * (HEURISTIC_BYTES // 8))(), ctypes.c_int()
    try:
        lt.cublasLtMatmulAlgoGetHeuristic(
            handle, *descriptors, wishes, 1, best, ctypes.byref(count)
        )
    finally:
        lt.cublasLtMatmulPreferenceDestroy(wishes)
    if not count.value:
        raise CudaError("cuBLASLt has no algorithm for this product")
    return best


def as_gemm(instruction: Instruction, target: Target) -> Gemm | None:
    found = library_product(instruction, target)
    if found is None:
        return None
    dot, op = found.dot, found.dot.op
    assert isinstance(op, ops.Dot)
    (lhs, rhs), (batch, m, n, k) = dot.operands, roles.dot_sizes(dot)
    left = roles.as_matrix(lhs.dims, op.lhs_batch_dims, op.lhs_contracting_dims)
    right = roles.as_matrix(rhs.dims, op.rhs_batch_dims, op.rhs_contracting_dims)
    assert left and right
    a, b = (
        Matrix(lhs.dtype, *(sizes[::-1] if flips else sizes), max(x.free, x.summed), x.batch, flips)
        for x, sizes, flips in ((right, (n, k), right.free != 1), (left, (k, m), left.summed != 1))
    )
    scalar, is_quick = accumulation_type(dot), "tf32" in target.features and not target.strict
    compute = COMPUTE_TF32 if is_quick and allows_tf32(dot) else COMPUTE_32F
    compute = COMPUTE_64F if scalar.component is dtypes.F64 else compute
    operands = found.rhs, found.lhs, found.bias, found.addend
    return Gemm(
        a, b, Matrix(dot.dtype, n, m, n, m * n), batch, compute, scalar, operands, found.has_gelu
    )
