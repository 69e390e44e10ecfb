"""Takes the meaning out of layouts: after this, every op sees arrays in row-major order."""

from __future__ import annotations

from hlotext.ir import dtypes, ops
from hlotext.ir.dtypes import DType
from hlotext.ir.module import Instruction
from hlotext.ir.patterns import major_to_minor
from hlotext.passes.emitter import Emitter
from hlotext.passes.queries import inverse
from hlotext.passes.rewriter import Rewriter, RuleSet

expand_bitcasts = RuleSet()


@expand_bitcasts.on(ops.Bitcast)
def bitcast(b: Rewriter, root: Instruction, op: ops.Op) -> Instruction | None:
    """bitcast(x) => transpose(reshape(transpose(x)))"""
    (x,) = root.operands
    if x.shape.nbytes != root.shape.nbytes:
        return None
    if not root.array.size:
        return b.zeros(root.shape)
    stored, order = b.transpose(x, major_to_minor(x.array)), major_to_minor(root.array)
    if x.dtype is not root.dtype:
        stored = _retyped(b, b.reshape(stored, [x.array.size]), root.dtype)
    return b.transpose(b.reshape(stored, [root.dims[axis] for axis in order]), inverse(order))


def _retyped(b: Emitter, flat: Instruction, dtype: DType) -> Instruction:
    """The same bytes as a row of another type."""
    if flat.dtype.is_complex:
        parts = [b.reshape(b.add(op, flat), (*flat.dims, 1)) for op in (ops.Real(), ops.Imag())]
        flat = b.reshape(b.concatenate(parts, 1), [2 * flat.array.size])
    if dtype.is_complex:
        parts_row = _retyped(b, flat, dtype.component)
        real, imaginary = (b.slice_axis(parts_row, 0, n, parts_row.dims[0], 2) for n in (0, 1))
        return b.add(ops.Complex(), real, imaginary)
    if flat.dtype.bits < 8 and not flat.dtype.is_pred:
        flat = b.convert(b.bitcast_convert(flat, dtypes.unsigned(flat.dtype.bits)), dtypes.U8)
    if dtype.bits < 8 and not dtype.is_pred:
        low_bits = b.convert(_retyped(b, flat, dtypes.U8), dtypes.unsigned(dtype.bits))
        return b.bitcast_convert(low_bits, dtype)
    count = flat.shape.nbytes // dtype.nbytes
    if dtype.nbytes > flat.dtype.nbytes:
        flat = b.reshape(flat, [count, dtype.nbytes // flat.dtype.nbytes])
    return b.reshape(b.bitcast_convert(flat, dtype), [count])


rules = RuleSet()


@rules.on(ops.BitcastConvert)
def change_width(b: Rewriter, root: Instruction, op: ops.Op) -> Instruction | None:
    """bitcast-convert to another width => shifts"""
    (x,) = root.operands
    if x.dims == root.dims:
        return None
    if x.dtype.is_complex:
        return b.reshape(_retyped(b, b.reshape(x, [x.array.size]), root.dtype), root.dims)
    old, new = (dtypes.unsigned(8 if t.is_pred else t.bits) for t in (x.dtype, root.dtype))
    bits = b.bitcast_convert(x, old)
    if new.bits < old.bits:
        counts = b.multiply(b.iota(old, root.dims, len(x.dims)), new.bits)
        spread = b.broadcast(bits, root.dims, range(len(x.dims)))
        result = b.convert(b.shift_right(spread, counts), new)
    else:
        counts = b.multiply(b.iota(new, x.dims, len(root.dims)), old.bits)
        result = b.reduce(ops.Or(), b.shift_left(b.convert(bits, new), counts), [len(root.dims)])
    return b.bitcast_convert(result, root.dtype)
