"""A backend from outside the package: the one in the manual."""

import re
from importlib.metadata import entry_points

from support import ROOT, command

from hlotext.backend.registry import BUILT_IN, ENTRY_POINT_GROUP


def test_a_toy_backend(tmp_path):
    manual = (ROOT / "docs/extending.md").read_text()
    (tmp_path / "toy.py").write_text(re.search(r"(?s)```python\n(# toy\.py.*?)```", manual)[1])
    (info := tmp_path / "toy-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: toy\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(
        f"[{ENTRY_POINT_GROUP}]\ntoy = toy:ToyBackend\nbroken = toy:Gone\n"
    )

    def hlorun(example, device, status):
        words = [f"examples/{example}.hlo", f"--device={device}", "--check"]
        return command("hlorun", *words, env={"PYTHONPATH": str(tmp_path)}, status=status).stderr

    assert "check passed" in hlorun("add", "toy", 0)
    assert "the toy device has no reduce" in hlorun("softmax", "toy", 1)
    assert "failed to load" in hlorun("add", "broken", 1)


def test_the_built_in_backends_are_entry_points():
    assert BUILT_IN.items() <= {(x.name, x.value) for x in entry_points(group=ENTRY_POINT_GROUP)}
