"""What every op declaration shares."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar, dataclass_transform

from hlotext.ir.shapes import AnyShape

if TYPE_CHECKING:
    from hlotext.ir.module import Computation


class Trait(enum.Flag):
    NONE = 0
    ELEMENTWISE = enum.auto()
    """Each result element depends on the operands' elements at the same index alone."""
    COMMUTATIVE = enum.auto()
    SIDE_EFFECT = enum.auto()
    """May not be removed, merged, folded or moved past another op with this trait."""
    COLLECTIVE = enum.auto()
    """The result depends on the other devices, or on which device this is."""


class Op:
    """An opcode with the values of its attributes. Fields have the attributes' names in HLO text.

    Ops are immutable, and equal when they mean the same.
    """

    opcode: ClassVar[str]
    arity: ClassVar[int | None]
    """The number of operands; None where it varies."""
    traits: ClassVar[Trait]
    callee_fields: ClassVar[tuple[str, ...]]

    def infer(self, operands: Sequence[AnyShape], stated: AnyShape | None) -> AnyShape:
        """The result's shape; raises ShapeError if the operands or attributes do not fit.

        `stated` is the shape in the text. A rule reads from it only what the operands leave
        open, such as the sizes of a reshape or the element type of a convert.
        """
        raise NotImplementedError

    @property
    def callees(self) -> list[Computation]:
        found: list[Computation] = []
        for name in self.callee_fields:
            value = getattr(self, name)
            if value is not None:
                found.extend(value if isinstance(value, tuple) else [value])
        return found

    def map_callees(self, change: Callable[[Computation], Computation]) -> Self:
        changes: dict[str, Any] = {}
        for name in self.callee_fields:
            value = getattr(self, name)
            if value is not None:
                is_list = isinstance(value, tuple)
                changes[name] = tuple(map(change, value)) if is_list else change(value)
        return self.replace(**changes) if changes else self

    def replace(self, **changes: Any) -> Self:
        return type(self)(**{**vars(self), **changes})


BY_OPCODE: dict[str, type[Op]] = {}
OpT = TypeVar("OpT", bound=Op)


@dataclass_transform(frozen_default=True)
def op(
    opcode: str, arity: int | None = None, traits: Trait = Trait.NONE
) -> Callable[[type[OpT]], type[OpT]]:
    """Declare an op: the class becomes a frozen dataclass that the parser finds by opcode."""

    def declare(cls: type[OpT]) -> type[OpT]:
        declared: Any = dataclasses.dataclass(frozen=True)(cls)
        cls.opcode, cls.arity, cls.traits = opcode, arity, traits
        fields = dataclasses.fields(declared)
        cls.callee_fields = tuple(f.name for f in fields if "Computation" in str(f.type))
        BY_OPCODE[opcode] = cls
        return cls

    return declare
