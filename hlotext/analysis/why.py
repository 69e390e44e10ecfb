"""Says why two instructions are, or are not, in one kernel."""

from __future__ import annotations

from collections.abc import Iterator

from hlotext.analysis.sources import find_instruction
from hlotext.backend.registry import target_of
from hlotext.ir import ops
from hlotext.ir.module import Computation, Instruction, Module
from hlotext.passes.fusion.graph import Graph, Info
from hlotext.passes.fusion.nests import NestFusion
from hlotext.passes.fusion.rows import RowFusion
from hlotext.passes.pipeline import Pipeline
from hlotext.passes.queries import control_computations
from hlotext.target import Target


def why_not_fused(module: Module, first: str, second: str, device: str = "cpu") -> str:
    """The reason, as a sentence or two. It also says so if they are fused."""
    originals = [find_instruction(module, name)[1] for name in (first, second)]
    pipeline = Pipeline(module.clone(), target_of(device), ["constant-folding"])
    pipeline.run_until_fusion()
    places = [_survivor(pipeline.module, original) for original in originals]
    if not places[0] or not places[1]:
        gone = originals[bool(places[0])].name
        return f"{gone} is simplified away before fusion, or is part of a reducer"
    (computation, a), (other, b) = places[0], places[1]
    if computation is not other:
        return (
            f"{a.name} and {b.name} are not fused: a loop or a branch holds one but not the other"
        )
    a, b = sorted((a, b), key=computation.instructions.index)
    return _explain(computation, a, b, pipeline.target)


def _survivor(module: Module, original: Instruction) -> tuple[Computation, Instruction] | None:
    found = [
        (computation, i)
        for computation in control_computations(module)
        for i in computation.instructions
        if (i.span == original.span if original.span else i.name == original.name)
    ]
    return next(
        (pair for pair in found if pair[1].name == original.name), found[-1] if found else None
    )


def _explain(computation: Computation, a: Instruction, b: Instruction, target: Target) -> str:
    nests, pair = NestFusion(computation, target), f"{a.name} and {b.name}"
    groups = dict.fromkeys(nests.group_of.values())
    homes = [
        [
            g
            for g in groups
            if x in (nests.contents(g) if g.members[0] in nests.anchors.reasons else g.members)
        ]
        for x in (a, b)
    ]
    if set(homes[0]) & set(homes[1]):
        return f"{pair} are fused: they are in one loop nest"
    for x in (a, b):
        if x not in nests.anchors.reasons and x not in nests.anchors.inlined:
            return (
                f"{pair} are not fused: {x.name} is a {x.opcode}, which no generated loop computes"
            )
    sides = [[i for group in found for i in group.members] for found in homes]
    reasons = list(_refusals(nests, *sides))
    if a in nests.anchors.reasons and any(a in nests.anchors.reads.get(i, ()) for i in sides[1]):
        reasons.insert(
            0, f"{a.name} is not computed inside its users, because {nests.anchors.reasons[a]}"
        )
    nests.apply()
    rows = RowFusion(computation, target)
    kernels = [[i for i in computation.instructions if _holds(i, x)] for x in (a, b)]
    if {rows.group_of[i] for i in kernels[0]} & {rows.group_of[i] for i in kernels[1]}:
        return f"{pair} are fused: they are in one kernel, in separate loops over the same rows"
    members = [[m for i in found for m in rows.group_of[i].members] for found in kernels]
    reasons += [f"as for running them row by row, {reason}" for reason in _refusals(rows, *members)]
    neither = "neither reads the other directly, and they share no large operand"
    return "\n  ".join([f"{pair} are not fused:", *(reasons or [neither])])


def _holds(kernel: Instruction, x: Instruction) -> bool:
    inside = kernel.op.calls.instructions if isinstance(kernel.op, ops.Fusion) else [kernel]
    return any((i.name, i.op, i.span) == (x.name, x.op, x.span) for i in inside)


def _refusals(
    graph: Graph[Info], left: list[Instruction], right: list[Instruction]
) -> Iterator[str]:
    pairs = [(x, y) for a, b in ((left, right), (right, left)) for x in a for y in b]
    yield from dict.fromkeys(graph.refusals[pair] for pair in pairs if pair in graph.refusals)
