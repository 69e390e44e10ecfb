"""Files that jaxlib converts, made with the installed JAX."""

import gzip
import os
import subprocess
import sys

import numpy as np
import pytest
from support import assert_same, flat

import hlotext
from hlotext import readers
from hlotext.ir.metadata import Places

jax = pytest.importorskip("jax")

TABLE = np.arange(60, dtype=np.float32).reshape(3, 20) / 4
X = np.ones((2, 3), np.float32)
PROGRAM = """
import jax, numpy as np
def scaled(x):
    return x * np.arange(40, dtype="f"), x.astype("bfloat16")[::-1] > 1
def negated(x):
    return -x
x = np.linspace(0, 2, 40, dtype="f")
jax.block_until_ready([jax.jit(scaled)(x), jax.jit(negated)(x)])
"""


def layer(x):
    return x @ TABLE


def run(module, *args):
    return flat(hlotext.compile(module, "interpreter")(*args))


def saved(tmp_path, data):
    (tmp_path / "model").write_bytes(data.encode() if isinstance(data, str) else data)
    return tmp_path / "model"


def exported(*args, **options):
    return jax.export.export(jax.jit(layer), **options)(*args)


def compiled_proto():
    (module,) = jax.jit(layer).lower(X).compile().runtime_executable().hlo_modules()
    return module.as_serialized_hlo_module_proto()


def serialised(export):
    pytest.importorskip("flatbuffers")
    return bytes(export.serialize())


FORMS = {
    "text": lambda: jax.jit(layer).lower(X).as_text(debug_info=True),
    "text in a log": lambda: "".join(
        f"I0101 {n} run.py:3] {line}\n"
        for n, line in enumerate(["lowered:", *FORMS["text"]().splitlines(), "done"])
    ),
    "bytecode": lambda: gzip.compress(exported(X).mlir_module_serialized),
    "export": lambda: serialised(exported(X, platforms=["cuda", "cpu"])),
    "compiled proto": compiled_proto,
}


@pytest.mark.parametrize("form", FORMS)
def test_constants_and_source_lines_survive(form, tmp_path):
    module = hlotext.load(saved(tmp_path, FORMS[form]()))
    assert_same(run(module, X)[0], X @ TABLE)
    places = Places(module.source_tables)
    notes = [i.annotations.get("metadata", "") for c in module.computations for i in c.instructions]
    lines = {frame[:2] for note in notes for frame in places.frames(note)}
    assert (__file__, layer.__code__.co_firstlineno + 1) in lines


def test_an_error_in_text_has_the_files_line_and_column(tmp_path):
    text = "Some words.\nmodule @m {\n  func.func @main() {\n    stablehlo.nothing\n  }\n}\n"
    with pytest.raises(hlotext.HloError, match=r"model:4:5: error: .*stablehlo\.nothing"):
        hlotext.load(saved(tmp_path, text))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda: exported(X).mlir_module_serialized[:-40], "jaxlib cannot convert"),
        (lambda: compiled_proto()[:-40], "damaged or cut-off"),
        (lambda: compiled_proto().replace(b"parameter", b"parametre"), "jaxlib cannot convert"),
        (lambda: b"\x89PNG\r\n\x1a\n\0\0", "a binary file"),
        (lambda: 'name: "m"\nentry_computation_name: "main"', "a proto in text form"),
        (
            lambda: exported(
                jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 3"), "f")
            ).mlir_module(),
            "unbounded",
        ),
    ],
)
def test_what_cannot_be_read(damage, message, tmp_path):
    with pytest.raises(hlotext.HloError, match=message):
        hlotext.compile(hlotext.load(saved(tmp_path, damage())))


def test_without_jaxlib(monkeypatch):
    text = FORMS["text"]()
    monkeypatch.setitem(sys.modules, "jaxlib", None)
    with pytest.raises(hlotext.HloError, match=r'pip install "hlotext\[jax\]"'):
        hlotext.parse(text)


@pytest.mark.parametrize("forms", ["snapshots", "as_text snapshots", "as_text as_proto"])
def test_dump_folders(forms, tmp_path):
    """None of these has --xla_dump_large_constants."""
    flags = " ".join([f"--xla_dump_to={tmp_path}", *(f"--xla_dump_hlo_{x}" for x in forms.split())])
    environment = os.environ | {"XLA_FLAGS": flags, "JAX_PLATFORMS": "cpu"}
    subprocess.run([sys.executable, "-c", PROGRAM], env=environment, check=True)
    with pytest.raises(hlotext.HloError, match=r"(?s)2 modules; pick one.*jit_scaled.*jit_negated"):
        hlotext.load(tmp_path)
    module, arguments, results = readers.read(tmp_path, "scaled")
    x = np.linspace(0, 2, 40, dtype="f")
    wanted = x * np.arange(40, dtype="f"), x[::-1] > 1
    assert_same(tuple(run(module, x)), wanted)
    if "snapshots" in forms:
        assert_same((*arguments, *results), (x, *wanted))
