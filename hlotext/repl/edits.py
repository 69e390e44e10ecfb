"""What typed text makes of a module. Each edit gives a new one, and leaves the old one whole."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence

from hlotext.ir import ops, verifier
from hlotext.ir.errors import HloError, Source, Span, suggestion
from hlotext.ir.module import Computation, Instruction, Module
from hlotext.ir.shapes import AnyShape, Shape
from hlotext.syntax.parser import Parser, Scope
from hlotext.syntax.scanner import NAME
from hlotext.syntax.tree import read_tree

_OWNER = re.compile(rf"\s*(?:ROOT\s+)?(%?({NAME})/)%?{NAME}\s*=")
"""`body/x = ...` says whose x is meant."""


class Typed:
    """One instruction's text, which may be read in any computation."""

    def __init__(self, source: Source) -> None:
        self.owner = None
        if prefix := _OWNER.match(text := source.text):
            self.owner, (start, end) = prefix[2], prefix.span(1)
            source = Source(source.name, text[:start] + " " * (end - start) + text[end:])
        self._source = source
        self._node = node = read_tree(Span(source, 0, len(source.text)), "lone")
        self.name: str | None = node.target.value[0] if node.target else None
        self.is_root = bool(node.target and node.target.value[1])

    def read(
        self, others: Sequence[Instruction], callees: Sequence[Computation]
    ) -> list[Instruction]:
        """The operands that are written in place, and then the instruction."""
        scope = Scope()
        scope.names = {i.name: i for i in others}
        scope.replaced = self.name
        Parser(self._source, {c.name: c for c in callees}).instruction(self._node, scope)
        if self.name is None:
            free = (f"_{n}" for n in itertools.count() if f"_{n}" not in scope.names)
            scope.instructions[-1].name = next(free)
        return scope.instructions


def start_module(typed: Typed, helpers: Sequence[Computation]) -> Module:
    if typed.owner:
        raise HloError("there is no module yet; type the computation again to change it")
    instructions = typed.read([], helpers)
    entry = Computation("main", instructions, instructions[-1])
    module = Module("repl", entry, declared=list(helpers))
    verifier.verify(module)
    return module


def enter_instruction(old: Module, typed: Typed) -> tuple[Module, Computation, Instruction]:
    """It replaces the instruction of its name, or else is added as the entry's root."""
    module = old.clone()
    module.declared = [c for c in module.computations if c is not module.entry]
    home = _home(module, typed)
    made = typed.read(home.instructions, _callable_from(home, module))
    for instruction in made:
        verifier.verify_instruction(instruction)
    new = made[-1]
    replaced = next((i for i in home.instructions if i.name == typed.name), None)
    if replaced:
        _replace(module, home, replaced, made, typed.is_root)
    else:
        home.instructions += made
        home.root = new if typed.is_root or home is module.entry else home.root
        verifier.verify(module)
    if _signature(module) != _signature(old):
        module.forget_signature()
    return module, home, new


def _home(module: Module, typed: Typed) -> Computation:
    """The entry, unless the name or the operands show that another computation is meant."""
    if typed.owner:
        named = {c.name: c for c in module.computations}
        if typed.owner not in named:
            hint = suggestion(typed.owner, named)
            raise HloError(f"there is no computation named {typed.owner}{hint}")
        return named[typed.owner]
    homes = [c for c in module.computations if any(i.name == typed.name for i in c.instructions)]
    if not homes or module.entry in homes:
        return module.entry
    if not re.search(
        r"\.\d+$", typed.name or ""
    ):  # Nobody gives a new instruction one of XLA's names.
        with contextlib.suppress(HloError):
            typed.read(module.entry.instructions, module.declared)
            return module.entry
    if homes[1:]:
        example = f"{homes[0].name}/{typed.name} = ..."
        raise HloError(f"{len(homes)} computations have a {typed.name}; pick one, as in {example}")
    return homes[0]


def _callable_from(home: Computation, module: Module) -> list[Computation]:
    """No call may lead back to its own computation."""
    callers = {home, module.entry}
    for computation in module.computations:
        if not callers.isdisjoint(computation.callees()):
            callers.add(computation)
    return [c for c in module.computations if c not in callers]


