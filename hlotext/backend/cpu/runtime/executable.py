"""A module's native code, callable from Python."""

from __future__ import annotations

import ctypes
import functools
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hlotext.backend.cpu.emit.program import ENTRY, Program
from hlotext.backend.cpu.runtime import machine
from hlotext.backend.cpu.runtime.bridge import Field
from hlotext.backend.cpu.runtime.shared import runtime
from hlotext.backend.cpu.target import host_target
from hlotext.ir.attributes import Array
from hlotext.ir.shapes import Shape, TupleShape
from hlotext.libraries import host_function_into
from hlotext.plan.steps import HostCall
from hlotext.runtime.donation import donated_arrays
from hlotext.runtime.executable import Executable, Options, Signature
from hlotext.runtime.memory import aligned_block, require_memory
from hlotext.runtime.timing import Event, step_name

_LARGE_RESULT = 128 << 10
"""From here on malloc maps fresh pages, whose faults can take longer than the kernels."""
_BRIEF_CYCLES = 20_000
_MAX_EVENTS = 1 << 20
_HOST_FUNCTION = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_int64, ctypes.POINTER(ctypes.c_void_p))


class _Descriptor(np.ndarray):
    """The native function owns this, and through it all that the fields point to."""

    keeps: list[Any]


class _Recycler:
    """Hands out a result's memory again once nothing refers to it any more."""

    def __init__(self, shape: Shape) -> None:
        self._dims, self._dtype, self._nbytes = shape.dims, shape.dtype.numpy, shape.nbytes
        self._blocks: list[tuple[Array, int]] = []
        self._lock = threading.Lock()

    def take(self) -> Array:
        if self._nbytes < _LARGE_RESULT or not self._lock.acquire(blocking=False):
            return np.empty(self._dims, self._dtype)
        try:
            # The two references to a free block are this list's and the call's own.
            free = [n for n, pair in enumerate(self._blocks) if sys.getrefcount(pair[0]) == _UNUSED]
            pair = self._blocks.pop(free[-1]) if free else aligned_block(self._nbytes)
            self._blocks = [*self._blocks[-1:], pair]
            return np.ndarray(self._dims, self._dtype, *pair)
        finally:
            self._lock.release()


_UNUSED = [sys.getrefcount(pair[0]) for pair in [aligned_block(0)]][0]  # noqa: RUF015


class _HostCalls:
    def __init__(self, calls: Sequence[HostCall], options: Options) -> None:
        self._calls = [
            (host_function_into(c.instruction, options), _viewer(c), len(c.shapes)) for c in calls
        ]
        self._failure = threading.local()
        self.callback = _HOST_FUNCTION(self._run)

    def _run(self, number: int, buffers: Any) -> int:
        try:
            function, view, count = self._calls[number]
            function(*view(*buffers[:count]))
        except BaseException as error:  # ctypes would print it and go on.
            self._failure.error = error
            return 1
        return 0

    def raise_failure(self) -> None:
        raise vars(self._failure).pop("error", KeyboardInterrupt())


def _viewer(call: HostCall) -> Callable[..., tuple[list[Array], list[Array]]]:
    """From addresses to arguments and results. In a loop, the same addresses keep coming."""
    shapes = call.shapes

    @functools.lru_cache(2)
    def view(*addresses: int | None) -> tuple[list[Array], list[Array]]:
        arrays = list(map(_array_at, addresses, shapes))
        return arrays[: len(call.inputs)], arrays[len(call.inputs) :]

    return view


def _array_at(address: int | None, shape: Shape) -> Array:
    memory: Any = (ctypes.c_char * shape.nbytes).from_address(address or 1)
    return np.ndarray(shape.dims, shape.dtype.numpy, memory)


