"""A plan as text, for `--stage=buffer-assignment`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from hlotext.plan.steps import Copy, HostCall, Loop, Plan, Run, Step, Stored
from hlotext.runtime.memory import format_bytes


def describe_plan(plan: Plan) -> str:
    head = f"arena: {format_bytes(plan.temp_bytes)}"
    return "\n".join([head, *_lines(plan.steps, "")]) + "\n"


def _lines(steps: list[Step], indent: str) -> Iterator[str]:
    inner = indent + "  "
    for step in steps:
        if isinstance(step, Run):
            scratch = f" with scratch {_list([step.scratch])}" if step.scratch else ""
            call = f"{step.routine.name}({_list(step.inputs)}){scratch}"
            yield f"{indent}{step.instruction.name}: {_list(step.outputs)} = {call}"
        elif isinstance(step, HostCall):
            name = getattr(step.instruction.op, "custom_call_target", step.instruction.opcode)
            call = f"on the host, {name}({_list(step.inputs)})"
            yield f"{indent}{step.instruction.name}: {_list(step.outputs)} = {call}"
        elif isinstance(step, Copy):
            yield f"{indent}{_list([step.target])} = copy({_list([step.source])})"
        elif isinstance(step, Loop) and step.trip_count is not None:
            yield f"{indent}{step.instruction.name}: {step.trip_count} times"
            yield from _lines(step.body, inner)
        elif isinstance(step, Loop):
            yield f"{indent}{step.instruction.name}: loop"
            yield from _lines(step.condition, inner)
            yield f"{inner}stop unless {_list([step.goes_on])}"
            yield from _lines(step.body, inner)
        else:
            for number, block in enumerate(step.branches):
                title = f"branch {number} of {_list([step.selector])}"
                yield f"{indent}{step.instruction.name}: {title}"
                yield from _lines(block, inner)


def _list(arrays: Sequence[Stored | None]) -> str:
    return ", ".join(f"[{array.place}: {array.nbytes} B]" for array in arrays if array)
