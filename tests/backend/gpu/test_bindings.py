"""What only a card runs, held against CuPy and NVIDIA's headers where they are installed."""

import ctypes
import inspect
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
from support import command, needs

from hlotext.backend.gpu.libraries import blas, fft, nccl, solver
from hlotext.backend.gpu.libraries.api import C_TYPES
from hlotext.backend.gpu.runtime import cupy_device, driver


@pytest.mark.parametrize(
    ("status", "version", "message"),
    [
        (None, 0, "needs CuPy"),
        (35, 0, "no NVIDIA driver"),
        (35, 11000, "too old"),
        (100, 13000, "finds no GPU"),
    ],
)
def test_what_is_missing_is_named(tmp_path, status, version, message):
    source = f"""
class cuda:
    class runtime:
        class CUDARuntimeError(Exception):
            status = {status}
        def getDeviceCount():
            raise cuda.runtime.CUDARuntimeError()
        def driverGetVersion():
            return {version}"""
    (tmp_path / "cupy.py").write_text(source if status else "raise ImportError('none here')")
    words = "hlorun", "examples/add.hlo", "--device=gpu"
    done = command(*words, env={"PYTHONPATH": str(tmp_path)}, status=1)
    assert message in done.stderr
    assert not done.stdout


# What the runtime calls, with the parameters that it passes, in order.
CUPY_CALLS = {
    "cuda.get_current_stream": [],
    "cuda.runtime.getDevice": [],
    "cuda.runtime.setDevice": ["device"],
    "cuda.runtime.getDeviceProperties": ["device"],
    "cuda.runtime.runtimeGetVersion": [],
    "ndarray.copy": ["order"],
}


@pytest.mark.parametrize("path", CUPY_CALLS)
def test_calls_fit_the_installed_cupy(path):
    found = pytest.importorskip("cupy")
    for name in path.split("."):
        found = getattr(found, name)
    try:
        listed = str(inspect.signature(found))
    except ValueError:  # Cython leaves the signature in the docstring.
        listed = found.__doc__.strip().splitlines()[0]
    assert re.search(r"\b.*\b".join(["", *CUPY_CALLS[path]]), listed), listed


def test_cupy_arrays_have_what_a_call_reads():
    cupy = pytest.importorskip("cupy")
    assert {"shape", "dtype", "_c_contiguous", "data", "nbytes"} <= set(dir(cupy.ndarray))
    assert {"ptr", "device_id"} <= set(dir(cupy.cuda.MemoryPointer))


@pytest.mark.parametrize(("is_rank", "number"), [(False, 0), (True, 1)])
def test_each_rank_takes_its_own_card(monkeypatch, is_rank, number):
    cupy = mock.Mock()
    cupy.cuda.runtime.getDevice.return_value, cupy.cuda.runtime.getDeviceCount.return_value = 0, 2
    monkeypatch.setattr(cupy_device, "import_cupy", lambda: cupy)
    monkeypatch.setattr(cupy_device, "_device", lambda number: number)
    monkeypatch.setenv("OMPI_COMM_WORLD_LOCAL_RANK", "3")
    assert cupy_device.find_device(is_rank) == number


