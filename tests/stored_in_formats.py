"""python tests/stored_in_formats.py CASE.hlo...

jaxlib writes each case as StableHLO text, as bytecode and as a proto. Each of those must give the
results in CASE.npz.
"""

import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from jax.interpreters.mlir import ir, make_ir_context
from jaxlib import _hlo, _jax

import hlotext

TOLERANCES = {"float64": 1e-10, "complex128": 1e-10, "float16": 4e-3, "bfloat16": 3e-2}


def formats(path):
    proto = _hlo.hlo_module_from_text(path.read_text()).as_serialized_hlo_module_proto()
    bytecode = _jax.mlir.hlo_to_stablehlo(proto)
    text = str(ir.Module.parse(bytecode, make_ir_context()))
    return {"text": text.encode(), "bytecode": bytecode, "proto": proto}


def check(module, stored, about):
    run = hlotext.compile(module)
    args = [stored[f"arg{n}"] for n in range(len(run.signature.parameters))]
    results = run.signature.flat_results(run(*args))
    assert len(results) == sum(key.startswith("out") for key in stored), about
    for number, got in enumerate(results):
        wanted = stored[f"out{number}"]
        assert got.dtype == wanted.dtype, about
        if got.dtype.kind in "biu":
            np.testing.assert_array_equal(got, wanted, about)
        else:
            default = TOLERANCES.get(got.dtype.name, 1e-4)
            rtol, atol = (float(stored.get(key, default)) for key in ("rtol", "atol"))
            np.testing.assert_allclose(
                got.astype(complex), wanted.astype(complex), rtol, atol, err_msg=about
            )


with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
    for case in map(Path, sys.argv[1:]):
        files = []
        for form, data in formats(case).items():
            files.append(Path(folder, form))
            files[-1].write_bytes(data)
        for file, module in zip(files, pool.map(hlotext.load, files), strict=True):
            check(
                module, hlotext.load_arrays(case.with_suffix(".npz")), f"{case.name} as {file.name}"
            )
print(f"{len(sys.argv) - 1} programs are right in each format")
