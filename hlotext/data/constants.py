"""Gives a module constants that its text does not hold."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from hlotext.data.inputs import made_up, parameter_number
from hlotext.ir import ops
from hlotext.ir.aliases import Alias, array_aliases, set_array_aliases
from hlotext.ir.attributes import Literal
from hlotext.ir.emitter import Emitter
from hlotext.ir.errors import HloError, suggestion
from hlotext.ir.module import Instruction, Module
from hlotext.ir.shapes import AnyShape, Shape
from hlotext.passes.queries import is_elided
from hlotext.passes.rewriter import Rewriter, RuleSet
from hlotext.runtime.arguments import to_array
from hlotext.runtime.executable import Signature


def fill_constants(module: Module, seed: int) -> Module:
    """A copy in which the constants that a dump left out have made-up values."""
    generator, rules = np.random.default_rng(seed), RuleSet()

    def filled(literal: Literal, shape: AnyShape) -> Literal:
        if isinstance(shape, Shape):
            return Literal(made_up(generator, shape)) if literal.value is None else literal
        assert isinstance(literal.value, tuple)
        return Literal(tuple(map(filled, literal.value, shape.elements)))

    @rules.on(ops.Constant)
    def fill(b: Rewriter, root: Instruction, op: ops.Constant) -> Instruction | None:
        if not is_elided(op.literal):
            return None
        return b.emit(ops.Constant(filled(op.literal, root.shape)), root.shape)

    module = module.clone()
    rules(module)
    return module


def freeze(module: Module, values: Mapping[str, Any]) -> Module:
    """A copy with these parameters as constants. The other arrays stay, flat and in order."""
    parameters, arrays = Signature.of(module).parameters, {}
    for key, value in values.items():
        number = parameter_number(key, parameters)
        if number is None:
            hint = suggestion(key, [name for name, _ in parameters])
            raise HloError(f"the module has no parameter {key} to freeze{hint}")
        name, shape = parameters[number]
        arrays[number] = np.array(to_array(value, f"parameter {name}", shape))
    b, leaves = Emitter(), list[Instruction]()
    for number, (name, shape) in enumerate(parameters):
        leaves.append(b.constant(arrays[number]) if number in arrays else b.parameter(shape))
        leaves[-1].name = name.replace("#", ".")
    flat, frozen = iter(leaves), module.clone()
    arguments = [
        b.nest(p.shape, [next(flat) if x.dtype.has_data else b.zeros(x) for x in p.shape.leaves()])
        for p in module.entry.parameters
    ]
    frozen.entry = b.finish(module.entry.name, b.inline(frozen.entry, arguments))
    frozen.declared = []
    frozen.forget_signature()
    kept = {old: new for new, old in enumerate(n for n in range(len(leaves)) if n not in arrays)}
    set_array_aliases(
        frozen,
        [Alias(a.result, kept[a.argument]) for a in array_aliases(module) if a.argument in kept],
    )
    return frozen
