"""The `jax_plugins` entry point, which answers to JAX_PLATFORMS=hlotext."""

from __future__ import annotations

_NAME = "hlotext"


def initialize() -> None:
    import jax

    platforms = (jax.config.jax_platforms or "").split(",")  # type: ignore[attr-defined]
    if _NAME not in platforms:
        return
    from hlotext.jax import internals
    from hlotext.jax.switch import SWITCH

    # A platform of its own would lose all that JAX does only on one named cpu.
    meaning = [] if "cpu" in platforms else ["cpu"]
    if not internals.add_platform_alias(_NAME, meaning):
        named = [x for name in platforms for x in (meaning if name == _NAME else [name])]
        jax.config.update("jax_platforms", ",".join(named))  # type: ignore[no-untyped-call]
    SWITCH.turn_on_by_default()
