"""Turns the syntax tree into a module: resolves names, and reads shapes and attributes."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from hlotext.ir import dtypes, ops
from hlotext.ir.errors import HloError, Source, Span, suggestion
from hlotext.ir.limits import MAX_NESTING
from hlotext.ir.module import NO_ANNOTATIONS, Computation, Instruction, Module
from hlotext.ir.ops.rules import fits
from hlotext.ir.shapes import AnyShape, TupleShape
from hlotext.ir.strings import unquote
from hlotext.ir.verifier import infer_shape
from hlotext.syntax import async_sugar
from hlotext.syntax.attribute_text import ANNOTATIONS, FORMS, form_name, read_value
from hlotext.syntax.literals import read_literal
from hlotext.syntax.scanner import COMMENT, NAME, STRING, Token, skip_gap, without_comments
from hlotext.syntax.shape_text import read_shape
from hlotext.syntax.tree import (
    ComputationNode,
    InstructionNode,
    LongCall,
    ModuleNode,
    OperandNode,
    ShapeNode,
    TupleNode,
    read_tree,
)

T = TypeVar("T")

HEADER_KEYS = (
    "entry_computation_layout",
    "is_scheduled",
    "replica_count",
    "num_partitions",
    "input_output_alias",
    "buffer_donor",
    "alias_passthrough_params",
    "frontend_attributes",
    "allow_spmd_sharding_propagation_to_parameters",
    "allow_spmd_sharding_propagation_to_output",
    "origin_recovery_table",
    "debug_attributes",
)
_HAS_COMPUTATIONS = re.compile(
    rf"(?:HloModule|ENTRY|FileNames)\b|%?{NAME}\s*+(?:\{{|\(\s*+(?:\)\s*+->|%?{NAME}\s*+:))"
)
_NO_DEFAULT = dataclasses.MISSING


class Scope:
    """The instructions of the computation that is being read."""

    def __init__(self) -> None:
        self.instructions: list[Instruction] = []
        self.names: dict[str, Instruction] = {}
        self.root: Instruction | None = None
        self.takes_any_name = False
        """Whether an unknown operand with a shape becomes the next parameter."""
        self.parameter_count = 0

    def add(self, instruction: Instruction) -> Instruction:
        self.instructions.append(instruction)
        return instruction


def has_computations(text: str) -> bool:
    return bool(_HAS_COMPUTATIONS.match(text, skip_gap(text, 0, len(text))))


def parse_source(source: Source) -> Module:
    whole = Span(source, 0, len(source.text))
    parser = Parser(source)
    if has_computations(source.text):
        return parser.module(read_tree(whole, "module"))
    scope = Scope()
    scope.takes_any_name = True
    root = parser.instruction(read_tree(whole, "lone"), scope)
    return Module("module", Computation("main", scope.instructions, root))


class Parser:
    def __init__(self, source: Source, known: Mapping[str, Computation] | None = None) -> None:
        self.source = source
        self.computations = dict(known or {})
        self._ops: dict[tuple[Any, ...], ops.Op] = {}
        self._depth = 0

    def module(self, node: ModuleNode) -> Module:
        declared, entry = [], None
        for part in node.computations:
            declared.append(self.computation(part))
            if part.head.value[1]:
                if entry is not None:
                    note = (entry.span, "the first is here")
                    raise HloError("a module has one ENTRY", self._span(part.head), note)
                entry = declared[-1]
        entry = entry or declared[-1]
        module = Module(f"module_{entry.name}", entry, declared=declared)
        module.source_tables = node.tables.value if node.tables else ""
        if node.header:
            name, attributes = node.header
            module.name = name.value
            for key, token in self._by_key(attributes, HEADER_KEYS, "a module").items():
                module.attributes[key] = token.value[1]
                module.attribute_spans[key] = self._value_span(token)
        return module

    def computation(self, node: ComputationNode) -> Computation:
        name, span = node.head.value[0], self._span(node.head)
        if name in self.computations:
            note = (self.computations[name].span, "the first is here")
            raise HloError(f"there is already a computation named {name}", span, note)
        computation = self._body(name, node.instructions, span)
        if node.result is not None:
            stated, root = self.shape(node.result), computation.root
            if not fits(stated, root.shape):
                message = f"the signature of {name} gives {stated}, but its root is {root.shape}"
                raise HloError(message, span, (root.span, "this is the root"))
        for token in self._by_key(node.attributes, ["execution_thread"], "a computation").values():
            computation.execution_thread = unquote(token.value[1])
        self.computations[name] = computation
        return computation

    def _body(self, name: str, nodes: list[InstructionNode], span: Span) -> Computation:
        scope = Scope()
        for node in nodes:
            self.instruction(node, scope)
        root = scope.root or scope.instructions[-1]
        return Computation(name, scope.instructions, root, span=span)

    def instruction(self, node: InstructionNode, scope: Scope) -> Instruction:
        target, shape_node, call, attributes = node
        head = call.opcode if isinstance(call, LongCall) else call
        opcode = head.value if isinstance(call, LongCall) else head.value[0]
        name, is_root = target.value if target else (f"{opcode}.anon", False)
        start = (target or head).start
        span = Span(self.source, start, start + len(name if target else opcode))
        shape = None if shape_node is None else self.shape(shape_node)
        own, annotations, after = self._sort_attributes(opcode, attributes, scope)
        op: ops.Op
        if opcode in ("constant", "parameter"):
            operands: tuple[Instruction, ...] = ()
            self._by_key(own, [], opcode)
            op = self._at(head, _read_source_op, opcode, head.value[1], shape)
        else:
            operands = self._operands(call, scope)
            op = self._op(opcode, head, own, operands, shape)
        instruction = Instruction(name, shape or _UNKNOWN, op, operands, annotations, span, after)
        if shape is None:
            instruction.shape = infer_shape(instruction, None)
        if target:
            self._define(instruction, is_root, scope)
        return scope.add(instruction)

    def _define(self, instruction: Instruction, is_root: bool, scope: Scope) -> None:
        name, span = instruction.name, instruction.span
        if name in scope.names:
            note = (scope.names[name].span, "the first is here")
            raise HloError(f"there is already an instruction named {name}", span, note)
        scope.names[name] = instruction
        if is_root:
            if scope.root is not None:
                note = (scope.root.span, "the first is here")
                raise HloError("a computation has one ROOT", span, note)
            scope.root = instruction

    def shape(self, node: ShapeNode) -> AnyShape:
        if isinstance(node, TupleNode):
            return TupleShape(tuple(map(self.shape, node.elements)))
        try:
            return read_shape(node.value)
        except HloError as error:
            raise HloError(error.message, self._span(node)) from None

    def _operands(self, call: Token | LongCall, scope: Scope) -> tuple[Instruction, ...]:
        if isinstance(call, LongCall):
            return tuple([self._operand(node, scope) for node in call.operands])
        listed = without_comments(call.value[1])
        names = listed.replace("%", "").split(",") if listed.strip() else ()
        try:
            return tuple([scope.names[name.strip()] for name in names])
        except KeyError as error:
            name = error.args[0]
            start = self.source.text.index("(", call.start)
            place = re.compile(rf"(?<![\w.-]){re.escape(name)}(?![\w.-])")
            found = place.search(self.source.text, start, call.end)
            at = Span(self.source, *found.span()) if found else self._span(call)
            raise _unknown_operand(name, at, scope) from None

    def _operand(self, node: OperandNode | InstructionNode, scope: Scope) -> Instruction:
        if isinstance(node, InstructionNode):
            return self.instruction(node, scope)
        name, *indices = node.name.value.lstrip("%").split("#")
        shape, span = None if node.shape is None else self.shape(node.shape), self._span(node.name)
        if name not in scope.names:
            if not scope.takes_any_name or shape is None:
                raise _unknown_operand(name, span, scope)
            number = ops.Parameter(scope.parameter_count)
            scope.names[name] = scope.add(Instruction(name, shape, number, span=span))
            scope.parameter_count += 1
        value = scope.names[name]
        for index in indices:
            op = ops.GetTupleElement(int(index[:20]))
            value = scope.add(Instruction(op.opcode, _UNKNOWN, op, (value,), span=span))
            value.shape = infer_shape(value, None)
        if shape is not None and shape is not value.shape and not fits(shape, value.shape):
            note = (value.span, f"{name} is defined here")
            raise HloError(f"{name} is written as {shape}, but is {value.shape}", span, note)
        return value

    def _sort_attributes(
        self, opcode: str, tokens: list[Token], scope: Scope
    ) -> tuple[list[Token], Mapping[str, str], tuple[Instruction, ...]]:
        """The op's own attributes, the annotations, and the control predecessors."""
        own, annotations, after = [], {}, ()
        for token in tokens:
            key, text = token.value
            if key in annotations:
                raise HloError(f"{key} is given twice", self._span(token))
            if key == "control-predecessors":
                after = self._predecessors(token, scope)
            elif key in ANNOTATIONS and (key, opcode) != ("backend_config", "custom-call"):
                annotations[key] = text
            else:
                own.append(token)
        return own, annotations or NO_ANNOTATIONS, after

    def _predecessors(self, token: Token, scope: Scope) -> Any:
        names = self._names(token)
        for name in names:
            if name not in scope.names:
                raise _unknown_operand(name, self._value_span(token), scope)
        return tuple(scope.names[name] for name in names)

    def _names(self, token: Token) -> list[str]:
        key, text = token.value[0], without_comments(token.value[1])
        if not re.fullmatch(rf"\{{\s*(?:%?{NAME}\s*(?:,\s*%?{NAME}\s*)*)?\}}", text):
            raise HloError(f"{key} needs names in braces", self._value_span(token))
        return re.findall(NAME, text)

    def _op(
        self,
        opcode: str,
        head: Token,
        attributes: list[Token],
        operands: Sequence[Instruction],
        shape: AnyShape | None,
    ) -> ops.Op:
        key = (opcode, *[token.value for token in attributes])
        if key in self._ops:
            return self._ops[key]
        at = Span(self.source, head.start, head.start + len(opcode))
        if opcode in ops.BY_OPCODE:
            self._ops[key] = op = self._read_op(ops.BY_OPCODE[opcode], attributes, at)
            return op
        wrapped, _, phase = opcode.rpartition("-")
        if wrapped not in ops.BY_OPCODE or phase not in ("start", "update", "done"):
            raise HloError(f"there is no opcode {opcode}{_opcode_hint(opcode)}", at)
        if phase != "start":
            return self._read_op(ops.BY_OPCODE[f"async-{phase}"], attributes, at)
        outer = [t for t in attributes if t.value[0] == "async_execution_thread"]
        inner = self._read_op(ops.BY_OPCODE[wrapped], [t for t in attributes if t not in outer], at)
        thread = unquote(outer[0].value[1]) if outer else "main"
        return async_sugar.start_of(inner, operands, shape, thread, at)

    def _read_op(self, kind: type[ops.Op], attributes: list[Token], at: Span) -> ops.Op:
        given = self._by_key(attributes, [*kind.fields, *_OTHER_KEYS.get(kind, ())], kind.opcode)
        if kind is ops.Compare and "order" in given:
            order = given.pop("order")
            if order.value[1] == "TOTAL":
                return self._read_op(kind, [*given.values()], at).replace(type="TOTALORDER")
        values = {
            name: self._value(given[name], form_name(field.type))
            for name, field in kind.fields.items()
            if name in given
        }
        if kind is ops.Conditional and given.keys() >= set(_BRANCH_KEYS):
            values["branch_computations"] = tuple(self._callee(given[key]) for key in _BRANCH_KEYS)
        for name, field in kind.fields.items():
            if name not in values and field.default is _NO_DEFAULT:
                if name not in ("window", "padding"):  # These are not written in rank 0.
                    raise HloError(f"{kind.opcode} needs the attribute {name}", at)
                values[name] = ()
        return kind(**values)

    def _by_key(self, tokens: list[Token], keys: Sequence[str], owner: str) -> dict[str, Token]:
        found: dict[str, Token] = {}
        for token in tokens:
            key = token.value[0]
            at = Span(self.source, token.start, token.start + len(key))
            if key not in keys:
                hint = suggestion(key, [*keys, *ANNOTATIONS])
                hint = hint or (f"; it takes {', '.join(keys)}" if keys else "")
                raise HloError(f"{owner} has no attribute {key}{hint}", at)
            if key in found:
                raise HloError(f"{key} is given twice", at)
            found[key] = token
        return found

    def _value(self, token: Token, form: str) -> Any:
        key, text = token.value
        if form == "Computation":
            return self._callee(token)
        if form == "tuple[Computation, ...]":
            return tuple(map(self._callee, self._list_items(token)))
        if form == "AnyShape":
            return self.shape(read_tree(self._value_span(token), "one_shape"))
        if form == "tuple[AnyShape, ...]":
            return tuple(map(self.shape, read_tree(self._value_span(token), "shapes")))
        text = text if form in ("Text", "str") else without_comments(text)
        return self._at(token, read_value, key, text, FORMS[form])

    def _list_items(self, token: Token) -> Iterator[Token]:
        """Each name or body of a list in braces, as an attribute of its own."""
        (key, text), offset, depth, start = token.value, self._value_span(token).start, 0, 0
        if text.count("{") < 2:
            self._names(token)
        for part in _LIST_PART.finditer(text):
            depth += part[0] == "{"
            start = part.start() if depth == 1 or (depth, part[0]) == (2, "{") else start
            if (depth, part[0]) == (2, "}") or (depth == 1 and part["name"]):
                yield Token(
                    token.type, (key, text[start : part.end()]), offset + start, offset + part.end()
                )
            depth -= part[0] == "}"

    def _callee(self, token: Token) -> Computation:
        text = token.value[1]
        if not text.startswith("{"):
            return self._named_callee(text.removeprefix("%"), token)
        span = self._value_span(token)
        self._depth += 1
        if self._depth > MAX_NESTING:
            raise HloError(f"computations nest past the limit of {MAX_NESTING}", span)
        computation = self._body("_", read_tree(span, "body"), span)
        self._depth -= 1
        return computation

    def _named_callee(self, name: str, token: Token) -> Computation:
        if name not in self.computations:
            hint = suggestion(name, self.computations)
            message = f"no computation named {name[:80]} is defined above this line{hint}"
            raise HloError(message, self._value_span(token))
        return self.computations[name]

    def _at(self, token: Token, read: Callable[..., T], *args: Any) -> T:
        try:
            return read(*args)
        except HloError as error:
            raise HloError(error.message, self._span(token)) from None

    def _span(self, token: Token) -> Span:
        return Span(self.source, token.start, token.end)

    def _value_span(self, token: Token) -> Span:
        return Span(self.source, token.end - len(token.value[1]), token.end)


