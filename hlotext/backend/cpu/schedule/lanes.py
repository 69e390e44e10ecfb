"""A loop over small state: one row in each lane, and the state in registers where it fits.

Local arrays are laid out with the rows innermost, so every stage is plain arithmetic on vectors,
whatever it does within a row. A loop without rows is the same with a single lane.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from hlotext.backend.cpu.schedule.grid import Tasks, wanted_tasks
from hlotext.backend.cpu.schedule.loops import (
    LoopNest,
    choose_loops,
    lanes_for,
    loops_along,
    weight_of,
)
from hlotext.backend.cpu.schedule.reordering import scatter_loops
from hlotext.backend.cpu.schedule.stages import Leaf, block_cycles
from hlotext.kernel.expr import Load, Substitution
from hlotext.kernel.index import Axis, Index
from hlotext.kernel.nests import copy_nest
from hlotext.kernel.program import (
    Block,
    Branch,
    Buffer,
    Kernel,
    Loop,
    Nest,
    Parallel,
    Role,
    Scatter,
    Stage,
    Store,
    all_stages,
    map_leaves,
    stage_loads,
)
from hlotext.rounding import ceil_div
from hlotext.target import Target

_REGISTER_BYTES = 1 << 10
"""An array up to this size goes on the stack, where LLVM may turn it into registers."""
_STACK_BYTES = 32 << 10
"""For all of them: a caller's thread may have a small stack."""
_STREAMED_ROWS = 256
"""Each round then reads enough of an array in a row for the hardware's prefetcher to follow."""
_MAX_UNROLLED_WORK = 500
"""Operations. More would take long to compile, and their state not fit the registers anyway."""
_MAX_STAGED_SHARE = 64
"""Elements of an operand for one row."""


@dataclass(frozen=True)
class LaneBlocks:
    first: Axis
    """A block's first row. The last block starts early, and repeats some rows, rather than being
    short."""
    block: int
    span: int
    """The blocks of a task."""
    on_stack: Sequence[Buffer]
    in_scratch: Sequence[Buffer]
    stages: Block[Leaf]
    tasks: Tasks

    @property
    def blocks(self) -> int:
        return ceil_div(self.first.extent - 1, self.block) + 1


def schedule_lanes(kernel: Kernel, target: Target) -> LaneBlocks:
    if not kernel.rows:
        stages = _scheduled(kernel, lambda stage: _in_one_lane(stage, target))
        tasks = Tasks(1, 1, block_cycles(stages))
        return LaneBlocks(Axis("first", 1), 1, 1, *_placed(kernel.locals), stages, tasks)
    (row,) = kernel.rows
    kernel = _with_staged_operands(kernel, row)
    width = _width(kernel, row, target)
    block = _block(kernel, row, width, target)
    change = _Interleaving(kernel, row, block)

    def scheduled(stage: Parallel) -> Leaf:
        assert isinstance(stage, Nest)
        if row not in (*stage.axes, *stage.reduced):
            return _in_one_lane(stage, target)
        return loops_along(change.nest(stage), change.lane, width, target)

    stages, blocks = _scheduled(kernel, scheduled), ceil_div(row.extent, block)
    cycles = blocks * block_cycles(stages)
    span = ceil_div(blocks, wanted_tasks(cycles, target))
    buffers = _placed([change.buffer(x) for x in kernel.locals])
    tasks = Tasks.of(ceil_div(blocks, span), cycles, target)
    return LaneBlocks(change.first, block, span, *buffers, stages, tasks)


def _scheduled(kernel: Kernel, schedule: Callable[[Parallel], Leaf]) -> Block[Leaf]:
    """Unrolled if that is short, since constant indexes let LLVM keep arrays in registers."""
    parallel = [x for x in all_stages(kernel.stages) if not isinstance(x, Loop | Branch)]
    leaves = {stage: schedule(stage) for stage in parallel}
    nests = {stage: leaf for stage, leaf in leaves.items() if isinstance(leaf, LoopNest)}
    if sum(map(_added_by_unrolling, nests.values())) <= _MAX_UNROLLED_WORK:
        leaves |= {stage: replace(loops, is_unrolled=True) for stage, loops in nests.items()}
    return map_leaves(kernel.stages, leaves.__getitem__)


def _added_by_unrolling(loops: LoopNest) -> int:
    nest = loops.nest
    nodes = [node for node in (*nest.point_nodes, *nest.result_nodes) if node.depends]
    return (ceil_div(nest.points, loops.width) - 1) * (1 + sum(map(weight_of, nodes)))


def _in_one_lane(stage: Parallel, target: Target) -> Leaf:
    if isinstance(stage, Scatter):
        return scatter_loops(stage, target)
    assert isinstance(stage, Nest)
    return choose_loops(stage, {}, target)


