"""Modules whose shapes fit, and that XLA's verifier refuses for another reason."""

import pytest
from support import REDUCERS

import hlotext

SUM = "y = f32[4] all-reduce(x), to_apply=add_f32, "
START = "s = (f32[4], f32[4], u32[]) copy-start(x) "


def parse(header, line):
    lines = [
        f"HloModule m{header}",
        " ".join(REDUCERS.split()),
        "ENTRY e { x = f32[4] parameter(0)",
    ]
    return hlotext.parse("\n".join([*lines, line, "}"]), name="m")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (SUM + "replica_groups=banana", "needs groups such as"),
        (SUM + "replica_groups={{0,1},{1,2}}", "device 1 is listed twice"),
        (SUM + "replica_groups={{0,2}}", "every number from 0 to 2"),
        (SUM + "replica_groups={{0},{}}", "cannot be empty"),
        (SUM + "replica_groups=[2,2]<=[6]", "need 4 devices, but have 6"),
        (SUM + "replica_groups=[2,2]<=[2,2]T(1,1)", "each of 2 axes once"),
        (SUM + "replica_groups=mesh['a'=2] {'b'}", "no axis b"),
        (SUM + "replica_groups=[1,9999999999]<=[9999999999]", "the limit is"),
        (SUM + "replica_groups={{0}}, use_global_device_ids=true", "needs a channel_id"),
        ("y = f32[8] all-gather(x), dimensions={0}, replica_groups={{0,1},{2}}", "of one size"),
        ("y = f32[8] all-gather(x), dimensions={0}, replica_groups={{0,1,2}}", "groups of 2"),
        ("y = f32[4] collective-permute(x), source_target_pairs={{0,1},{2,1}}", "repeat a target"),
        ("y = negate(x), sharding={devices=[2,1]<=[2]}", "cuts 2 axes"),
        ("y = negate(x), sharding={devices=[2]0,0}", "listed twice"),
        ("y = negate(x), sharding={devices=[2]0,1,2}", "need 2 devices"),
        ("y = negate(x), sharding={replicatd}", "did you mean replicated"),
        ("y = tuple(x, x), sharding={{replicated}}", "has 1 element"),
        (START + "y = negate(x)", "exactly one copy-done, but has 0"),
        (START + "a = f32[4] copy-done(s) b = f32[4] copy-done(s)", "but has 2"),
        (
            'y = f32[4] custom-call(x), custom_call_target="f", '
            "output_to_operand_aliasing={{}: (1, {})}",
            "operand 1",
        ),
    ],
)
def test_instructions(line, message):
    with pytest.raises(hlotext.HloError, match=rf"m:4:\d+: error: .*{message}"):
        parse("", line)


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ("input_output_alias={ banana }", "needs entries such as"),
        ("input_output_alias={ {0}: (0, {}, might-alias) }", "needs entries such as"),
        ("input_output_alias={ {3}: (0, {}) }", "no output at"),
        ("input_output_alias={ {0}: (1, {}) }", "parameter 1, but there are 1"),
        ("input_output_alias={ {0}: (0, {}), {1}: (0, {}) }", "aliased twice"),
        ("input_output_alias={ {2}: (0, {}) }", "equal sizes"),
        ("buffer_donor={ (0, {1}) }", "no parameter at"),
        ("input_output_alias={ {0}: (0, {}) }, buffer_donor={ (0, {}) }", "both a donor and"),
        ("replica_count=0", "a number from 1"),
    ],
)
def test_headers(attributes, message):
    with pytest.raises(hlotext.HloError, match=rf"m:1:\d+: error: .*{message}"):
        parse(f", {attributes}", "z = f32[] constant(0) y = tuple(x, x, z)")


def test_groups_must_fit_the_stated_count():
    with pytest.raises(hlotext.HloError, match="names replica 2, but the module has 2"):
        parse(", replica_count=2", SUM + "replica_groups={{0,1,2}}")


@pytest.mark.parametrize(
    "text",
    ["{{0,2},{1,3}}", "[2,2]<=[2,2]T(1,0)", "mesh['a'=2,'b'=2] {'a'}", "mesh['a'=4] {'a':(1)2}"],
)
def test_groups_are_data_that_prints_as_written(text):
    module = parse("", f"{SUM}replica_groups={text}")
    assert module.entry.root.op.replica_groups.groups == ((0, 2), (1, 3))
    assert f"replica_groups={text}" in str(module)


@pytest.mark.parametrize(
    ("operands", "message"), [("t{0}", "limit of 64"), ("t{0}, t{0}", "elements, past")]
)
def test_inferred_tuples_keep_to_the_limits(operands, message):
    lines = [f"t{n + 1} = tuple({operands.format(n)})" for n in range(70)]
    with pytest.raises(hlotext.HloError, match=message):
        parse("", "t0 = tuple(x) " + " ".join(lines))
