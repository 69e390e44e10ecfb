"""Reads .npy, .npz and .safetensors, and writes .npz. Nothing pickled is ever loaded."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from hlotext.atomic import output_file
from hlotext.ir import dtypes
from hlotext.ir.attributes import Array
from hlotext.ir.errors import HloError
from hlotext.runtime.memory import require_memory

_NARROW = {d.numpy_name: d for d in dtypes.BY_NAME.values() if not hasattr(np, d.numpy_name)}
"""NumPy cannot store these, so their bits go under a key such as `out0.bfloat16`."""
_SAFETENSORS_TYPES = {
    **{f"I{bits}": f"s{bits}" for bits in (8, 16, 32, 64)},
    **{n.upper(): n for n in ("u8", "u16", "u32", "u64", "f16", "bf16", "f32", "f64", "c64")},
    **{"F8_E4M3": "f8e4m3fn", "F8_E4M3FNUZ": "f8e4m3fnuz", "F8_E8M0": "f8e8m0fnu"},
    **{"F8_E5M2": "f8e5m2", "F8_E5M2FNUZ": "f8e5m2fnuz", "F4": "f4e2m1fn", "BOOL": "pred"},
}


def load_arrays(path: str | os.PathLike[str]) -> dict[str, Array]:
    """The arrays of a file by name. The one array of a .npy file has the empty name."""
    name = os.fspath(path)
    try:
        with open(name, "rb") as file:
            head = file.read(9)
            file.seek(0)
            if head.startswith(b"\x93NUMPY"):
                return {"": _read_npy(file, os.path.getsize(name))}
            if head[8:] == b"{":  # After the header's length, which may spell a zip's mark.
                return _read_safetensors(file, os.path.getsize(name))
            if head.startswith(b"PK"):
                return _read_npz(file)
    except OSError as error:
        raise HloError(f"cannot read {name}: {error.strerror or error}") from None
    except HloError as error:
        raise HloError(f"{name}: {error}") from None
    except Exception as error:  # NumPy, zipfile and safetensors each have errors of their own.
        raise HloError(f"{name} is damaged or cut off: {error}") from None
    kind = (
        "empty"
        if not head
        else "a pickle, which is never loaded"
        if head[0] == 0x80
        else "of another kind"
    )
    raise HloError(f"{name} is no .npy, .npz or .safetensors file: it is {kind}")


def _read_npy(file: Any, size: int) -> Array:
    reader = np.lib.format
    is_old = reader.read_magic(file) == (1, 0)
    dims, _, dtype = (reader.read_array_header_1_0 if is_old else reader.read_array_header_2_0)(
        file
    )
    if dtype.hasobject:
        raise HloError("it holds pickled Python objects, which are never loaded")
    needed = math.prod(dims) * dtype.itemsize
    if needed > size - file.tell():
        raise ValueError(f"its header promises {needed} bytes, but {size - file.tell()} follow")
    require_memory(needed)
    file.seek(0)
    return reader.read_array(file, allow_pickle=False)


def _read_npz(file: BinaryIO) -> dict[str, Array]:
    import zipfile

    arrays = {}
    with zipfile.ZipFile(file) as archive:
        for member in archive.infolist():
            if not member.filename.endswith(".npy"):
                raise HloError(
                    f"{member.filename} in it is no array; is this a PyTorch checkpoint?"
                )
            with archive.open(member) as part:
                key, array = member.filename.removesuffix(".npy"), _read_npy(part, member.file_size)
            stem, _, ending = key.rpartition(".")
            arrays.update(
                {stem: array.view(_NARROW[ending].numpy)} if ending in _NARROW else {key: array}
            )
    return arrays


def _read_safetensors(file: BinaryIO, size: int) -> dict[str, Array]:
    """Through raw bytes, since the library's own NumPy reader lacks the narrow types."""
    import safetensors

    require_memory(2 * size)
    arrays, entries = {}, safetensors.deserialize(file.read())  # type: ignore[no-untyped-call]
    for key, entry in sorted(entries):
        if entry["dtype"] not in _SAFETENSORS_TYPES:
            raise HloError(f"{key} has the element type {entry['dtype']}, which cannot be read")
        dtype = dtypes.named(_SAFETENSORS_TYPES[entry["dtype"]])
        codes: Array = np.frombuffer(entry["data"], np.uint8)
        if dtype.bits == 4:
            codes = np.stack([codes & 15, codes >> 4], -1).ravel()
        arrays[key] = codes.view(dtype.numpy).reshape(entry["shape"])
    return arrays


def check_output_name(path: str, count: int) -> None:
    """Refuse now what would fail only after the run."""
    if path.endswith(".npy") and count != 1:
        raise HloError(
            f"{path} can hold one array, but there are {count} results; name a .npz file"
        )
    if Path(path).is_dir() or not Path(path).resolve().parent.is_dir():
        raise HloError(f"cannot write {path}: it is a folder, or its folder does not exist")


def save_results(path: str, results: Sequence[Array], prefix: str = "out") -> None:
    stored: dict[str, Any] = {}
    for number, array in enumerate(results):
        is_narrow = array.dtype.name in _NARROW
        key = f"{prefix}{number}.{array.dtype.name}" if is_narrow else f"{prefix}{number}"
        stored[key] = array.view(f"u{array.itemsize}") if is_narrow else array
    with output_file(path) as file:
        if not path.endswith(".npy"):
            np.savez(file, **stored)
        else:
            (array,) = results
            np.save(
                file, array.view(f"V{array.itemsize}") if array.dtype.name in _NARROW else array
            )
