"""Writes on each loop how often it runs, while fusion has not yet hidden its counter.

A loop over a batch of rows that finish apart gets their number instead.
"""

from __future__ import annotations

from hlotext.ir import ops
from hlotext.ir.config import Config
from hlotext.ir.module import Module
from hlotext.passes.loops.batches import batch_size
from hlotext.passes.loops.state import trip_count
from hlotext.passes.queries import Effects


def annotate_trip_counts(module: Module) -> bool:
    """A count that came with the file is not trusted: an edit may have left it behind."""
    changed = False
    for i in (
        i for c in module.computations for i in c.instructions if isinstance(i.op, ops.While)
    ):
        count = None if Effects().within(i.op.callees[:1]) else trip_count(i)
        batch = batch_size(i) if count is None else None
        if (count, batch) != (i.config.trip_count, i.config.fields.get("batch")):
            notes = {key: value for key, value in i.annotations.items() if key != "backend_config"}
            if count is not None:
                notes["backend_config"] = Config.of(known_trip_count={"n": str(count)})
            elif batch:
                notes["backend_config"] = Config.of(batch=batch)
            i.annotations, changed = notes, True
    return changed
