"""What the REPL holds: a module, its inputs and a device, with every earlier state for :undo."""

from __future__ import annotations

import dataclasses
import zlib
from typing import NamedTuple

import numpy as np

from hlotext.analysis.values import whole_signature
from hlotext.backend.registry import check_device
from hlotext.backend.support import with_devices
from hlotext.compiler import compile_module
from hlotext.data.inputs import made_up
from hlotext.ir import ops, verifier
from hlotext.ir.attributes import Array
from hlotext.ir.errors import HloError, Source, Span
from hlotext.ir.module import Computation, Instruction, Module
from hlotext.ir.shapes import Shape
from hlotext.passes.dce import remove_dead_instructions
from hlotext.runtime.executable import Executable, Options
from hlotext.runtime.memory import require_memory
from hlotext.syntax.parser import Parser, Scope
from hlotext.syntax.tree import read_tree


class State(NamedTuple):
    """Never changed in place, so that an earlier one stays whole."""

    module: Module | None = None
    helpers: tuple[Computation, ...] = ()
    """Computations that were entered before any instruction."""
    inputs: dict[str, Array] = {}  # noqa: RUF012
    device: str = "cpu"


class Workspace:
    def __init__(self) -> None:
        self.state = State()
        self._earlier: list[State] = []

    def snapshot(self) -> tuple[State, list[State]]:
        return self.state, list(self._earlier)

    def restore(self, snapshot: tuple[State, list[State]]) -> None:
        self.state, self._earlier = snapshot

    def change(self, state: State) -> None:
        self._earlier.append(self.state)
        self.state = state

    def undo(self) -> None:
        if not self._earlier:
            raise HloError("there is nothing to undo")
        self.state = self._earlier.pop()

    @property
    def module(self) -> Module:
        if self.state.module is None:
            raise HloError("there is no module yet: type an instruction, or :load a file")
        return self.state.module

    def choose_device(self, device: str) -> None:
        check_device(device)
        self.state = self.state._replace(device=device)

    def load(self, module: Module) -> None:
        self.change(State(module, device=self.state.device))

    def _computations(self) -> list[Computation]:
        module = self.state.module
        return (
            [*self.state.helpers, *(c for c in module.computations if c is not module.entry)]
            if module
            else list(self.state.helpers)
        )

    def define(self, source: Source) -> list[Computation]:
        parser = Parser(source, {c.name: c for c in self._computations()})
        nodes = read_tree(Span(source, 0, len(source.text)), "module").computations
        defined = [parser.computation(node) for node in nodes]
        verifier.verify(Module("helpers", defined[-1], declared=defined))
        if module := self.state.module:
            declared = [c for c in module.declared if c is not module.entry] + defined
            self.change(self.state._replace(module=dataclasses.replace(module, declared=declared)))
        else:
            self.change(self.state._replace(helpers=(*self.state.helpers, *defined)))
        return defined

    def append(self, source: Source) -> Instruction:
        """Adds an instruction to the entry, as its new root."""
        old, scope = self.state.module, Scope()
        scope.instructions = list(old.entry.instructions) if old else []
        scope.names = {i.name: i for i in scope.instructions}
        node = read_tree(Span(source, 0, len(source.text)), "lone")
        root = Parser(source, {c.name: c for c in self._computations()}).instruction(node, scope)
        if node.target is None:
            root.name = next(
                name for n in range(len(scope.names) + 1) if (name := f"_{n}") not in scope.names
            )
        entry = Computation(old.entry.name if old else "main", scope.instructions, root)
        module = dataclasses.replace(
            old or Module("repl", entry), entry=entry, declared=self._computations()
        )
        module.forget_signature()
        verifier.verify(module)
        self.change(self.state._replace(module=module, helpers=()))
        return root

    def parameters(self) -> list[tuple[str, Shape]]:
        return whole_signature(with_devices(self.module)).parameters

    def arguments(self) -> list[Array]:
        """A parameter that was not set has made-up values, which depend only on its name."""
        parameters, inputs = self.parameters(), self.state.inputs
        require_memory(sum(shape.nbytes for _, shape in parameters))
        return [
            inputs[name]
            if name in inputs
            else made_up(np.random.default_rng(zlib.crc32(name.encode())), shape)
            for name, shape in parameters
        ]

    def unset_parameters(self) -> list[str]:
        return [name for name, _ in self.parameters() if name not in self.state.inputs]

    def compile(self) -> Executable:
        return compile_module(self.module, self.state.device, Options())

    def value_of(self, instruction: Instruction) -> tuple[list[Array], bool]:
        """Its arrays, from the interpreter, and whether made-up inputs went into them."""
        entry = dataclasses.replace(self.module.entry, root=instruction).clone()
        remove_dead_instructions(entry)
        run = compile_module(
            dataclasses.replace(self.module, entry=entry, declared=[]), "interpreter", Options()
        )
        read = {entry.root, *(x for i in entry.instructions for x in i.operands)}
        names = {i.name for i in read if isinstance(i.op, ops.Parameter)}
        return run.run(self.arguments()), any(
            name.partition("#")[0] in names for name in self.unset_parameters()
        )
