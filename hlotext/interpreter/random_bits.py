"""Random numbers."""

from __future__ import annotations

import math

import numpy as np

from hlotext.interpreter.conversion import narrow
from hlotext.interpreter.machine import Interpreter, Value, evaluates
from hlotext.ir import ops
from hlotext.ir.attributes import Array, Dims
from hlotext.ir.module import Instruction
from hlotext.libraries.random_state import next_random_state

_LOW, _HALF = np.uint64(0xFFFFFFFF), np.uint64(32)
"""The mask and the shift that split a u64 into its two words."""


@evaluates(ops.Rng)
def _rng(_: Interpreter, root: Instruction, op: ops.Rng, a: Array, b: Array) -> Array:
    generator, dtype = np.random.default_rng(next_random_state(1)), root.dtype
    if not dtype.is_float:
        wide = np.int64 if dtype.is_signed else np.uint64
        return narrow(generator.integers(int(a), max(int(b), int(a) + 1), root.dims, wide), dtype)
    low, high = float(a), float(b)
    if op.distribution == "rng_normal":
        return narrow(low + high * generator.standard_normal(root.dims), dtype)
    values = narrow(low + (high - low) * generator.random(root.dims), dtype)
    return np.where(values.astype(np.float64) >= high, a, values)


@evaluates(ops.RngBitGenerator)
def _bits(_: Interpreter, root: Instruction, op: ops.RngBitGenerator, state: Array) -> Value:
    result = root.shape.leaves()[1]
    generate = _threefry_words if op.algorithm == "rng_three_fry" else _philox_words
    new_state, words = generate(state.tolist(), result.dims, result.dtype.bits == 64)
    codes = np.asarray(words).astype(f"u{result.dtype.nbytes}")
    return np.array(new_state, np.uint64), codes.view(result.dtype.numpy)


def _threefry(key: int, counters: Array) -> tuple[Array, Array]:
    keys = [key & 0xFFFFFFFF, key >> 32]
    keys.append(keys[0] ^ keys[1] ^ 0x1BD11BDA)
    a, b = (counters + keys[0]) & _LOW, ((counters >> _HALF) + keys[1]) & _LOW
    for group in range(1, 6):
        for turn in (13, 15, 26, 6) if group % 2 else (17, 29, 16, 24):
            a = (a + b) & _LOW
            b = (b << turn | b >> 32 - turn) & _LOW ^ a
        a, b = (a + keys[group % 3]) & _LOW, (b + keys[(group + 1) % 3] + group) & _LOW
    return a, b


def _threefry_words(state: list[int], dims: Dims, is_wide: bool) -> tuple[list[int], Array]:
    blocks = list(dims or (1,))
    axis = ops.threefry_pair_axis(tuple(blocks))
    if not is_wide:
        blocks[axis] = (blocks[axis] + 1) // 2
    count = math.prod(blocks)
    a, b = _threefry(state[0], np.arange(count, dtype=np.uint64).reshape(blocks) + state[1])
    new_state = [state[0], (state[1] + count) % 2**64, *state[2:]]
    if is_wide:
        return new_state, (a | b << _HALF).reshape(dims)
    blocks[axis] *= 2
    words = np.stack([a, b], axis + 1).reshape(blocks)
    return new_state, words[tuple(map(slice, dims or (1,)))].reshape(dims)


def _philox_words(state: list[int], dims: Dims, is_wide: bool) -> tuple[list[int], Array]:
    size = math.prod(dims)
    count = -(-size // (2 if is_wide else 4))
    counter = state[1] + (state[2 % len(state)] << 64)
    low = np.arange(count, dtype=np.uint64) + state[1]
    high = (low < state[1]).astype(np.uint64) + (counter >> 64)
    x: list[Array] = [low & _LOW, low >> _HALF, high & _LOW, high >> _HALF]
    key = [state[0] & 0xFFFFFFFF, state[0] >> 32]
    for _ in range(10):
        p, q = x[0] * 0xD2511F53, x[2] * 0xCD9E8D57
        x = [q >> _HALF ^ x[1] ^ key[0], q & _LOW, p >> _HALF ^ x[3] ^ key[1], p & _LOW]
        key = [(key[0] + 0x9E3779B9) % 2**32, (key[1] + 0xBB67AE85) % 2**32]
    if is_wide:
        x = [x[0] | x[1] << _HALF, x[2] | x[3] << _HALF]
    end = counter + count
    new_state = [state[0], end % 2**64, (end >> 64) % 2**64][: len(state)]
    return new_state, np.stack(x, 1).reshape(-1)[:size].reshape(dims)
