"""An instruction's `metadata={...}`: the framework's name for it, and its place in the source."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping

from hlotext.ir.strings import quote, unquote

_FIELD = re.compile(r'(\w+)=("[^"\\]*(?:\\.[^"\\]*)*"|\d+)')
_PLACE = re.compile(r"stack_frame_id|source_\w+")
_REMEMBERED = 4096
"""Metadata repeats: once for each op that a JAX primitive lowers to, and for each inlined copy."""


def fields(text: str) -> dict[str, str]:
    """The strings and numbers of `{key="a" other=1}`, which the source tables use too."""
    return {
        key: value if value.isdigit() else unquote(value) for key, value in _FIELD.findall(text)
    }


def inside_call(own: Mapping[str, str], call: Mapping[str, str]) -> Mapping[str, str]:
    """The annotations of a callee's instruction, once it stands in place of the call.

    JAX names an op relative to its function, and gives no line for one in a function of its own.
    """
    if "metadata" not in call:
        return own
    return {**own, "metadata": _joined(own.get("metadata", ""), call["metadata"])}


@functools.lru_cache(_REMEMBERED)
def _joined(own: str, call: str) -> str:
    if not own:
        return call
    inner, outer = dict(_FIELD.findall(own)), dict(_FIELD.findall(call))
    added = {}
    if not any(map(_PLACE.fullmatch, inner)):
        added = {key: value for key, value in outer.items() if _PLACE.fullmatch(key)}
    name, scope = (unquote(side.get("op_name", '""')) for side in (inner, outer))
    if name and scope and name.partition("/")[0] != scope.partition("/")[0]:
        own = own.replace(inner["op_name"], quote(f"{scope}/{name}"), 1)
    return own.removesuffix("}") + "".join(f" {k}={v}" for k, v in added.items()) + "}"
