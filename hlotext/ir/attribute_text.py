"""The values of attributes, as text. A field's annotation picks its form."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from hlotext.ir import strings
from hlotext.ir.attributes import (
    WINDOW_KEYS,
    ConvolutionLabels,
    Donor,
    OutputAlias,
    Padding,
    SliceRange,
    Window,
    WindowDimension,
)
from hlotext.ir.ops.rules import braces


def form_name(annotation: object) -> str:
    return str(annotation).removesuffix(" | None")


def _window(window: Window) -> str:
    parts = []
    for key, names in WINDOW_KEYS.items():
        entries = ["_".join(str(int(getattr(w, name))) for name in names) for w in window]
        default = "_".join(str(int(getattr(WindowDimension(), name))) for name in names)
        if entries and (key == "size" or set(entries) != {default}):
            parts.append(f"{key}={'x'.join(entries)}")
    return f"{{{' '.join(parts)}}}"


def _labels(labels: ConvolutionLabels) -> str:
    parts = []
    for first, letters in zip((0, 3, 6), ("bf", "io", "bf"), strict=True):
        fields: Any = labels[first : first + 3]
        at = dict(zip((*fields[:2], *fields[2]), letters + "0123456789", strict=False))
        parts.append("".join(at.get(axis, "?") for axis in range(max(at) + 1)))
    return "{}_{}->{}".format(*parts)


def _slice(ranges: tuple[SliceRange, ...]) -> str:
    parts = [":".join(map(str, r[:2] if r.stride == 1 else r)) for r in ranges]
    return f"{{{', '.join(f'[{part}]' for part in parts)}}}"


def _padding(padding: tuple[Padding, ...]) -> str:
    count = 3 if any(p.interior for p in padding) else 2
    return "x".join("_".join(map(str, p[:count])) for p in padding)


def alias_list(aliases: tuple[OutputAlias, ...]) -> str:
    return ", ".join(
        f"{braces(a.output)}: ({a.number}, {braces(a.path)}{f', {a.kind}' if a.kind else ''})"
        for a in aliases
    )


def donor_list(donors: tuple[Donor, ...]) -> str:
    return ", ".join(f"({donor.number}, {braces(donor.path)})" for donor in donors)


WRITERS: dict[str, Callable[[Any], str]] = {
    **dict.fromkeys(("int", "Word", "Text", "ReplicaGroups"), str),
    "float": repr,
    "bool": lambda value: str(value).lower(),
    "str": strings.quote,
    "Dims": braces,
    "tuple[Dims, ...]": lambda lists: f"{{{','.join(map(braces, lists))}}}",
    "tuple[Word, ...]": lambda words: f"{{{','.join(words)}}}",
    "tuple[SliceRange, ...]": _slice,
    "tuple[Padding, ...]": _padding,
    "tuple[OutputAlias, ...]": lambda aliases: f"{{{alias_list(aliases)}}}",
    "Window": _window,
    "ConvolutionLabels": _labels,
}
