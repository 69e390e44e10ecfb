"""Compiles CUDA C with NVRTC, through ctypes. It needs no GPU, no driver and no CuPy.

CuPy's own route would flush subnormals to zero, and drops the last byte of a cubin.
"""

from __future__ import annotations

import ctypes
import functools
from typing import NamedTuple

from hlotext import cache
from hlotext.ir.errors import HloError

_OPTIONS = ("--std=c++17", "--fmad=false", "--ftz=false", "--ptxas-options=-v", "-w")
"""The lowering writes each fma itself."""


class Compiled(NamedTuple):
    code: bytes
    log: str


@functools.cache
def nvidia_library(name: str) -> ctypes.CDLL:
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        return ctypes.CDLL(load_nvidia_dynamic_lib(name).abs_path)
    except (ImportError, RuntimeError, OSError) as error:
        reason = str(error).strip().splitlines()[0]
        raise HloError(
            f"NVIDIA's {name} cannot be loaded ({reason}); run: pip install 'hlotext[cuda13]'"
        ) from None


def version() -> tuple[int, int]:
    numbers = ctypes.c_int(), ctypes.c_int()
    nvidia_library("nvrtc").nvrtcVersion(*map(ctypes.byref, numbers))
    return numbers[0].value, numbers[1].value


def compile_cuda(source: str, architecture: str) -> Compiled:
    """A cubin for `sm_90`, or PTX for `compute_90`."""
    library, program = nvidia_library("nvrtc"), ctypes.c_void_p()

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
            raise HloError(f"NVRTC {version()[0]} cannot compile for {architecture}:\n{log[:2000]}")
        return Compiled(
            fetch("CUBIN") if architecture.startswith("sm_") else fetch("PTX").rstrip(b"\0"), log
        )
    finally:
        library.nvrtcDestroyProgram(ctypes.byref(program))


def cubin(source: str, architecture: str) -> bytes:
    key = cache.key_of(source, architecture, str(version()), *_OPTIONS)
    return cache.cached(key, lambda: compile_cuda(source, architecture).code)
