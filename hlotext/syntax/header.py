"""A module's first line."""

from __future__ import annotations

import re

from hlotext.ir.errors import HloError, Span
from hlotext.ir.module import Module
from hlotext.syntax.values import read_value

_COUNTS = {"replica_count": "replicas", "num_partitions": "partitions"}
_LISTS = {"input_output_alias": "aliases", "buffer_donor": "donors"}
"""Each is both a rule of the grammar and a field of the module."""


def set_attribute(module: Module, key: str, value: Span) -> None:
    text = value.source.text[value.start : value.end]
    module.attribute_spans[key] = value
    try:
        if key in _COUNTS:
            count = read_value("integer", text, key)
            if count < 1:
                raise HloError(f"{key} needs a number from 1, but has {count}")
            setattr(module, _COUNTS[key], count)
        elif key in _LISTS:
            setattr(module, _LISTS[key], read_value(_LISTS[key], text, key))
        else:
            module.attributes[key] = text
    except HloError as error:
        raise HloError(error.message, value) from None


def is_named_by_a_framework(module: Module) -> bool:
    """JAX starts a module's name with jit_, and XLA's builder ends it with a number."""
    return bool(re.search(r"^(?:p?jit|pmap)_|\.\d+$", module.name))
