"""The shape of one SHAPE token. Errors have no place yet."""

from __future__ import annotations

import functools
import re

from hlotext.ir import dtypes
from hlotext.ir.errors import HloError, suggestion
from hlotext.ir.shapes import AnyShape, Layout, Shape, TupleShape
from hlotext.syntax.scanner import ARRAY, without_comments
from hlotext.syntax.values import DISTINCT_TEXTS, read_value

_ELEMENT = re.compile(rf"\s*+({ARRAY})\s*+(?:,(?!\s*+$)|$)")


@functools.lru_cache(maxsize=DISTINCT_TEXTS)
def read_shape(text: str) -> AnyShape:
    text = without_comments(text)
    if text.startswith("("):
        return _read_flat_tuple(text[1:-1].strip())
    if text.startswith("b("):
        return _read_array(text[2:-1], is_buffer=True)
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


def _read_array(text: str, is_buffer: bool = False) -> Shape:
    """The sizes and the layout are parsed apart, since many shapes share each of them."""
    name, bracket, rest = text.partition("[")
    sizes, closing, written_layout = rest.partition("]")
    dtype = dtypes.BY_NAME.get(name := name.strip())
    if dtype is None:
        raise HloError(f"there is no element type {name[:40]}{_type_hint(name)}")
    dims, dynamic = read_value("sizes", bracket + sizes + closing, "a shape")
    if dims and not dtype.has_data:
        raise HloError(f"a {name} has no dimensions")
    layout = _read_layout(written_layout) if written_layout.strip() else None
    if layout and (count := len(layout.minor_to_major)) != len(dims):
        raise HloError(f"the layout needs one entry for each of {len(dims)} axes, but has {count}")
    return Shape(dtype, dims, dynamic, layout, is_buffer)


def _type_hint(name: str) -> str:
    for dtype in dtypes.BY_NAME.values():
        if name in (dtype.numpy_name, f"i{dtype.bits}"):
            return f"; did you mean {dtype}?"
    return suggestion(name, dtypes.BY_NAME)


def _read_layout(text: str) -> Layout:
    details = "".join(text.partition(":")[2].split())[:-1]
    return Layout(details=details, **read_value("layout", text.strip(), "a layout"))
