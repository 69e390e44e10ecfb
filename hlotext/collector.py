"""Keeps Python's cycle collector, and forks, out of parsing and compiling."""

from __future__ import annotations

import contextlib
import gc
import os
import threading
from collections.abc import Iterator


class _Compiles:
    """The threads that are at work.

    A fork waits for them: its child would inherit their locks, such as those of imports and of
    cached properties, with nobody to release them.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._threads: list[int] = []
        self._forks = self._pauses = 0
        self._was_collecting = False

    def enter(self, pauses: bool) -> None:
        me = threading.get_ident()
        with self._changed:
            self._changed.wait_for(lambda: not self._forks or me in self._threads)
            if pauses and not self._pauses:
                self._was_collecting = gc.isenabled()
                gc.disable()
            self._threads.append(me)
            self._pauses += pauses

    def leave(self, pauses: bool) -> None:
        with self._changed:
            self._threads.remove(threading.get_ident())
            self._pauses -= pauses
            if pauses and self._was_collecting and not self._pauses:
                gc.enable()
            self._changed.notify_all()

    def before_fork(self) -> None:
        self._changed.acquire()
        self._forks += 1
        self._changed.wait_for(lambda: set(self._threads) <= {threading.get_ident()})

    def after_fork_in_parent(self) -> None:
        self._forks -= 1
        self._changed.notify_all()
        self._changed.release()

    def after_fork_in_child(self) -> None:
        self._changed, self._forks = threading.Condition(), 0


_COMPILES = _Compiles()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_COMPILES.before_fork,
        after_in_parent=_COMPILES.after_fork_in_parent,
        after_in_child=_COMPILES.after_fork_in_child,
    )


@contextlib.contextmanager
def _at_work(pauses: bool) -> Iterator[None]:
    _COMPILES.enter(pauses)
    try:
        yield
    finally:
        _COMPILES.leave(pauses)


def paused_collector() -> contextlib.AbstractContextManager[None]:
    """For work that builds many objects and frees none."""
    return _at_work(pauses=True)


def delayed_forks() -> contextlib.AbstractContextManager[None]:
    """For work behind the user's back, which must leave the collector as the user sets it."""
    return _at_work(pauses=False)
