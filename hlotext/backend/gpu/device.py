"""What the runtime needs of a GPU. cupy_device.py has the real one, and simulator.py a stand-in."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from hlotext.backend.gpu.launches import Launch
from hlotext.ir.attributes import Array
from hlotext.ir.module import Instruction
from hlotext.ir.shapes import Shape
from hlotext.target import Target


class Memory(NamedTuple):
    address: int
    nbytes: int
    owner: Any = None
    """Keeps the memory allocated."""

    def part(self, offset: int, nbytes: int) -> Memory:
        return Memory(self.address + offset, nbytes, self.owner)


class Queue(Protocol):
    """A set of streams, for one call at a time. What names no stream runs on stream 0."""

    def begin(self) -> None:
        """Wait for the work that the caller has started."""

    def end(self) -> None:
        """Make the caller's later work wait for this call's."""

    def upload(self, target: Memory, array: Array) -> None: ...

    def download(self, array: Array, source: Memory) -> None:
        """Returns once the array is filled."""

    def copy(self, stream: int, target: Memory, source: Memory) -> None: ...

    def launch(
        self, stream: int, function: Any, launch: Launch, buffers: Sequence[Memory]
    ) -> None: ...

    def gemm(self, stream: int, arguments: Sequence[Any]) -> None:
        """As cublasGemmStridedBatchedEx, without the handle."""

    def fft(self, instruction: Instruction, target: Memory, source: Memory) -> None: ...

    def wait(self, waiter: int, other: int) -> None: ...

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """Record the work as a graph, without running it, and give the function that does."""

    def mark(self) -> Any: ...

    def seconds_between(self, first: Any, second: Any) -> float: ...


class Device(Protocol):
    target: Target

    def load(self, source: str, functions: Sequence[Launch]) -> dict[str, Any]: ...

    def allocate(self, nbytes: int) -> Memory: ...

    def new_queue(self) -> Queue: ...

    def resident(self, value: Any, what: str, shape: Shape) -> Memory | None:
        """The contiguous, aligned memory of an argument that is on the device; None for others."""

    def as_array(self, memory: Memory, shape: Shape) -> Any: ...

    def current(self) -> AbstractContextManager[object]:
        """Makes this the calling thread's GPU. A new thread starts on the first."""

    def synchronise(self) -> None:
        """Wait for the caller's work, and so for the calls that it has ended."""
