"""StableHLO that JAX has just made, converted in this process."""

from __future__ import annotations

from hlotext.ir.errors import HloError, Source, Span
from hlotext.ir.module import Module
from hlotext.readers import jaxlib_converters, protos
from hlotext.readers.jaxlib_converters import Converted
from hlotext.syntax.modules import parse_module


def module_from_stablehlo(code: bytes | str, name: str, sources: bool = True) -> Module:
    """`code` must be valid, or jaxlib may abort. Without `sources` there is no metadata."""
    try:
        converted = jaxlib_converters.from_stablehlo(code, sources)
    except (ImportError, AttributeError) as error:
        raise HloError(f"this jaxlib lacks a converter that hlotext needs: {error}") from None
    except RuntimeError as error:
        raise HloError(f"jaxlib cannot convert {name} to HLO: {error}") from None
    return converted_module(converted, name)


def converted_module(converted: Converted, name: str, verify: bool = True) -> Module:
    source = Source(f"{name} (as HLO)", converted.text)
    module = parse_module(Span(source, 0, len(source.text)), verify)
    try:
        protos.fill_constants(module, converted.proto)
    except ValueError as error:
        raise HloError(f"{name} has a damaged constant: {error}") from None
    return module
