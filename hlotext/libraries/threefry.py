"""Threefry-2x32 with 20 rounds (Salmon and others, 2011), as integer arithmetic in HLO."""

from __future__ import annotations

from hlotext.ir.emitter import Emitter, State
from hlotext.ir.module import Instruction


def threefry(b: Emitter, key: State, x: Instruction, y: Instruction) -> State:
    """Encrypts the words x and y. The key's two words are scalars, or arrays like those."""
    keys = [*key, b.xor(b.xor(*key), 0x1BD11BDA)]
    x, y = b.plus(x, keys[0]), b.plus(y, keys[1])
    for group in range(1, 6):
        for turn in (13, 15, 26, 6) if group % 2 else (17, 29, 16, 24):
            x = b.plus(x, y)
            y = b.xor(b.either(b.shift_left(y, turn), b.shift_right(y, 32 - turn)), x)
        x, y = b.plus(x, keys[group % 3]), b.plus(y, b.plus(keys[(group + 1) % 3], group))
    return [x, y]
