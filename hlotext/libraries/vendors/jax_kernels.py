"""The small kernels that jaxlib brings for CUDA and ROCm."""

from __future__ import annotations

from hlotext.ir import dtypes, ops
from hlotext.ir.emitter import Emitter, State
from hlotext.ir.module import Instruction
from hlotext.ir.shapes import Shape
from hlotext.libraries.threefry import threefry
from hlotext.libraries.vendors.calls import Call, Unsupported, means


def on_gpus(name: str) -> tuple[str, str]:
    return f"cu{name}", f"hip{name}"


@means(*on_gpus("_threefry2x32_ffi"))
def random_bits(call: Call) -> State:
    """(key, key, word, word) => two words"""
    arrays = call.takes(0, 0, 0, 0)
    if any(x.shape != Shape(dtypes.U32, arrays[0].dims) for x in arrays):
        raise Unsupported("needs four arrays of u32 of one size")
    return threefry(call.b, arrays[:2], *arrays[2:])


@means(*on_gpus("_lu_pivots_to_permutation"))
def pivots_to_permutation(call: Call) -> State:
    (pivots,) = call.takes(1)
    size = (0, *call.result().dims)[-1]
    call.settings.choice("permutation_size", [size], size)
    return [permutation_of(call.b, pivots, size)]


def permutation_of(b: Emitter, pivots: Instruction, size: int) -> Instruction:
    """Round k exchanges the entries k and pivots[k] of 0, 1, 2, ..., if that is within range."""
    if pivots.dtype is not dtypes.S32 or not pivots.dims or pivots.dims[-1] > size:
        raise Unsupported(f"needs up to {size} pivots of s32, but has {pivots.shape}")
    last, dims = len(pivots.dims) - 1, (*pivots.dims[:-1], size)

    def exchange(b: Emitter, k: Instruction, state: State) -> State:
        order, pivots = state
        other, places = b.take(pivots, last, k), b.iota(dtypes.S32, dims, last)
        is_inside = b.both(b.compare("GE", other, 0), b.compare("LT", other, size))
        other = b.broadcast(b.select(is_inside, other, k), dims, range(last))
        sources = b.select(b.compare("NE", places, other), places, k)
        return [
            b.take_along(order, last, b.select(b.compare("EQ", places, k), other, sources)),
            pivots,
        ]

    start = b.iota(dtypes.S32, dims, last)
    return (
        b.counted_loop(pivots.dims[-1], [start, pivots], exchange)[0]
        if pivots.array.size
        else start
    )


@means(*on_gpus("solver_syrk_ffi"))
def symmetric_product(call: Call) -> State:
    """(a, c, alpha, beta) => alpha * a a^T + beta * c on and below the diagonal, and c above it"""
    b, (a, c, alpha, beta) = call.b, call.takes(2, 2, 0, 0)
    rank = len(a.dims)
    summed, batch = (rank - 1 - call.settings.flag("transpose"),), tuple(range(rank - 2))
    product = b.add(ops.Dot(summed, summed, batch, batch, ("highest",) * 2), a, a)
    # As in any BLAS, c is not read if beta is 0.
    kept = b.select(b.compare("NE", b.like(c, beta), 0), b.multiply(c, beta), 0)
    total = b.plus(b.multiply(product, alpha), kept)
    rows, columns = (b.iota(dtypes.S32, total.dims, axis) for axis in (rank - 2, rank - 1))
    return [b.select(b.compare("GE", rows, columns), total, c)]


@means(*on_gpus("_cholesky_update_ffi"))
def cholesky_update(call: Call) -> State:
    """(r, w) => the upper factor of r^T r + w w^T, by Givens rotations, and what they leave of w"""
    r, w = call.takes(2, 1)
    if not r.dtype.is_float or r.shape != w.array.with_dims((*w.dims, w.dims[-1])):
        raise Unsupported(f"needs a real matrix and a row for it, but has {r.shape} and {w.shape}")
    last = len(w.dims) - 1

    def rotate(b: Emitter, k: Instruction, state: State) -> State:
        r, w = state
        row = b.take(r, last, k)
        x, y = (b.take(vector, last, k) for vector in (row, w))
        cosine, sine = (b.broadcast(v, w.dims, range(last)) for v in _rotation(b, x, y))
        rotated = b.plus(b.multiply(cosine, row), b.multiply(sine, w))
        return [b.put(r, last, k, rotated), b.minus(b.multiply(cosine, w), b.multiply(sine, row))]

    return call.b.counted_loop(w.dims[-1], [r, w], rotate) if w.array.size else [r, w]


def _rotation(b: Emitter, x: Instruction, y: Instruction) -> tuple[Instruction, Instruction]:
    """The cosine and the sine that turn (x, y) onto the first axis, with no overflow."""
    turns = b.compare("NE", y, 0)
    larger = b.add(ops.Maximum(), b.add(ops.Abs(), x), b.add(ops.Abs(), y))
    x, y = b.divide(x, larger), b.divide(y, larger)
    length = b.add(ops.Sqrt(), b.plus(b.multiply(x, x), b.multiply(y, y)))
    return b.select(turns, b.divide(x, length), 1), b.select(turns, b.divide(y, length), 0)


@means(*on_gpus("_tridiagonal_solve_perturbed"))
def perturbed_solve(call: Call) -> State:
    op = ops.CustomCall("tridiagonal_solve_perturbed_ffi", api_version="API_VERSION_TYPED_FFI")
    return [call.b.emit(op, call.result(), *call.operands)]
