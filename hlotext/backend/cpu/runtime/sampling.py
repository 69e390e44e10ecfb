"""Repeats a call of a program with marks, while another thread samples them."""

from __future__ import annotations

import ctypes
import threading
import time
from collections.abc import Callable

import numpy as np

from hlotext.backend.cpu.emit.marks import SAMPLER, Board, Marks, sampler_unit
from hlotext.backend.cpu.runtime import machine
from hlotext.backend.cpu.runtime.parts import Part
from hlotext.backend.cpu.target import host_target
from hlotext.ir.attributes import Array
from hlotext.plan.steps import step_name
from hlotext.runtime.timing import Sample

_SECONDS = 0.5
"""About five thousand samples."""


def sample(call: Callable[[], object], marks: Marks, board: Array) -> list[Sample]:
    board[:] = 0
    call()
    runs, hits = board.tolist(), np.zeros(len(marks.steps) + 1, np.int64)
    code = machine.object_code([Part(sampler_unit(host_target()).text())], host_target())
    library = machine.link(code, [SAMPLER], {})
    # It is native so that it needs no GIL, which it would get only at the ends of a call.
    sampler = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(library[SAMPLER])
    thread = threading.Thread(target=sampler, args=(board.ctypes.data, hits.ctypes.data))
    thread.start()
    try:
        end = time.perf_counter() + _SECONDS
        while time.perf_counter() < end:
            call()
    finally:
        board[Board.STOP] = 1
        thread.join()
    shares = (hits / max(hits.sum(), 1)).tolist()
    return [
        Sample(*step_name(step), runs[field], share)
        for (step, field), share in zip(marks.steps, shares[1:], strict=True)
        if runs[field]
    ]
