"""What every op declaration shares."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar, dataclass_transform

from hlotext.ir.shapes import AnyShape

if TYPE_CHECKING:
    from hlotext.ir.module import Computation

# A field's annotation tells the parser and the printer how its value is written. A plain `str`
# stands in quotes.
Word = str
"""One of a few bare words, such as `LT` or `kLoop`."""
Text = str
"""A value that is kept as it was written."""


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
    fields: ClassVar[dict[str, dataclasses.Field[Any]]] = {}

    # These methods are written once here, and not generated for each of the 140 dataclasses,
    # which would triple the time that the package takes to import.
    def __init__(self, *args: Any, **named: Any) -> None:
        values = self.__dict__
        values.update(zip(self.fields, args, strict=False))
        for name, field in self.fields.items():
            if name not in values:
                values[name] = value = named.pop(name, field.default)
                if value is dataclasses.MISSING:
                    raise TypeError(f"{type(self).__name__} needs {name}")
        if named or len(args) > len(values):
            raise TypeError(f"{type(self).__name__} takes only ({', '.join(self.fields)})")

    def __setattr__(self, name: str, value: object) -> None:
        raise dataclasses.FrozenInstanceError("an op cannot change: use replace()")

    def __eq__(self, other: object) -> bool:
        return self is other or (type(self) is type(other) and self.__dict__ == other.__dict__)

    def __hash__(self) -> int:
        return hash((self.opcode, *self.__dict__.values()))

    def __repr__(self) -> str:
        values = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({values})"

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
def family(cls: type[OpT]) -> type[OpT]:
    """Declare a base class whose fields several ops share."""
    declared: Any = dataclasses.dataclass(init=False, repr=False, eq=False)(cls)
    cls.fields = {field.name: field for field in dataclasses.fields(declared)}
    cls.callee_fields = tuple(n for n, f in cls.fields.items() if "Computation" in str(f.type))
    return cls


@dataclass_transform(frozen_default=True)
def op(
    opcode: str, arity: int | None = None, traits: Trait = Trait.NONE
) -> Callable[[type[OpT]], type[OpT]]:
    """Declare an op: the class becomes a frozen dataclass that the parser finds by opcode."""

    def declare(cls: type[OpT]) -> type[OpT]:
        cls.opcode, cls.arity, cls.traits = opcode, arity, traits
        BY_OPCODE[opcode] = cls
        return family(cls)

    return declare
