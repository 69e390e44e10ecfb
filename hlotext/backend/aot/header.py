"""The C header of an object or a shared library."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from hlotext.backend.aot.entry import LACKS_FEATURES, MISALIGNED
from hlotext.backend.cpu.emit.workers import ALIGNMENT
from hlotext.ir.shapes import Shape
from hlotext.rounding import round_up
from hlotext.runtime.executable import Signature
from hlotext.target import Target

_SYSTEMS = {"linux": "Linux", "macos": "macOS"}


def c_header(
    prefix: str, signature: Signature, scratch_bytes: int, target: Target, threads: int
) -> str:
    macro = prefix.upper()
    results = [(f"out{number}", shape) for number, shape in enumerate(signature.results)]
    lines = [
        f"/* Built by hlotext for {target.architecture} {_SYSTEMS[target.system]},",
        f" * cpu {target.processor}, with up to {threads} thread(s). Link with -lm -pthread.",
        " * Arrays are dense, row-major and aligned for their element type.",
        " * An element narrower than a byte, a pred too, lies in the low bits of one byte. */",
        f"#ifndef {macro}_HLOTEXT_H",
        f"#define {macro}_HLOTEXT_H",
        *_arrays(f"{macro}_ARGUMENT", signature.parameters),
        *_arrays(f"{macro}_RESULT", results),
        "",
        f"#define {macro}_SCRATCH_BYTES {round_up(max(scratch_bytes, 1), ALIGNMENT)}",
        f"#define {macro}_SCRATCH_ALIGNMENT {ALIGNMENT}",
        "",
        f"#define {macro}_OK 0",
        f"#define {macro}_UNSUPPORTED_CPU {LACKS_FEATURES}",
        f"#define {macro}_MISALIGNED_SCRATCH {MISALIGNED}",
        "",
        "/* Runs the module once, and gives one of the three statuses above.",
        " * Arguments are only read. No result may overlap another, an argument or the scratch.",
        " * Calls may run at the same time if each has scratch memory of its own. */",
        "#ifdef __cplusplus",
        'extern "C"',
        "#endif",
        f"int {prefix}_run(const void* const arguments[], void* const results[], void* scratch);",
        "",
        "#endif",
    ]
    return "\n".join(lines) + "\n"


def _arrays(macro: str, arrays: Sequence[tuple[str, Shape]]) -> Iterator[str]:
    yield from ("", f"#define {macro}_COUNT {len(arrays)}")
    yield f"#define {macro}_BYTES {{{', '.join(str(shape.nbytes) for _, shape in arrays) or 0}}}"
    for number, (name, shape) in enumerate(arrays):
        yield f"/* {name}: {shape} */"
        yield f'#define {macro}{number}_TYPE "{shape.dtype}"'
        yield f"#define {macro}{number}_RANK {shape.rank}"
        yield f"#define {macro}{number}_DIMS {{{', '.join(map(str, shape.dims)) or 0}}}"
        yield f"#define {macro}{number}_BYTES {shape.nbytes}"
