"""The thread pool, in LLVM IR so that it needs no C compiler and serves ahead-of-time builds too.

Each thread starts on its own run of the tasks, which keeps its data in its cache from one kernel to
the next, and then helps with the others' runs. The caller works too, and waits only for threads
that have joined: a worker that is asleep, or lost in a fork, delays nothing.
"""

from __future__ import annotations

from hlotext.backend.cpu.emit.llvm import (
    NULL,
    Function,
    Int,
    Unit,
    Value,
    as_value,
    constant,
    parameters,
)
from hlotext.backend.cpu.target import Target
from hlotext.runtime.processors import MAX_THREADS

POOL = "hlotext_pool"
# Byte offsets. Fields that different threads write lie in different cache lines.
_EPOCH, _STATE, _FUNCTION, _FRAME = 0, 8, 16, 24
_SLEEPERS, _BUSY, _STARTED, _JOB = 64, 128, 136, 192
_LINE = 128
"""A job is its number of threads, then a line for each: next task, end, whose run it is on."""
POOL_BYTES = _JOB + _LINE * (MAX_THREADS + 1)
_OPEN = 1 << 32
"""In the state, whose low half counts the workers that have joined."""
_SPINS = 20_000
_FUTEX_WAIT, _FUTEX_WAKE = 128, 129


def launch(unit: Unit, f: Function, work: Value, frame: Value, tasks: Int, threads: int) -> None:
    unit.call_external(f, "void", "hlotext_launch", work, frame, tasks, threads)


def claim(unit: Unit, f: Function, job: Value, slot: Value) -> Value:
    """The next task for this thread, or -1."""
    return unit.call_external(f, "i64", "hlotext_claim", job, slot)


def _atomic(f: Function, op: str, pointer: Value, value: Value) -> Value:
    return f.op(value.type, f"atomicrmw {op} {pointer}, {value} seq_cst")


def _watch(f: Function, type_: str, pointer: Value) -> Value:
    return f.op(type_, f"load atomic {type_}, {pointer} seq_cst, align 8")


def _line(f: Function, job: Value, slot: Int) -> Value:
    return f.offset(job, f.multiply(f.add(slot, 1), _LINE))


