"""Random numbers, as integer arithmetic."""

from __future__ import annotations

import math
from collections.abc import Sequence

from hlotext.ir import dtypes, ops
from hlotext.ir.attributes import Dims
from hlotext.ir.dtypes import F32, F64, U32, U64
from hlotext.ir.emitter import Emitter, State
from hlotext.ir.module import Instruction
from hlotext.ir.shapes import Shape, TupleShape
from hlotext.libraries.threefry import threefry
from hlotext.passes.queries import replaced
from hlotext.passes.rewriter import Rewriter, RuleSet
from hlotext.rounding import ceil_div

rules = RuleSet()


def _halves(b: Emitter, x: Instruction) -> list[Instruction]:
    return [b.convert(x, U32), b.convert(b.shift_right(x, 32), U32)]


def _joined(b: Emitter, low: Instruction, high: Instruction) -> Instruction:
    return b.either(b.convert(low, U64), b.shift_left(b.convert(high, U64), 32))


def _interleaved(b: Emitter, parts: State, axis: int) -> Instruction:
    dims = parts[0].dims
    columns = [b.reshape(x, (*dims[: axis + 1], 1, *dims[axis + 1 :])) for x in parts]
    return b.reshape(
        b.concatenate(columns, axis + 1), replaced(dims, axis, dims[axis] * len(parts))
    )


@rules.on(ops.RngBitGenerator)
def bit_generator(b: Rewriter, root: Instruction, op: ops.RngBitGenerator) -> Instruction:
    """rng-bit-generator => the rounds of Threefry or Philox"""
    state, result = root.operands[0], root.shape.leaves()[1]
    if not result.size:
        return b.tuple([state, b.zeros(result)])
    words: Sequence[Instruction] = [
        b.reshape(b.slice_axis(state, 0, n, n + 1), ()) for n in range(state.dims[0])
    ]
    generate = _threefry if op.algorithm == "rng_three_fry" else _philox
    words, bits = generate(b, words, result.dims, result.dtype.bits == 64)
    bits = b.bitcast_convert(b.convert(bits, dtypes.unsigned(result.dtype.bits)), result.dtype)
    return b.tuple([b.concatenate([b.reshape(word, [1]) for word in words], 0), bits])


def _threefry(b: Emitter, state: State, dims: Dims, is_wide: bool) -> tuple[State, Instruction]:
    whole = dims or (1,)
    axis = ops.threefry_pair_axis(whole)
    blocks = whole if is_wide else replaced(whole, axis, (whole[axis] + 1) // 2)
    key = _halves(b, state[0])
    x, y = threefry(b, key, *_halves(b, b.plus(b.positions(U64, blocks), state[1])))
    bits = _joined(b, x, y) if is_wide else _interleaved(b, [x, y], axis)
    bits = b.reshape(b.slice_axis(bits, axis, 0, whole[axis]), dims)
    return [state[0], b.plus(state[1], math.prod(blocks)), *state[2:]], bits


def _philox(b: Emitter, state: State, dims: Dims, is_wide: bool) -> tuple[State, Instruction]:
    size = math.prod(dims)
    count = ceil_div(size, 2 if is_wide else 4)

    def counter(offset: Instruction) -> list[Instruction]:
        low = b.plus(offset, state[1])
        return [low, b.plus(b.convert(b.compare("LT", low, state[1]), U64), state[2 % len(state)])]

    x = [half for word in counter(b.iota(U64, [count], 0)) for half in _halves(b, word)]
    key = _halves(b, state[0])
    for _ in range(10):
        p = _halves(b, b.multiply(b.convert(x[0], U64), 0xD2511F53))
        q = _halves(b, b.multiply(b.convert(x[2], U64), 0xCD9E8D57))
        x = [b.xor(b.xor(q[1], x[1]), key[0]), q[0], b.xor(b.xor(p[1], x[3]), key[1]), p[0]]
        key = [b.plus(key[0], 0x9E3779B9), b.plus(key[1], 0xBB67AE85)]
    words = _interleaved(b, [_joined(b, *x[:2]), _joined(b, *x[2:])] if is_wide else x, 0)
    new_state = [state[0], *counter(b.scalar(count, U64))][: len(state)]
    return new_state, b.reshape(b.slice_axis(words, 0, 0, size), dims)


@rules.on(ops.Rng)
def rng(b: Rewriter, root: Instruction, op: ops.Rng) -> Instruction:
    """rng(a, b) => arithmetic on Philox bits, from the process's random state"""
    dtype, dims = root.dtype, root.dims
    if not dtype.is_float:
        low, high = (b.convert(x, U64) for x in root.operands)
        span = b.select(b.compare("LT", *root.operands), b.minus(high, low), 1)
        return b.convert(b.plus(b.binary(ops.Remainder(), _fresh_bits(b, dims), span), low), dtype)
    wide = F64 if dtype is F64 else F32
    first, second = (b.convert(x, wide) for x in root.operands)
    unit = _unit_interval(b, dims, wide)
    if op.distribution == "rng_uniform":
        values = b.convert(b.plus(b.multiply(unit, b.minus(second, first)), first), dtype)
        return b.select(b.compare("LT", values, root.operands[1]), values, root.operands[0])
    logarithm = b.add(ops.LogPlusOne(), b.add(ops.Negate(), unit))
    radius = b.add(ops.Sqrt(), b.multiply(logarithm, -2))
    turn = b.add(ops.Cosine(), b.multiply(_unit_interval(b, dims, wide), math.tau))
    return b.convert(b.plus(b.multiply(b.multiply(radius, turn), second), first), dtype)


def _fresh_bits(b: Emitter, dims: Dims) -> Instruction:
    state = b.add(
        ops.RngGetAndUpdateState(1)
    )  # Its first word is the key, so each draw has its own.
    shape = TupleShape((state.shape, Shape(U64, dims)))
    return b.element(b.emit(ops.RngBitGenerator("rng_philox"), shape, state), 1)


def _unit_interval(b: Emitter, dims: Dims, dtype: dtypes.DType) -> Instruction:
    digits = 53 if dtype is F64 else 24
    whole = b.convert(b.shift_right(_fresh_bits(b, dims), 64 - digits), dtype)
    return b.multiply(whole, 2.0**-digits)


@rules.on(ops.StochasticConvert)
def stochastic_convert(b: Rewriter, root: Instruction, op: ops.Op) -> Instruction:
    """stochastic-convert(x, r) => convert(sign(x) * (floor(|x|) + (r < fraction)))"""
    x, random = (b.convert(y, F64) for y in root.operands)
    size = b.add(ops.Abs(), x)
    whole = b.add(ops.Floor(), size)
    scale = 2.0 ** root.operands[1].dtype.bits
    threshold = b.add(ops.Floor(), b.multiply(b.minus(size, whole), scale))
    rounded = b.plus(whole, b.convert(b.compare("LT", random, threshold), F64))
    return b.convert(b.multiply(b.add(ops.Sign(), x), rounded), root.dtype)