def _signature(module: Module) -> list[AnyShape]:
    return [x.shape for x in (*module.entry.parameters, module.entry.root)]


def _replace(
    module: Module, home: Computation, old: Instruction, made: list[Instruction], is_root: bool
) -> None:
    new, later = made[-1], {old: None}
    for i in home.instructions:
        if any(x in later for x in (*i.operands, *i.control_predecessors)):
            later[i] = None
    for x in (x for i in made for x in (*i.operands, *i.control_predecessors) if x in later):
        path = "itself" if x is old else f"{x.name}, which is computed from {old.name}"
        raise HloError(f"{old.name} cannot be computed from {path}", new.span)
    users = list(later)[1:]
    home.instructions = _reordered(home.instructions, old, made, later)
    home.root = new if is_root or home.root is old else home.root
    for user in users:
        user.operands = tuple(new if x is old else x for x in user.operands)
        user.control_predecessors = tuple(new if x is old else x for x in user.control_predecessors)
    if "metadata" in old.annotations:
        new.annotations = {"metadata": old.annotations["metadata"], **new.annotations}
    if home is module.entry and not isinstance(new.op, ops.Parameter):
        for number, parameter in enumerate(home.parameters):
            parameter.op = ops.Parameter(number)
    with _explained(f"{old.name} stays as it was: as {new.shape} it breaks a user"):
        for user in users:
            _follow(user)
    with _explained(f"{old.name} stays as it was"):
        verifier.verify(module)


def _reordered(
    instructions: list[Instruction],
    old: Instruction,
    made: list[Instruction],
    later: Mapping[Instruction, None],
) -> list[Instruction]:
    """The new ones stand where the old one did, or else just after the last that they read."""
    needed = {old, *(x for i in made for x in (*i.operands, *i.control_predecessors))}
    end = 1 + max(n for n, i in enumerate(instructions) if i in needed)
    moved = [i for i in instructions[:end] if i in later and i is not old]
    return [*(i for i in instructions[:end] if i not in later), *made, *moved, *instructions[end:]]


def _follow(user: Instruction) -> None:
    """Gives it the shape that its operands now call for."""
    try:
        verifier.verify_instruction(user)
    except HloError:
        stated = user.shape
        if isinstance(user.op, ops.Convert) and isinstance(user.operands[0].shape, Shape):
            user.shape = user.operands[0].shape.with_dtype(user.dtype)
            return
        with contextlib.suppress(HloError):
            user.shape = verifier.infer_shape(user, None)
            return
        verifier.infer_shape(user, stated)  # Its reason is better than that the shapes differ.
        raise


@contextlib.contextmanager
def _explained(context: str) -> Iterator[None]:
    try:
        yield
    except HloError as error:
        raise HloError(f"{context}: {error.message}", error.at, error.note) from None


def read_computations(source: Source, known: Sequence[Computation]) -> list[Computation]:
    nodes = read_tree(Span(source, 0, len(source.text)), "module").computations
    names = {node.head.value[0] for node in nodes}
    parser = Parser(source, {c.name: c for c in known if c.name not in names})
    return [parser.computation(node) for node in nodes]


def with_computations(old: Module, source: Source) -> tuple[Module, list[Computation]]:
    """Each replaces the computation of its name, and callers follow."""
    module = old.clone()
    module.declared = [c for c in module.computations if c is not module.entry]
    named = {c.name: c for c in module.computations}
    defined = read_computations(source, module.declared)
    for new in defined:
        if (replaced := named.get(new.name)) is None:
            module.declared.append(new)
            continue
        if not set(new.callees()) <= {*_callable_from(replaced, module), *defined}:
            raise HloError(f"{new.name} would call itself", new.span)
        replaced.instructions, replaced.root, replaced.span = new.instructions, new.root, new.span
        for i in (i for c in defined for i in c.instructions if new in i.op.callees):
            i.op = i.op.map_callees(lambda c: named.get(c.name, c))
    verifier.verify(module)
    if _signature(module) != _signature(old):
        module.forget_signature()
    return module, defined
