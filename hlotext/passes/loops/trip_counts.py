"""Writes on each loop how often it runs, while fusion has not yet hidden its counter."""

from __future__ import annotations

import re

from hlotext.ir import ops
from hlotext.ir.module import Instruction, Module
from hlotext.passes.loops.state import trip_count
from hlotext.passes.queries import Effects


def annotate_trip_counts(module: Module) -> bool:
    """A count that came with the file is not trusted: an edit may have left it behind."""
    changed = False
    for i in (
        i for c in module.computations for i in c.instructions if isinstance(i.op, ops.While)
    ):
        count = None if Effects().within(i.op.callees[:1]) else trip_count(i)
        if count != stated_trip_count(i):
            others = {key: text for key, text in i.annotations.items() if key != "backend_config"}
            config = (
                {}
                if count is None
                else {"backend_config": f'{{"known_trip_count":{{"n":"{count}"}}}}'}
            )
            i.annotations, changed = others | config, True
    return changed


def stated_trip_count(loop: Instruction) -> int | None:
    stated = re.search(
        r"known_trip_count\W+n\W+(\d{1,30})", loop.annotations.get("backend_config", "")
    )
    return int(stated[1]) if stated else None
