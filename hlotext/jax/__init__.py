"""hlotext as the compiler of JAX's CPU backend. docs/jax.md is the manual.

JAX imports this package whenever it starts, so nothing is loaded before it is asked for.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

__all__ = ["disable", "enable", "jit", "report"]


def enable(fallback: bool = True) -> None:
    """Compile every JAX program from now on. Without `fallback`, raise where XLA would."""
    from hlotext.jax.switch import SWITCH

    SWITCH.turn(True, fallback)


def disable() -> None:
    """Leave JAX's programs to XLA again, but for the functions from `hlotext.jax.jit`."""
    from hlotext.jax.switch import SWITCH

    SWITCH.turn(False)


def jit(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """`jax.jit`, with hlotext as the compiler of this one function."""
    if function is None:
        return functools.partial(jit, **options)
    import jax

    from hlotext.jax.switch import SWITCH, marked

    SWITCH.install()
    return jax.jit(marked(function), **options)


def report() -> str:
    """A line for each program: who compiled it, in what time, and why not hlotext."""
    from hlotext.jax.journal import JOURNAL

    return JOURNAL.table()
