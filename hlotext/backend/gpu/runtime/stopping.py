"""Lets Ctrl-C stop a loop that stays on the device.

Python sees no signal while the driver waits, and a kernel cannot be killed. So the host polls, and
long loops read a word of the host's memory that tells them to leave.
"""

from __future__ import annotations

import contextlib
import ctypes

from hlotext.backend.gpu.libraries.api import CudaError, handle_from
from hlotext.backend.gpu.runtime.driver import DRIVER, HOST_ALLOC_DEVICE_MAP
from hlotext.backend.gpu.runtime.queue import Queue


class StopWord:
    """Of one runner. It is never cleared, since a runner whose call fails is not used again."""

    def __init__(self, queue: Queue) -> None:
        driver, nbytes = queue.api(DRIVER), ctypes.sizeof(ctypes.c_uint32)
        on_host = handle_from(driver.cuMemHostAlloc, nbytes, HOST_ALLOC_DEVICE_MAP)
        queue.on_close(driver.cuMemFreeHost, on_host)
        self._queue, self._word = queue, ctypes.c_uint32.from_address(on_host)
        self._word.value = 0
        self.address = handle_from(driver.cuMemHostGetDevicePointer_v2, on_host, 0)

    def stop(self) -> None:
        """Waits too, because the call's memory is about to be freed."""
        self._word.value = 1
        with contextlib.suppress(CudaError):  # It would only hide the first error.
            self._queue.poll_all()
