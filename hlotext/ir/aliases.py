"""A module's input_output_alias as the runtime sees it: between flat arrays."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from hlotext.ir.attributes import Dims, OutputAlias
from hlotext.ir.module import Module
from hlotext.ir.shapes import AnyShape, TupleShape


class Alias(NamedTuple):
    """A result that may take an argument's memory. Both count flat arrays."""

    result: int
    argument: int


def array_aliases(module: Module) -> list[Alias]:
    if not module.aliases:
        return []
    parameters = TupleShape(tuple(parameter.shape for parameter in module.entry.parameters))
    results, arguments = _numbered(module.entry.root.shape), _numbered(parameters)
    return [
        Alias(result, argument)
        for alias in module.aliases
        for result, argument in zip(
            results[alias.output], arguments[alias.number, *alias.path], strict=False
        )
    ]


def set_array_aliases(module: Module, pairs: list[Alias]) -> None:
    """For a module whose parameters are all arrays."""
    paths = list(_array_paths(module.entry.root.shape))
    module.aliases = tuple(OutputAlias(paths[a.result], a.argument, (), "may-alias") for a in pairs)


def _numbered(shape: AnyShape) -> defaultdict[Dims, list[int]]:
    """The numbers of the arrays at or below each path."""
    numbers: defaultdict[Dims, list[int]] = defaultdict(list)
    for number, path in enumerate(_array_paths(shape)):
        for length in range(len(path) + 1):
            numbers[path[:length]].append(number)
    return numbers


def _array_paths(shape: AnyShape) -> Iterator[Dims]:
    if isinstance(shape, TupleShape):
        for index, element in enumerate(shape.elements):
            yield from ((index, *rest) for rest in _array_paths(element))
    elif shape.dtype.has_data:
        yield ()
