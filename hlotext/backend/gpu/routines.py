"""How each instruction runs on a GPU: as generated kernels, or as a call to cuBLAS."""

from __future__ import annotations

import ctypes
from typing import NamedTuple

from hlotext.backend.gpu import tiles
from hlotext.backend.gpu.launches import Launches
from hlotext.backend.gpu.nests import emit_nest
from hlotext.backend.gpu.rows import emit_rows
from hlotext.backend.gpu.scatter import emit_scatter
from hlotext.backend.gpu.sorts import SortEmitter
from hlotext.ir import dtypes, ops
from hlotext.ir.dtypes import DType
from hlotext.ir.module import Instruction
from hlotext.ir.patterns import accumulation_type
from hlotext.kernel.products import as_product
from hlotext.kernel.program import Kernel, Nest, Scatter, Sort, Stage
from hlotext.passes.expand.products import as_matrix, has_library_types
from hlotext.passes.fusion import roles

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


class Kernels:
    def __init__(self, kernel: Kernel) -> None:
        self.name, self.updates, self.kernel = kernel.name, kernel.updates, kernel
        self.launches = launches = Launches(kernel)
        if kernel.rows or kernel.locals or kernel.read.keys() & kernel.outputs:
            emit_rows(launches, kernel)
        else:
            for stage in kernel.stages:
                _emit_stage(launches, stage)
        self.scratch_bytes = launches.scratch_bytes

    def reads(self, operand: int) -> bool:
        return self.kernel.inputs[operand] in self.kernel.read

    def may_share(self, output: int, operand: int) -> bool:
        return self.kernel.may_share(self.kernel.outputs[output], self.kernel.inputs[operand])


def _emit_stage(launches: Launches, stage: Stage) -> None:
    if isinstance(stage, Scatter):
        emit_scatter(launches, stage)
    elif isinstance(stage, Sort):
        SortEmitter(launches, stage).emit()
    elif not isinstance(stage, Nest):
        raise NotImplementedError(stage)
    elif product := as_product(stage, tiles.SHORTEST_SIDE):
        tiles.emit_product(launches, product)
    elif transposed := tiles.transposed_loads(stage):
        tiles.emit_transpose(launches, stage, *transposed)
    else:
        emit_nest(launches, stage)


class Operand(NamedTuple):
    """A column-major matrix as cuBLAS takes it."""

    is_transposed: int
    leading: int
    batch_stride: int
    dtype: DType


class Gemm(NamedTuple):
    """C[m, n] = A[m, k] B[k, n] in column-major order, which is why A is HLO's right operand."""

    m: int
    n: int
    k: int
    batch: int
    a: Operand
    b: Operand
    c: Operand
    compute: int
    scalar: DType
    """The type of alpha and beta."""

    name: str = "cublasGemmStridedBatchedEx"
    scratch_bytes: int = 0

    @property
    def updates(self) -> dict[int, int]:
        return {}

    def reads(self, operand: int) -> bool:
        return True

    def may_share(self, output: int, operand: int) -> bool:
        return False

    def arguments(self, lhs: int, rhs: int, result: int) -> list[object]:
        """Those of the C function, after the handle."""
        part = ctypes.c_double if self.scalar.component is dtypes.F64 else ctypes.c_float
        alpha, beta = (part * 2)(1, 0), (part * 2)(0, 0)
        a, b, c = (
            (pointer, DATA_TYPES[x.dtype], x.leading, x.batch_stride)
            for pointer, x in ((rhs, self.a), (lhs, self.b), (result, self.c))
        )
        sizes = self.a.is_transposed, self.b.is_transposed, self.m, self.n, self.k
        return [*sizes, alpha, *a, *b, beta, *c, self.batch, self.compute, -1]


def as_gemm(dot: Instruction) -> Gemm | None:
    op = dot.op
    if (
        not isinstance(op, ops.Dot)
        or not roles.is_matrix_product(dot)
        or not has_library_types(dot)
    ):
        return None
    (lhs, rhs), (batch, m, n, k) = dot.operands, roles.dot_sizes(dot)
    left = as_matrix(lhs.dims, op.lhs_batch_dims, op.lhs_contracting_dims)
    right = as_matrix(rhs.dims, op.rhs_batch_dims, op.rhs_contracting_dims)
    if left is None or right is None or max(batch, m, n, k) > dtypes.S32.max:
        return None
    a = Operand(int(right.free != 1), max(right.free, right.summed), right.batch, rhs.dtype)
    b = Operand(int(left.summed != 1), max(left.free, left.summed), left.batch, lhs.dtype)
    scalar = accumulation_type(dot)
    is_exact = "highest" in map(str.lower, op.operand_precision) or op.algorithm not in (
        None,
        "unset",
        "dot_tf32_tf32_f32",
    )
    quick = COMPUTE_TF32 if lhs.dtype is dtypes.F32 and not is_exact else COMPUTE_32F
    compute = COMPUTE_64F if scalar.component is dtypes.F64 else quick
    return Gemm(n, m, k, batch, a, b, Operand(0, n, m * n, dot.dtype), compute, scalar)
