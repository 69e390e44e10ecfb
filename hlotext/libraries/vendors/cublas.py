"""What XLA's GPU compiler hands to cuBLAS. Its GemmBackendConfig names the settings."""

from __future__ import annotations

from collections.abc import Callable

from hlotext.ir import dtypes, ops
from hlotext.ir.attributes import Dims
from hlotext.ir.dtypes import DType
from hlotext.ir.emitter import Emitter, State
from hlotext.ir.module import Instruction
from hlotext.ir.placement import layout_of
from hlotext.ir.shapes import Shape
from hlotext.libraries.vendors import activations
from hlotext.libraries.vendors.calls import (
    Call,
    Settings,
    Unsupported,
    means,
    scaled,
    working_type,
)

_ACTIVATIONS: dict[str, Callable[[Emitter, Instruction], Instruction]] = {
    "RELU": activations.relu,
    "GELU": activations.gelu_by_tanh,
    "SILU": activations.silu,
}
_EPILOGUES = (
    *("DEFAULT", "RELU", "GELU", "GELU_AUX", "SILU"),
    *("BIAS", "BIAS_RELU", "BIAS_GELU", "BIAS_GELU_AUX", "BIAS_SILU"),
)
_TUNING = (
    *("selected_algorithm", "autotune_workspace_size", "lhs_stride", "rhs_stride", "batch_size"),
    *("grad_x", "grad_y", "is_fp8"),
)
"""They pick a kernel, or repeat what the shapes say."""
_F8 = "__cublas$lt$matmul$f8"


@means("__cublas$gemm", "__cublas$lt$matmul", _F8)
def matmul(call: Call) -> State:
    """(x, y, c, bias) => activation(alpha * dot(x, y) + beta * c + bias)

    c is there unless beta is 0, and the bias if the epilogue names it. An AUX epilogue also gives
    the activation's argument. In f8, the factors for x and y follow c, and the last scalar of more
    than two is the factor for the result.
    """
    b, result, config = call.b, call.result(), call.settings.own("gemm_backend_config")
    config.ignore(*_TUNING)
    alpha, beta = (
        complex(config.number("alpha_real"), config.number("alpha_imag")),
        config.number("beta"),
    )
    epilogue = config.choice("epilogue", _EPILOGUES, "DEFAULT").split("_")
    factors = _take_factors(call, config)
    x, y, *others = call.takes(*[0] * (2 + bool(beta) + ("BIAS" in epilogue)))
    total = scaled(b, _dot(b, x, y, config, working_type(result.dtype)), alpha)
    for factor in factors[:2]:
        total = b.multiply(total, factor)
    if beta:
        total = b.plus(total, scaled(b, b.convert(others[0], total.dtype), beta))
    if "BIAS" in epilogue:
        bias = b.convert(others[-1], total.dtype)
        total = b.plus(total, b.broadcast(bias, total.dims, _bias_axes(others[-1].array, result)))
    extras = [b.convert(total, call.result(1).dtype)] if "AUX" in epilogue else []
    for name in _ACTIVATIONS.keys() & epilogue:
        total = _ACTIVATIONS[name](b, _of_floats(total, name))
    if config.flag("damax_output", False):
        extras.append(b.reduce(ops.Maximum(), b.add(ops.Abs(), total), range(len(total.dims))))
    if result.dtype.is_float and result.dtype.bits == 8:
        total = _saturated(
            b, b.multiply(total, factors[-1]) if factors[2:] else total, result.dtype
        )
    return [b.convert(total, result.dtype), *extras]


def _take_factors(call: Call, config: Settings) -> State:
    """Removes the scalars of a product in f8 from the call's operands."""
    config.choice("scale_mode", (0, 1), 0)  # None, or one factor for each array.
    if call.op.custom_call_target != _F8:
        return []
    factors = [x for x in call.operands[2:] if not x.dims]
    if not 2 <= len(factors) <= 4:
        raise Unsupported("needs a scalar factor for each of its two matrices")
    call.operands = [x for x in call.operands if x not in factors]
    return factors


def _dot(b: Emitter, x: Instruction, y: Instruction, config: Settings, dtype: DType) -> Instruction:
    numbers, precision = config.section("dot_dimension_numbers"), config.section("precision_config")
    left, right = (numbers.axes(f"{side}_batch_dimensions") for side in ("lhs", "rhs"))
    x_summed, y_summed = (numbers.axes(f"{side}_contracting_dimensions") for side in ("lhs", "rhs"))
    if left and not right:
        y, right, y_summed = _for_whole_batch(b, y, y_summed, x, left)
    elif right and not left:
        x, left, x_summed = _for_whole_batch(b, x, x_summed, y, right)
    levels = tuple(word.lower() for word in precision.words("operand_precision"))
    names = [word.lower().removeprefix("alg_") for word in precision.words("algorithm")]
    algorithm = next(
        (name for name in names if name.startswith("dot_") and name.isidentifier()), None
    )
    dot = ops.Dot(x_summed, y_summed, left, right, levels, algorithm)
    return b.emit(dot, dot.infer([x.shape, y.shape], Shape(dtype)), x, y)


def _for_whole_batch(
    b: Emitter, x: Instruction, summed: Dims, other: Instruction, batch: Dims
) -> tuple[Instruction, Dims, Dims]:
    """XLA folds a broadcast along the batch into the call. This gives it back, and the new axes."""
    if max(batch) >= len(other.dims):
        raise Unsupported(f"has a batch axis that {other.shape} lacks")
    dims, count = (*(other.dims[axis] for axis in batch), *x.dims), len(batch)
    whole = b.broadcast(x, dims, range(count, len(dims)))
    return whole, tuple(range(count)), tuple(axis + count for axis in summed)


def _bias_axes(bias: Shape, result: Shape) -> Dims:
    """cuBLAS adds the bias along what is contiguous in memory, so the layouts decide."""
    if bias.rank > result.rank:
        raise Unsupported(f"cannot add a bias of {bias} to {result}")
    pairs = zip(layout_of(bias).minor_to_major, layout_of(result).minor_to_major, strict=False)
    return tuple(axis for _, axis in sorted(pairs))


def _of_floats(x: Instruction, name: str) -> Instruction:
    if not x.dtype.is_float:
        raise Unsupported(f"has the epilogue {name}, which is not for {x.dtype}")
    return x


def _saturated(b: Emitter, x: Instruction, dtype: DType) -> Instruction:
    import ml_dtypes

    largest = float(ml_dtypes.finfo(dtype.numpy).max)
    return b.add(ops.Clamp(), b.scalar(-largest, dtypes.F32), x, b.scalar(largest, dtypes.F32))


@means("__cublas$triangularSolve")
def triangular_solve(call: Call) -> State:
    """(a, b) => triangular-solve(a, b)"""
    config = call.settings
    left, lower, unit = (config.flag(k, False) for k in ("left_side", "lower", "unit_diagonal"))
    transpose = config.choice("transpose_a", ("NO_TRANSPOSE", "TRANSPOSE", "ADJOINT"))
    return [call.b.add(ops.TriangularSolve(left, lower, unit, transpose), *call.takes(2, 2))]
