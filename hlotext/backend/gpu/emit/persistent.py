"""A whole loop of the plan as one kernel: its launches become calls, with barriers between them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

from hlotext.backend.gpu.emit.cuda import C_TYPES, Code, Waits
from hlotext.backend.gpu.emit.functions import Function, Kernels, Launch, Region, call_block
from hlotext.backend.gpu.hardware import ACCESS_BYTES, WARP
from hlotext.backend.gpu.schedule.kinds import Persistent
from hlotext.ir.dtypes import U8
from hlotext.kernel.program import Buffer, Role
from hlotext.plan.steps import Branch, Copy, Loop, Run, Step, Storage, Stored, all_steps, arrays_of
from hlotext.rounding import round_up

BoundLaunch = tuple[Launch, list[Region]]
LaunchesOf = Callable[[Run | Copy], list[BoundLaunch]]
_ROUNDS_PER_LOOK = 256
"""A look at the stop word crosses the bus and takes two barriers: the time of a few rounds."""


def emit_loop(
    name: str,
    steps: Sequence[Step],
    schedule: Persistent,
    launches_of: LaunchesOf,
    counter: Stored | None,
    verdict: Stored | None,
) -> Run:
    """The loop is the last of the steps. `counter` is the grid barrier's.

    With a `verdict`, a byte for its own use, the kernel takes the address of a stop word.
    """
    return _LoopEmitter(steps, schedule, launches_of, counter, verdict).step(name)


class _LoopEmitter:
    def __init__(
        self,
        steps: Sequence[Step],
        schedule: Persistent,
        launches_of: LaunchesOf,
        counter: Stored | None,
        verdict: Stored | None,
    ) -> None:
        assert isinstance(steps[-1], Loop)
        self._outermost, self._loop = steps, steps[-1]
        self._schedule, self._launches_of = schedule, launches_of
        self._code, self._counters = Code(), [counter] if counter and schedule.blocks > 1 else []
        steps = list(all_steps(list(steps)))
        touched = [arrays_of(x) for x in steps if not isinstance(x, Loop) or x.trip_count is None]
        touched += [([], [verdict])] if verdict else []
        self._verdict = verdict
        self._rounds = self._code.variable("u32", "0", "rounds") if verdict else None
        self._written = dict.fromkeys(x for _, writes in touched for x in writes)
        self._outputs = dict.fromkeys(x.storage for x in (*self._written, *self._counters))
        self._inputs = dict.fromkeys(
            x.storage for reads, _ in touched for x in reads if x.storage not in self._outputs
        )
        self._buffers = {
            storage: Buffer(f"{role.value}{number}", U8, storage.arrays[0].nbytes, role)
            for role, group in ((Role.INPUT, self._inputs), (Role.OUTPUT, self._outputs))
            for number, storage in enumerate(group)
        }
        launches = [
            launch for x in steps if isinstance(x, Run | Copy) for launch, _ in launches_of(x)
        ]
        self._callees = tuple(dict.fromkeys(x.function for x in launches))
        self._on_chip: dict[Storage, str] = {}
        self._pending: list[tuple[Region, bool]] = []
        """What was touched since the last barrier, and whether it was written."""
        self._next_block = 0

    def step(self, name: str) -> Run:
        code, schedule = self._code, self._schedule
        self._move_on_chip()
        self._copy_state([x for x in self._on_chip if x.arrays[0] not in self._written], True)
        self._block(self._outermost)
        outliving = [x for x in self._on_chip if max(y.end for y in x.arrays) > self._loop.end]
        self._copy_state(outliving, False)
        inputs, outputs = ([self._buffers[x] for x in own] for own in (self._inputs, self._outputs))
        function = Function(
            name,
            "a whole loop",
            schedule.blocks,
            schedule.threads,
            (*inputs, *outputs),
            frozenset(self._buffers[x] for x in self._inputs if not self._is_reused(x)),
            ("stop",) if self._verdict else (),
            code.text(),
            code.shared_bytes,
            code.waits,
            callees=self._callees,
            is_large=True,
        )
        routine = Kernels(name, inputs, outputs, [Launch(function)])
        reads, writes = ([x.arrays[0] for x in own] for own in (self._inputs, self._outputs))
        return Run(self._loop.instruction, routine, [*reads], writes, None)

    def _is_reused(self, storage: Storage) -> bool:
        """Whether the loop writes where a value lay that only its start reads."""
        own, *others = (
            Region(x.arrays[0], 0, x.arrays[0].nbytes) for x in (storage, *self._outputs)
        )
        return any(map(own.overlaps, others))

    def _move_on_chip(self) -> None:
        room = self._schedule.on_chip_bytes
        if room and (callees := max((x.shared_bytes for x in self._callees), default=0)):
            self._code.shared(U8, callees, "for_the_steps")
        for storage in sorted(self._outputs, key=lambda x: x.arrays[0].nbytes):
            if 0 < (nbytes := round_up(storage.arrays[0].nbytes, ACCESS_BYTES)) <= room:
                room -= nbytes
                self._on_chip[storage] = self._code.shared(U8, nbytes, "state")

    def _copy_state(self, storages: Sequence[Storage], is_inward: bool) -> None:
        code = self._code
        for shared, buffer in ((self._on_chip[x], self._buffers[x]) for x in storages):
            with code.loop("int", "threadIdx.x", buffer.size, self._schedule.threads, "at") as at:
                target, source = (shared, buffer.name)[:: 1 if is_inward else -1]
                code.do(f"{target}[{at}] = {source}[{at}]")
        if storages and is_inward:
            self._block_barrier()

    def _block(self, steps: Sequence[Step]) -> None:
        """It starts and ends with nothing pending."""
        self._steps(steps)
        self._barrier()

    def _steps(self, steps: Sequence[Step]) -> None:
        for step in steps:
            if isinstance(step, Loop):
                self._while(step)
            elif isinstance(step, Branch):
                self._branch(step)
            else:
                assert isinstance(step, Run | Copy)
                for launch, regions in self._launches_of(step):
                    self._call(launch, regions)

    def _while(self, loop: Loop) -> None:
        self._barrier()
        if loop.trip_count is not None:
            with self._code.loop("s64", "0", loop.trip_count, 1, "round"):
                self._leave_if_stopped()
                self._block(loop.body)
            return
        with self._code.block("while (true)"):
            self._leave_if_stopped()
            self._steps(loop.condition)
            self._code.do(f"if (!{self._read(loop.goes_on)}) break")
            after_test = list(self._pending)
            self._block(loop.body)
        self._pending = after_test

    def _leave_if_stopped(self) -> None:
        """One thread reads the word for all, or some might wait at a barrier for those who left."""
        if not self._verdict:
            return
        code, region = self._code, Region(self._verdict, 0, self._verdict.nbytes)
        with code.when(f"++{self._rounds} % {_ROUNDS_PER_LOOK} == 0"):
            self._wait_for([(region, True)])
            with code.when("block == 0", "threadIdx.x == 0"):
                code.do(f"*({self._pointer(region)}) = must_stop(stop)")
            is_stopped = self._read(self._verdict)
            self._barrier()
            code.do(f"if ({is_stopped}) return")

    def _branch(self, branch: Branch) -> None:
        value, last = self._read(branch.selector), len(branch.branches) - 1
        number = f"!{value}" if branch.selector.nbytes == 1 else f"lesser<u32>({value}, {last})"
        before = self._pending
        for case, steps in enumerate(branch.branches):
            self._pending = list(before)
            with self._code.when(f"{number} == {case}"):
                self._block(steps)

    def _read(self, scalar: Stored) -> str:
        region, type_ = Region(scalar, 0, scalar.nbytes), f"u{8 * scalar.nbytes}"
        self._wait_for([(region, False)])
        return self._code.let(type_, f"*(const {type_}*)({self._pointer(region)})", "test")

    def _pointer(self, region: Region) -> str:
        storage = region.array.storage
        base = self._on_chip.get(storage) or self._buffers[storage].name
        return f"{base} + {region.offset}" if region.offset else base

    def _call(self, launch: Launch, regions: list[Region]) -> None:
        code, function, blocks = self._code, launch.function, self._schedule.blocks
        pairs = list(zip(function.buffers, regions, strict=True))
        self._wait_for([(region, buffer in function.written) for buffer, region in pairs])
        pointers = [
            f"({C_TYPES[buffer.dtype]}*)({self._pointer(region)})" for buffer, region in pairs
        ]
        # Steps between two barriers start on different blocks, and so run at the same time.
        first = f"(block + {-self._next_block % blocks}) % {blocks}" if blocks > 1 else "0"
        self._next_block += function.blocks
        with code.loop("u32", first, function.blocks, blocks, "own") as own:
            call_block(code, self._schedule.threads, launch, own, pointers)
            if function.shared_bytes:
                self._block_barrier()

    def _wait_for(self, touched: list[tuple[Region, bool]]) -> None:
        pairs = itertools.product(touched, self._pending)
        if any((writes or wrote) and self._meet(a, b) for (a, writes), (b, wrote) in pairs):
            self._barrier()
        self._pending += touched

    def _meet(self, a: Region, b: Region) -> bool:
        if a.array.storage in self._on_chip or b.array.storage in self._on_chip:
            return a.array.storage is b.array.storage
        return a.overlaps(b)

    def _barrier(self) -> None:
        if self._pending and self._schedule.blocks > 1:
            self._code.wait_for(Waits.GRID)
            self._code.do(f"grid_barrier((u32*){self._buffers[self._counters[0].storage].name})")
        elif self._pending:
            self._block_barrier()
        self._pending, self._next_block = [], 0

    def _block_barrier(self) -> None:
        self._code.barrier(Waits.BLOCK if self._schedule.threads > WARP else Waits.WARP)
