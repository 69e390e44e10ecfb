"""Says why two instructions are, or are not, in one kernel."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any

from hlotext.analysis.sources import find_instruction
from hlotext.compiler import target_of
from hlotext.ir import ops
from hlotext.ir.errors import Source, Span
from hlotext.ir.module import Computation, Instruction, Module, callees_first
from hlotext.passes import cost
from hlotext.passes.fusion import roles
from hlotext.passes.fusion.graph import Graph
from hlotext.passes.fusion.loops import plan_loop
from hlotext.passes.fusion.nests import NestFusion
from hlotext.passes.fusion.rows import RowFusion
from hlotext.passes.pipeline import Pipeline
from hlotext.passes.queries import control_computations
from hlotext.target import Target

_GRAPHS = ((RowFusion, "as for running them row by row, "),)
"""The passes that join loop nests, in their order, each with the start of its reasons."""


def why_not_fused(module: Module, first: str, second: str, device: str = "cpu") -> str:
    """The reason, as a sentence or two. It also says so if they are fused.

    For a module that has fusions, it tells what the text does, and then what hlotext would do.
    """
    pair = [find_instruction(module, name)[1] for name in (first, second)]
    names = f"{pair[0].name} and {pair[1].name}"
    is_fused, reason = _after_compiling(module, (first, second), target_of(device))
    kernels = _kernels_in(module)
    if not any(isinstance(kernel.op, ops.Fusion) for kernel in kernels):
        return f"{names} are {'fused' if is_fused else 'not fused'}:{reason}"
    shared = [k for k, inside in kernels.items() if set(pair) <= inside]
    written = (
        f"are fused as the module is written: both are in {shared[0].name}"
        if shared
        else ("are not fused as the module is written: they are in separate kernels")
    )
    ours = "would fuse them" if is_fused else "would not fuse them"
    return f"{names} {written}\nhlotext fuses a module afresh, and {ours}:{reason}"


def _contents(i: Instruction) -> Iterator[Instruction]:
    """With all that is in it, if it is a fusion. That may be a whole loop."""
    yield i
    waiting = [i.op.calls] if isinstance(i.op, ops.Fusion) else []
    while waiting:
        for inner in waiting.pop().instructions:
            if not isinstance(inner.op, ops.Parameter):
                yield inner
            if isinstance(inner.op, ops.Fusion | ops.While | ops.Conditional):
                waiting += inner.op.callees


def _kernels_in(module: Module) -> dict[Instruction, set[Instruction]]:
    computations = module.computations
    calls = (i.op for c in computations for i in c.instructions)
    fused = set(callees_first([op.calls for op in calls if isinstance(op, ops.Fusion)]))
    return {i: set(_contents(i)) for c in computations if c not in fused for i in c.instructions}


def _after_compiling(module: Module, names: Sequence[str], target: Target) -> tuple[bool, str]:
    module = module.clone()
    pair = [find_instruction(module, name)[1] for name in names]
    # Passes keep an instruction's span on whatever they make of it, so a new one serves as a tag.
    tags = [Span(Source(i.name, ""), 0, 0) for i in pair]
    for i, tag in zip(pair, tags, strict=True):
        _tag(i, tag, pair)
    pipeline = Pipeline(module, target, ["constant-folding"])
    pipeline.run_until_fusion()
    homes = {i: c for c in control_computations(module) for i in c.instructions}
    sides = [[i for i in homes if i.span == tag] for tag in tags]
    for original, side in zip(pair, sides, strict=True):
        if not side:
            return False, f" {original.name} {_why_gone(original)}"
    a, b = _closest(sides[0], sides[1], homes)
    before = homes[a].clone()
    pipeline.run_fusion()
    for kernel in (i for c in control_computations(module) for i in c.instructions):
        if {a.name, b.name} <= {i.name for i in _contents(kernel)}:
            return True, f" {_how_fused(kernel, {a.name, b.name})}"
    if homes[a] is not homes[b]:
        return False, " a loop or a branch holds one but not the other"
    order = [i.name for i in before.instructions]
    reasons = Refusals(before, target).between(*sorted((a.name, b.name), key=order.index))
    return False, "".join(f"\n  {reason}" for reason in reasons)


def _tag(root: Instruction, tag: Span, pair: Sequence[Instruction]) -> None:
    """A call or a fusion stands for all that is in it, in a copy that no other call shares."""

    @functools.cache
    def tagged(callee: Computation) -> Computation:
        copy = callee if set(pair) & set(callee.instructions) else callee.clone()
        for inner in copy.instructions:
            if inner not in pair:
                visit(inner)
        return copy

    def visit(i: Instruction) -> None:
        i.span = tag
        if isinstance(i.op, ops.Call | ops.Fusion):
            i.op = i.op.map_callees(tagged)

    visit(root)


def _why_gone(i: Instruction) -> str:
    if isinstance(i.op, ops.Parameter | ops.Tuple | ops.GetTupleElement):
        return "only passes values on, so no kernel computes it"
    return "is simplified away or merged with an equal one before fusion, or is part of a reducer"


def _closest(
    left: list[Instruction], right: list[Instruction], homes: dict[Instruction, Computation]
) -> tuple[Instruction, Instruction]:
    """Of what two instructions have become, a pair where one reads the other, or else the last."""
    for sources, users in ((set(left), right), (set(right), left)):
        for user in users:
            for x in filter(sources.__contains__, user.operands):
                return x, user
    together = [x for x in right if homes[x] is homes[left[-1]]]
    return left[-1], (together or right)[-1]


def _how_fused(kernel: Instruction, names: set[str]) -> str:
    if loop := roles.loop_of(kernel):
        steps = (x for x in _contents(kernel) if x is not kernel and isinstance(x.op, ops.Fusion))
        if not any(names <= {i.name for i in _contents(step)} for step in steps):
            return f"they are steps of the loop {loop.name}, which is one kernel"
        return "they are in one loop nest"
    parts = kernel.op.calls.instructions if isinstance(kernel.op, ops.Fusion) else []
    nests = [{i.name for i in _contents(x)} for x in parts if isinstance(x.op, ops.Fusion)]
    if roles.rows_of(kernel) is None or any(names <= nest for nest in nests):
        return "they are in one loop nest"
    return "they are in one kernel, in separate loops over the same rows"


def refusals_of_loops(fused: Module, target: Target) -> dict[str, str]:
    """By its name, why a loop that is left is not one kernel."""
    steps = (i for c in control_computations(fused) for i in c.instructions)
    loops = [i for i in steps if isinstance(i.op, ops.While) and target.has_kernel_loops]
    plans = {loop.name: plan_loop(loop, target) for loop in loops}
    return {name: plan for name, plan in plans.items() if isinstance(plan, str)}


def refusals_between_kernels(
    unfused: Module, fused: Module, target: Target
) -> dict[tuple[str, str], list[str]]:
    """By the names of a kernel and of one that reads it, why the two are apart."""
    # A computation is known by its steps' names, which are unique.
    homes = {i.name: c for c in control_computations(unfused.clone()) for i in c.instructions}
    refusals = functools.cache(lambda computation: Refusals(computation, target))
    found: dict[tuple[str, str], list[str]] = {}
    for computation in control_computations(fused):
        for user in computation.instructions:
            for source, first, second in _reads(user):
                home = homes.get(first)
                if home and home is homes.get(second):
                    known = found.setdefault((source.name, user.name), [])
                    known += [x for x in refusals(home).between(first, second) if x not in known]
    return found


def _reads(kernel: Instruction) -> Iterator[tuple[Instruction, str, str]]:
    """Each kernel that it reads, with the instructions on both sides that the value passes."""
    if isinstance(kernel.op, cost.VIEWS):
        return
    for operand, reader in _readers(kernel):
        source = operand
        while isinstance(source.op, ops.GetTupleElement | ops.Reshape | ops.Bitcast):
            source = source.operands[0]
        if not isinstance(source.op, cost.VIEWS) and not isinstance(reader.op, ops.Tuple):
            yield source, _maker(operand).name, reader.name


def _readers(i: Instruction) -> Iterator[tuple[Instruction, Instruction]]:
    """Each operand, with an instruction inside all fusions that reads it."""
    if not isinstance(i.op, ops.Fusion):
        yield from ((x, i) for x in i.operands)
        return
    for x, reader in (pair for inner in i.op.calls.instructions for pair in _readers(inner)):
        if isinstance(x.op, ops.Parameter):
            yield i.operands[x.op.number], reader


def _maker(x: Instruction) -> Instruction:
    """The instruction inside all fusions that computes a value."""
    if isinstance(x.op, ops.Fusion):
        return _maker(x.op.calls.root)
    if isinstance(x.op, ops.GetTupleElement):
        whole = _maker(x.operands[0])
        return _maker(whole.operands[x.op.index]) if isinstance(whole.op, ops.Tuple) else whole
    return _maker(x.operands[0]) if isinstance(x.op, ops.Reshape | ops.Bitcast) else x


class Refusals:
    """Fuses a computation whose names are unique, and keeps the reasons for what stayed apart."""

    def __init__(self, computation: Computation, target: Target) -> None:
        self._named = {i.name: i for i in computation.instructions}
        nests = NestFusion(computation, target)
        self._anchors = nests.anchors
        self._graphs = [_Decisions(nests, "")]
        for kind, prefix in _GRAPHS:
            self._graphs.append(_Decisions(kind(computation, target), prefix))

    def between(self, first: str, second: str) -> list[str]:
        """`first` is the earlier of two instructions that are in different kernels."""
        a, anchors = self._named[first], self._anchors
        for x in (a, self._named[second]):
            if x not in anchors.reasons and x not in anchors.inlined:
                return [f"{x.name} is a {x.opcode}, which no generated loop computes"]
        reasons = [reason for graph in self._graphs for reason in graph.between(first, second)]
        readers = self._graphs[0].members.get(second, ())
        if a in anchors.reasons and any(a in anchors.reads.get(i, ()) for i in readers):
            reasons.insert(
                0, f"{first} is not computed inside its users, because {anchors.reasons[a]}"
            )
        return reasons or ["neither reads the other directly, and they share no large operand"]


class _Decisions:
    def __init__(self, graph: Graph[Any], prefix: str) -> None:
        self._refusals, self._prefix = graph.refusals, prefix
        self.members: dict[str, list[Instruction]] = {}
        """By an instruction's name, those of the groups that compute it."""
        for group in dict.fromkeys(graph.group_of.values()):
            inside = graph.contents(group) if graph.describe(group) else group.members
            for name in {x.name for i in inside for x in _contents(i)}:
                self.members.setdefault(name, []).extend(group.members)
        graph.apply()

    def between(self, first: str, second: str) -> list[str]:
        left, right = (self.members.get(name, ()) for name in (first, second))
        pairs = [(x, y) for a, b in ((left, right), (right, left)) for x in a for y in b]
        found = dict.fromkeys(self._refusals[pair] for pair in pairs if pair in self._refusals)
        return [self._prefix + reason for reason in found]
