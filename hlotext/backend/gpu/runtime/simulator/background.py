"""Work that goes on while the host does, as a card's always does."""

from __future__ import annotations

import threading
from collections.abc import Callable


class Background:
    """One piece of work at a time. The methods need the lock, and waiting lets go of it.

    The collector may run on the work's thread, and call the driver from there.
    """

    def __init__(self) -> None:
        self.lock = threading.Condition()
        self._thread: threading.Thread | None = None
        self._errors: list[Exception] = []

    def start(self, work: Callable[[], None]) -> None:
        self._thread = threading.Thread(target=self._run, args=(work,), name="gpu-sim", daemon=True)
        self._thread.start()

    def _run(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:
            self._errors.append(error)
        finally:
            with self.lock:
                self._thread = None
                self.lock.notify_all()

    def wait(self, seconds: float | None = None) -> bool:
        """Whether the work is over. Raises what it raised."""
        itself = threading.current_thread()
        is_over = self.lock.wait_for(lambda: self._thread in (None, itself), seconds)
        if self._errors:
            raise self._errors.pop()
        return is_over
