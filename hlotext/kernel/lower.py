"""Turns a fusion, or an instruction that stands alone, into a kernel."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable

from hlotext.ir import ops
from hlotext.ir.dtypes import U8
from hlotext.ir.module import Instruction, Module
from hlotext.kernel.fourier import lower_fft
from hlotext.kernel.index import Axis
from hlotext.kernel.nests import copy_nest, lower_nest
from hlotext.kernel.program import Buffer, Kernel, Role
from hlotext.kernel.sequences import SequenceLowering
from hlotext.kernel.values import buffer_for
from hlotext.passes.fusion import roles
from hlotext.passes.queries import work_of
from hlotext.target import Target

_NAME_LENGTH = 40
"""Of an instruction's name in its kernel's, so that a listing stays readable."""


def lower_module(
    module: Module, target: Target, calls_library: Callable[[Instruction, Target], bool]
) -> dict[Instruction, Kernel]:
    """The kernel of each instruction that has one. Equal instructions share theirs."""
    kernels, made = {}, dict[Hashable, Kernel]()
    for i in work_of(module):
        if not calls_library(i, target):
            if (key := structure_of(i)) not in made:
                made[key] = lower(i, kernel_name(i, len(made)), target)
            kernels[i] = made[key]
    return kernels


def structure_of(instruction: Instruction) -> Hashable:
    """Equal for instructions that lower to the same kernel."""
    if not isinstance(instruction.op, ops.Fusion):
        return instruction.op, instruction.shape, tuple([x.shape for x in instruction.operands])
    body = instruction.op.calls.instructions
    number = {i: n for n, i in enumerate(body)}
    steps = [
        (
            structure_of(i) if isinstance(i.op, ops.Fusion) else i.op,
            i.shape,
            *map(number.get, i.operands),
        )
        for i in body
    ]
    return roles.rows_of(instruction), number[instruction.op.calls.root], *steps


def lower(instruction: Instruction, name: str, target: Target) -> Kernel:
    body = roles.body_of(instruction)
    sources = [*body.parameters, *roles.inner_constants(instruction)]
    inputs = [buffer_for(f"in{n}", x.array, Role.INPUT) for n, x in enumerate(sources)]
    leaves = instruction.shape.leaves()
    outputs = [buffer_for(f"out{n}", leaf, Role.OUTPUT) for n, leaf in enumerate(leaves)]
    kernel = Kernel(name, inputs, outputs, [], updates=roles.updates_of(instruction))
    if isinstance(instruction.op, ops.Fft):
        lower_fft(instruction, instruction.op, kernel)
    elif sizes := roles.rows_of(instruction):
        pairs = zip(("batch", "row")[-len(sizes) :], sizes, strict=True)
        kernel.rows = tuple(Axis(*pair) for pair in pairs if pair[1] > 1)
        SequenceLowering(kernel, sources, target).lower(instruction)
    else:
        kernel.stages += lower_nest(body, inputs, outputs, (), target)
    return kernel


def kernel_name(instruction: Instruction, number: int) -> str:
    """An identifier in LLVM IR and in C, whatever the user called the instruction."""
    return f"k{number}_{re.sub(r'[^A-Za-z0-9]+', '_', instruction.name)[:_NAME_LENGTH]}"


def copy_kernel(nbytes: int) -> Kernel:
    source = Buffer("source", U8, nbytes, Role.INPUT)
    target = Buffer("target", U8, nbytes, Role.OUTPUT)
    return Kernel(f"copy_{nbytes}", [source], [target], [copy_nest(source, target)])
