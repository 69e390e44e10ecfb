"""The tools' answers about modules that JAX lowered or XLA optimised.

modules/transformer_step.hlo.gz is an AdamW step of a two-block Flax model, lowered with its source
lines: model.py has attention on line 5, the dense layers on 6 and 8, and the relu on 7.
modules/ode_gradient.hlo.gz is the gradient of an adaptive Diffrax solve.
"""

import re
from collections import Counter

import numpy as np
import pytest
from support import ROOT, command, entry

import hlotext
from hlotext.analysis.compare import Judge
from hlotext.analysis.precision import widened
from hlotext.analysis.sources import Sources
from hlotext.data.inputs import seeded_inputs
from hlotext.ir.verifier import verify
from hlotext.passes.queries import control_computations

MODULES = ROOT / "tests/analysis/modules"
TRANSFORMER = MODULES / "transformer_step.hlo.gz"
ODE = MODULES / "ode_gradient.hlo.gz"
X4 = np.float32([0.5, 1, 2, 3])


def load(name):
    return hlotext.load(MODULES / f"{name}.hlo")


def made_up(module):
    return seeded_inputs(hlotext.Signature.of(module).parameters, 0)


def test_check_takes_a_gradient_of_pure_noise():
    report = command("hlorun", MODULES / "check_zero_grad.hlo", "--check").stderr
    assert "check passed" in report
    assert "out1: the two differ by rounding noise" in report


@pytest.mark.parametrize(("dtype", "small"), [("f32", 1e-3), ("f64", 1e-11)])
def test_noise_excuses_no_real_error(dtype, small):
    module = hlotext.parse((MODULES / "check_zero_grad.hlo").read_text().replace("f32", dtype))
    arrays = [x / 3 for x in made_up(module)]
    judge, (loss, gradient) = Judge(module, arrays), hlotext.compile(module)(*arrays)
    assert judge.difference([loss, gradient], judge.reference) is None
    gradient[5] += small
    assert "differs in 1 of 16" in judge.difference([loss, gradient], judge.reference)


def test_higher_precision_keeps_what_depends_on_bits():
    wide = widened(hlotext.load(ODE))
    verify(wide)
    assert "f32" not in str(wide.entry.root.shape)
    module = entry("x = f32[2] parameter(0) y = s32[2] bitcast-convert(add(x, x))")
    assert hlotext.compile(widened(module), "interpreter")([0.5, 0]).tolist() == [0x3F800000, 0]


def test_check_says_that_nans_prove_nothing():
    text = "f32[8] log(negate(abs(f32[8] x)))"
    report = command("hlorun", "-", "--check", stdin=text).stderr
    assert "8 of 8 elements are NaN on both sides" in report
    assert "check again with --input" in report


def test_why_tells_the_file_from_what_hlotext_would_do():
    for pair in (("ynn_fusion", "wrapped_tanh"), ("dot_general.0", "tanh.0")):
        written, ours = hlotext.why_not_fused(load("xla_optimised"), *pair).splitlines()
        assert written.endswith("not fused as the module is written: they are in separate kernels")
        assert "would fuse them" in ours
    answer = hlotext.why_not_fused(load("peak_scan"), "tanh.2", "dynamic_update_slice.2")
    assert "both are in bitcast_dynamic-update-slice_fusion" in answer


@pytest.mark.parametrize("other", ["dot_general.1", "tanh.1"])
def test_why_follows_a_call(other):
    assert "are fused" in hlotext.why_not_fused(load("why_relu"), other, "jit_relu_.1")


def test_why_looks_into_a_loop_that_is_one_kernel():
    assert "are fused" in hlotext.why_not_fused(load("nan_sim2"), "sqrt.1", "add.1")


def test_why_tells_two_calls_of_one_function_apart():
    relu = "f { a = f32[64] parameter(0) ROOT b = abs(a) }"
    body = """x = f32[64] parameter(0) first = call(x), to_apply=f
      sorted = f32[64] custom-call(first), custom_call_target="sorted"
      second = call(sorted), to_apply=f y = tanh(second)"""
    assert "are fused" in hlotext.why_not_fused(entry(body, relu), "second", "y")
    assert "not fused" in hlotext.why_not_fused(entry(body, relu), "first", "y")


def test_an_update_in_place_is_one_buffer():
    assert hlotext.cost(load("peak_scan"))["peak_bytes"] // 10**5 == 21
    assert hlotext.cost(hlotext.optimize(load("peak_scan")))["peak_bytes"] // 10**5 <= 21


@pytest.mark.parametrize(
    ("header", "root", "arrays"),
    [
        ("", "negate(u)", 3),
        ("", "tuple(u)", 2),
        (", input_output_alias={ {0}: (0, {}) }", "tuple(u)", 1),
    ],
)
def test_only_a_donated_argument_is_updated_in_place(header, root, arrays):
    module = hlotext.parse(f"""HloModule m{header}
      ENTRY e {{ x = f32[1000] parameter(0) one = f32[1] parameter(1) at = s32[] parameter(2)
        u = dynamic-update-slice(x, one, at) r = {root} }}""")
    assert hlotext.cost(module)["peak_bytes"] == arrays * 4000 + 8


