"""The programs that hlotext has compiled for JAX, each alive for as long as a stub needs it."""

from __future__ import annotations

import base64
import ctypes
import functools
import hashlib
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

import numpy as np

import hlotext
from hlotext.backend.cpu.runtime.loaded import LoadedProgram, arrays_at
from hlotext.backend.support import problems
from hlotext.collector import paused_collector
from hlotext.compiler import compilation_of
from hlotext.ir import ops
from hlotext.ir.attributes import Array
from hlotext.ir.errors import HloError
from hlotext.ir.module import Module
from hlotext.jax.ffi import Handler, State
from hlotext.readers.stablehlo import module_from_stablehlo
from hlotext.runtime.executable import Options, Signature
from hlotext.runtime.memory import require_memory

_T = TypeVar("_T")
FirstCall = Callable[[list[Array], list[Array], Callable[[], int]], int]
"""It gets the arguments, the results' memory and the call to make. It gives that call's status."""
_MOST_CARRIED_BYTES = 1 << 20
"""XLA takes about 50 ms to carry a module of this size in a stub."""


class Refusal(HloError):
    """A limit of hlotext's, and no fault."""

    def __init__(self, *reasons: str) -> None:
        super().__init__("hlotext cannot run this program: " + "; ".join(reasons))
        self.reasons = reasons


class JaxProgram:
    def __init__(self, name: str, code: bytes, callbacks: Sequence[Any], key: str) -> None:
        with paused_collector():
            module = module_from_stablehlo(code, name, sources=False)
            if found := problems(module):
                raise Refusal(*found)
            options, signature = Options(donate=True, callbacks=callbacks), Signature.of(module)
            made = compilation_of(module, "cpu", options)
            self._arguments = [shape for _, shape in signature.parameters]
            self._shapes = self._arguments + signature.results
            if any(shape.dynamic for shape in self._shapes):
                raise Refusal("an argument or a result has a dynamic size")
        try:
            require_memory(made.plan.temp_bytes)
        except HloError as error:
            raise Refusal(error.message) from None
        self.loaded = _in_background(LoadedProgram, made.program, len(self._arguments), options)
        """LLVM works on it while XLA compiles the stub. For an eager op the two take as long."""
        self.donated: dict[int, int] = made.plan.donated
        """For a result, the argument whose memory it must have. Neither counts tokens."""
        self.has_effects, self.is_repeatable = _traits(module)
        self.first_call: FirstCall | None = None
        self.attributes = {"key": key, "maker": self.maker}
        """What the stub tells `instantiate`. Another process needs the module too."""
        if not callbacks and len(code) <= _MOST_CARRIED_BYTES:
            self.attributes["module"] = base64.b64encode(code).decode()
        self._sizes = np.array([shape.nbytes for shape in self._shapes], np.uint64)

    @property
    def maker(self) -> str:
        """A stub is right only for a program that agrees in this."""
        return f"hlotext {hlotext.__version__} {sorted(self.donated.items())}"

    @property
    def has_failed(self) -> bool:
        return self.loaded.done() and self.loaded.exception() is not None

    def new_state(self) -> State:
        check, self.first_call = self.first_call, None
        return State(self, self.loaded.result().record, self._sizes, check and self._through(check))

    def _through(self, first_call: FirstCall) -> Callable[[int], int]:
        loaded = self.loaded.result()

        def call(table: int) -> int:
            addresses = (ctypes.c_void_p * len(self._shapes)).from_address(table)
            arrays, count = arrays_at(addresses[:], self._shapes), len(self._arguments)
            return first_call(arrays[:count], arrays[count:], lambda: loaded.run(table))

        return call


def _in_background(function: Callable[..., _T], *args: Any) -> Future[_T]:
    future = Future[_T]()

    def work(*args: Any) -> None:
        try:
            with paused_collector():
                future.set_result(function(*args))
        except BaseException as error:
            future.set_exception(error)

    try:
        threading.Thread(target=work, args=args, name="hlotext").start()
    except RuntimeError:  # No thread can start while Python exits, or past the system's limit.
        work(*args)
    return future


def _traits(module: Module) -> tuple[bool, bool]:
    """Whether it has side effects, and whether a second run would be the same and go unseen."""
    found = [i.op for computation in module.computations for i in computation.instructions]
    calls = [op for op in found if isinstance(op, ops.CustomCall)]
    has_effects = any(op.custom_call_has_side_effect for op in calls)
    has_tokens = any(not x.dtype.has_data for x in module.entry.root.shape.leaves())
    is_seen = has_effects or has_tokens or any("callback" in op.custom_call_target for op in calls)
    is_random = any(isinstance(op, ops.Rng | ops.RngGetAndUpdateState) for op in found)
    return has_effects, not (is_seen or is_random)


class Programs:
    def __init__(self) -> None:
        self._by_key = weakref.WeakValueDictionary[str, JaxProgram]()
        self._handler = Handler(self._instantiate)

    def find(self, name: str, code: bytes, callbacks: Sequence[Any]) -> JaxProgram:
        self._handler.forget_released()
        # Equal modules may have other functions for their callbacks.
        key = os.urandom(16).hex() if callbacks else hashlib.sha256(code).hexdigest()[:32]
        program = self._by_key.get(key)
        if program is not None and program.has_failed:  # Its cause, such as a full disk, may pass.
            self._by_key.pop(key, None)
            program = None
        if program is None:
            program = self._by_key.setdefault(key, JaxProgram(name, code, callbacks, key))
        return program

    def _instantiate(self, attributes: Callable[[str], str | None]) -> State:
        """XLA has compiled a stub, or loaded one that was serialised."""
        program = self._by_key.get(attributes("key") or "")
        if program is None:
            if not (code := attributes("module")):
                raise HloError(
                    "this executable was made with hlotext, and a module with callbacks or of "
                    "over 1 MiB does not travel with it; compile it again, or use jax.export"
                )
            program = self.find("executable", base64.b64decode(code), ())
        if program.maker != attributes("maker"):
            raise HloError("this executable is from another version of hlotext; compile it again")
        return program.new_state()


programs = functools.cache(Programs)