_LIST_PART = re.compile(rf"{STRING}|{COMMENT}|[{{}}]|(?P<name>{NAME})")
_UNKNOWN = ops.TOKEN.with_dtype(dtypes.OPAQUE)
"""Stands in for a shape until it is inferred."""
_BRANCH_KEYS = ("true_computation", "false_computation")
_ASYNC_KEYS = ("calls", "async_execution_thread")
"""Older dumps repeat these from the start instruction."""
_OTHER_KEYS: dict[type[ops.Op], tuple[str, ...]] = {
    ops.Compare: ("order",),
    ops.Conditional: _BRANCH_KEYS,
    ops.AsyncUpdate: _ASYNC_KEYS,
    ops.AsyncDone: _ASYNC_KEYS,
}
_OTHER_NAMES = {
    "exp": "exponential",
    "mul": "multiply",
    "sub": "subtract",
    "div": "divide",
    "max": "maximum",
    "min": "minimum",
    "sin": "sine",
    "cos": "cosine",
    "neg": "negate",
    "pow": "power",
    "matmul": "dot",
    "sigmoid": "logistic",
}


def _opcode_hint(opcode: str) -> str:
    return suggestion(_OTHER_NAMES.get(opcode, opcode), ops.BY_OPCODE)


def _read_source_op(opcode: str, text: str, shape: AnyShape | None) -> ops.Op:
    if shape is None:
        raise HloError(f"{opcode} needs its shape written before the opcode")
    if opcode == "constant":
        return ops.Constant(read_literal(text, shape))
    number = without_comments(text).strip()
    if not re.fullmatch("[0-9]{1,18}", number):
        raise HloError(f"parameter needs a number from 0, but has '{number[:30]}'")
    return ops.Parameter(int(number))


def _unknown_operand(name: str, at: Span, scope: Scope) -> HloError:
    if not re.fullmatch(NAME, name):
        return HloError(f"needs the name of an instruction, but found '{name[:30]}'", at)
    hint = suggestion(name, scope.names)
    return HloError(f"no instruction named {name} is defined above this line{hint}", at)


def check_entry_layout(module: Module) -> None:
    """An edit that changes the entry's signature often leaves the header behind."""
    span = module.attribute_spans.get("entry_computation_layout")
    if span is None:
        return
    stated = map(Parser(span.source).shape, read_tree(span, "program_shape"))
    entry = module.entry
    actual = TupleShape(tuple(parameter.shape for parameter in entry.parameters)), entry.root.shape
    for verb, written, found in zip(("takes", "gives"), stated, actual, strict=True):
        if not fits(written, found):
            raise HloError(
                f"entry_computation_layout {verb} {written}, but {entry.name} {verb} {found}; "
                "correct the attribute or remove it",
                span,
            )
