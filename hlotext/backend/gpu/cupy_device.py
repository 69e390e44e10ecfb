"""The only code that needs a real GPU: CuPy for memory, streams and kernels, and cuBLAS.

Nothing here may wait for the whole device, as cublasDestroy does too: that would break the capture
of a graph in another thread.
"""

from __future__ import annotations

import collections
import ctypes
import functools
import tempfile
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from hlotext.backend.gpu import nvrtc
from hlotext.backend.gpu.device import Memory
from hlotext.backend.gpu.fft import transform
from hlotext.backend.gpu.launches import Launch
from hlotext.backend.gpu.routines import COMPUTE_32F, COMPUTE_TF32
from hlotext.backend.gpu.streams import STREAMS
from hlotext.ir import dtypes, ops
from hlotext.ir.attributes import Array
from hlotext.ir.errors import HloError
from hlotext.ir.module import Instruction
from hlotext.ir.shapes import Shape
from hlotext.runtime.memory import format_bytes
from hlotext.target import gpu_target

_INSTEAD = "to run without a GPU, use --device=cpu"
_OLD_DRIVER = 35
_DLPACK_CUDA = 2
_WORKSPACE_BYTES = 32 << 20
_NO_NARROW_SUMS = 16
"""CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION, or parts of a 16-bit dot add in 16 bits."""
_IDLE_HANDLES = collections.defaultdict[int, list[ctypes.c_void_p]](list)
"""For each GPU, the cuBLAS handles of queues that are gone."""
_POINTER, _INT, _LONG = ctypes.c_void_p, ctypes.c_int, ctypes.c_longlong
_MATRIX = (_POINTER, _INT, _INT, _LONG)
CUBLAS_FUNCTIONS = {
    "cublasCreate_v2": (_POINTER,),
    "cublasSetMathMode": (_POINTER, _INT),
    "cublasSetStream_v2": (_POINTER, _POINTER),
    "cublasSetWorkspace_v2": (_POINTER, _POINTER, ctypes.c_size_t),
    "cublasGemmStridedBatchedEx": (
        *(_POINTER, *[_INT] * 5, _POINTER, *_MATRIX, *_MATRIX, _POINTER, *_MATRIX, *[_INT] * 3),
    ),
}


def import_cupy() -> Any:
    """CuPy, once it is known to have a driver and a device."""
    try:
        import cupy
    except ImportError as error:
        raise HloError(
            "the gpu device needs CuPy, which cannot be imported "
            f"({str(error).strip().splitlines()[0]}); run "
            "pip install 'hlotext[cuda13]', or 'hlotext[cuda12]' for an older driver or "
            f"card; {_INSTEAD}"
        ) from None
    runtime = cupy.cuda.runtime
    try:
        runtime.getDeviceCount()
    except runtime.CUDARuntimeError as error:
        if error.status != _OLD_DRIVER:
            raise HloError(
                f"CUDA finds no GPU ({error}); check nvidia-smi and CUDA_VISIBLE_DEVICES; "
                f"{_INSTEAD}"
            ) from None
        if not runtime.driverGetVersion():
            raise HloError(f"no NVIDIA driver is installed; install one; {_INSTEAD}") from None
        raise HloError(
            "the NVIDIA driver is too old for this CuPy; update it, or install "
            f"'hlotext[cuda12]'; {_INSTEAD}"
        ) from None
    return cupy


@functools.cache
def _cublas() -> ctypes.CDLL:
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        library = ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path)
    except (ImportError, RuntimeError, OSError) as error:
        raise HloError(
            f"cuBLAS cannot be loaded ({error}); run: pip install 'hlotext[cuda13]'"
        ) from None
    for name, types in CUBLAS_FUNCTIONS.items():
        getattr(library, name).argtypes = types
    return library


def _call_cublas(name: str, *arguments: Any) -> None:
    if status := getattr(_cublas(), name)(*arguments):
        raise HloError(f"{name} failed with status {status}")


