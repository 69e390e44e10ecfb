"""A whole module from its text, checked."""

from __future__ import annotations

from hlotext.collector import paused_collector
from hlotext.ir import verifier
from hlotext.ir.consistency import check_consistency, check_header
from hlotext.ir.errors import HloError, Span
from hlotext.ir.module import Module
from hlotext.ir.ops.rules import fits
from hlotext.ir.shapes import TupleShape
from hlotext.syntax.header import is_named_by_a_framework
from hlotext.syntax.other_versions import split_start_vectors
from hlotext.syntax.parser import Parser, has_computations
from hlotext.syntax.tree import ModuleNode, read_tree


def parse_module(text: Span, verify: bool = True) -> Module:
    with paused_collector():
        parser, node = Parser(text.source), None
        if has_computations(text.source.text, text.start):
            module = parser.module(node := read_tree(text, "module"))
        else:
            module = parser.excerpt(read_tree(text, "excerpt"))
        if verify:
            if node and not any(part.head.value[1] for part in node.computations):
                _check_not_cut_off(module, node, text)
            for computation in module.declared or [module.entry]:
                split_start_vectors(computation)
            verifier.verify(module)
            _check_entry_layout(module)
            check_consistency(module)
    return module


def _check_not_cut_off(module: Module, node: ModuleNode, text: Span) -> None:
    """People leave ENTRY out, but XLA never does: in a dump, the last computation is a helper."""
    reason = ""
    try:
        _check_entry_layout(module)
        check_header(module)
    except HloError:
        reason = f"its header does not fit {module.entry.name}, the last computation"
    if node.header and is_named_by_a_framework(module):
        reason = reason or "a dump always has one"
    if reason:
        end = len(text.source.text[: text.end].rstrip())
        message = f"the module is cut off before its ENTRY: {reason}"
        note = (module.entry.span, "if this is the entry, write ENTRY before it")
        raise HloError(message, Span(text.source, end, end), note)


def _check_entry_layout(module: Module) -> None:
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
