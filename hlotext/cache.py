"""Compiled code and parser tables on disk. Whatever goes wrong with it only costs a recompile."""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections.abc import Callable
from pathlib import Path

from hlotext.atomic import replacing

MAX_BYTES = 256 << 20
"""Some thousands of compiled modules, and little beside what pip or a browser keeps."""
_FORMAT = b"hlotext cache 1\n"
_SUFFIX = ".hlotext"


def cache_folder() -> Path:
    if chosen := os.environ.get("HLOTEXT_CACHE_DIR"):
        return Path(chosen)
    import platformdirs

    return platformdirs.user_cache_path("hlotext")


def key_of(*parts: str) -> str:
    digest = hashlib.sha256(_FORMAT)
    for part in parts:
        digest.update(f"{len(part)}:{part}".encode(errors="surrogatepass"))
    return digest.hexdigest()[:40]


def cached(key: str, make: Callable[[], bytes]) -> bytes:
    data = read_entry(key)
    if data is None:
        write_entry(key, data := make())
    return data


def _seal(key: str, data: bytes) -> bytes:
    return _FORMAT + hashlib.sha256(key.encode() + data).digest()


def read_entry(key: str) -> bytes | None:
    path = cache_folder() / (key + _SUFFIX)
    try:
        # An entry is code that will run, so one that another user wrote is never trusted.
        if hasattr(os, "getuid") and path.stat().st_uid != os.getuid():
            return None
        stored = path.read_bytes()
    except OSError:
        return None
    data = stored[len(_FORMAT) + 32 :]
    if not stored.startswith(_seal(key, data)):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    return data


def write_entry(key: str, data: bytes) -> None:
    folder = cache_folder()
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with replacing(folder / (key + _SUFFIX)) as file:
            file.write(_seal(key, data) + data)
        # Listing the folder costs more than a small compile, so only some writes do it.
        if key.startswith("0") or len(data) > MAX_BYTES // 256:
            trim(folder, MAX_BYTES)


def trim(folder: Path, most: int) -> None:
    """Remove the entries that were used longest ago."""
    entries = [(entry.stat(), entry) for entry in folder.iterdir() if entry.suffix == _SUFFIX]
    total = 0
    for status, entry in sorted(entries, key=lambda pair: -pair[0].st_mtime):
        total += max(status.st_size, 4096)
        if total > most:
            entry.unlink(missing_ok=True)
