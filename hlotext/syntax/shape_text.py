"""Shapes with their layouts, from text and to text."""

from __future__ import annotations

import functools
import math
import re

from hlotext.ir import dtypes
from hlotext.ir.errors import HloError, suggestion
from hlotext.ir.limits import MAX_ELEMENTS, MAX_RANK
from hlotext.ir.shapes import COMBINED, UNBOUNDED, AnyShape, Layout, Shape, TupleShape
from hlotext.syntax.scanner import ARRAY, without_comments

_PARTS = re.compile(r"(\w+)\s*\[(.*?)\]\s*(?:\{([^:]*)(?::(.*))?\})?", re.DOTALL)
_ELEMENT = re.compile(rf"\s*+({ARRAY})\s*+(?:,(?!\s*+$)|$)")
_DIMENSION = re.compile(r"\s*(?:(<=)?\s*([0-9]{1,19})|\?)\s*")
_ORDER = re.compile(r"\s*(?:[0-9]{1,9}\s*(?:,\s*[0-9]{1,9}\s*)*)?")


@functools.lru_cache(maxsize=1 << 14)
def read_shape(text: str) -> AnyShape:
    """The shape of one SHAPE token. Errors have no place yet."""
    text = without_comments(text)
    if text.startswith("("):
        return _read_flat_tuple(text[1:-1].strip())
    if text.startswith("b("):
        inner = _read_array(text[2:-1])
        return Shape(inner.dtype, inner.dims, inner.dynamic, inner.layout, is_buffer=True)
    return _read_array(text)


def _read_flat_tuple(text: str) -> TupleShape:
    elements, position = [], 0
    while position < len(text):
        if not (match := _ELEMENT.match(text, position)):
            found = text[position : position + 30].strip()
            raise HloError(f"needs shapes with commas between them, but found '{found}'")
        elements.append(read_shape(match[1]))
        position = match.end()
    return TupleShape(tuple(elements))


def _read_array(text: str) -> Shape:
    if not (match := _PARTS.fullmatch(text)):
        raise HloError(f"'{text[:40]}' is no shape")
    name, sizes, order, details = match.groups()
    if name not in dtypes.BY_NAME:
        raise HloError(f"there is no element type {name}{_type_hint(name)}")
    dims, dynamic = _read_dims(sizes)
    if dims and not dtypes.named(name).has_data:
        raise HloError(f"a {name} has no dimensions")
    layout = None if order is None else _read_layout(order, details or "", len(dims))
    return Shape(dtypes.named(name), dims, dynamic, layout)


def _type_hint(name: str) -> str:
    for dtype in dtypes.BY_NAME.values():
        if name in (dtype.numpy_name, f"i{dtype.bits}"):
            return f"; did you mean {dtype}?"
    return suggestion(name, dtypes.BY_NAME)


def _read_dims(text: str) -> tuple[tuple[int, ...], frozenset[int]]:
    dims, dynamic = [], set()
    for axis, size in enumerate(text.split(",") if text.strip() else []):
        if not (match := _DIMENSION.fullmatch(size)):
            raise HloError(f"a dimension is 4, <=4 or ?, but found '{size.strip()[:30]}'")
        dims.append(int(match[2]) if match[2] else UNBOUNDED)
        if match[1] or not match[2]:
            dynamic.add(axis)
    if len(dims) > MAX_RANK:
        raise HloError(f"the rank is {len(dims)}, but the limit is {MAX_RANK}")
    if math.prod(max(size, 1) for size in dims) > MAX_ELEMENTS:
        raise HloError("the sizes multiply to more than the limit of 2^62")
    return tuple(dims), frozenset(dynamic)


def _read_layout(order: str, details: str, rank: int) -> Layout:
    if not _ORDER.fullmatch(order):
        raise HloError(f"a layout lists axes from minor to major, but found '{order[:30]}'")
    axes = tuple(map(int, order.split(","))) if order.strip() else ()
    if len(axes) != rank:
        raise HloError(f"the layout needs one entry for each of {rank} axes, but has {len(axes)}")
    details = "".join(details.split())
    outer = details.partition("P(")[0]
    tiled = re.search(r"T((?:\([0-9*,]*\))+)", outer)
    tiles = [
        tuple(COMBINED if size == "*" else int(size) for size in re.findall(r"\d{1,18}|\*", tile))
        for tile in re.findall(r"\(.*?\)", tiled[1] if tiled else "")
    ]
    numbers = {key: int(n) for key, n in re.findall(r"([EL])\((\d{1,18})\)", outer)}
    return Layout(axes, details, tuple(tiles), numbers.get("E", 0), numbers.get("L", 1))


def shape_text(shape: AnyShape) -> str:
    if isinstance(shape, TupleShape):
        return f"({', '.join(map(shape_text, shape.elements))})"
    if shape.layout is None:
        return str(shape)
    return f"{str(shape)[:-1]}{shape.layout})" if shape.is_buffer else f"{shape}{shape.layout}"
