"""Takes the meaning out of layouts: after this, every op sees arrays in row-major order."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence

from hlotext.ir import dtypes, ops
from hlotext.ir.attributes import Dims, Padding, SliceRange
from hlotext.ir.dtypes import DType
from hlotext.ir.emitter import Emitter
from hlotext.ir.module import Instruction
from hlotext.ir.patterns import major_to_minor
from hlotext.ir.placement import Tiling, repacks, tilings
from hlotext.passes.queries import inverse
from hlotext.passes.rewriter import Rewriter, RuleSet
from hlotext.rounding import ceil_div

expand_bitcasts = RuleSet()


@expand_bitcasts.on(ops.Bitcast)
def bitcast(b: Rewriter, root: Instruction, op: ops.Op) -> Instruction | None:
    """bitcast(x) => transpose(reshape(transpose(x))), with pads and slices where there are tiles"""
    (x,) = root.operands
    if repacks(x.array, root.array):
        return None
    if not root.array.size:
        return b.zeros(root.shape)
    stored = b.transpose(x, major_to_minor(x.array))
    for tiling in tilings(x.array):
        stored = _tiled(b, stored, tiling)
    steps, order = tilings(root.array), major_to_minor(root.array)
    dims = [[root.dims[axis] for axis in order], *(tiling.stored for tiling in steps)]
    needed = ceil_div(math.prod(dims[-1]) * root.dtype.nbytes, x.dtype.nbytes)
    if needed != stored.array.size:
        stored = _resized(b, b.reshape(stored, [stored.array.size]), [needed])
    if x.dtype is not root.dtype:
        stored = _retyped(b, b.reshape(stored, [needed]), root.dtype)
        stored = _resized(b, stored, [math.prod(dims[-1])])
    for tiling in reversed(steps):
        stored = _untiled(b, stored, tiling)
    return b.transpose(b.reshape(stored, dims[0]), inverse(order))


def _resized(b: Emitter, x: Instruction, dims: Sequence[int]) -> Instruction:
    """Cut, or padded with zeros, at the end of each axis."""
    x = b.slice(x, [SliceRange(0, size) for size in map(min, x.dims, dims)])
    padding = tuple(Padding(0, new - old) for old, new in zip(x.dims, dims, strict=True))
    return x if x.dims == tuple(dims) else b.add(ops.Pad(padding), x, b.scalar(0, x.dtype))


def _tile_order(tiling: Tiling) -> Dims:
    """From (outer..., count, tile, count, tile) to (outer..., count, count, tile, tile)."""
    first, rank = len(tiling.outer), len(tiling.stored)
    return (*range(first), *range(first, rank, 2), *range(first + 1, rank, 2))


def _whole_tiles(tiling: Tiling) -> Dims:
    return (*tiling.outer, *map(operator.mul, tiling.counts, tiling.tile))


def _tiled(b: Emitter, x: Instruction, tiling: Tiling) -> Instruction:
    padded, order = (
        _resized(b, b.reshape(x, tiling.dims), _whole_tiles(tiling)),
        _tile_order(tiling),
    )
    return b.transpose(b.reshape(padded, [tiling.stored[axis] for axis in inverse(order)]), order)


def _untiled(b: Emitter, x: Instruction, tiling: Tiling) -> Instruction:
    split = b.transpose(b.reshape(x, tiling.stored), inverse(_tile_order(tiling)))
    return _resized(b, b.reshape(split, _whole_tiles(tiling)), tiling.dims)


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
