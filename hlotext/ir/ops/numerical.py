"""Factorisations, Fourier transforms and batch normalisation."""

from __future__ import annotations

from hlotext.ir import dtypes
from hlotext.ir.attributes import Dims
from hlotext.ir.errors import ShapeError
from hlotext.ir.ops.base import Op, Word, family, op
from hlotext.ir.ops.rules import (
    Shapes,
    Stated,
    arrays,
    braces,
    check_axes,
    expect,
    one_of,
    resized,
)
from hlotext.ir.shapes import Shape, TupleShape


def _check_square(a: Shape) -> None:
    if not (a.dtype.is_float or a.dtype.is_complex):
        raise ShapeError(f"needs floating-point or complex elements, but has {a}", operand=0)
    if a.rank < 2 or a.dims[-1] != a.dims[-2]:
        raise ShapeError(f"needs square matrices in the last two axes, but has {a}", operand=0)


@op("cholesky", 1)
class Cholesky(Op):
    """The triangular factor L of A = L L^H, or U of A = U^H U. Leading axes are a batch.

    Only that triangle of A is read, and the result's other triangle is unspecified.
    """

    lower: bool = False

    def infer(self, operands: Shapes, stated: Stated) -> Shape:
        (a,) = arrays(operands)
        _check_square(a)
        return a.with_dtype(a.dtype)


@op("triangular-solve", 2)
class TriangularSolve(Op):
    """triangular-solve(a, b) solves op(a) x = b if left_side, and otherwise x op(a) = b.

    op is transpose_a. Only one triangle of a is read, and with unit_diagonal not its diagonal.
    """

    left_side: bool = False
    lower: bool = False
    unit_diagonal: bool = False
    transpose_a: Word | None = None

    def infer(self, operands: Shapes, stated: Stated) -> Shape:
        a, b = arrays(operands)
        _check_square(a)
        one_of("transpose_a", self.transpose_a, ("NO_TRANSPOSE", "TRANSPOSE", "ADJOINT"))
        rows, columns = (1, 1, *b.dims)[-2:]
        matrix = (a.dims[-1], columns) if self.left_side else (rows, a.dims[-1])
        expect(b, a.with_dims(a.dims[:-2] + matrix), "the right-hand side", operand=1)
        return b.with_dtype(b.dtype)


@op("fft", 1)
class Fft(Op):
    """The discrete Fourier transform of the last one to three axes, with sizes fft_length.

    FFT and IFFT are complex. RFFT takes real values and keeps n / 2 + 1 entries of the last axis,
    and IRFFT undoes it.
    """

    fft_type: Word
    fft_length: Dims

    def infer(self, operands: Shapes, stated: Stated) -> Shape:
        (x,) = arrays(operands)
        one_of("fft_type", self.fft_type, ("FFT", "IFFT", "RFFT", "IRFFT"))
        lengths = self.fft_length
        if not 1 <= len(lengths) <= min(3, x.rank) or min(lengths) < 0:
            message = f"fft_length needs the sizes of 1 to 3 axes of {x}, but is {braces(lengths)}"
            raise ShapeError(message, operand=0)
        is_double = x.dtype.component is dtypes.F64
        real, both = (dtypes.F64, dtypes.C128) if is_double else (dtypes.F32, dtypes.C64)
        whole = x.dims[: -len(lengths)] + lengths
        half = (*whole[:-1], whole[-1] // 2 + 1 if whole[-1] else 0)
        takes = gives = Shape(both, whole, x.dynamic)
        if self.fft_type == "RFFT":
            takes, gives = takes.with_dtype(real), resized(gives, half)
        elif self.fft_type == "IRFFT":
            takes, gives = resized(takes, half), gives.with_dtype(real)
            if whole[-1] == 0 and x.dims[-1] == 1:
                takes = resized(takes, (*whole[:-1], 1))
        expect(x, takes, f"the operand of this {self.fft_type}", operand=0)
        return gives


@family
class BatchNorm(Op):
    """Normalises over every axis but feature_index."""

    epsilon: float
    feature_index: int

    def per_feature(self, operands: Shapes) -> tuple[Shape, Shape]:
        """The first operand's shape, and that of the others, which have one entry a feature."""
        x, *others = arrays(operands)
        if not x.dtype.is_float:
            raise ShapeError(f"needs floating-point elements, but has {x}", operand=0)
        check_axes("feature_index", [self.feature_index], x.rank, x)
        vector = x.with_dims([x.dims[self.feature_index]])
        for number, other in enumerate(others, 1):
            expect(other, vector, f"operand {number}", operand=number)
        return x.with_dtype(x.dtype), vector


@op("batch-norm-inference", 5)
class BatchNormInference(BatchNorm):
    """Normalises (x, scale, offset, mean, variance) by statistics that are given.

    The result is (x - mean) / sqrt(variance + epsilon) * scale + offset.
    """

    def infer(self, operands: Shapes, stated: Stated) -> Shape:
        return self.per_feature(operands)[0]


@op("batch-norm-training", 3)
class BatchNormTraining(BatchNorm):
    """Maps (x, scale, offset) to (x normalised by its own statistics, mean, variance)."""

    def infer(self, operands: Shapes, stated: Stated) -> TupleShape:
        x, vector = self.per_feature(operands)
        return TupleShape((x, vector, vector))


@op("batch-norm-grad", 5)
class BatchNormGrad(BatchNorm):
    """Maps (x, scale, mean, variance, the output's gradient) to those of x, scale and offset."""

    def infer(self, operands: Shapes, stated: Stated) -> TupleShape:
        x, vector = self.per_feature(operands[:4])
        expect(operands[4], x, "the output's gradient", operand=4)
        return TupleShape((x, vector, vector))
