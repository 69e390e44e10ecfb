"""Tuples, calls, branches and loops."""

from __future__ import annotations

import numpy as np

from hlotext.interpreter.machine import Interpreter, Value, arrays_of, evaluates
from hlotext.interpreter.reduction import top_k
from hlotext.ir import ops
from hlotext.ir.attributes import Array
from hlotext.ir.module import Instruction
from hlotext.ir.patterns import simple_reducer
from hlotext.ir.shapes import TupleShape, data_leaves
from hlotext.libraries import returning_results
from hlotext.libraries.custom_calls import is_annotation, is_top_k, is_vendor_call
from hlotext.runtime.executable import nest


@evaluates(ops.Tuple)
def _tuple(_: Interpreter, root: Instruction, op: ops.Op, *elements: Value) -> Value:
    return elements


@evaluates(ops.GetTupleElement)
def _element(_: Interpreter, root: Instruction, op: ops.GetTupleElement, x: Value) -> Value:
    return x[op.index]


@evaluates(ops.AfterAll)
def _token(_: Interpreter, root: Instruction, op: ops.Op, *tokens: Value) -> None:
    return None


@evaluates(ops.AddDependency, ops.OptBarrier, ops.Domain, ops.Copy, ops.AsyncUpdate)
@evaluates(ops.AllReduceDone)
def _identity(_: Interpreter, root: Instruction, op: ops.Op, x: Value, *tokens: Value) -> Value:
    return x


@evaluates(ops.Call, ops.Fusion)
def _call(machine: Interpreter, root: Instruction, op: ops.Op, *arguments: Value) -> Value:
    return machine.call(op.callees[0], arguments)


def chosen_branch(selector: Array, count: int) -> int:
    index = int(not selector) if selector.dtype == bool else int(selector)
    return index if 0 <= index < count else count - 1


@evaluates(ops.Conditional)
def _branch(machine: Interpreter, root: Instruction, op: ops.Op, by: Array, *args: Value) -> Value:
    index = chosen_branch(by, len(args))
    return machine.call(op.callees[index], [args[index]])


@evaluates(ops.While)
def _while(machine: Interpreter, root: Instruction, op: ops.While, state: Value) -> Value:
    while machine.call(op.condition, [state]):
        state = machine.call(op.body, [state])
    return state


def _with_context(start: Instruction, sent: Value, result: Value) -> Value:
    assert isinstance(start.shape, TupleShape)
    context = TupleShape(start.shape.elements[2:])
    zeros = [np.zeros(x.dims, x.dtype.numpy) for x in data_leaves(context)]
    return (sent, result, *nest(context, iter(zeros)))


@evaluates(ops.AsyncStart)
def _async_start(machine: Interpreter, root: Instruction, op: ops.Op, *arguments: Value) -> Value:
    return _with_context(root, arguments, machine.call(op.callees[0], arguments))


@evaluates(ops.CopyStart)
def _copy_start(_: Interpreter, root: Instruction, op: ops.Op, x: Value) -> Value:
    return _with_context(root, x, x)


@evaluates(ops.AsyncDone, ops.CopyDone, ops.AllGatherDone, ops.CollectivePermuteDone)
def _done(_: Interpreter, root: Instruction, op: ops.Op, start: Value) -> Value:
    return start[1]


@evaluates(ops.AllReduce, ops.AllReduceStart, ops.ReduceScatter)
def _reduce_across(machine: Interpreter, root: Instruction, op: ops.Op, *operands: Array) -> Value:
    from hlotext.libraries.collectives.operations import Exchange

    def combine(a: Array, b: Array) -> Array:
        if (simple := simple_reducer(op.callees[0])) is None:
            return machine.apply(op.callees[0], [a, b])[0]
        # One reducer may stand for operands of several types.
        x = next(x for x in root.operands if x.dtype.numpy == a.dtype)
        return np.asarray(machine.evaluate(Instruction(root.name, x.shape, simple, (x, x)), [a, b]))

    exchange = returning_results(Exchange(root, machine.options.world, combine), root)
    return nest(root.shape, iter(exchange(list(operands))))


@evaluates(ops.CustomCall)
def _custom_call(machine: Interpreter, root: Instruction, op: ops.Op, *operands: Value) -> Value:
    if is_annotation(root):
        return nest(root.shape, iter(arrays_of(operands)))
    if is_top_k(root):
        values = root.shape.leaves()[0]
        return top_k(operands[0], values.dtype, values.dims[-1], largest=True)
    if is_vendor_call(root):
        return machine.call(machine.plain_form(root), operands)
    return machine.call_host(root, operands)
