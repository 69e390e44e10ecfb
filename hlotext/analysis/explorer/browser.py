"""Shows a page to the user."""

from __future__ import annotations

import os
import tempfile
import webbrowser
from pathlib import Path

from hlotext.atomic import write_text


def show_page(page: str, path: str | None) -> str:
    """Writes it to the path, or else opens it in a browser. Gives a line that says which."""
    if path:
        write_text(path, page)
        return f"wrote {path}"
    # The file stays: a browser reads it after we have ended.
    descriptor, path = tempfile.mkstemp(".html", "hlotext-")
    os.close(descriptor)
    write_text(path, page)
    is_open = webbrowser.open(Path(path).as_uri())
    return f"opened {path}" if is_open else f"wrote {path}, but found no browser to open it"
