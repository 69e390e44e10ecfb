"""Turns a fusion, or an instruction that stands alone, into a kernel."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Sequence

from hlotext.ir import ops
from hlotext.ir.dtypes import U8
from hlotext.ir.module import Computation, Instruction, Module
from hlotext.ir.shapes import Shape
from hlotext.kernel import index, values
from hlotext.kernel.axes import axes_over, simplify_axes
from hlotext.kernel.elements import Elements, clamped_start
from hlotext.kernel.expr import Load
from hlotext.kernel.index import Axis, Position
from hlotext.kernel.program import Buffer, Kernel, Nest, Reduction, Role, Stage, Store
from hlotext.kernel.reductions import domain_of, lower_reduction
from hlotext.kernel.reordering import lower_scatter, lower_sort, stores_of
from hlotext.passes.fusion import roles
from hlotext.passes.queries import work_of
from hlotext.target import Target


def lower_module(
    module: Module, target: Target, calls_library: Callable[[Instruction, Target], bool]
) -> dict[Instruction, Kernel]:
    """The kernel of each instruction that has one. Equal instructions share theirs."""
    kernels, made = {}, dict[Hashable, Kernel]()
    for i in work_of(module):
        if not calls_library(i, target):
            if (key := structure_of(i)) not in made:
                made[key] = lower(i, kernel_name(i, len(made)))
            kernels[i] = made[key]
    return kernels


def body_of(instruction: Instruction) -> Computation:
    if isinstance(instruction.op, ops.Fusion):
        return instruction.op.calls
    parameters = tuple(
        Instruction(x.name, x.shape, ops.Parameter(n)) for n, x in enumerate(instruction.operands)
    )
    root = Instruction(instruction.name, instruction.shape, instruction.op, parameters)
    return Computation(instruction.name, [*parameters, root], root)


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


def lower(instruction: Instruction, name: str) -> Kernel:
    body = body_of(instruction)
    inputs = [buffer_for(f"in{n}", p.array, Role.INPUT) for n, p in enumerate(body.parameters)]
    leaves = instruction.shape.leaves()
    outputs = [buffer_for(f"out{n}", leaf, Role.OUTPUT) for n, leaf in enumerate(leaves)]
    kernel = Kernel(name, inputs, outputs, [])
    if sizes := roles.rows_of(instruction):
        _lower_rows(kernel, body, sizes)
        return kernel
    kernel.stages = _lower_nest(body, inputs, outputs, ())
    for number, target in enumerate(body.root.operands[: roles.updated_operands(body.root)]):
        assert isinstance(target.op, ops.Parameter)
        kernel.updates[number] = target.op.number
    return kernel


def kernel_name(instruction: Instruction, number: int) -> str:
    """An identifier in LLVM IR and in C, whatever the user called the instruction."""
    return f"k{number}_{re.sub(r'[^A-Za-z0-9]+', '_', instruction.name)[:40]}"


def copy_kernel(nbytes: int) -> Kernel:
    axis = Axis("i", nbytes)
    source = Buffer("source", U8, nbytes, Role.INPUT)
    target = Buffer("target", U8, nbytes, Role.OUTPUT)
    nest = Nest((axis,), (Store(target, axis.index, Load(source, axis.index)),))
    return Kernel(f"copy_{nbytes}", [source], [target], [nest])


def buffer_for(name: str, shape: Shape, role: Role) -> Buffer:
    size = shape.size * values.part_count(shape.dtype)
    return Buffer(name, values.storage_type(shape.dtype), size, role)


def _outputs_of(body: Computation) -> Sequence[Instruction]:
    return body.root.operands if isinstance(body.root.op, ops.Tuple) else [body.root]


def _lower_rows(kernel: Kernel, body: Computation, sizes: Sequence[int]) -> None:
    names = ("batch", "row")[-len(sizes) :]
    kernel.rows = tuple(Axis(*pair) for pair in zip(names, sizes, strict=True) if pair[1] > 1)
    places = {_source(x): out for x, out in zip(_outputs_of(body), kernel.outputs, strict=True)}
    places |= {(p, 0): buffer for p, buffer in zip(body.parameters, kernel.inputs, strict=True)}
    for i in body.instructions:
        if isinstance(i.op, ops.Parameter | ops.Tuple | ops.GetTupleElement):
            continue
        leaves = i.shape.leaves()
        for number, leaf in enumerate(leaves):
            if (i, number) not in places:
                places[i, number] = buffer_for(f"local{len(kernel.locals)}", leaf, Role.LOCAL)
                kernel.locals.append(places[i, number])
        inputs = [places[_source(x)] for x in i.operands]
        outputs = [places[i, number] for number in range(len(leaves))]
        kernel.stages += _lower_nest(body_of(i), inputs, outputs, kernel.rows)


def _source(x: Instruction) -> tuple[Instruction, int]:
    return (x.operands[0], x.op.index) if isinstance(x.op, ops.GetTupleElement) else (x, 0)


def _lower_nest(
    body: Computation, inputs: list[Buffer], outputs: list[Buffer], rows: tuple[Axis, ...]
) -> list[Stage]:
    elements, root = Elements(dict(zip(body.parameters, inputs, strict=True))), body.root
    if isinstance(root.op, ops.Sort):
        return [lower_sort(root, root.op, elements, outputs)]
    if isinstance(root.op, ops.Scatter):
        return [lower_scatter(root, root.op, elements, outputs)]
    if isinstance(root.op, ops.DynamicUpdateSlice):
        nests = [_update(root, elements, outputs[0])]
    elif isinstance(root.op, ops.Concatenate):
        nests = _parts(root, root.op.dimensions[0], elements, outputs[0], rows)
    elif heroes := list(filter(roles.has_own_loop, body.instructions)):
        nests = [_reducing(heroes, _outputs_of(body), elements, outputs, rows)]
    else:
        results = _outputs_of(body)
        axes, at = axes_over(results[0].dims, "i", rows)
        stores = _stores(elements, list(zip(results, outputs, strict=True)), at, results[0].dims)
        nests = [Nest(tuple(axes), stores)]
    return [simplify_axes(nest, rows) for nest in nests]


def _stores(
    elements: Elements,
    targets: Sequence[tuple[Instruction, Buffer]],
    at: Position,
    dims: Sequence[int],
) -> tuple[Store, ...]:
    stores: list[Store] = []
    for x, buffer in targets:
        value = elements.at(x, index.reshape(at, dims, x.dims))
        stores += stores_of(buffer, x.dtype, index.flatten(at, dims), value)
    return tuple(stores)


def _update(root: Instruction, elements: Elements, output: Buffer) -> Nest:
    _, update, *starts = root.operands
    axes, at = axes_over(update.dims, "i")
    target = [
        place + clamped_start(elements.at(start, ()), whole - size)
        for place, start, whole, size in zip(at, starts, root.dims, update.dims, strict=True)
    ]
    offset = index.flatten(target, root.dims)
    return Nest(tuple(axes), stores_of(output, root.dtype, offset, elements.at(update, at)))


def _parts(
    root: Instruction, axis: int, elements: Elements, output: Buffer, rows: tuple[Axis, ...]
) -> list[Nest]:
    nests, start = [], 0
    for x in root.operands:
        axes, at = axes_over(x.dims, "i", rows)
        offset = index.flatten((*at[:axis], at[axis] + start, *at[axis + 1 :]), root.dims)
        nests.append(Nest(tuple(axes), stores_of(output, root.dtype, offset, elements.at(x, at))))
        start += x.dims[axis]
    return nests


def _reducing(
    heroes: list[Instruction],
    results: Sequence[Instruction],
    elements: Elements,
    outputs: list[Buffer],
    rows: tuple[Axis, ...],
) -> Nest:
    first, reductions = heroes[0], list[Reduction]()
    domain, dims = domain_of(first, rows), first.shape.leaves()[0].dims
    loops = tuple(domain.axes), tuple(domain.reduced)
    for hero in heroes:
        own, totals = lower_reduction(hero, first, domain, elements)
        reductions += own
        elements.fixed[hero] = totals[0]
    if not isinstance(first.shape, Shape):
        offset = index.flatten(domain.result, dims)
        parts = zip(outputs, first.shape.leaves(), totals, strict=True)
        stores = [
            s for out, leaf, total in parts for s in stores_of(out, leaf.dtype, offset, total)
        ]
        return Nest(loops[0], (), loops[1], tuple(reductions), tuple(stores))
    targets = list(zip(results, outputs, strict=True))
    outer = [target for target in targets if target[0].array.size == first.shape.size]
    inner = [target for target in targets if target not in outer]
    at_points = _stores(elements, inner, domain.point, first.operands[0].dims)
    at_results = _stores(elements, outer, domain.result, dims)
    return Nest(loops[0], at_points, loops[1], tuple(reductions), at_results)