def test_a_nan_leads_back_to_the_overflow():
    nan, infinity = re.split(r"\n(?=\S)", str(hlotext.first_nan(load("nan_sim"), X4)))
    assert "sub.7, in main.6" in nan and "model.py:17" in nan
    assert "mul.1, in closed_call.1, makes the infinity" in infinity
    assert "round 7 of while.5" in infinity and "model.py:14" in infinity


def test_a_mask_is_not_blamed_for_an_overflow():
    body = """x = f32[2] parameter(0) mask = f32[2] constant({-inf, -inf})
      e = exponential(x) m = maximum(mask, e) y = subtract(m, m)"""
    assert "e, in main, makes the infinity" in str(hlotext.first_nan(entry(body), [0, 100]))


def test_a_nan_has_its_round():
    x, rounds = X4, 0
    while not (x < 0).any():
        x, rounds = np.sqrt(x) - np.float32(0.3), rounds + 1
    assert f"round {rounds + 1} of while.5" in str(hlotext.first_nan(load("nan_sim2"), X4))


def test_a_nan_takes_the_line_of_its_call():
    report = str(hlotext.first_nan(load("nan_no_source"), np.zeros(4, np.float32)))
    assert report.count("from model.py:26") == 2
    assert "div.1, in norm.2, makes the infinity" in report


def test_a_line_is_the_users_and_not_the_librarys():
    module = hlotext.load(TRANSFORMER)
    sources = Sources(module)
    dots = [i for i in module.entry.instructions if i.opcode == "dot"]
    assert all(sources.stack(i)[0].is_library for i in dots)
    assert {str(sources.frame(i)) for i in dots} == {f"model.py:{n}" for n in (5, 6, 8, 15)}
    inlined = hlotext.optimize(module, ["call-inliner"]).entry.instructions
    relus = [i for i in inlined if i.opcode == "maximum" and i.dims[-1] == 512]
    assert [(str(sources.frame(i)), sources.layer(i)[2]) for i in relus] == [
        ("model.py:7", "Block_0"),
        ("model.py:7", "Block_1"),
    ]


def test_the_profile_groups_by_layer_and_line():
    output = command("hlorun", TRANSFORMER, "--profile").stdout
    assert len(output.splitlines()) < 50
    assert "site-packages" not in output
    assert re.search(r"%  transpose\(jvp\(Transformer\)\)/Block_\d/Dense_\d\n", output)
    assert re.search(r"%  model.py:5\n", output)


@pytest.fixture(scope="module")
def ode_profile():
    arrays = hlotext.load_arrays(MODULES / "ode_gradient.npz")
    arguments = [arrays[key] for key in sorted(arrays) if key.startswith("arg")]
    return hlotext.profile(hlotext.load(ODE), *arguments)


def test_tiny_kernels_add_up_to_the_call_and_are_counted_exactly(ode_profile):
    calls = {kernel.name: 0 for kernel in ode_profile.kernels}
    for kernel in ode_profile.kernels:
        calls[kernel.name] += kernel.calls
    assert calls == Counter(event.name for event in ode_profile.events)
    total = sum(kernel.seconds for kernel in ode_profile.kernels)
    assert total == pytest.approx(ode_profile.call_seconds, rel=0.2)


def test_a_kernel_has_one_name(ode_profile):
    module = hlotext.load(ODE)
    fused = hlotext.parse(str(hlotext.optimize(module)))
    names = [i.name for c in control_computations(fused) for i in c.instructions]
    assert len(set(names)) == len(names)
    timed = [kernel.name for kernel in ode_profile.kernels if kernel.instruction]
    assert len(set(timed)) == len(timed) and set(timed) <= set(names)


def test_a_pass_sees_users_and_metadata():
    seen = {}

    @hlotext.rewrite("dot")
    def look(instruction, editor):
        where = editor.metadata(instruction)
        users = [user.opcode for user in editor.users(instruction)]
        seen[where["op_name"]] = where["source_file"], where["source_line"], users

    hlotext.optimize(hlotext.load(TRANSFORMER), [look])
    name = "jit(train_step)/jvp(Transformer)/Block_1/Dense_0/dot_general"
    assert seen[name] == ("model.py", "6", ["add"])


def test_users_follow_a_replacement():
    seen = []

    @hlotext.rewrite("copy", "negate")
    def drop_copies(instruction, editor):
        (x,) = instruction.operands
        seen.append([user.name for user in editor.users(x)])
        return x if instruction.opcode == "copy" else None

    body = "x = f32[2] parameter(0) c = copy(x) n = negate(c) a = abs(c) y = add(n, a)"
    hlotext.optimize(entry(body), [drop_copies])
    assert seen == [["c"], ["n", "a"]]


def test_a_callback_on_one_device_is_no_sharding():
    assert "sharding" not in command("hlorun", MODULES / "error_if.hlo").stderr
