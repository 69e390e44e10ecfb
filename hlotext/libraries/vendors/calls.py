"""One vendor's call while it is written out: its operands, its results and its settings."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeVar

from hlotext.ir import dtypes, ops
from hlotext.ir.attributes import Dims
from hlotext.ir.dtypes import DType
from hlotext.ir.emitter import Emitter, State
from hlotext.ir.module import Computation, Instruction
from hlotext.ir.ops.rules import counted
from hlotext.ir.shapes import Shape

T = TypeVar("T")
Meaning = Callable[["Call"], State]
"""Gives the call's results, less the scratch memory at their end."""
MEANINGS: dict[str, Meaning] = {}

_SCHEDULING = (
    *("operation_queue_id", "wait_on_operation_queues", "force_earliest_schedule"),
    *("reification_cost", "device_type"),
)
"""The fields of XLA's GpuBackendConfig that stand beside a call's own."""
_MLIR_ATTRIBUTE = re.compile(r'([\w.]+) *= *("[^"]*"|[^,:}\s]*)')


class Unsupported(Exception):
    """Its message follows the words "custom call 'name'"."""


def means(*targets: str) -> Callable[[Meaning], Meaning]:
    def register(meaning: Meaning) -> Meaning:
        MEANINGS.update(dict.fromkeys(targets, meaning))
        return meaning

    return register


class Settings:
    """The fields of a backend_config. One that is set and that nobody asks for is refused."""

    def __init__(self, fields: Mapping[str, Any]) -> None:
        # A proto's JSON may spell a name either way.
        self._unread = {re.sub("(?=[A-Z])", "_", key).lower(): x for key, x in fields.items()}
        self._sections: list[Settings] = []

    def section(self, key: str) -> Settings:
        fields = self._unread.pop(key, {})
        if not isinstance(fields, dict):
            raise _unknown(key, fields)
        self._sections.append(Settings(fields))
        return self._sections[-1]

    def own(self, key: str) -> Settings:
        """Since 2024 a call's fields are a section of the GPU's config."""
        return self.section(key) if key in self._unread else self

    def ignore(self, *keys: str) -> None:
        for key in keys:
            self._unread.pop(key, None)

    def choice(self, key: str, choices: Collection[T], default: T | None = None) -> T:
        """Without a default, the field must be there."""
        if default is None and key not in self._unread:
            raise Unsupported(f"needs {key} in its backend_config")
        value = self._unread.pop(key, default)
        for choice in choices:
            if str(choice) == str(value):
                return choice
        raise _unknown(key, value)

    def flag(self, key: str, default: bool | None = None) -> bool:
        return self.choice(key, (False, True), default)

    def number(self, key: str, default: float = 0) -> float:
        value = self._unread.pop(key, default)
        try:
            return float(value)
        except (TypeError, ValueError, OverflowError):
            raise _unknown(key, value) from None

    def words(self, key: str) -> tuple[str, ...]:
        value = self._unread.pop(key, [])
        return tuple(map(str, value if isinstance(value, list) else [value]))

    def axes(self, key: str) -> Dims:
        words = self.words(key)
        if not all(re.fullmatch("[0-9]{1,2}", word) for word in words):
            raise _unknown(key, words)
        return tuple(map(int, words))

    def check_all_read(self) -> None:
        for key, value in self._unread.items():
            if value and value != "0":  # XLA prints the fields that are not set, too.
                raise _unknown(key, value)
        for section in self._sections:
            section.check_all_read()


def _unknown(key: str, value: object) -> Unsupported:
    return Unsupported(f"has {key[:60]}={json.dumps(value)[:60]}, which hlotext does not know")


def _fields(text: str) -> dict[str, Any]:
    """From JSON, or from the MLIR attributes of an FFI call: `{lower = true, n = 1 : i64}`."""
    if re.match(r"\s*\{\s*[\w.]+ *=", text):
        truth = {"true": True, "false": False}
        return {key: truth.get(word, word) for key, word in _MLIR_ATTRIBUTE.findall(text)}
    try:
        fields = json.loads(text or "{}")
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        return {"backend_config": text}
    wrapped = fields.get("custom_call_backend_config")
    if isinstance(wrapped, dict) and len(wrapped) == 1:
        return _fields(str(*wrapped.values()))
    return {key: value for key, value in fields.items() if key not in _SCHEDULING}


class Call:
    def __init__(self, instruction: Instruction, op: ops.CustomCall) -> None:
        self.op, self.b = op, Emitter(instruction)
        self._shape = instruction.shape
        self.results = instruction.shape.leaves()
        self.settings = Settings(_fields(op.config))
        parameters = [self.b.parameter(x.shape) for x in instruction.operands]
        self.operands = [leaf for x in parameters for leaf in self.b.leaves(x)]
        for shape in [*self.results, *(x.array for x in self.operands)]:
            if shape.dynamic or not shape.dtype.has_data:
                raise Unsupported(f"works on arrays of fixed sizes, but has {shape}")

    def takes(self, *ranks: int) -> State:
        """The operands, which must be as many, with at least these ranks."""
        if len(self.operands) != len(ranks):
            needed = counted(len(ranks), "operand")
            raise Unsupported(f"needs {needed}, but has {len(self.operands)}")
        for x, rank in zip(self.operands, ranks, strict=True):
            if len(x.dims) < rank:
                raise Unsupported(f"needs {counted(rank, 'axis')} or more, but has {x.shape}")
        return self.operands

    def result(self, number: int = 0) -> Shape:
        if number >= len(self.results):
            raise Unsupported(f"cannot give {self._shape}: that is too few results")
        return self.results[number]

    def finish(self, values: Sequence[Instruction]) -> Computation:
        self.settings.check_all_read()
        for number, x in enumerate(values):
            if x.shape != self.result(number):
                raise Unsupported(f"gives {x.shape}, but is written as {self.result(number)}")
        scratch = self.results[len(values) :]
        if any(x.rank != 1 or x.dtype not in (dtypes.S8, dtypes.U8) for x in scratch):
            raise Unsupported(f"has {counted(len(values), 'result')}, and then scratch memory")
        root = self.b.nest(self._shape, [*values, *map(self.b.zeros, scratch)])
        return self.b.finish("vendor_call", root)


def working_type(result: DType) -> DType:
    """The libraries sum narrow floats in f32, and round once, at the end."""
    return dtypes.F32 if result.is_float and result.bits < 32 else result


def scaled(b: Emitter, x: Instruction, factor: complex) -> Instruction:
    if factor == 1:
        return x
    fits = x.dtype.is_complex or (x.dtype.is_float and not factor.imag)
    if x.dtype is dtypes.S32 and not factor.imag and abs(factor) <= dtypes.S32.max:
        fits = factor.real % 1 == 0
    if not fits:
        raise Unsupported(f"cannot scale {x.dtype} by {factor}")
    return b.multiply(x, factor if x.dtype.is_complex else factor.real)
