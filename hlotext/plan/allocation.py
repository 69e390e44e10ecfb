"""Places every temporary: in the arena, or in a result's memory before that is written."""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hlotext.plan.steps import NEVER, Place, Space, Storage, Stored
from hlotext.rounding import round_up

_LEAST_TEMPORARY_BYTES = 4096
"""Less than this is not worth searching the results for."""
_LEAST_RESULT_BYTES = 128 << 10
"""A smaller result may not start on a cache line."""


class _Life(NamedTuple):
    first: int
    last: int
    """Steps."""
    nbytes: int
    storage: Storage


def allocate(arrays: Sequence[Stored], alignment: int) -> int:
    """The size of the arena. The largest temporaries choose first, and take the lowest gap.

    The large results and the arena are searched as one line of addresses, the arena last.
    """
    lives = [_life(storage) for storage in dict.fromkeys(array.storage for array in arrays)]
    results = [
        (place, life)
        for life in lives
        if (place := life.storage.place) and place.space is Space.RESULT
        if life.nbytes >= _LEAST_RESULT_BYTES
    ]
    temporaries = [life for life in lives if life.storage.place is None]
    line, starts, total = _Line(2 * len(results) + len(temporaries), alignment), [0], 0
    for _, life in results:
        line.take(starts[-1], life.nbytes, life.first, NEVER)
        line.take(starts[-1] + life.nbytes, 1, -NEVER, NEVER)  # So that no gap spans two results.
        starts.append(round_up(starts[-1] + life.nbytes + 1, alignment))
    regions = [*(place for place, _ in results), Place(Space.ARENA)]
    for life in sorted(temporaries, key=lambda life: -life.nbytes):
        address = line.lowest_gap(life, starts[0 if life.nbytes >= _LEAST_TEMPORARY_BYTES else -1])
        line.take(address, life.nbytes, life.first, life.last)
        number = bisect.bisect(starts, address) - 1
        life.storage.place = regions[number]._replace(offset=address - starts[number])
        total = max(total, address + life.nbytes - starts[-1])
    return total


def _life(storage: Storage) -> _Life:
    arrays = storage.arrays
    return _Life(arrays[0].start // 2, max(x.end for x in arrays) // 2, arrays[0].nbytes, storage)


class _Line:
    """What is taken, and when. Thousands of arrays may live at once, so NumPy does the search."""

    def __init__(self, capacity: int, alignment: int) -> None:
        # In floats, addresses are exact for any memory that exists, and absurd ones cannot wrap.
        self._taken, self._count, self._alignment = np.empty((4, capacity)), 0, alignment

    def take(self, address: int, nbytes: int, first: int, last: int) -> None:
        end = round_up(address + nbytes, self._alignment)
        self._taken[:, self._count] = address, end, first, last
        self._count += 1

    def lowest_gap(self, life: _Life, least: int) -> int:
        start, end, first, last = self._taken[:, : self._count]
        (met,) = ((first <= life.last) & (last >= life.first) & (end > least)).nonzero()
        if not met.size:
            return least
        met = met[start[met].argsort(kind="stable")]
        free = np.maximum.accumulate(np.concatenate([[least], end[met]]))
        (fitting,) = (free[:-1] + life.nbytes <= start[met]).nonzero()
        return int(free[fitting[0] if fitting.size else -1])
