"""The attributes in a module's first line that have a meaning for running it."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from hlotext.ir.attributes import Dims
from hlotext.ir.errors import HloError
from hlotext.ir.module import Module
from hlotext.ir.shapes import AnyShape, TupleShape

_ALIAS = re.compile(r"\{([\d,\s]*)\}\s*:\s*\(\s*(\d+)\s*,\s*\{([\d,\s]*)\}")


class Alias(NamedTuple):
    """A result that may take an argument's memory. Both count flat arrays."""

    result: int
    argument: int


def device_counts(module: Module) -> tuple[int, int]:
    """The numbers of replicas and of partitions."""
    counts = []
    for key in ("replica_count", "num_partitions"):
        text = module.attributes.get(key, "1")
        if not re.fullmatch(r"[1-9][0-9]{0,8}", text):
            message = f"{key} needs a number from 1, but has {text[:30]}"
            raise HloError(message, module.attribute_spans.get(key))
        counts.append(int(text))
    return counts[0], counts[1]


def aliases(module: Module) -> list[Alias]:
    parameters = TupleShape(tuple(parameter.shape for parameter in module.entry.parameters))
    at = module.attribute_spans.get("input_output_alias")
    found = []
    for output, number, index in _ALIAS.findall(module.attributes.get("input_output_alias", "")):
        result = _find(module.entry.root.shape, _path(output))
        argument = _find(parameters, (int(number), *_path(index)))
        if result is None or argument is None or result[1].nbytes != argument[1].nbytes:
            message = f"output {{{output}}} and parameter {number} must both exist, in equal sizes"
            raise HloError(f"input_output_alias: {message}", at)
        found += [Alias(result[0] + n, argument[0] + n) for n in range(_array_count(result[1]))]
    return found


def _path(text: str) -> Dims:
    return tuple(map(int, re.findall(r"\d+", text)))


def _find(shape: AnyShape, path: Dims) -> tuple[int, AnyShape] | None:
    """The number of arrays before an element of a tuple, and its shape."""
    before = 0
    for index in path:
        if not isinstance(shape, TupleShape) or index >= len(shape.elements):
            return None
        before += sum(map(_array_count, shape.elements[:index]))
        shape = shape.elements[index]
    return before, shape


def _array_count(shape: AnyShape) -> int:
    return sum(leaf.dtype.has_data for leaf in shape.leaves())


def write_aliases(module: Module, pairs: list[Alias]) -> None:
    """For a module whose parameters are all arrays."""
    paths = list(_paths(module.entry.root.shape))
    entries = [
        f"{{{','.join(map(str, paths[a.result]))}}}: ({a.argument}, {{}}, may-alias)" for a in pairs
    ]
    module.attributes.pop("input_output_alias", None)
    if entries:
        module.attributes["input_output_alias"] = f"{{ {', '.join(entries)} }}"


def _paths(shape: AnyShape) -> Iterator[Dims]:
    if isinstance(shape, TupleShape):
        for index, element in enumerate(shape.elements):
            yield from ((index, *rest) for rest in _paths(element))
    elif shape.dtype.has_data:
        yield ()
