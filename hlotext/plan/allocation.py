"""Gives every temporary a place: in the arena, or in a result's memory before that is written."""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from typing import NamedTuple

from hlotext.plan.steps import Place, Space, Storage, Stored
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
    """The size of the arena. The largest temporaries choose first, and take the lowest gap."""
    lives = [_life(storage) for storage in dict.fromkeys(array.storage for array in arrays)]
    results = [
        life
        for life in lives
        if life.storage.place and life.storage.place.space is Space.RESULT
        if life.nbytes >= _LEAST_RESULT_BYTES
    ]
    temporaries = [life for life in lives if life.storage.place is None]
    neighbours, total = _neighbours(temporaries), 0
    for life in sorted(temporaries, key=lambda life: -life.nbytes):
        taken = [(x.storage.place, x.nbytes) for x in neighbours[life.storage] if x.storage.place]
        candidates = results if life.nbytes >= _LEAST_TEMPORARY_BYTES else []
        for result in candidates:
            if result.first > life.last and result.nbytes >= life.nbytes and result.storage.place:
                place = _lowest_gap(result.storage.place, life.nbytes, taken, alignment)
                if place.offset + life.nbytes <= result.nbytes:
                    break
        else:
            place = _lowest_gap(Place(Space.ARENA), life.nbytes, taken, alignment)
            total = max(total, place.offset + life.nbytes)
        life.storage.place = place
    return total


def _life(storage: Storage) -> _Life:
    arrays = storage.arrays
    return _Life(arrays[0].start // 2, max(x.end for x in arrays) // 2, arrays[0].nbytes, storage)


def _neighbours(lives: list[_Life]) -> dict[Storage, list[_Life]]:
    """For each, those that live at some same time."""
    found: dict[Storage, list[_Life]] = {}
    active: list[tuple[int, int, _Life]] = []
    for number, life in enumerate(sorted(lives, key=lambda life: life.first)):
        while active and active[0][0] < life.first:
            heapq.heappop(active)
        found[life.storage] = [other for _, _, other in active]
        for other in found[life.storage]:
            found[other.storage].append(life)
        heapq.heappush(active, (life.last, number, life))
    return found


def _lowest_gap(
    region: Place, nbytes: int, taken: list[tuple[Place, int]], alignment: int
) -> Place:
    offset = 0
    for start, size in sorted((p.offset, size) for p, size in taken if p[:2] == region[:2]):
        if offset + nbytes <= start:
            break
        offset = max(offset, round_up(start + size, alignment))
    return region._replace(offset=offset)
