"""Holds a device's results against the interpreter's, and finds where they first part."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np

from hlotext.backend.driver import compile_module
from hlotext.backend.registry import target_of
from hlotext.interpreter import InterpretedModule
from hlotext.interpreter.machine import Interpreter, Value, arrays_of
from hlotext.ir import dtypes, ops
from hlotext.ir.attributes import Array
from hlotext.ir.errors import HloError
from hlotext.ir.module import Instruction, Module
from hlotext.kernel.lower import body_of
from hlotext.passes.fusion import roles
from hlotext.passes.pipeline import Pipeline
from hlotext.runtime.arguments import describe
from hlotext.runtime.executable import Options
from hlotext.syntax.header import device_counts

_TOLERANCES = {dtypes.F64: 1e-9, dtypes.F32: 2e-4, dtypes.F16: 1e-2, dtypes.BF16: 5e-2}
_NARROW_TOLERANCE = 0.26
_TF32_TOLERANCE = 5e-3


def tolerance_of(module: Module, device: str) -> float:
    """That of the coarsest float type in the module."""
    instructions = [i for c in module.computations for i in c.instructions]
    types = {leaf.dtype.component for i in instructions for leaf in i.shape.leaves()}
    found = [_TOLERANCES.get(dtype, _NARROW_TOLERANCE) for dtype in types if dtype.is_float]
    has_products = any(isinstance(i.op, ops.Dot | ops.Convolution) for i in instructions)
    return max(
        [0, *found, _TF32_TOLERANCE * (device == "gpu" and has_products and dtypes.F32 in types)]
    )


def difference(got: Sequence[Array], wanted: Sequence[Array], tolerance: float) -> str | None:
    """A float may be off by the tolerance times its own size plus the array's typical size."""
    for number, (x, y) in enumerate(zip(got, wanted, strict=True)):
        if (x.dtype, x.shape) != (y.dtype, y.shape):
            return f"result {number} is {describe(x)}, not {describe(y)}"
        wrong = np.argwhere(~_agrees(x, y, tolerance))
        if len(wrong):
            at = tuple(map(int, wrong[0]))
            first = f"first at {list(at)}: {x[at]}, not {y[at]}"
            return f"result {number} differs in {len(wrong)} of {y.size} elements, {first}"
    return None


def _agrees(x: Array, y: Array, tolerance: float) -> Array:
    dtype = dtypes.from_numpy(y.dtype)
    if dtype is None or not (dtype.is_float or dtype.is_complex):
        return np.asarray(x == y)
    with np.errstate(all="ignore"):
        x, y = (z.astype(complex if dtype.is_complex else float) for z in (x, y))
        sizes = abs(y[np.isfinite(y)])
        typical = np.quantile(sizes, 0.75) if sizes.size else 0
        return np.asarray(np.isclose(x, y, tolerance, tolerance * typical, equal_nan=True))


def interpret(module: Module, arrays: list[Array]) -> list[Array]:
    return compile_module(module, "interpreter", Options()).run(arrays)


def check_results(
    module: Module, device: str, options: Options, arrays: list[Array], results: list[Array]
) -> str | None:
    """None if the interpreter agrees, and otherwise what differs and what changed it."""
    for i in (i for c in module.computations for i in c.instructions):
        if isinstance(i.op, ops.Rng | ops.RngGetAndUpdateState):
            raise HloError(
                f"{i.name} gives other numbers in every run, so no check can hold", i.span
            )
    wanted, tolerance = interpret(module, arrays), tolerance_of(module, device)
    found = difference(results, wanted, tolerance)
    return found and f"{found}\n{_culprit(module, device, options, arrays, wanted, tolerance)}"


class _Found(Exception):
    pass


def _culprit(
    module: Module,
    device: str,
    options: Options,
    arrays: list[Array],
    wanted: list[Array],
    tolerance: float,
) -> str:
    def after_pass(name: str, changed: Module) -> None:
        if difference(interpret(changed, arrays), wanted, tolerance):
            raise _Found(f"the pass {name} is the first to change the answer")

    try:
        fused = Pipeline(
            module.clone(), target_of(device, options), options.disable_passes, after_pass
        ).run_all()
        if device_counts(module) == (1, 1):
            InterpretedModule(fused, _KernelChecker(device, options, tolerance)).run(arrays)
    except _Found as found:
        return str(found)
    return "no pass or kernel alone is off: rounding differences may add up, or decide a comparison"


class _KernelChecker(Interpreter):
    """Runs each kernel on the device too, on the operands that the interpreter has for it."""

    def __init__(self, device: str, options: Options, tolerance: float) -> None:
        super().__init__(Options())
        self._device, self._options, self._tolerance = device, options, tolerance
        self._plain, self._checked = Interpreter(Options()), set[Instruction]()

    def evaluate(self, instruction: Instruction, operands: Sequence[Value]) -> Value:
        if not isinstance(instruction.op, ops.Fusion) and not roles.is_kernel_op(instruction):
            return super().evaluate(instruction, operands)
        wanted = self._plain.evaluate(instruction, operands)
        if instruction not in self._checked:
            self._checked.add(instruction)
            alone = Module("kernel", body_of(instruction))
            run = compile_module(
                alone, self._device, dataclasses.replace(self._options, donate=False)
            )
            if found := difference(
                run.run(run.signature.flatten(operands)), arrays_of(wanted), self._tolerance
            ):
                raise _Found(
                    f"the kernel {instruction.name} is the first to change the answer: its {found}"
                )
        return wanted
