"""Each collective op in terms of what a transport offers."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from hlotext.ir import ops
from hlotext.ir.attributes import Array, Dims
from hlotext.ir.errors import HloError
from hlotext.ir.groups import (
    Counts,
    device_groups,
    device_pairs,
    is_native_reduction,
)
from hlotext.ir.module import Instruction
from hlotext.ir.patterns import simple_reducer
from hlotext.libraries.collectives.world import ThreadWorld, World

Combiner = Callable[[Array, Array], Array]


def check_collective(instruction: Instruction, counts: Counts) -> None:
    op = instruction.op
    if isinstance(op, ops.Permute):
        device_pairs(instruction, counts)
    elif isinstance(op, ops.Collective | ops.ReducingCollective):
        for size in {len(group) for group in device_groups(instruction, counts)}:
            if not _fits_group(instruction, size):
                message = f"the shapes of {instruction.name} do not fit a group of {size}"
                raise HloError(message, instruction.span)


def _fits_group(instruction: Instruction, size: int) -> bool:
    op, x = instruction.op, instruction.operands[0].array
    if isinstance(op, ops.AllGather | ops.AllGatherStart):
        return instruction.shape.leaves()[-1].size == instruction.operands[-1].array.size * size
    if isinstance(op, ops.ReduceScatter):
        return instruction.shape.leaves()[0].size * size == x.size
    if isinstance(op, ops.AllToAll):
        count = len(instruction.operands)
        return x.dims[op.dimensions[0]] % size == 0 if op.dimensions else count == size
    if isinstance(op, ops.RaggedAllToAll):
        return instruction.operands[2].array.size % size == 0
    return True


class Exchange:
    """Called with the operands' arrays and the result's, it fills the latter."""

    def __init__(
        self, instruction: Instruction, world: World | None, combine: Combiner | None = None
    ) -> None:
        self._instruction, self._combine = instruction, combine
        self._world = world = world or ThreadWorld((1, 1))
        self._groups: dict[int, Dims] = {}
        self._pairs: list[Dims] = []
        if isinstance(instruction.op, ops.Permute):
            self._pairs = device_pairs(instruction, world.counts)
        elif instruction.operands:
            groups = device_groups(instruction, world.counts)
            self._groups = {device: group for group in groups for device in group}

    def __call__(self, arguments: list[Array], results: list[Array]) -> None:
        op, world = self._instruction.op, self._world
        group = self._groups.get(world.device, ())
        if isinstance(op, ops.ReplicaId | ops.PartitionId):
            results[0][...] = divmod(world.device, world.counts[1])[isinstance(op, ops.PartitionId)]
        elif isinstance(op, ops.RaggedAllToAll):
            self._ragged(group, arguments, results[0])
        elif isinstance(op, ops.AllToAll) and not op.dimensions:
            received = np.empty((len(group), *results[0].shape), results[0].dtype)
            world.all_to_all(group, np.stack(arguments), received)
            for result, part in zip(results, received, strict=True):
                result[...] = part
        else:
            if isinstance(op, ops.AllGatherStart | ops.CollectivePermuteStart):
                for result, x in zip(results, arguments, strict=False):
                    result[...] = x
                results = results[len(arguments) :]
            for x, result in zip(arguments, results, strict=False):
                self._one_array(op, group, x, result)

    def _one_array(self, op: ops.Op, group: Dims, x: Array, result: Array) -> None:
        world, me = self._world, self._world.device
        if isinstance(op, ops.Permute):
            source = next((s for s, t in self._pairs if t == me), None)
            world.permute(source, next((t for s, t in self._pairs if s == me), None), x, result)
            if source is None:
                result[...] = 0
        elif not group:
            result[...] = 0
        elif isinstance(op, ops.CollectiveBroadcast):
            world.broadcast(group, x, result)
        elif isinstance(op, ops.ReducingCollective):
            self._reduce(op, group, x, result)
        else:
            assert isinstance(op, ops.AllGather | ops.AllGatherStart | ops.AllToAll)
            target = _parts(result, op.dimensions[0], len(group))
            received = np.ascontiguousarray(target)
            if isinstance(op, ops.AllToAll):
                sent = np.ascontiguousarray(_parts(x, op.dimensions[0], len(group)))
                world.all_to_all(group, sent, received)
            else:
                world.all_gather(group, x, received)
            if received is not target:
                target[...] = received

    def _reduce(self, op: ops.ReducingCollective, group: Dims, x: Array, result: Array) -> None:
        scatters = isinstance(op, ops.ReduceScatter)
        if isinstance(op, ops.ReduceScatter):
            x = np.ascontiguousarray(_parts(x, op.dimensions[0], len(group)))
        dtype = next(y.dtype for y in self._instruction.operands if y.dtype.numpy == x.dtype)
        reducer = simple_reducer(op.to_apply)
        if reducer and is_native_reduction(op.to_apply, dtype):
            reduce = self._world.reduce_scatter if scatters else self._world.all_reduce
            reduce(group, reducer.opcode, x, result)
            return
        if self._combine is None:
            message = "a reducer other than a sum needs groups of one size on this device"
            raise HloError(message, self._instruction.span)
        parts = np.empty((len(group), *result.shape), x.dtype)
        (self._world.all_to_all if scatters else self._world.all_gather)(group, x, parts)
        total = parts[0, ...]
        for index in range(1, len(parts)):
            total = self._combine(total, parts[index, ...])
        result[...] = total

    def _ragged(self, group: Dims, arguments: list[Array], result: Array) -> None:
        x, initial, *tables = arguments
        inputs = np.empty((len(group), *x.shape), x.dtype)
        self._world.all_gather(group, x, inputs)
        sent = np.stack([t.astype(np.int64).reshape(len(group), -1) for t in tables[:3]], -1)
        runs = np.empty_like(sent)
        self._world.all_to_all(group, sent, runs)
        result[...] = initial
        for rows, theirs in zip(inputs, runs.tolist(), strict=True):
            for start, count, place in theirs:
                if (
                    min(start, count, place, len(rows) - start - count, len(result) - place - count)
                    < 0
                ):
                    message = f"{count} rows from {start} to {place} do not fit the arrays"
                    raise HloError(message, self._instruction.span)
                result[place : place + count] = rows[start : start + count]


def _parts(x: Array, axis: int, count: int) -> Array:
    """A view with the axis cut in `count` parts, which a new first axis counts."""
    dims = (*x.shape[:axis], count, x.shape[axis] // count, *x.shape[axis + 1 :])
    return np.moveaxis(x.reshape(dims), axis, 0)
