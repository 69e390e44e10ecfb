"""A small builder of CUDA C."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator

from hlotext.ir import dtypes
from hlotext.ir.dtypes import F32, DType

C_TYPES = {
    dtypes.PRED: "bool",
    dtypes.F32: "float",
    dtypes.F64: "double",
    **{dtypes.named(f"{sign}{bits}"): f"{sign}{bits}" for sign in "su" for bits in (8, 16, 32, 64)},
}
"""The integer types are named in prelude.h."""


def literal(value: float, dtype: DType) -> str:
    if dtype.is_pred:
        return "true" if value else "false"
    if dtype.is_integer:
        is_plain = dtype is dtypes.S32 and value > dtype.min
        return (
            str(value)
            if is_plain
            else f"{dtype}({int(value) % (1 << dtype.bits)}{'ull' if dtype.bits == 64 else 'u'})"
        )
    if math.isfinite(value):
        text = repr(float(f"{value:.9g}")) + "f" if dtype is F32 else repr(value)
    else:
        text = "-" * (math.copysign(1, value) < 0) + (
            "infinity" if math.isinf(value) else "not_a_number"
        )
        text += f"<{C_TYPES[dtype]}>()"
    return f"({text})" if text[0] == "-" else text


class Code:
    """The body of one function."""

    def __init__(self) -> None:
        self._head: list[str] = []
        self._lines: list[str] = []
        self._depth, self._count = 1, 0
        self.synchronises = False
        """Whether threads wait for each other, at a barrier or in a shuffle."""

    def text(self) -> str:
        return "\n".join([*self._head, *self._lines])

    def fresh(self, hint: str) -> str:
        self._count += 1
        return f"{hint}_{self._count}"

    def do(self, statement: str) -> None:
        self._lines.append(f"{'  ' * self._depth}{statement};")

    def let(self, type_: str, value: str, hint: str = "v") -> str:
        return self.variable(f"const {type_}", value, hint)

    def variable(self, type_: str, value: str, hint: str) -> str:
        name = self.fresh(hint)
        self.do(f"{type_} {name} = {value}")
        return name

    def shared(self, dtype: DType, count: int, hint: str) -> str:
        name = self.fresh(hint)
        self._head.append(f"  __shared__ __align__(16) {C_TYPES[dtype]} {name}[{count}];")
        return name

    def barrier(self) -> None:
        self.synchronises = True
        self.do("__syncthreads()")

    @contextlib.contextmanager
    def block(self, header: str) -> Iterator[None]:
        self._lines.append(f"{'  ' * self._depth}{header + ' ' * bool(header)}{{")
        self._depth += 1
        yield
        self._depth -= 1
        self._lines.append(f"{'  ' * self._depth}}}")

    def when(self, *conditions: str | None) -> contextlib.AbstractContextManager[None]:
        """None stands for a condition that always holds."""
        test = " && ".join(filter(None, conditions))
        return self.block(f"if ({test})") if test else contextlib.nullcontext()

    @contextlib.contextmanager
    def loop(self, type_: str, start: str, stop: int | str, step: int, hint: str) -> Iterator[str]:
        name = self.fresh(hint)
        with self.block(f"for ({type_} {name} = {start}; {name} < {stop}; {name} += {step})"):
            yield name
