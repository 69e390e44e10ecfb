"""Files that jaxlib turns into HLO: StableHLO, exports, protos and snapshots."""

from __future__ import annotations

import re

from hlotext.ir.attributes import Array
from hlotext.ir.errors import HloError, Span
from hlotext.ir.module import Module
from hlotext.readers import child, exports, protos
from hlotext.readers.stablehlo import converted_module


def read_mlir_text(text: Span, verify: bool) -> Module:
    code, name = text.source.text[text.start : text.end], text.source.name
    converted = child.convert("stablehlo", code.encode(errors="replace"), name, text)
    module = converted_module(converted, name, verify)
    # A proto has no place for these, so the converter drops them.
    counts = dict(re.findall(r"mhlo\.num_(replicas|partitions) = ([1-9][0-9]{0,8}) ", code))
    module.replicas, module.partitions = (int(counts.get(k, 1)) for k in ("replicas", "partitions"))
    return module


def read_binary(
    data: bytes, name: str, verify: bool
) -> tuple[Module, list[Array] | None, list[Array] | None]:
    """The module, and a snapshot's arguments and results."""
    export = (
        exports.Export(data, [])
        if data.startswith(exports.BYTECODE_MARK)
        else exports.read_export(data)
    )
    if export:
        module = converted_module(child.convert("stablehlo", export.bytecode, name), name, verify)
        exports.choose_platform(module, export.platforms)
        return module, None, None
    if not data.startswith(b"\n"):  # Each of XLA's messages starts with its field 1.
        raise HloError(f"{name} is a binary file, and no StableHLO, export, proto or snapshot")
    proto, arguments, results = proto_contents(data, name)
    return converted_module(child.convert("proto", proto, name), name, verify), arguments, results


def proto_contents(data: bytes, name: str) -> protos.Contents:
    try:
        return protos.contents(data)
    except ValueError as error:
        raise HloError(f"{name} is a damaged or cut-off binary HloProto: {error}") from None
