"""Where a command takes a module's arguments from: files, a snapshot, or a seed."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Sequence

from hlotext.console import tell
from hlotext.data.inputs import Parameters, converted, read_inputs, seeded_inputs
from hlotext.ir.attributes import Array
from hlotext.ir.errors import HloError
from hlotext.ir.ops.rules import counted


def arguments_for(
    parameters: Parameters,
    flags: argparse.Namespace,
    recorded: Sequence[Array] | None = None,
    say: Callable[[str], None] = tell,
) -> tuple[list[Array], bool]:
    """The arrays, and whether they are made up."""
    if flags.input or not parameters:
        compared = getattr(flags, "expect", None)
        return read_inputs(flags.input, parameters, say, compared), False
    if recorded is None:
        say(f"no --input given: the inputs are made up from seed {flags.seed}")
        return seeded_inputs(parameters, flags.seed), True
    if len(recorded) != len(parameters):
        wanted = counted(len(parameters), "array")
        raise HloError(f"the module takes {wanted}, but the snapshot has {len(recorded)}")
    say("the inputs are those that the snapshot recorded")
    pairs = zip(recorded, parameters, strict=True)
    return [converted("the snapshot's", x, *parameter, say) for x, parameter in pairs], False
