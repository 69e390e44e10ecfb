"""Compiles CUDA C with NVRTC, through ctypes. It needs no GPU, no driver and no CuPy.

CuPy's own route would flush subnormals to zero, and drops the last byte of a cubin.
"""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from hlotext import cache
from hlotext.ir.errors import HloError

_OPTIONS = ("--std=c++17", "--fmad=false", "--ftz=false", "--ptxas-options=-v", "-w")
"""The lowering writes each fma itself."""


class Compiled(NamedTuple):
    code: bytes
    log: str


def _candidates(major: int | None) -> Iterator[str]:
    for version in [major] if major else [13, 12]:
        name = f"libnvrtc.so.{version}"
        yield from (
            str(path) for folder in sys.path for path in Path(folder).glob(f"nvidia/*/lib/{name}")
        )
        yield from (name, f"/usr/local/cuda/lib64/{name}")


@functools.cache
def _library(major: int | None) -> ctypes.CDLL:
    for path in _candidates(major):
        try:
            for builtins in Path(path).parent.glob("libnvrtc-builtins.so.*") if "/" in path else ():
                ctypes.CDLL(str(builtins))  # NVRTC opens this by name, and would not find it.
            return ctypes.CDLL(path)
        except OSError:
            continue
    raise HloError(
        f"NVRTC, the CUDA compiler, is not installed; run: pip install 'hlotext[cuda{major or 13}]'"
    )


def version(major: int | None = None) -> tuple[int, int]:
    numbers = ctypes.c_int(), ctypes.c_int()
    _library(major).nvrtcVersion(*map(ctypes.byref, numbers))
    return numbers[0].value, numbers[1].value


def compile_cuda(source: str, architecture: str, major: int | None = None) -> Compiled:
    """A cubin for `sm_90`, or PTX for `compute_90`. `major` picks CUDA 12 or 13."""
    library, program = _library(major), ctypes.c_void_p()

    def fetch(what: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(library, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        data = ctypes.create_string_buffer(size.value)
        getattr(library, f"nvrtcGet{what}")(program, data)
        return data.raw

    options = [option.encode() for option in (f"--gpu-architecture={architecture}", *_OPTIONS)]
    library.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"module.cu", 0, None, None)
    try:
        status = library.nvrtcCompileProgram(
            program, len(options), (ctypes.c_char_p * len(options))(*options)
        )
        log = fetch("ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status:
            raise HloError(
                f"NVRTC {version(major)[0]} cannot compile for {architecture}:\n{log[:2000]}"
            )
        return Compiled(
            fetch("CUBIN") if architecture.startswith("sm_") else fetch("PTX").rstrip(b"\0"), log
        )
    finally:
        library.nvrtcDestroyProgram(ctypes.byref(program))


def cubin(source: str, architecture: str, major: int | None = None) -> bytes:
    key = cache.key_of(source, architecture, str(version(major)), *_OPTIONS)
    return cache.cached(key, lambda: compile_cuda(source, architecture, major).code)
