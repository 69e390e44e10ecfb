"""The rules of grammar.lark that the parser skips for speed must still describe the language."""

import lark
import pytest
from support import GOLDEN

import hlotext
from hlotext.ir import ops
from hlotext.ir.literal_text import literal_text
from hlotext.syntax.tables import GRAMMAR
from hlotext.syntax.values import read_value

PARSER = lark.Lark(
    GRAMMAR.read_text(), parser="lalr", start=["literal", "metadata", "source_tables"]
)


def test_what_is_kept_as_written_fits_its_rule():
    texts = set()
    for module in map(hlotext.load, GOLDEN.glob("printing/*.hlo")):
        texts.add(("source_tables", module.source_tables))
        for i in (i for c in module.computations for i in c.instructions):
            texts.add(("metadata", i.annotations.get("metadata")))
            if isinstance(i.op, ops.Constant):
                texts.add(("literal", literal_text(i.op.literal)))
    assert {PARSER.parse(text, start=rule).data for rule, text in texts if text} == {
        *("literal", "metadata", "source_tables")
    }


@pytest.mark.parametrize(
    ("rule", "text"),
    [
        ("sizes", "[]"),
        ("sizes", "[2,0]"),
        ("layout", "{1,0}"),
        ("dims", "{}"),
        ("integer", "07"),
        ("word", "LT"),
    ],
)
def test_bare_numbers_are_read_as_the_rules_read_them(rule, text):
    assert read_value(rule, text, "it") == read_value(rule, f"/**/{text}", "it")


@pytest.mark.parametrize("text", ["{1, +2}", "{1, 0x2}", "{1, 2", "{1; 2}", "{1, infinity}"])
def test_the_bulk_reader_refuses_what_the_rule_does(text):
    with pytest.raises(lark.UnexpectedInput):
        PARSER.parse(text, start="literal")
    with pytest.raises(hlotext.HloError):
        hlotext.parse(f"f32[2] constant({text})")