def _placed(buffers: Sequence[Buffer]) -> tuple[list[Buffer], list[Buffer]]:
    on_stack, in_scratch, room = list[Buffer](), list[Buffer](), _STACK_BYTES
    for buffer in sorted(buffers, key=lambda buffer: buffer.nbytes):
        room -= buffer.nbytes
        (on_stack if buffer.nbytes <= _REGISTER_BYTES and room >= 0 else in_scratch).append(buffer)
    return on_stack, in_scratch


def _in_loops(kernel: Kernel) -> list[Stage]:
    loops: list[Stage] = [stage for stage in kernel.stages if isinstance(stage, Loop)]
    return list(all_stages(loops))


def _width(kernel: Kernel, row: Axis, target: Target) -> int:
    """Several vectors hide each other's latency, while their state leaves half the registers."""
    lanes = lanes_for([x for x in all_stages(kernel.stages) if isinstance(x, Nest)], target)
    loops = [stage for stage in _in_loops(kernel) if isinstance(stage, Loop)]
    carried = [b for loop in loops for b in loop.carried if b.role is Role.LOCAL]
    state = sum(b.nbytes for b in carried) // row.extent * lanes / target.vector_bytes
    vectors = next(n for n in (4, 2, 1) if n == 1 or n * state <= target.registers // 2)
    most = max(lanes, row.extent // target.threads)
    return min(1 << min(lanes * vectors, most, row.extent).bit_length() - 1, 64)


def _block(kernel: Kernel, row: Axis, width: int, target: Target) -> int:
    """One vector, unless each round visits another part of arrays that are past the cache."""
    nests = [x for x in _in_loops(kernel) if isinstance(x, Nest)]
    places: list[Load | Store] = [x for nest in nests for x in nest.loads()]
    places += [x for nest in nests for x in (*nest.stores, *nest.results)]
    moving = {x.buffer for x in places if x.index.data() and x.index.terms.get(row)}
    if sum(b.nbytes for b in moving if b.role is not Role.LOCAL) <= target.l2_bytes:
        return width
    row_bytes = sum(b.nbytes for b in kernel.locals if b.role is Role.LOCAL) // row.extent
    fitting = target.l1_bytes // 2 // max(row_bytes, 1)
    return max(min(_STREAMED_ROWS, fitting, row.extent // target.threads) // width, 1) * width


def _with_staged_operands(kernel: Kernel, row: Axis) -> Kernel:
    """An operand with a few elements for each row is gathered once, and not in every round."""
    loads: dict[Buffer, list[Load]] = {}
    for stage in _in_loops(kernel):
        for load in stage_loads(stage):
            loads.setdefault(load.buffer, []).append(load)
    staged = {
        b: replace(b, name=f"{b.name}_lanes", role=Role.LOCAL)
        for b, found in loads.items()
        if b.role is Role.INPUT and 1 < b.size / row.extent <= _MAX_STAGED_SHARE
        if all(_is_in_own_row(load, row) for load in found)
    }
    change = Substitution({}, buffers=staged)

    def moved(nest: Parallel) -> Parallel:
        assert isinstance(nest, Nest)
        return nest.substitute(change, nest.axes, nest.reduced)

    stages = [copy_nest(source, copy, (row,)) for source, copy in staged.items()]
    rest = [map_leaves([x], moved)[0] if isinstance(x, Loop) else x for x in kernel.stages]
    return replace(kernel, stages=[*stages, *rest], locals=[*kernel.locals, *staged.values()])


def _is_in_own_row(load: Load, row: Axis) -> bool:
    share, rest = divmod(load.buffer.size, row.extent)
    within = load.index - row.index * share
    return not rest and row not in within.terms and within.low >= 0 and within.high < share


class _Interleaving(Substitution):
    """row => first + lane, and element e of a row's local => e * block + lane."""

    def __init__(self, kernel: Kernel, row: Axis, block: int) -> None:
        self._row = row
        self.first, self.lane = Axis("first", row.extent - block + 1), Axis("lane", block)
        split = [b for b in kernel.locals if b.role is Role.LOCAL]
        buffers = {b: replace(b, size=b.size // row.extent * block) for b in split}
        super().__init__({row: self.first.index + self.lane.index}, buffers=buffers)

    def place(self, buffer: Buffer, index: Index) -> tuple[Buffer, Index]:
        if buffer.role is not Role.LOCAL:
            return super().place(buffer, index)
        share = buffer.size // self._row.extent
        is_plain = index.terms.get(self._row) == share
        within = self.index(index - self._row.index * share if is_plain else index % share)
        return self.buffer(buffer), within * self.lane.extent + self.lane.index

    def nest(self, nest: Nest) -> Nest:
        axes, reduced = (
            [self.lane if x is self._row else x for x in group]
            for group in (nest.axes, nest.reduced)
        )
        return nest.substitute(self, axes, reduced)
