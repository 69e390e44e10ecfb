"""Lets arrays share memory where their lives allow, which removes copies and updates in place."""

from __future__ import annotations

import bisect
import operator

from hlotext.plan.steps import Copy, Plan, Step, Storage, Stored, all_steps, blocks_of

_START = operator.attrgetter("start")


def coalesce(plan: Plan) -> None:
    copies = [step for step in all_steps(plan.steps) if isinstance(step, Copy)]
    # The last copy into a loop's state or a result comes first: the others can then join that.
    for copy in reversed(copies):
        _try_to_share(copy.source, copy.target)
    for array in plan.arrays:
        for other in array.may_replace:
            _try_to_share(other, array)
    _drop_needless_copies(plan.steps)


def _try_to_share(a: Stored, b: Stored) -> None:
    large, small = sorted((a.storage, b.storage), key=lambda storage: -len(storage.arrays))
    if large is small or not (large.is_writable and small.is_writable):
        return
    if (large.place and small.place) or any(_collides(large, x) for x in small.arrays):
        return
    large.place = large.place or small.place
    for array in small.arrays:
        bisect.insort(large.arrays, array, key=_START)
        array.storage = large


def _collides(storage: Storage, array: Stored) -> bool:
    at = bisect.bisect(storage.arrays, array.start, key=_START)
    before, after = storage.arrays[max(at - 1, 0) : at], storage.arrays[at : at + 1]
    return not all([*(_precedes(x, array) for x in before), *(_precedes(array, x) for x in after)])


def _precedes(old: Stored, new: Stored) -> bool:
    is_same_step = old.end + 1 == new.start and old.end % 2 == 0
    return old in new.may_replace if is_same_step else old.end < new.start


def _drop_needless_copies(steps: list[Step]) -> None:
    steps[:] = [
        step
        for step in steps
        if not isinstance(step, Copy)
        or (step.source.storage is not step.target.storage and step.source.nbytes)
    ]
    for step in steps:
        for block in blocks_of(step):
            _drop_needless_copies(block)
