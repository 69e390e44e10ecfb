"""Values of the attributes that have a structure. All are immutable and hashable."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Dims = tuple[int, ...]


class SliceRange(NamedTuple):
    start: int
    limit: int
    stride: int = 1


class Padding(NamedTuple):
    low: int = 0
    high: int = 0
    interior: int = 0


class WindowDimension(NamedTuple):
    size: int = 1
    stride: int = 1
    pad_low: int = 0
    pad_high: int = 0
    lhs_dilate: int = 1
    rhs_dilate: int = 1
    rhs_reversal: bool = False


Window = tuple[WindowDimension, ...]
WINDOW_KEYS = {
    "size": ("size",),
    "stride": ("stride",),
    "pad": ("pad_low", "pad_high"),
    "lhs_dilate": ("lhs_dilate",),
    "rhs_dilate": ("rhs_dilate",),
    "rhs_reversal": ("rhs_reversal",),
}
"""The fields that each key of `window={...}` sets."""


class OutputAlias(NamedTuple):
    """A part of a result that may lie in the memory of a part of a parameter or an operand."""

    output: Dims
    """A path into nested tuples, as `path` is."""
    number: int
    path: Dims
    kind: str | None = None
    """may-alias or must-alias, in a module's header."""


class Donor(NamedTuple):
    """A part of a parameter whose memory any result may take."""

    number: int
    path: Dims


class ConvolutionLabels(NamedTuple):
    """The axis that each letter of dim_labels stands at."""

    input_batch: int
    input_feature: int
    input_spatial: Dims
    kernel_input_feature: int
    kernel_output_feature: int
    kernel_spatial: Dims
    output_batch: int
    output_feature: int
    output_spatial: Dims


@dataclass(frozen=True, eq=False)
class Literal:
    """A constant's value. Literals are equal when their bits are."""

    value: Array | tuple[Literal, ...] | None
    """None where a dump left the data out, as `{...}`."""

    @property
    def array(self) -> Array:
        assert isinstance(self.value, np.ndarray)
        return self.value

    def _key(self) -> object:
        if isinstance(self.value, np.ndarray):
            return self.value.dtype, self.value.shape, self.value.tobytes()
        return id(self) if self.value is None else self.value

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Literal) and self._key() == other._key())

    def __hash__(self) -> int:
        return hash(self._key())