class PoolWriter:
    def __init__(self, unit: Unit, target: Target, linkage: str) -> None:
        self._unit, self._target, self._linkage = unit, target, linkage
        self._pool = unit.data(
            POOL, f"{linkage} global [{POOL_BYTES} x i8] zeroinitializer, align 128"
        )

    def write(self) -> None:
        self._write_claim()
        self._write_deal()
        self._write_worker()
        self._write_launch()

    def _write_claim(self) -> None:
        f = self._unit.function(
            "hlotext_claim", parameters(job="ptr", slot="i64"), "i64", self._linkage
        )
        job, slot = f.parameters
        threads, moved = f.field(job, 0).get(), f.field(_line(f, job, slot), 2)
        with f.repeat() as only_while:
            count = moved.get()
            only_while(f.compare("slt", count, threads))
            run = _line(f, job, f.binary("urem", f.add(slot, count), threads))
            task = _atomic(f, "add", run, as_value(1))
            f.give_if(f.compare("slt", task, f.field(run, 1).get()), task)
            moved.set(f.add(count, 1))
        f.give(-1)

    def _write_deal(self) -> None:
        f = self._unit.function("hlotext_deal", parameters(job="ptr", tasks="i64", threads="i64"))
        job, tasks, threads = f.parameters
        f.field(job, 0).set(threads)
        with f.loop(0, threads, hint="slot") as slot:
            line = _line(f, job, slot)
            for number in (0, 1):
                f.field(line, number).set(
                    f.binary("udiv", f.multiply(tasks, f.add(slot, number)), threads)
                )
            f.field(line, 2).set(0)
        f.give()

    def _pause(self, f: Function) -> None:
        if self._target.is_x86:
            f.call("void", "llvm.x86.sse2.pause")
        else:
            f.call("void", "llvm.aarch64.isb", "i32 15")

    def _futex(self, f: Function, operation: int, value: Int) -> None:
        self._unit.external("syscall", "i64", "i64", "...")
        number = 202 if self._target.is_x86 else 98
        f.call(
            "i64 (i64, ...)",
            "syscall",
            number,
            f.offset(self._pool, _EPOCH),
            operation,
            value,
            NULL,
        )

    def _write_worker(self) -> None:
        f = self._unit.function("hlotext_worker", parameters(number="ptr"), "ptr")
        slot = f.cast("ptrtoint", f.parameters[0], "i64")
        state, job = f.offset(self._pool, _STATE), f.offset(self._pool, _JOB)
        seen = f.variable(constant(-1, "i32"), "seen")
        with f.repeat():
            seen.set(self._await_epoch(f, seen.get()))
            with f.when(f.compare("uge", _atomic(f, "add", state, as_value(1)), _OPEN)):  # noqa: SIM117
                with f.when(f.compare("slt", slot, f.field(job, 0).get())):
                    work = f.load("ptr", f.offset(self._pool, _FUNCTION))
                    f.call("void", work.ref, f.load("ptr", f.offset(self._pool, _FRAME)), job, slot)
            _atomic(f, "sub", state, as_value(1))
        f.give(NULL)

    def _await_epoch(self, f: Function, seen: Value) -> Value:
        spins, sleepers = f.variable(0, "spins"), f.offset(self._pool, _SLEEPERS)
        with f.repeat("wait") as only_while:
            epoch = _watch(f, "i32", f.offset(self._pool, _EPOCH))
            only_while(f.compare("eq", epoch, seen))
            self._pause(f)
            spins.set(f.add(spins.get(), 1))
            with f.when(f.compare("sgt", spins.get(), _SPINS)):
                _atomic(f, "add", sleepers, as_value(1))
                self._futex(f, _FUTEX_WAIT, f.cast("zext", seen, "i64"))
                _atomic(f, "sub", sleepers, as_value(1))
        return epoch

    def _write_launch(self) -> None:
        takes = parameters(work="ptr", frame="ptr", tasks="i64", threads="i64")
        f = self._unit.function("hlotext_launch", takes, "void", self._linkage)
        work, frame, tasks, _ = takes
        busy = f.offset(self._pool, _BUSY)
        is_free = f.compare("eq", _atomic(f, "xchg", busy, as_value(1)), 0)
        with f.when(is_free):
            self._run_together(f, *takes)
            _atomic(f, "xchg", busy, as_value(0))
        f.give_if(is_free)
        # Another call has the pool, so this one works alone.
        job = f.stack(f"[{2 * _LINE} x i8]", "job")
        f.call("void", "hlotext_deal", job, tasks, 1)
        f.call("void", work.ref, frame, job, 0)
        f.give()

    def _run_together(
        self, f: Function, work: Value, frame: Value, tasks: Value, threads: Value
    ) -> None:
        pool, unit = self._pool, self._unit
        state, job = f.offset(pool, _STATE), f.offset(pool, _JOB)
        self._start_workers(f, threads)
        f.call("void", "hlotext_deal", job, tasks, threads)
        f.store(work, f.offset(pool, _FUNCTION))
        f.store(frame, f.offset(pool, _FRAME))
        _atomic(f, "add", state, as_value(_OPEN))
        _atomic(f, "add", f.offset(pool, _EPOCH), constant(1, "i32"))
        with f.when(f.compare("ne", _watch(f, "i64", f.offset(pool, _SLEEPERS)), 0)):
            self._futex(f, _FUTEX_WAKE, MAX_THREADS)
        f.call("void", work.ref, frame, job, 0)
        _atomic(f, "sub", state, as_value(_OPEN))
        spins = f.variable(0, "spins")
        with f.repeat("wait") as only_while:
            only_while(f.compare("ne", _watch(f, "i64", state), 0))
            self._pause(f)
            spins.set(f.add(spins.get(), 1))
            with f.when(f.compare("sgt", spins.get(), _SPINS // 8)):
                unit.call_external(f, "i32", "sched_yield")

    def _start_workers(self, f: Function, threads: Value) -> None:
        """One that cannot be started is done without."""
        started, handle = f.field(f.offset(self._pool, _STARTED), 0), f.stack("i64", "thread", 8)
        with f.repeat("start") as only_while:
            slot = as_value(f.add(started.get(), 1))
            only_while(f.compare("slt", slot, threads))
            arguments = (
                handle,
                NULL,
                Value("ptr", "@hlotext_worker"),
                f.cast("inttoptr", slot, "ptr"),
            )
            self._unit.call_external(f, "i32", "pthread_create", *arguments)
            started.set(slot)
