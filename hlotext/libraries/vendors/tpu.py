"""The helpers in dumps for TPUs and for AWS Neuron."""

from __future__ import annotations

from hlotext.ir import dtypes
from hlotext.ir.emitter import State
from hlotext.libraries.vendors import activations
from hlotext.libraries.vendors.calls import Call, Unsupported, means, working_type

_ELEMENTWISE = {
    "AwsNeuronErf": activations.erf,
    "AwsNeuronGelu": activations.gelu,
    "AwsNeuronGeluApprxTanh": activations.gelu_by_tanh,
    "AwsNeuronSilu": activations.silu,
}
_MARKERS = [
    f"AwsNeuronModuleMarker{end}-{way}"
    for end in ("Start", "End")
    for way in ("Forward", "Backward")
]


@means(
    *("AssumeGatherIndicesInBound", "AwsNeuronTransferWithStaticRing", *_MARKERS),
    *("AwsNeuronLNCShardingConstraint", "NeuronBoundaryMarker-Start", "NeuronBoundaryMarker-End"),
)
def hint(call: Call) -> State:
    """xs => xs"""
    call.settings.ignore("backend_config")
    return call.operands


@means("X64SplitLow", "X64SplitHigh")
def half(call: Call) -> State:
    """A TPU keeps a 64-bit integer as two of 32 bits."""
    b, (x,) = call.b, call.takes(0)
    _check_integers(x.dtype, call.result().dtype)
    is_high = call.op.custom_call_target == "X64SplitHigh"
    return [b.convert(b.shift_right(x, 32) if is_high else x, call.result().dtype)]


@means("X64Combine")
def whole(call: Call) -> State:
    """(low, high) => high << 32 | low"""
    b, dtype = call.b, call.result().dtype
    for x in call.takes(0, 0):
        _check_integers(dtype, x.dtype)
    low, high = (b.convert(b.convert(x, dtypes.U32), dtype) for x in call.operands)
    return [b.either(b.shift_left(high, 32), low)]


def _check_integers(wide: dtypes.DType, narrow: dtypes.DType) -> None:
    if wide not in (dtypes.S64, dtypes.U64) or narrow not in (dtypes.S32, dtypes.U32):
        raise Unsupported(f"holds {wide} as {narrow} in a way that hlotext does not know")


@means("ConcatBitcast")
def joined_slices(call: Call) -> State:
    """XLA copies a large array to fast memory in slices, which then lie side by side."""
    first, result = call.takes(1, *[1] * (len(call.operands) - 1))[0], call.result()
    axes = [a for a, (m, n) in enumerate(zip(first.dims, result.dims, strict=False)) if m != n]
    return [call.b.concatenate(call.operands, min(axes, default=0))]


@means(*_ELEMENTWISE)
def activation(call: Call) -> State:
    b, (x,) = call.b, call.takes(0)
    if not x.dtype.is_float:
        raise Unsupported(f"works on floats, but has {x.shape}")
    function = _ELEMENTWISE[call.op.custom_call_target]
    return [b.convert(function(b, b.convert(x, working_type(x.dtype))), x.dtype)]
