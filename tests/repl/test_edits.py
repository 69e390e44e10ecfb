"""Editing at the prompt, and looking inside real modules."""

import re

import numpy as np
import pytest
from support import ROOT, command

import hlotext
from hlotext.repl.commands import execute
from hlotext.repl.workspace import Workspace

MODULES = ROOT / "tests/analysis/modules"
CHAIN = ["x = f32[2] constant({1, 2})", "y = add(x, x)", "z = multiply(y, x)"]


def session(*entries):
    workspace = Workspace()

    def enter(*lines):
        return [execute(workspace, line).text for line in lines][-1]

    enter(*entries)
    enter.workspace = workspace
    return enter


def test_users_follow_a_replacement_and_undo_takes_it_back():
    enter = session(*CHAIN)
    assert enter("y = negate(x)") == "y = f32[2] {-1, -2}"
    assert enter(":run") == "out0 = f32[2] {-1, -4}"
    assert enter(":undo", ":run") == "out0 = f32[2] {2, 8}"


def test_a_replacement_may_read_what_came_later():
    enter = session(*CHAIN, "w = abs(x)", "r = add(z, w)", "y = add(w, f32[2] constant({9, 9}))")
    assert enter(":run") == "out0 = f32[2] {11, 24}"
    assert hlotext.parse(str(enter.workspace.module)).entry.root.name == "r"


def test_users_take_a_new_shape():
    enter = session(*CHAIN, "n = s32[2] convert(z)", "x = f32[3] constant({1, 2, 3})")
    assert enter(":run") == "out0 = s32[3] {2, 8, 18}"


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("y = f32[3] constant({1, 2, 3})", r"as f32\[3\] it breaks a user: multiply"),
        ("y = add(z, x)", "from z, which is computed from y"),
        ("y = negate(y)", "from itself"),
        ("y = f32[2] parameter(3)", "has parameter 3, but no 0"),
        ("nowhere/y = abs(x)", "no computation named nowhere"),
    ],
)
def test_a_refused_replacement_changes_nothing(line, reason):
    enter = session(*CHAIN)
    before = enter(":show")
    with pytest.raises(hlotext.HloError, match=reason):
        enter(line)
    assert enter(":show") == before


def test_inputs_follow_their_parameters():
    enter = session("a = f32[] parameter(0)", "b = f32[] parameter(1)", "c = add(a, b)")
    assert enter(":set a 1", ":set b 2", "a = f32[] constant(5)", ":run") == "out0 = f32[] 7"
    assert "made up" in enter("c = abs(b)", "b = f64[] parameter(0)", ":inputs")


def test_a_computation_is_replaced_by_its_name():
    fold = "f {{ a = f32[] parameter(0) b = f32[] parameter(1) ROOT c = {}(a, b) }}".format
    enter = session(
        fold("add"), *CHAIN, "s = reduce(z, f32[] constant(1)), dimensions={0}, to_apply=f"
    )
    assert enter(fold("multiply"), "s") == "s = f32[] 16"
    assert enter("c = abs(x)", "f/c = maximum(a, b)", "s") == "s = f32[] 8"
    with pytest.raises(hlotext.HloError, match="no computation named f"):
        enter("f/c = call(a, b), to_apply=f")


def test_a_nan_in_a_loop_is_found_watched_and_mended(tmp_path):
    np.save(tmp_path / "x.npy", x := np.float32([0.5, 1, 2, 3]))
    enter = session(f":load {MODULES}/nan_sim2.hlo", f":inputs {tmp_path}/x.npy")
    found = re.search(r"(?s)(sqrt[.\d]*), in .*round (\d+)", enter(":nans"))
    name, last = found[1], int(found[2])
    values = enter(name).splitlines()
    assert f"{{{np.sqrt(x[0])!s}, 1, " in values[0] and values[0].endswith("round 1 of while.5")
    assert values[-1] == f"// :values {name} 6 shows the next"
    assert "nan" not in enter(f":values {name} {last - 1} 1")
    assert "nan" in enter(f":values {name} {last} 1")
    assert "is computed only" in enter(f":values {name} 9999")
    operand = re.search(r"sqrt\((.*?)\)", enter(f":show {name}"))[1]
    assert enter(f"{name} = sqrt(abs({operand}))", ":nans") == "no NaN reaches a result"
    with pytest.raises(hlotext.HloError, match="stays as it was"):
        enter(f"{name} = f64[4] convert({operand})")


def test_one_file_sets_all_inputs_of_a_solver(tmp_path):
    enter = session(f":load {MODULES}/ode_gradient.hlo.gz", f":inputs {MODULES}/ode_gradient.npz")
    wanted = hlotext.load_arrays(MODULES / "ode_gradient.npz")["out0"]
    assert float(enter(":run").split()[3]) == pytest.approx(wanted)


def test_the_explorer_has_the_last_profile(tmp_path):
    enter, page = session(f":load {ROOT}/examples/softmax.hlo"), tmp_path / "page.html"
    enter(":profile", f":view {page}")
    assert '"profile":{"seconds"' in page.read_text()
    enter("e = abs(shifted)", f":view {page}")
    assert '"profile":null' in page.read_text()


def test_a_mistake_in_the_editor_loses_nothing(tmp_path):
    """The first edit is half wrong. The second mends that half, and keeps the other."""
    edits = "s/ sqrt(/ cube(/; t; s/ cube(/ cbrt(/; s/^HloModule jit/HloModule own/"
    script = (
        f":load {MODULES}/nan_sim2.hlo\n:set 0 1\n:edit\n:nans\n:edit\n:nans\n:edit\n:undo\n:nans"
    )
    env = {"VISUAL": "", "EDITOR": f"sed -i '{edits}'", "TMPDIR": str(tmp_path)}
    done = command("hlo", stdin=script, env=env, status=1)
    assert re.search(r"edit-\w+.hlo:\d+:\d+: error: there is no opcode cube", done.stderr)
    words = re.findall(r"makes the first NaN|own_\w+: |no NaN|nothing changed|made-up", done.stdout)
    assert [word[:5] for word in words] == ["makes", "own_s", "no Na", "nothi", "makes"]
    assert list(tmp_path.iterdir()) == []