class CpuExecutable(Executable):
    def __init__(self, signature: Signature, program: Program, options: Options) -> None:
        super().__init__(signature, program.plan.temp_bytes)
        require_memory(self.temp_bytes + signature.nested_result.nbytes)
        self._donated, self._timed = program.plan.donated, program.timed_steps
        self._timer = np.zeros(3 + 3 * _MAX_EVENTS * options.profile, np.int64)
        self._results = [_Recycler(shape) for shape in signature.results]
        nested = signature.nested_result
        is_flat = signature.results == list(
            nested.elements if isinstance(nested, TupleShape) else [nested]
        )
        is_small = all(shape.nbytes < _LARGE_RESULT for shape in signature.results)
        self._is_direct = is_flat and is_small and not self._donated
        self._native = runtime().function(self._describe(program, options))
        if self._is_direct:
            # A class of its own lets a call reach native code with no Python frame between.
            self.__class__ = type("CpuExecutable", (CpuExecutable,), {"__call__": self._native})

    def _describe(self, program: Program, options: Options) -> Array:
        is_host = machine.identity_of(program.target) == machine.identity_of(host_target())
        for name in runtime().kernels if is_host else ():
            program.unit.leave_out(name)
        code = machine.object_code(program.unit.text(), program.target)
        library = machine.link(code, [ENTRY], runtime().imports)
        host = _HostCalls(program.host_calls, options)
        arena, shift = aligned_block(self.temp_bytes)
        constants = np.array([x.ctypes.data for x in program.plan.constants], np.uint64)
        arguments = [shape for _, shape in self.signature.parameters]
        results = self.signature.results
        sizes = np.array([size for shape in arguments + results for size in shape.dims], np.int64)
        callbacks: list[Callable[..., Any]] = [self._convert_and_call, host.raise_failure]
        fields = {
            Field.ENTRY: library[ENTRY],
            Field.ARGUMENTS: len(arguments),
            Field.GIVEN: len(arguments) + len(results) * (not self._is_direct),
            Field.MADE: len(results) * self._is_direct,
            Field.GIVES_TUPLE: not self._is_direct
            or isinstance(self.signature.nested_result, TupleShape),
            Field.CONSTANTS: constants.ctypes.data,
            Field.ARENA: arena.ctypes.data + shift,
            Field.ARENA_BYTES: self.temp_bytes // 64 * 64 + 64,
            Field.HOST: ctypes.cast(host.callback, ctypes.c_void_p).value or 0,
            Field.TIMER: self._timer.ctypes.data,
            Field.FALLBACK: id(callbacks[0]),
            Field.RAISE: id(callbacks[1]),
            Field.ARRAY_TYPE: id(np.ndarray),
            Field.NEW_ARRAY: runtime().new_array,
            Field.IS_BRIEF: program.cycles < _BRIEF_CYCLES and not program.has_loops,
        }
        row, address = [fields.get(Field(n), 0) for n in range(Field.ARRAYS)], sizes.ctypes.data
        for shape in arguments + results:
            row += [id(shape.dtype.numpy), shape.rank, address]
            address += 8 * shape.rank
        descriptor = np.array(row, np.uint64).view(_Descriptor)
        descriptor.keeps = [
            library,
            host,
            arena,
            constants,
            program.plan.constants,
            sizes,
            callbacks,
        ]
        return descriptor

    def __call__(self, *args: Any) -> Any:
        if self._donated:
            args = tuple(donated_arrays(self.signature, args, self._donated.values()))
            taken = {number: args[argument] for number, argument in self._donated.items()}
            results = [
                _viewed_as(taken[number], shape) if number in taken else recycler.take()
                for number, (shape, recycler) in enumerate(
                    zip(self.signature.results, self._results, strict=True)
                )
            ]
        else:
            results = [recycler.take() for recycler in self._results]
        self._native(*args, *results)
        return self.signature.nest(results)

    def _convert_and_call(self, *given: Any) -> Any:
        count = len(given) - (0 if self._is_direct else len(self._results))
        pairs = zip(self.signature.flatten(given[:count]), self.signature.parameters, strict=True)
        return self._native(*[_viewed_as(x, shape) for x, (_, shape) in pairs], *given[count:])

    def run(self, arrays: list[Array]) -> list[Array]:
        return self.signature.flat_results(self(*arrays))

    def timed_run(self, arrays: list[Array]) -> list[Event]:
        self._timer[:3] = 0, len(self._timer) // 3 - 1, threading.get_ident()
        self(*arrays)
        rows = self._timer[3 : 3 + 3 * min(self._timer[:2])].reshape(-1, 3).tolist()
        return [
            Event(*step_name(self._timed[step]), start / 1e9, end / 1e9)
            for step, start, end in rows
        ]


def _viewed_as(array: Array, shape: Shape) -> Array:
    """With the very dtype object and class that the bridge compares against."""
    return np.ndarray(shape.dims, shape.dtype.numpy, np.asarray(array).reshape(-1).view(np.uint8))
