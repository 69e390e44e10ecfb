"""Modules that are short, or merely long, must not explode. benchmarks/growth.py has the times."""

import re

import pytest
from support import assert_agrees_with_interpreter, entry, listed

import hlotext
from hlotext.ir import ops

USES = {
    "calls": "b = call(a), to_apply={0} c = call(b), to_apply={0}",
    "branches": "c = conditional(pred[] convert(a), a, a), "
    "true_computation={0}, false_computation={0}",
    "loops": "b = while(a), condition=goes_on, body={0} c = while(b), condition=goes_on, body={0}",
}


@pytest.mark.parametrize("kind", USES)
def test_doubling_is_refused(kind):
    start = "a = f32[] parameter(0)"
    text = f"goes_on {{ {start} p = pred[] convert(a) }} c0 {{ {start} b = negate(a) }}"
    text += "".join(f" c{n + 1} {{ {start} {USES[kind].format(f'c{n}')} }}" for n in range(40))
    with pytest.raises(hlotext.HloError, match=r"c1\d has .* the limit is 1,000,000"):
        hlotext.compile(hlotext.parse(text))


def test_a_very_wide_concatenate_goes_in_groups():
    parts = " ".join(f"p{n} = f32[2,{1 + n % 2}] parameter({n})" for n in range(257))
    module = entry(
        f"{parts} y = concatenate({listed(f'p{n}' for n in range(257))}), dimensions={{1}}"
    )
    steps = hlotext.optimize(module).computations
    widths = [
        len(i.operands) for c in steps for i in c.instructions if type(i.op) is ops.Concatenate
    ]
    assert sorted(widths) == [5, 64, 64, 64, 64]
    assert_agrees_with_interpreter(module, "cpu")


def test_shuffles_are_cut_before_their_indices_double_too_often():
    step = "t{0} = transpose(v{0}), dimensions={{1,0}} v{1} = f32[6,35] reshape(t{0}) "
    rounds = "".join(step.format(n, n + 1) for n in range(40))
    module = entry(f"v0 = f32[6,35] parameter(0) {rounds}")
    assert len(re.findall("kind=kLoop", str(hlotext.optimize(module)))) > 2
    assert_agrees_with_interpreter(module, "cpu")