NODE = driver.ConditionalNode
FACTS = {
    "cuda.h": {
        "sizeof(CUgraphNodeParams)": ctypes.sizeof(NODE),
        **{
            f"offsetof(CUgraphNodeParams, conditional.{name})": getattr(NODE, name).offset
            for name in ("handle", "type", "size", "phGraph_out", "ctx")
        },
        "CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES": driver.MAX_DYNAMIC_SHARED_SIZE_BYTES,
        "CUDA_ERROR_NOT_READY": driver.NOT_READY,
        "CU_MEMHOSTALLOC_DEVICEMAP": driver.HOST_ALLOC_DEVICE_MAP,
        "CU_STREAM_NON_BLOCKING": driver.STREAM_NON_BLOCKING,
        "CU_EVENT_DISABLE_TIMING": driver.EVENT_DISABLE_TIMING,
        "CU_STREAM_CAPTURE_MODE_RELAXED": driver.CAPTURE_MODE_RELAXED,
        "CU_STREAM_SET_CAPTURE_DEPENDENCIES": driver.SET_CAPTURE_DEPENDENCIES,
        "CU_GRAPH_NODE_TYPE_CONDITIONAL": driver.NODE_TYPE_CONDITIONAL,
        "CU_GRAPH_COND_TYPE_IF": driver.COND_TYPE_IF,
        "CU_GRAPH_COND_TYPE_WHILE": driver.COND_TYPE_WHILE,
    },
    "cublasLt.h": {
        "sizeof(cublasLtMatmulHeuristicResult_t)": blas.HEURISTIC_BYTES,
        "CUBLAS_COMPUTE_32F_FAST_TF32": blas.COMPUTE_TF32,
        "CUBLASLT_MATMUL_DESC_TRANSA": blas.TRANSA,
        "CUBLASLT_MATMUL_DESC_EPILOGUE": blas.EPILOGUE,
        "CUBLASLT_MATMUL_DESC_BIAS_POINTER": blas.BIAS_POINTER,
        "CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT": blas.BATCH_COUNT,
        "CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET": blas.BATCH_STRIDE,
        "CUBLASLT_EPILOGUE_GELU_BIAS": blas.GELU + blas.BIAS,
    },
    "cublas_v2.h": dict.fromkeys(
        ["CUBLAS_FILL_MODE_UPPER", "CUBLAS_SIDE_RIGHT", "CUBLAS_DIAG_UNIT", "CUBLAS_OP_T"], 1
    ),
    "cusolverDn.h": {"CUSOLVER_EIG_MODE_VECTOR": 1},
    "cufft.h": {f"CUFFT_{kind}": code for kind, code in fft.KINDS.items()},
    "nccl.h": {
        "sizeof(ncclUniqueId)": ctypes.sizeof(C_TYPES["u"]),
        **{f"nccl{x.numpy.name.title()}": code for x, code in nccl.DATA_TYPES.items()},
        "ncclSum": nccl.REDUCTIONS["add"],
        "ncclProd": nccl.REDUCTIONS["multiply"],
        "ncclMax": nccl.REDUCTIONS["maximum"],
        "ncclMin": nccl.REDUCTIONS["minimum"],
    },
}


@needs("g++")
@pytest.mark.parametrize(
    "library",
    [driver.DRIVER, blas.CUBLAS_LT, fft.CUFFT, solver.CUSOLVER, solver.CUBLAS, nccl.NCCL],
    ids=lambda x: x.header,
)
def test_prototypes_and_constants_fit_the_header(library):
    folders = [*Path("/usr/local").glob("cuda-13*/include")]
    folders += [x for place in sys.path for x in Path(place).glob("nvidia/cu13/include")]
    folders += [x for place in sys.path for x in Path(place).glob("nvidia/nccl/include")]
    if not all(any((x / name).exists() for x in folders) for name in (library.header, "crt")):
        pytest.skip(f"needs {library.header} and the toolkit of CUDA 13")
    facts = dict(FACTS.get(library.header, {}))
    for name, letters in library.prototypes.items():
        digits = "".join(str(min(ctypes.sizeof(C_TYPES[x]), 9)) for x in letters)
        facts[f'same(sizes({name}).digits, "{digits}")'] = 1
    source = f"""#include <cstddef>
    #include <{library.header}>
    struct Sizes {{ char digits[40]; }};
    template <class R, class... A> constexpr Sizes sizes(R (*)(A...))
      {{ return {{'0' + (sizeof(A) < 9 ? sizeof(A) : 9)...}}; }}
    constexpr bool same(const char* a, const char* b)
      {{ return *a == *b && (!*a || same(a + 1, b + 1)); }}
    """ + "".join(f"static_assert({x} == {value});\n" for x, value in facts.items())
    words = ["g++", "-fsyntax-only", "-w", *(f"-I{x}" for x in folders), "-x", "c++", "-"]
    done = subprocess.run(words, input=source, capture_output=True, text=True)
    assert not done.returncode, done.stderr