class CupyDevice:
    def __init__(self) -> None:
        self.cupy = cupy = import_cupy()
        self._device = cupy.cuda.Device()
        self.capability = int(self._device.compute_capability)
        self._cuda = cupy.cuda.runtime.runtimeGetVersion() // 1000
        if self.capability < (75 if self._cuda >= 13 else 60):
            raise HloError(
                f"this GPU has compute capability {self.capability / 10}; hlotext needs 7.5 with "
                "CUDA 13, and 6.0 with 'hlotext[cuda12]'"
            )
        self.target = gpu_target(self.capability)

    def load(self, source: str, functions: Sequence[Launch]) -> dict[str, Any]:
        code = nvrtc.cubin(source, f"sm_{self.capability}", self._cuda)
        # CuPy remembers modules by path, so no path may come twice.
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(code)
            file.flush()
            module = self.cupy.RawModule(path=file.name)
            return {launch.name: module.get_function(launch.name).kernel for launch in functions}

    def allocate(self, nbytes: int) -> Memory:
        try:
            pointer = self.cupy.cuda.alloc(max(nbytes, 1))
        except MemoryError:
            free = format_bytes(self.cupy.cuda.runtime.memGetInfo()[0])
            raise HloError(
                f"the module needs {format_bytes(nbytes)} more of the GPU's memory, but "
                f"only {free} is free"
            ) from None
        return Memory(pointer.ptr, nbytes, pointer)

    def new_queue(self) -> CupyQueue:
        return CupyQueue(self)

    def resident(self, value: Any, what: str, shape: Shape) -> Memory | None:
        cupy = self.cupy
        if not isinstance(value, cupy.ndarray):
            if (
                not hasattr(value, "__dlpack_device__")
                or value.__dlpack_device__()[0] != _DLPACK_CUDA
            ):
                return None
            value = cupy.from_dlpack(value)
        if (value.dtype, value.shape) != (_cupy_type(shape), shape.dims):
            raise HloError(f"{what} is {shape}, but got {value.dtype}{list(value.shape)}")
        if value.device.id != self._device.id:
            raise HloError(
                f"{what} is on GPU {value.device.id}, but the module is on GPU {self._device.id}"
            )
        if not value.flags.c_contiguous or value.data.ptr % 16:
            value = value.copy(order="C")
        return Memory(value.data.ptr, value.nbytes, value.data)

    def as_array(self, memory: Memory, shape: Shape) -> Any:
        return self.cupy.ndarray(shape.dims, _cupy_type(shape), pointer_to(memory))

    def current(self) -> AbstractContextManager[object]:
        device: AbstractContextManager[object] = self._device
        return device

    def synchronise(self) -> None:
        self.cupy.cuda.get_current_stream().synchronize()

    def lend_handle(self, queue: CupyQueue) -> ctypes.c_void_p:
        idle = _IDLE_HANDLES[self._device.id]
        try:
            handle = idle.pop()
        except IndexError:
            handle = ctypes.c_void_p()
            _call_cublas("cublasCreate_v2", ctypes.byref(handle))
            _call_cublas("cublasSetMathMode", handle, _NO_NARROW_SUMS)
        weakref.finalize(queue, idle.append, handle)
        return handle


def _cupy_type(shape: Shape) -> np.dtype[Any]:
    """Below 16 bits CuPy has only bytes and bool, so the other types travel as their bits."""
    dtype = shape.dtype
    is_known = dtype.bits >= 16 or dtype in (dtypes.PRED, dtypes.S8, dtypes.U8)
    return dtype.numpy if is_known else np.dtype(np.uint8)


def pointer_to(memory: Memory) -> Any:
    return memory.owner + (memory.address - memory.owner.ptr)


class CupyQueue:
    def __init__(self, device: CupyDevice) -> None:
        self._device, self._cuda = device, device.cupy.cuda
        self._streams = [self._cuda.Stream(non_blocking=True) for _ in range(STREAMS)]
        self._handles: dict[int, tuple[ctypes.c_void_p, Memory]] = {}

    def _order(self, waiter: Any, other: Any) -> None:
        waiter.wait_event(other.record(self._cuda.Event(disable_timing=True)))

    def begin(self) -> None:
        self._order(self._streams[0], self._cuda.get_current_stream())

    def end(self) -> None:
        self._order(self._cuda.get_current_stream(), self._streams[0])

    def wait(self, waiter: int, other: int) -> None:
        self._order(self._streams[waiter], self._streams[other])

    def upload(self, target: Memory, array: Array) -> None:
        pointer_to(target).copy_from_host_async(array.ctypes.data, array.nbytes, self._streams[0])
        self._streams[0].synchronize()  # The array may be freed or changed once this returns.

    def download(self, array: Array, source: Memory) -> None:
        pointer_to(source).copy_to_host_async(array.ctypes.data, array.nbytes, self._streams[0])
        self._streams[0].synchronize()

    def copy(self, stream: int, target: Memory, source: Memory) -> None:
        pointer_to(target).copy_from_device_async(
            pointer_to(source), source.nbytes, self._streams[stream]
        )

    def launch(self, stream: int, function: Any, launch: Launch, buffers: Sequence[Memory]) -> None:
        arguments = (*map(pointer_to, buffers), *map(np.int64, launch.numbers))
        function((launch.blocks,), (launch.threads,), arguments, stream=self._streams[stream])

    def gemm(self, stream: int, arguments: Sequence[Any]) -> None:
        if stream not in self._handles:
            handle = self._device.lend_handle(self)
            workspace = self._device.allocate(_WORKSPACE_BYTES)
            self._device.synchronise()  # The pool may hand out memory that other work still uses.
            _call_cublas("cublasSetStream_v2", handle, self._streams[stream].ptr)
            _call_cublas("cublasSetWorkspace_v2", handle, workspace.address, workspace.nbytes)
            self._handles[stream] = handle, workspace
        *others, compute, algorithm = arguments
        compute = (
            COMPUTE_32F if compute == COMPUTE_TF32 and self._device.capability < 80 else compute
        )
        _call_cublas(
            "cublasGemmStridedBatchedEx", self._handles[stream][0], *others, compute, algorithm
        )

    def fft(self, instruction: Instruction, target: Memory, source: Memory) -> None:
        op, device = instruction.op, self._device
        assert isinstance(op, ops.Fft)
        with self._streams[0]:
            x = device.as_array(source, instruction.operands[0].array)
            device.as_array(target, instruction.array)[...] = transform(device.cupy.fft, op, x)

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        stream = self._streams[0]
        stream.begin_capture()
        try:
            work()
        finally:
            graph = stream.end_capture()
        return functools.partial(graph.launch, stream)

    def mark(self) -> Any:
        return self._streams[0].record(self._cuda.Event())

    def seconds_between(self, first: Any, second: Any) -> float:
        second.synchronize()
        return float(self._cuda.get_elapsed_time(first, second)) / 1e3
