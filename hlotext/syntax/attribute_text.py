"""The values of attributes, from text and to text. A field's annotation picks its form."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from hlotext.ir import strings
from hlotext.ir.attributes import (
    ConvolutionLabels,
    Dims,
    Padding,
    SliceRange,
    Window,
    WindowDimension,
)
from hlotext.ir.errors import HloError, suggestion
from hlotext.ir.ops.rules import braces
from hlotext.syntax.scanner import NAME, STRING

ANNOTATIONS = frozenset(
    {
        "metadata",
        "sharding",
        "backend_config",
        "frontend_attributes",
        "origin",
        "statistics",
        "parameter_replication",
    }
)
"""Any instruction takes these. They are kept as written."""

_INT = r"-?[0-9]{1,20}"
_LIST = rf"\{{\s*(?:{_INT}\s*(?:,\s*{_INT}\s*)*)?\}}"
_RANGE = rf"\[\s*{_INT}\s*:\s*{_INT}\s*(?::\s*{_INT}\s*)?\]"
_PAD = rf"{_INT}_{_INT}(?:_{_INT})?"


class Form(NamedTuple):
    description: str
    pattern: str
    read: Callable[[str], Any]
    write: Callable[[Any], str]


def _integers(text: str) -> Dims:
    return tuple(map(int, re.findall(_INT, text)))


def _read_window(text: str) -> Window:
    columns: dict[str, list[Dims]] = {}
    for key, value in re.findall(r"(\w+)=\s*([^\s}]+)", text):
        if key not in _WINDOW_KEYS:
            raise HloError(f"a window has no {key}{suggestion(key, _WINDOW_KEYS)}")
        entry = rf"{_INT}_{_INT}" if key == "pad" else _INT
        if key in columns or not re.fullmatch(rf"{entry}(?:x{entry})*", value):
            example = "1_1x0_2" if key == "pad" else "2x2"
            raise HloError(f"a window needs {key} once, as in {key}={example}, but has {value}")
        columns[key] = [_integers(part) for part in value.split("x")]
    rank = len(columns.get("size", ()))
    dimensions: list[dict[str, Any]] = [{} for _ in range(rank)]
    for key, entries in columns.items():
        if len(entries) != rank:
            raise HloError(f"the window has {rank} sizes, but {len(entries)} entries in {key}")
        for fields, numbers in zip(dimensions, entries, strict=True):
            fields.update(zip(_WINDOW_KEYS[key], numbers, strict=True))
    return tuple(WindowDimension(**fields) for fields in dimensions)


def _write_window(window: Window) -> str:
    parts = []
    for key, names in _WINDOW_KEYS.items():
        entries = ["_".join(str(int(getattr(w, name))) for name in names) for w in window]
        default = "_".join(str(int(getattr(WindowDimension(), name))) for name in names)
        if entries and (key == "size" or set(entries) != {default}):
            parts.append(f"{key}={'x'.join(entries)}")
    return f"{{{' '.join(parts)}}}"


_WINDOW_KEYS = {
    "size": ("size",),
    "stride": ("stride",),
    "pad": ("pad_low", "pad_high"),
    "lhs_dilate": ("lhs_dilate",),
    "rhs_dilate": ("rhs_dilate",),
    "rhs_reversal": ("rhs_reversal",),
}


def _read_labels(text: str) -> ConvolutionLabels:
    fields: list[Any] = []
    for part, letters in zip(re.split("_|->", text), ("bf", "io", "bf"), strict=True):
        digits = "0123456789"[: len(part.replace("?", "")) - 2]
        if sorted(part.replace("?", "")) != sorted(letters + digits):
            raise HloError(f"{part} in dim_labels must hold each of {letters + digits} once")
        fields += [*map(part.index, letters), tuple(map(part.index, digits))]
    return ConvolutionLabels(*fields)


def _write_labels(labels: ConvolutionLabels) -> str:
    parts = []
    for first, letters in zip((0, 3, 6), ("bf", "io", "bf"), strict=True):
        fields: Any = labels[first : first + 3]
        at = dict(zip((*fields[:2], *fields[2]), letters + "0123456789", strict=False))
        parts.append("".join(at.get(axis, "?") for axis in range(max(at) + 1)))
    return "{}_{}->{}".format(*parts)


def _write_slice(ranges: tuple[SliceRange, ...]) -> str:
    parts = [":".join(map(str, r[:2] if r.stride == 1 else r)) for r in ranges]
    return f"{{{', '.join(f'[{part}]' for part in parts)}}}"


def _write_padding(padding: tuple[Padding, ...]) -> str:
    count = 3 if any(p.interior for p in padding) else 2
    return "x".join("_".join(map(str, p[:count])) for p in padding)


FORMS = {
    "int": Form("an integer", _INT, int, str),
    "float": Form("a number", r"-?(?:(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|inf|nan)", float, repr),
    "bool": Form("true or false", "true|false", "true".__eq__, lambda value: str(value).lower()),
    "str": Form("a string in quotes", STRING, strings.unquote, strings.quote),
    "Word": Form("a word", NAME, str, str),
    "Text": Form("a value", "(?s:.+)", str, str),
    "Dims": Form("a list such as {0,1}", _LIST, _integers, braces),
    "tuple[Dims, ...]": Form(
        "lists such as {{0,1},{1,0}}",
        rf"\{{\s*(?:{_LIST}\s*(?:,\s*{_LIST}\s*)*)?\}}",
        lambda text: tuple(map(_integers, re.findall(_LIST, text[1:-1]))),
        lambda lists: f"{{{','.join(map(braces, lists))}}}",
    ),
    "tuple[Word, ...]": Form(
        "words in braces",
        r"\{\s*(?:\w+\s*(?:,\s*\w+\s*)*)?\}",
        lambda text: tuple(re.findall(r"\w+", text)),
        lambda words: f"{{{','.join(words)}}}",
    ),
    "tuple[SliceRange, ...]": Form(
        "ranges such as {[0:4], [1:9:2]}",
        rf"\{{\s*(?:{_RANGE}\s*(?:,\s*{_RANGE}\s*)*)?\}}",
        lambda text: tuple(SliceRange(*_integers(r)) for r in re.findall(_RANGE, text)),
        _write_slice,
    ),
    "tuple[Padding, ...]": Form(
        "low_high or low_high_interior for each axis, as in 1_1x0_2",
        rf"{_PAD}(?:x{_PAD})*",
        lambda text: tuple(Padding(*_integers(part)) for part in text.split("x")),
        _write_padding,
    ),
    "Window": Form(
        "a window such as {size=3x3 stride=2x2}",
        r"\{\s*(?:\w+=\s*[^\s}]++\s*)*\}",
        _read_window,
        _write_window,
    ),
    "ConvolutionLabels": Form(
        "labels such as b01f_01io->b01f",
        r"[0-9bf?]{2,}_[0-9io?]{2,}->[0-9bf?]{2,}",
        _read_labels,
        _write_labels,
    ),
}


def form_name(annotation: object) -> str:
    return str(annotation).removesuffix(" | None")


def read_value(key: str, text: str, form: Form) -> Any:
    """Errors have no place yet."""
    if not re.fullmatch(form.pattern, text):
        raise HloError(f"{key} needs {form.description}, but has {text[:40]}")
    return form.read(text)
