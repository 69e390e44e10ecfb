"""Joins two matrix products and the work on each row between them, as in attention.

Nothing is rewritten. A card's schedule streams such a kernel over the keys, so that the scores only
ever exist in registers.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from hlotext.ir import ops
from hlotext.ir.module import Computation, Instruction, Module
from hlotext.ir.patterns import simple_reducer
from hlotext.passes.fusion import roles
from hlotext.passes.fusion.graph import Graph, Group
from hlotext.passes.fusion.row_locality import shares_of_inputs, shares_of_operand
from hlotext.passes.queries import control_computations
from hlotext.target import Target

Users = Mapping[Instruction, Sequence[Instruction]]

WIDEST_HEAD = 128
"""A thread holds half as many queries' terms and half as many sums, of its 255 registers."""
_SHORTEST_SIDE = 16
"""The rows of one mma.sync."""
_MOST_KEYS_FOR_EACH_ROW = 16
"""Only rows are spread over the card. With fewer, a library's products fill more of it."""
_MOST_BETWEEN = 16
"""Instructions. A softmax with a mask and dropout is under ten nests and their elements."""


def fuse_attention(module: Module, target: Target) -> bool:
    if "mma" not in target.features:
        return False
    changed = False
    for computation in control_computations(module):
        if dots := [i for i in computation.instructions if _may_stream(i, target)]:
            users = {**computation.users(), computation.root: []}
            chains = list(filter(None, (_chain_from(dot, users, target) for dot in dots)))
            changed |= bool(chains) and _Chains(computation, chains).apply()
    return changed


def _may_stream(dot: Instruction, target: Target) -> bool:
    is_product = roles.is_matrix_product(dot) and roles.suits_tensor_cores(dot, target)
    return is_product and min(roles.dot_sizes(dot)[1:]) >= _SHORTEST_SIDE


def _chain_from(first: Instruction, users: Users, target: Target) -> list[Instruction] | None:
    """All that reads the scores, up to one product that sums over the keys."""
    batch, queries, keys, depth = roles.dot_sizes(first)
    rows, chain = batch * queries, [first]
    if depth > WIDEST_HEAD or not depth <= keys <= _MOST_KEYS_FOR_EACH_ROW * rows:
        return None
    for i in chain:
        is_last = i is not first and isinstance(i.op, ops.Dot)
        if not is_last and any(x.size > rows for x in i.shape.leaves()):
            chain += [x for x in dict.fromkeys(users[i]) if x not in chain]
            if not users[i] or len(chain) > _MOST_BETWEEN:
                return None
    chain += _row_steps(chain, users, rows)
    dots = [i for i in chain[1:] if isinstance(i.op, ops.Dot)]
    if len(dots) != 1 or not _may_stream(last := dots[0], target) or last.operands[1] in chain:
        return None
    own_batch, own_queries, width, length = roles.dot_sizes(last)
    fits = (own_batch, own_queries, length) == (batch, queries, keys) and width <= WIDEST_HEAD
    between = [i for i in chain if i not in (first, last)]
    if not fits or shares_of_operand(last, 0) % rows or any(last in i.operands for i in between):
        return None
    return chain if all(_keeps_to_rows(i, chain, rows, keys) for i in between) else None


def _row_steps(chain: list[Instruction], users: Users, rows: int) -> list[Instruction]:
    """What turns one value of each row into another, on the way back into the chain."""
    steps = [
        x for i in chain for x in users[i] if x not in chain and x.shape.leaves()[0].size == rows
    ]
    return [x for x in dict.fromkeys(steps) if any(user in chain for user in users[x])]


def _keeps_to_rows(i: Instruction, chain: list[Instruction], rows: int, keys: int) -> bool:
    if any(
        leaf.size not in (rows, rows * keys) or leaf.dtype.is_complex for leaf in i.shape.leaves()
    ):
        return False
    if isinstance(i.op, ops.GetTupleElement | ops.Reshape):
        return True
    is_nest = i.op.kind != "kCustom" if isinstance(i.op, ops.Fusion) else roles.is_kernel_op(i)
    body = roles.body_of(i)
    if not is_nest or roles.updates_of(i) or isinstance(body.root.op, ops.Sort | ops.Concatenate):
        return False
    for hero in filter(roles.has_own_loop, body.instructions):
        is_simple = isinstance(hero.op, ops.Reduce) and simple_reducer(hero.op.to_apply)
        if not is_simple or shares_of_operand(hero, 0) != rows:
            return False
    shares = shares_of_inputs(body.instructions, roles.outputs_of(body))
    pairs = zip(body.parameters, i.operands, strict=True)
    return all(shares.get(inner, 0) % rows == 0 for inner, x in pairs if x in chain)


class _Chains(Graph[Instruction]):
    """A group's description is the first product of its chain."""

    def __init__(self, computation: Computation, chains: Sequence[list[Instruction]]) -> None:
        super().__init__(computation)
        first_of = dict[Instruction, Instruction]()
        for chain in chains:
            if first_of.keys().isdisjoint(chain):
                first_of |= dict.fromkeys(chain, chain[0])
        self._sizes = {chain[0]: len(chain) for chain in chains}
        for i in computation.instructions:
            self.add([i], first_of.get(i), dict.fromkeys(i.operands))

    def combine(self, first: Group[Instruction], second: Group[Instruction]) -> Instruction | str:
        return (
            first.info if first.info and first.info is second.info else "they are not one attention"
        )

    def describe(self, group: Group[Instruction]) -> tuple[str, Mapping[str, Any]] | None:
        if group.info is None or len(group.members) < self._sizes[group.info]:
            return None
        batch, queries, _, _ = roles.dot_sizes(group.info)
        return "kCustom", roles.rows_annotation((batch, queries) if batch > 1 else (queries,))
