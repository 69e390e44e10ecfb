"""jaxlib's converters, from StableHLO and from protos. All of its private names are here.

They can abort on bad input, so for a file this runs as a script, in a process of its own. That is
why it imports nothing of hlotext.
"""

from __future__ import annotations

import importlib
import sys
from typing import Any, NamedTuple

LENGTH_BYTES = 8
"""The script writes the text's length, the text, and the proto."""
NAMES = [("jaxlib._jax", "mlir"), ("jaxlib._hlo", "HloPrintOptions")]
"""What StableHLO needs, for a caller that must know beforehand."""
_ELIDED = "constant({...})"


class Converted(NamedTuple):
    text: str
    """HLO without the data of its large constants, which is slow to print and to parse."""
    proto: bytes | memoryview
    """The HloModuleProto that holds that data. Empty where nothing is left out."""


def from_stablehlo(code: bytes | str, sources: bool = True) -> Converted:
    mlir = importlib.import_module("jaxlib._jax").mlir
    computation = mlir.mlir_module_to_xla_computation(code, use_tuple_args=False)
    return _printed(computation.as_hlo_module(), sources)


def from_proto(proto: bytes) -> Converted:
    modules = importlib.import_module("jaxlib._hlo").HloModule
    return _printed(modules.from_serialized_hlo_module_proto(proto), sources=True)


def _printed(module: Any, sources: bool) -> Converted:
    options = importlib.import_module("jaxlib._hlo").HloPrintOptions()
    options.print_large_constants = options.print_program_shape = False
    options.print_operand_shape = False
    options.print_metadata = sources
    text = module.to_string(options)
    # Serialised anew, since XLA may have changed the names by which constants are looked up.
    return Converted(text, module.as_serialized_hlo_module_proto() if _ELIDED in text else b"")


def main(form: str) -> None:
    data = sys.stdin.buffer.read()
    try:
        converted = from_proto(data) if form == "proto" else from_stablehlo(data)
    except Exception as error:  # jaxlib's own kind cannot be named before it is imported.
        sys.stdout.buffer.write(str(error).encode(errors="replace"))
        sys.exit(1)
    text = converted.text.encode()
    sys.stdout.buffer.writelines([len(text).to_bytes(LENGTH_BYTES), text, converted.proto])


if __name__ == "__main__":
    main(sys.argv[1])
