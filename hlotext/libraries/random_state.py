"""The 128-bit counter behind rng-get-and-update-state. There is one for the process."""

from __future__ import annotations

import os
import threading
from typing import TYPE_CHECKING

import numpy as np

from hlotext.ir import ops
from hlotext.ir.attributes import Array
from hlotext.ir.shapes import Shape

if TYPE_CHECKING:
    from hlotext.libraries import HostFunction


class _Counter:
    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        """Forked workers and MPI ranks must not all draw the same numbers."""
        self._lock = threading.Lock()
        self._value = int.from_bytes(os.urandom(16))

    def advance(self, delta: int) -> int:
        with self._lock:
            old, self._value = self._value, (self._value + delta) % 2**128
        return old


_COUNTER = _Counter()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_COUNTER.restart)


def next_random_state(delta: int) -> int:
    """The counter's value, after which it grows by delta."""
    return _COUNTER.advance(delta)


def random_state_function(op: ops.RngGetAndUpdateState, result: Shape) -> HostFunction:
    def get_and_update(_: list[Array]) -> list[Array]:
        high, low = divmod(next_random_state(op.delta), 2**64)
        words = np.resize(np.array([low, high], np.uint64), result.dims)
        return [words.astype(result.dtype.numpy, copy=False)]

    return get_and_update
