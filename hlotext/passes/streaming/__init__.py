"""Streams the sums that a softmax weighs over blocks of keys, so that its scores never exist whole.

softmax.py finds them, this file decides whether and in what blocks, and online.py rewrites them.
"""

from __future__ import annotations

from hlotext.ir import dtypes
from hlotext.ir.module import Computation, Instruction, Module
from hlotext.passes.fusion.row_locality import MIN_PRODUCT_ROWS, is_row_product
from hlotext.passes.queries import Effects, control_computations
from hlotext.passes.streaming.online import OnlineSoftmax
from hlotext.passes.streaming.softmax import NoMatch, Softmax, is_peak, size_of
from hlotext.rounding import ceil_div
from hlotext.target import Target

_KEYS_IN_ROWS = 256
"""With heads of 64, a block's keys and values then take a quarter of the second-level cache."""
_LEAST_QUERIES = 64
"""For each thread and each matrix. Fewer would not pay for packing the keys and the values."""
_MOST_KEYS = 8192
"""A block then takes far longer than starting its kernels."""
_SCORE_BYTES = 4
"""Narrower scores are summed in f32 too."""


def stream_softmax(module: Module, target: Target) -> bool:
    if target.strict or target.warp:
        return False
    changed = False
    for computation in control_computations(module):
        for peak in [i for i in computation.instructions if is_peak(i) and _is_large(i, target)]:
            try:
                softmax = Softmax(peak, computation)
            except NoMatch:
                continue
            size = None if _rows_will_do(softmax, target) else _block_size(softmax, target)
            if size and _move_inputs_first(softmax, computation):
                OnlineSoftmax(softmax, size).rewrite(computation)
                changed = True
    return changed


def _is_large(peak: Instruction, target: Target) -> bool:
    """Smaller scores stay in the last cache, together with their weights."""
    return peak.operands[0].array.size * _SCORE_BYTES > target.l3_bytes // 2


def _rows_will_do(softmax: Softmax, target: Target) -> bool:
    """Whether row-fusion takes it as it is written, which needs no rescaling and less code."""
    weighted = [x for x in softmax.sums if x.values]
    values = [*softmax.products, *(x.result for x in weighted)]
    labels, rows = (*softmax.rows, softmax.key), softmax.rows
    is_in_order = all(x.labels[: len(rows)] == rows for x in values) and all(
        x.labels == labels for x in softmax.parts if len(x.labels) == len(labels)
    )
    return not values or (
        is_in_order and all(is_row_product(x.instruction, target) for x in values)
    )


def _block_size(softmax: Softmax, target: Target) -> int | None:
    """Small with many queries, where each thread runs the whole loop for a few rows at a time.

    Otherwise each step of the loop is a kernel for all rows, whose scores should stay in a cache.
    None if that would be all the scores.
    """
    rows, keys = size_of(softmax.rows), softmax.key.size
    queries, step = rows // size_of(softmax.batch), target.micro_tile_width(dtypes.F32)
    if queries >= _LEAST_QUERIES and rows >= _LEAST_QUERIES * target.threads:
        operands = [x.keys for x in softmax.products.values()] + [x.values for x in softmax.sums]
        matrix = max(x.instruction.array.size for x in operands if x) // size_of(softmax.batch)
        fitting = target.l2_bytes // 2 * keys // (max(matrix, 1) * _SCORE_BYTES)
        most = min(max(fitting // step, 1) * step, _KEYS_IN_ROWS)
    else:
        most = min(max(target.l3_bytes // 4 // (rows * _SCORE_BYTES), step), _MOST_KEYS)
        if most >= keys and queries < MIN_PRODUCT_ROWS:
            return None
    even = ceil_div(keys, ceil_div(keys, most))
    return min(ceil_div(even, step) * step, keys)


def _move_inputs_first(softmax: Softmax, computation: Computation) -> bool:
    """The loop takes the peak's place, but the values may be written after that."""
    instructions = computation.instructions
    end = 1 + max(instructions.index(x.result.instruction) for x in softmax.sums)
    moved = [i for i in instructions[:end] if i in softmax.later]
    if any(map(Effects().of, moved)) or any(i.control_predecessors for i in instructions):
        return False
    instructions[:end] = [i for i in instructions[:end] if i not in softmax.later] + moved
    return True
