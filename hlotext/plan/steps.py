"""What a plan is made of."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from hlotext.ir.attributes import Array
from hlotext.ir.module import Instruction
from hlotext.ir.shapes import Shape, data_leaves

NEVER = 1 << 62
"""A time later than any step."""


class Space(enum.Enum):
    ARGUMENT = "argument"
    RESULT = "result"
    CONSTANT = "constant"
    ARENA = "arena"


class Place(NamedTuple):
    space: Space
    number: int = 0
    offset: int = 0

    def __str__(self) -> str:
        name = "arena" if self.space is Space.ARENA else f"{self.space.value} {self.number}"
        return f"{name}+{self.offset}" if self.offset or self.space is Space.ARENA else name


class Storage:
    """Memory that several arrays use, one after the other."""

    def __init__(self, array: Stored, place: Place | None) -> None:
        self.arrays = [array]
        """In the order of time."""
        self.place = place
        self.is_writable = place is None or place.space is Space.RESULT


class Stored:
    """One array, from the step that writes it to the last one that reads it."""

    def __init__(self, name: str, nbytes: int, start: int, place: Place | None = None) -> None:
        self.name, self.nbytes, self.start, self.end = name, nbytes, start, start
        self.storage = Storage(self, place)
        self.may_replace: list[Stored] = []
        """The arrays that the step which writes this one may overwrite as it reads them."""

    @property
    def place(self) -> Place:
        assert self.storage.place is not None
        return self.storage.place


class Routine(Protocol):
    """What the plan must know of a backend's code for one instruction."""

    @property
    def name(self) -> str: ...

    @property
    def scratch_bytes(self) -> int: ...

    @property
    def updates(self) -> dict[int, int]:
        """Outputs that start out as an operand, with its number."""

    def reads(self, operand: int) -> bool: ...

    def may_share(self, output: int, operand: int) -> bool: ...


class Routines(Protocol):
    """A backend's code for the instructions of a module."""

    alignment: int

    def routine_for(self, instruction: Instruction) -> Routine: ...

    def is_on_host(self, instruction: Instruction) -> bool:
        """Such an instruction is a HostCall, and has no routine."""

    def host_scratch(self, instruction: Instruction) -> int: ...

    def host_overwrites(self, instruction: Instruction) -> int | None:
        """The operand whose memory the first result may take."""


@dataclass(eq=False)
class Run:
    instruction: Instruction
    routine: Routine
    inputs: list[Stored | None]
    """None for an operand that the routine does not read."""
    outputs: list[Stored]
    scratch: Stored | None


@dataclass(eq=False)
class HostCall:
    instruction: Instruction
    inputs: list[Stored]
    outputs: list[Stored]
    scratch: Stored | None = None

    @property
    def shapes(self) -> list[Shape]:
        """Of the inputs, then of the outputs."""
        parts = (*self.instruction.operands, self.instruction)
        return [leaf for x in parts for leaf in data_leaves(x.shape)]


@dataclass(eq=False)
class Copy:
    source: Stored
    target: Stored


@dataclass(eq=False)
class Loop:
    instruction: Instruction
    condition: list[Step]
    goes_on: Stored
    body: list[Step]
    trip_count: int | None
    """Where this is known the condition is empty, and nothing writes `goes_on`."""
    end: int
    """An array that is read after this time outlives the loop."""


@dataclass(eq=False)
class Branch:
    instruction: Instruction
    selector: Stored
    branches: list[list[Step]]


Step = Run | HostCall | Copy | Loop | Branch


@dataclass(eq=False)
class Plan:
    steps: list[Step]
    arrays: list[Stored]
    constants: list[Array]
    donated: dict[int, int] = field(default_factory=dict)
    """The results that take an argument's memory, with its number."""
    temp_bytes: int = 0


def blocks_of(step: Step) -> list[list[Step]]:
    if isinstance(step, Loop):
        return [step.condition, step.body]
    return step.branches if isinstance(step, Branch) else []


def arrays_of(step: Step) -> tuple[list[Stored], list[Stored]]:
    """What the step itself reads, and what it writes."""
    if isinstance(step, Copy):
        return [step.source], [step.target]
    if isinstance(step, Run):
        return list(filter(None, step.inputs)), list(filter(None, (*step.outputs, step.scratch)))
    if isinstance(step, HostCall):
        return step.inputs, list(filter(None, (*step.outputs, step.scratch)))
    return [step.goes_on if isinstance(step, Loop) else step.selector], []


def step_name(step: Run | HostCall | Copy) -> tuple[str, Instruction | None, int]:
    """The first fields of a timing's Event."""
    if isinstance(step, Copy):
        return f"copy of {step.source.name}", None, step.source.nbytes
    return step.instruction.name, step.instruction, 0


def all_steps(steps: Iterable[Step]) -> Iterator[Step]:
    for step in steps:
        yield step
        for block in blocks_of(step):
            yield from all_steps(block)
