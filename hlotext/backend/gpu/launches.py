"""The CUDA functions of one kernel, and how each is launched."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from hlotext.backend.gpu.cuda import C_TYPES, Code
from hlotext.backend.gpu.evaluator import Access, Evaluator
from hlotext.kernel.expr import fits_32_bits
from hlotext.kernel.program import Buffer, Kernel, Nest, stage_loads
from hlotext.rounding import round_up

ALIGNMENT = 256
WARP = 32
BLOCK = 256
MULTIPROCESSORS = 132
"""Those of an H100. Work is cut to fill them, which also fills any smaller card."""


def power_of_two_above(number: int) -> int:
    return 1 << (number - 1).bit_length()


@dataclass(frozen=True)
class Launch:
    name: str
    blocks: int
    threads: int
    buffers: tuple[Buffer, ...]
    source: str
    synchronises: bool
    accesses: list[Access] = field(default_factory=list)
    numbers: tuple[int, ...] = ()
    """The s64 arguments after the pointers."""


class Launches:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.all: list[Launch] = []
        self.scratch: dict[Buffer, int] = {}
        """The offset of each buffer that passes between launches."""
        self.scratch_bytes = 0
        self._index_type = "s32" if _is_small(kernel) else "s64"

    def share(self, buffer: Buffer) -> None:
        self.scratch[buffer] = self.scratch_bytes
        self.scratch_bytes += round_up(buffer.nbytes, ALIGNMENT)

    @contextlib.contextmanager
    def function(self, about: str, blocks: int, threads: int, *numbers: str) -> Iterator[Evaluator]:
        kernel, e = self.kernel, Evaluator(Code(), self._index_type)
        yield e
        used = {access.buffer for access in e.accesses}
        buffers = [x for x in (*kernel.inputs, *kernel.outputs, *self.scratch) if x in used]
        parameters = ", ".join(
            [*map(self._parameter, buffers), *(f"s64 {name}" for name in numbers)]
        )
        name = kernel.name + f"_{len(self.all)}" * bool(self.all)
        head = f'extern "C" __global__ void __launch_bounds__({threads}) {name}({parameters})'
        source = f"// {about}; {blocks} x {threads} threads\n{head} {{\n{e.code.text()}\n}}\n"
        self.all.append(
            Launch(
                name,
                blocks,
                threads,
                tuple(buffers),
                source,
                e.code.synchronises,
                e.accesses,
                (0,) * len(numbers),
            )
        )

    def take_last(self) -> Launch:
        """For a function that is launched several times, or with numbers."""
        launch = self.all[-1]
        self.all[-1] = replace(launch, blocks=0)
        return replace(launch, source="")

    def _parameter(self, buffer: Buffer) -> str:
        kernel, type_ = self.kernel, C_TYPES[buffer.dtype]
        if buffer not in kernel.inputs:
            return f"{type_}* {buffer.name}"
        may_change = any(kernel.may_share(output, buffer) for output in kernel.outputs)
        return f"const {type_}*{'' if may_change else ' __restrict__'} {buffer.name}"


def _is_small(kernel: Kernel) -> bool:
    nests = [stage for stage in kernel.stages if isinstance(stage, Nest)]
    sizes = [x.size for x in (*kernel.inputs, *kernel.outputs)] + [nest.points for nest in nests]
    sizes += [2**30] * (len(nests) < len(kernel.stages) and max(sizes) > 2**15)
    indexes = [load.index for stage in kernel.stages for load in stage_loads(stage)]
    return max(sizes) < 2**30 and all(
        map(fits_32_bits, indexes + [i for n in nests for i in n.indexes()])
    )


def global_thread(e: Evaluator, threads: int) -> str:
    return e.code.let(
        e.index_type, f"{e.index_type}(blockIdx.x) * {threads} + threadIdx.x", "thread"
    )
