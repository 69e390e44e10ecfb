"""Rewrites of a loop's counter and of its columns, at the edges of where they hold."""

import itertools

import pytest
from support import SMALL_CACHES, assert_agrees_with_interpreter, entry

import hlotext


def loop(state, body, results, first=0, limit="LT 9", step=1, counter="s32"):
    direction, last = limit.split()
    shape = f"({counter}[], {state})"
    return (
        f"""more {{ s = {shape} parameter(0) i = get-tuple-element(s), index=0
        ROOT c = compare(i, {counter}[] constant({last})), direction={direction} }}
    round {{ s = {shape} parameter(0) i = get-tuple-element(s), index=0
        x = get-tuple-element(s), index=1 {body}
        ROOT t = tuple(add(i, {counter}[] constant({step})), {results}) }}
    """,
        f"""start = tuple({counter}[] constant({first}), {state} parameter(0))
    end = while(start), condition=more, body=round y = get-tuple-element(end), index=1""",
    )


@pytest.mark.parametrize(
    ("first", "limit", "step"), [(0, "LT 9", 1), (8, "GE 0", -1), (-3, "LE 9", 4), (2, "LT 9", 3)]
)
def test_tests_on_a_counter(first, limit, step):
    cases = itertools.product(("LT", "LE", "GT", "GE"), (0, 8, 9), (0, -1, 120))
    lines = [
        f"""c{n} = compare(add(i, s8[] constant({shift})), s8[] constant({bound})),
        direction={direction}
        at{n} = dynamic-slice(all, add(i, s8[] constant({shift}))), dynamic_slice_sizes={{1}}
        v{n} = add(at{n}, s32[1] reshape(s32[] convert(c{n})))"""
        for n, (direction, bound, shift) in enumerate(cases)
    ]
    body = f"""all = s32[9] iota(), iota_dimension=0 {" ".join(lines)}
    new = concatenate({", ".join(f"v{n}" for n in range(36))}), dimensions={{0}}"""
    helpers, main = loop("s32[36]", body, "add(add(x, x), new)", first, limit, step, "s8")
    module = entry(main, helpers)
    assert str(hlotext.optimize(module, ["while-loop-counters"])) != str(module)
    assert_agrees_with_interpreter(module, "cpu")


def test_a_body_of_two_loops_has_two_counters():
    test = "negative = compare(i, s32[] constant(0)), direction=LT"
    helpers, main = loop("s32[]", test, "add(x, s32[] convert(negative))")
    main += """ again = while(tuple(s32[] constant(-4), y)), condition=more, body=round
    z = get-tuple-element(again), index=1"""
    assert_agrees_with_interpreter(entry(main, helpers), "cpu")


WRITES = {
    "update": "new = dynamic-update-slice(x, f32[8,16,1] reshape(column), zero, zero, next)",
    "scatter": """new = scatter(x, s32[1] reshape(next), column), update_window_dims={0,1},
    inserted_window_dims={2}, scatter_dims_to_operand_dims={2}, index_vector_dim=0,
    to_apply=max_f32""",
}


@pytest.mark.parametrize("write", WRITES)
def test_columns_up_to_and_past_the_last(write):
    body = f"""zero = s32[] constant(0) next = add(i, s32[] constant(1))
    old = dynamic-slice(x, zero, zero, i), dynamic_slice_sizes={{8,16,1}}
    flat = f32[8,16] reshape(old)
    weights = dot(flat, x), lhs_contracting_dims={{0,1}}, rhs_contracting_dims={{0,1}}
    parts = dot(x, sign(weights)), lhs_contracting_dims={{2}}, rhs_contracting_dims={{0}}
    column = sign(subtract(flat, parts)) {WRITES[write]}"""
    helpers, main = loop("f32[8,16,70]", body, "new", 50, "LT 73")
    module = entry(main, helpers)
    assert "f32[70,8,16]" in str(hlotext.optimize(module))
    assert_agrees_with_interpreter(module, "cpu")
    assert_agrees_with_interpreter(module, "cpu", like=SMALL_CACHES[0])
