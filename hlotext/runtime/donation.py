"""Arguments whose memory a call may take for its results."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from hlotext.ir.aliases import Alias, array_aliases
from hlotext.ir.attributes import Array
from hlotext.ir.errors import HloError
from hlotext.ir.module import Module
from hlotext.runtime.executable import Options, Signature


def donations(module: Module, options: Options) -> list[Alias]:
    found = array_aliases(module) if options.donate else []
    if any(len(set(side)) < len(found) for side in zip(*found, strict=True)):
        at = module.attribute_spans.get("input_output_alias")
        raise HloError("input_output_alias names an output or a parameter twice", at)
    return found


def donated_arrays(
    signature: Signature, args: Sequence[Any], donated: Iterable[int]
) -> list[Array]:
    """Flat arguments. One that is read-only, or overlaps another, is donated as a copy."""
    arrays = signature.flatten(args)
    starts = [x.__array_interface__["data"][0] for x in arrays]
    order = sorted(range(len(arrays)), key=starts.__getitem__)
    overlapping, end, reaches = set(), 0, 0
    for number in order:
        if starts[number] < end:
            overlapping |= {number, reaches}
        if starts[number] + arrays[number].nbytes > end:
            end, reaches = starts[number] + arrays[number].nbytes, number
    for number in donated:
        if number in overlapping or not arrays[number].flags.writeable:
            arrays[number] = np.array(arrays[number])
    return arrays
