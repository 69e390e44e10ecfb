"""Puts independent steps on different streams.

Order comes from the memory that steps touch, not from data flow, so the reuse of a buffer waits for
its last reader too.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hlotext.plan.steps import Step, Stored, arrays_of

STREAMS = 4
"""A layer seldom has more independent steps, and each stream costs cuBLAS a workspace."""
_WINDOW = 48
"""Steps. All streams join after so many, which keeps the search for conflicts linear."""


class Wait(NamedTuple):
    """The waiter goes on only when all that the other stream has been given so far is done."""

    waiter: int
    other: int


class Queued(NamedTuple):
    stream: int
    step: Step


def on_streams(steps: Sequence[Step]) -> Iterator[Wait | Queued]:
    """Starts and ends with stream 0 alone, as the capture of a graph needs."""
    for start in range(0, len(steps), _WINDOW):
        yield from _one_window(steps[start : start + _WINDOW])


def _one_window(steps: Sequence[Step]) -> Iterator[Wait | Queued]:
    touched = [arrays_of(step) for step in steps]
    stream_of: list[int] = []
    done_before: list[set[int]] = [set() for _ in range(STREAMS)]
    """For each stream, the steps that are sure to be over when its next one starts."""
    queue: list[Wait | Queued] = []
    for number, step in enumerate(steps):
        needs = {n for n in range(number) if _conflict(touched[n], touched[number])}
        tails = {stream: n for n, stream in enumerate(stream_of)}
        continued = [s for s, n in tails.items() if n in needs]
        stream = continued[0] if continued else min(range(STREAMS), key=lambda s: tails.get(s, -1))
        for other in sorted({stream_of[n] for n in needs - done_before[stream]}):
            queue.append(Wait(stream, other))
            done_before[stream] |= done_before[other]
        done_before[stream].add(number)
        stream_of.append(stream)
        queue.append(Queued(stream, step))
    others = sorted(set(stream_of) - {0})
    yield from (
        *(Wait(stream, 0) for stream in others),
        *queue,
        *(Wait(0, stream) for stream in others),
    )


def _conflict(
    first: tuple[list[Stored], list[Stored]], second: tuple[list[Stored], list[Stored]]
) -> bool:
    pairs = ((first[1], second[0] + second[1]), (first[0], second[1]))
    return any(_overlap(a, b) for left, right in pairs for a in left for b in right)


def _overlap(a: Stored, b: Stored) -> bool:
    x, y = a.place, b.place
    return x[:2] == y[:2] and x.offset < y.offset + b.nbytes and y.offset < x.offset + a.nbytes
