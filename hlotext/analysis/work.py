"""The arithmetic and the memory traffic of one instruction."""

from __future__ import annotations

import math
import re

from hlotext.ir import ops
from hlotext.ir.module import Computation, Instruction
from hlotext.ir.ops.base import Trait
from hlotext.ir.shapes import Shape
from hlotext.passes.fusion import roles
from hlotext.passes.loops.state import trip_count

VIEWS = (
    *(ops.Parameter, ops.Constant, ops.Tuple, ops.GetTupleElement, ops.Bitcast, ops.Reshape),
    *(ops.AfterAll, ops.AddDependency, ops.OptBarrier, ops.Domain, ops.AsyncUpdate, ops.AsyncDone),
    *(ops.CopyDone, ops.AllGatherDone, ops.AllReduceDone, ops.CollectivePermuteDone),
)
"""These take no kernel and no memory of their own."""
CALLERS = (ops.While, ops.Conditional, ops.Call, ops.AsyncStart)


def rounds_of(loop: Instruction) -> int | None:
    counted = trip_count(loop)
    return loop.config.trip_count if counted is None else counted


def flops(i: Instruction) -> int:
    """A multiplication and an addition are one each, and so is a transcendental function."""
    op, leaves = i.op, i.shape.leaves()
    size = leaves[0].size if leaves else 0
    match op:
        case ops.Fusion():
            return _total(op.calls)
        case ops.Contraction():
            return 2 * size * math.prod(i.operands[0].dims[a] for a in op.lhs_contracting_dims)
        case ops.Convolution():
            kernel = i.operands[1]
            return (
                2
                * size
                * kernel.array.size
                // max(1, kernel.dims[op.dim_labels.kernel_output_feature])
            )
        case ops.Reduce() | ops.Map():
            return i.operands[0].array.size * _total(op.to_apply)
        case ops.ReduceWindow():
            return size * math.prod(w.size for w in op.window) * _total(op.to_apply)
        case ops.SelectAndScatter():
            return i.operands[1].array.size * math.prod(w.size for w in op.window)
        case ops.Scatter():
            return i.operands[-1].array.size * _total(op.to_apply)
        case ops.Sort():
            return size * (leaves[0].dims[op.dimensions[0]] - 1).bit_length()
        case ops.Fft():
            return 5 * size * (math.prod(op.fft_length) - 1).bit_length()
        case ops.Cholesky() | ops.TriangularSolve():
            return size * i.operands[0].dims[-1] // (3 if isinstance(op, ops.Cholesky) else 1)
        case ops.CustomCall() if re.search("gemm|matmul", op.custom_call_target):
            return 2 * size * _library_depth(i, op)
    return size if Trait.ELEMENTWISE in op.traits else 0


def _library_depth(i: Instruction, op: ops.CustomCall) -> int:
    """The length of each sum in a call to cuBLAS, as its backend_config states it."""
    axes = re.search(r'lhs_contracting_dimensions":\[([^\]]*)', op.config)
    if not axes or not i.operands:
        return 0
    dims = i.operands[0].shape.leaves()[0].dims
    return math.prod(dims[a] for a in map(int, re.findall(r"\d+", axes[1])) if a < len(dims))


def _total(computation: Computation) -> int:
    return sum(map(flops, computation.instructions))


def bytes_moved(i: Instruction) -> int:
    """Read and written, with slices and updates in place counting only their windows."""
    if isinstance(i.op, ops.Fusion):
        body, users = i.op.calls, i.op.calls.users()
        read = sum(
            min(p.shape.nbytes, sum(_read(user, p) for user in users[p])) for p in body.parameters
        )
        roots = body.root.operands if isinstance(body.root.op, ops.Tuple) else [body.root]
        return read + sum(map(_written, roots))
    return _written(i) + sum(_read(i, x) for x in dict.fromkeys(i.operands))


def _read(user: Instruction, x: Instruction) -> int:
    if x is user.operands[0] and isinstance(user.op, roles.SLICING):
        return user.shape.nbytes
    if x is user.operands[0] and isinstance(user.op, ops.DynamicUpdateSlice | ops.Scatter):
        return user.operands[-1].shape.nbytes * isinstance(user.op, ops.Scatter)
    return x.shape.nbytes


def _written(i: Instruction) -> int:
    if isinstance(i.op, ops.DynamicUpdateSlice):
        return i.operands[1].shape.nbytes
    is_scatter = isinstance(i.op, ops.Scatter) and isinstance(i.shape, Shape)
    return i.operands[-1].shape.nbytes if is_scatter else i.shape.nbytes


def bytes_sent(i: Instruction) -> int:
    """What a device gives to a collective."""
    is_exchange = Trait.COLLECTIVE in i.op.traits and not isinstance(i.op, VIEWS)
    return sum(x.shape.nbytes for x in i.operands) if is_exchange else 0
