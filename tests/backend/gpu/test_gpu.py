"""What can be proved of the GPU backend without a GPU. The other files run it on gpu-sim."""

import ctypes
import gc
import inspect
import re
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from kernel_cases import CASES
from support import (
    EXAMPLES,
    ROOT,
    assert_agrees_with_interpreter,
    assert_same,
    command,
    compile_for,
    entry,
    needs,
    whole_numbers,
)

import hlotext
from hlotext.backend.gpu import cupy_device, nvrtc, simulator_build
from hlotext.backend.gpu.fft import transform
from hlotext.backend.gpu.launches import MULTIPROCESSORS
from hlotext.backend.gpu.program import Program
from hlotext.backend.gpu.routines import COMPUTE_32F, COMPUTE_TF32, as_gemm
from hlotext.compiler import compilation_of
from hlotext.ir import ops
from hlotext.runtime.executable import Options

WORKLOADS = ROOT / "benchmarks/workloads"
BRANCHES = """x = f32[40,40] parameter(0) y = f32[50,30] parameter(1)
a = dot(x, x), lhs_contracting_dims={1}, rhs_contracting_dims={0}
  b = dot(y, y), lhs_contracting_dims={0}, rhs_contracting_dims={0}
c = sort(a), dimensions={1}, to_apply={ p = f32[] parameter(0) q = f32[] parameter(1)
  r = compare(p, q), direction=LT }
d = dot(b, b), lhs_contracting_dims={0}, rhs_contracting_dims={0} t = tuple(c, d)"""


@pytest.fixture
def has_nvrtc():
    try:
        nvrtc.version()
    except hlotext.HloError as error:
        pytest.skip(str(error))


def source_of(module):
    return compilation_of(module, "gpu", Options()).program.source()


@pytest.mark.parametrize("architecture", ["sm_75", "sm_90"])
@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_nvrtc_compiles_the_examples(has_nvrtc, path, architecture):
    assert nvrtc.compile_cuda(source_of(hlotext.load(path)), architecture).code.startswith(
        b"\x7fELF"
    )


@pytest.mark.parametrize("name", CASES)
def test_no_schedule_spills(has_nvrtc, name):
    log = nvrtc.compile_cuda(source_of(entry(CASES[name])), "sm_90").log
    assert set(re.findall(r"(\d+) bytes spill", log)) <= {"0"}


def test_ptx_needs_no_gpu(has_nvrtc):
    assert (
        ".entry k0_y"
        in command("hloopt", "examples/softmax.hlo", "--device=gpu", "--stage=ptx").stdout
    )


@pytest.mark.parametrize("name", ["softmax", "elementwise_chain", "column_reduce", "transpose_add"])
def test_memory_bound_workloads(name):
    module = hlotext.load(WORKLOADS / f"{name}.hlo")
    signature, launches = (
        hlotext.Signature.of(module),
        compilation_of(module, "gpu", Options()).program.traffic(),
    )
    least = sum(
        shape.nbytes for shape in [*dict(signature.parameters).values(), *signature.results]
    )
    assert least <= sum(launch.nbytes for launch in launches) <= 1.25 * least
    assert all(launch.is_coalesced for launch in launches)
    assert launches[0].blocks >= MULTIPROCESSORS
    assert len(launches) == 1 or name == "column_reduce"


@needs("g++")
@pytest.mark.parametrize("name", ["loop", "transpose", "column sums", "row sums"])
def test_the_report_counts_what_the_simulator_sees(name):
    module, counter = entry(CASES[name]), simulator_build.scheduler().simulator_global_bytes
    before = counter()
    assert_agrees_with_interpreter(module, "gpu-sim")
    reported = sum(
        launch.nbytes for launch in compilation_of(module, "gpu", Options()).program.traffic()
    )
    assert counter() - before == pytest.approx(reported, rel=0.05)


def test_the_report_sees_scattered_access():
    module = entry(
        "x = f32[4096,64] parameter(0) y = f32[4096,1] slice(x), slice={[0:4096], [3:4]}"
    )
    assert not compilation_of(module, "gpu", Options()).program.traffic()[0].is_coalesced


@needs("g++")
@pytest.mark.parametrize(
    ("case", "right", "wrong", "fault"),
    [
        ("transpose", "__syncthreads();", "", "shared memory that nothing wrote"),
        ("scatter of rows", "atomicAdd(", "[](float* at, float x) { *at += x; }(", "race"),
        ("loop", "< 70001", "< 70002", "out of bounds"),
    ],
)
def test_the_checker_catches_a_planted_fault(monkeypatch, case, right, wrong, fault):
    source = Program.source
    monkeypatch.setattr(Program, "source", lambda self: source(self).replace(right, wrong))
    with pytest.raises(hlotext.HloError, match=fault):
        assert_agrees_with_interpreter(entry(CASES[case]), "gpu-sim")


@pytest.mark.parametrize("device", ["gpu-sim", "gpu"], indirect=True)
@pytest.mark.parametrize("graphs", [True, False])
def test_streams_and_graphs_follow_changed_inputs(device, graphs):
    module = entry(BRANCHES)
    run = compile_for(module, device, graphs=graphs)
    reference = hlotext.compile(module, "interpreter")
    for seed in range(4):
        args = whole_numbers(module, seed)
        assert_same(run(*args), reference(*args))


@needs("g++")
def test_the_simulator_shows_a_missing_wait(monkeypatch):
    monkeypatch.setattr("hlotext.backend.gpu.streams._conflict", lambda *_: False)
    with pytest.raises(AssertionError):
        assert_agrees_with_interpreter(entry(BRANCHES), "gpu-sim")


@pytest.mark.parametrize("device", ["gpu-sim", "gpu"], indirect=True)
@pytest.mark.parametrize("dtype", ["f16", "bf16", "f32", "f64", "c64", "c128"])
@pytest.mark.parametrize(("left", "right"), [(1, 1), (1, 2), (2, 1), (2, 2)])
def test_cublas_takes_any_transposition_without_a_copy(device, dtype, left, right):
    x, y = (f"{n},40" if axis == 2 else f"40,{n}" for n, axis in ((50, left), (70, right)))
    module = entry(f"""x = {dtype}[3,{x}] parameter(0) y = {dtype}[3,{y}] parameter(1)
    d = dot(x, y), lhs_batch_dims={{0}},
      rhs_batch_dims={{0}}, lhs_contracting_dims={{{left}}}, rhs_contracting_dims={{{right}}}""")
    assert [step.name for step in compilation_of(module, "gpu", Options()).program.traffic()] == [
        "dot"
    ]
    assert_agrees_with_interpreter(module, device)


def test_highest_precision_turns_tf32_off():
    modules = (
        entry(CASES["product"]),
        entry(CASES["product"] + ", operand_precision={highest,highest}"),
    )
    assert [as_gemm(m.entry.root).compute for m in modules] == [COMPUTE_TF32, COMPUTE_32F]


def test_a_visit_to_the_host_shows_in_the_plan():
    words = ["hloopt", "-", "--device=gpu", "--stage=buffer-assignment"]
    text = 'ENTRY e { y = f32[4] custom-call(), custom_call_target="AllocateBuffer" }'
    assert "on the host, AllocateBuffer" in command(*words, stdin=text).stdout


@pytest.mark.parametrize(
    ("status", "driver", "message"),
    [
        (None, 0, "needs CuPy"),
        (35, 0, "no NVIDIA driver"),
        (35, 11000, "too old"),
        (100, 13000, "finds no GPU"),
    ],
)
def test_what_is_missing_is_named(tmp_path, status, driver, message):
    source = f"""
class cuda:
    class runtime:
        class CUDARuntimeError(Exception):
            status = {status}
        def getDeviceCount():
            raise cuda.runtime.CUDARuntimeError()
        def driverGetVersion():
            return {driver}"""
    (tmp_path / "cupy.py").write_text(source if status else "raise ImportError('none here')")
    done = command(
        "hlorun", "examples/add.hlo", "--device=gpu", env={"PYTHONPATH": str(tmp_path)}, status=1
    )
    assert message in done.stderr
    assert not done.stdout


# What cupy_device.py calls, with the parameters that it passes, in order.
CUPY_CALLS = {
    "RawModule.get_function": ["name"],
    "cuda.alloc": ["size"],
    "cuda.MemoryPointer.copy_from_host_async": ["mem", "size", "stream"],
    "cuda.MemoryPointer.copy_to_host_async": ["mem", "size", "stream"],
    "cuda.MemoryPointer.copy_from_device_async": ["src", "size", "stream"],
    "cuda.Stream": ["null", "non_blocking"],
    "cuda.Stream.record": ["event"],
    "cuda.Stream.wait_event": ["event"],
    "cuda.Stream.begin_capture": [],
    "cuda.Stream.end_capture": [],
    "cuda.Graph.launch": ["stream"],
    "cuda.Event": ["block", "disable_timing"],
    "cuda.get_elapsed_time": ["start_event", "end_event"],
    "cuda.get_current_stream": [],
    "cuda.runtime.memGetInfo": [],
    "cuda.runtime.runtimeGetVersion": [],
    **{f"fft.{name}n": ["a", "s", "axes"] for name in ("fft", "ifft", "rfft")},
    "fft.irfft": ["a", "n"],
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


def test_cublas_prototypes_fit_the_header():
    headers = list(Path("/usr/local").glob("cuda*/include/cublas_api.h"))
    if not headers:
        pytest.skip("needs the CUDA toolkit's cublas_api.h")
    widths = {"long long": 8, "size_t": 8, "*": 8, "Handle": 8, "Stream": 8}
    for name, types in cupy_device.CUBLAS_FUNCTIONS.items():
        declared = re.search(rf"\b{name}\(([^)]*)\)", headers[0].read_text())[1].split(",")
        sizes = [max([4, *(n for word, n in widths.items() if word in x)]) for x in declared]
        assert sizes == list(map(ctypes.sizeof, types)), name


@pytest.fixture
def mocked_libraries(monkeypatch):
    """CuPy and cuBLAS as mocks that only record their calls."""
    cupy, cublas = mock.MagicMock(ndarray=type("ndarray", (), {})), mock.Mock()
    cupy.cuda.Device().compute_capability = "90"
    cupy.cuda.runtime.runtimeGetVersion.return_value = 13000
    cupy.cuda.alloc().ptr = 4096
    monkeypatch.setattr(cupy_device, "import_cupy", lambda: cupy)
    monkeypatch.setattr(cupy_device, "_call_cublas", cublas)
    monkeypatch.setattr(nvrtc, "cubin", lambda *_: b"")
    return cupy, cublas


def test_calls_never_wait_for_the_whole_gpu(mocked_libraries):
    cupy, cublas = mocked_libraries
    text = """x = f32[256,256] parameter(0)
    y = dot(x, x), lhs_contracting_dims={1}, rhs_contracting_dims={0} z = tanh(y)"""
    for _ in range(2):
        run = hlotext.compile(entry(text), "gpu")
        for _ in range(3):
            run(np.ones((256, 256), np.float32))
        del run
        gc.collect()
    stream, names = cupy.cuda.Stream(), [call.args[0] for call in cublas.call_args_list]
    assert (stream.begin_capture.call_count, stream.end_capture().launch.call_count) == (2, 4)
    assert set(names) == set(cupy_device.CUBLAS_FUNCTIONS)
    assert names.count("cublasCreate_v2") == 1
    cupy.cuda.Device().synchronize.assert_not_called()


@pytest.mark.parametrize("lengths", [(8,), (7,), (1,), (4, 6), (3, 4, 5)])
def test_cufft_gets_only_spectra_of_real_signals(lengths):
    dims, library = (2, *lengths[:-1], lengths[-1] // 2 + 1), mock.Mock(wraps=np.fft)
    x = np.random.default_rng(0).standard_normal((*dims, 2)).view(complex)[..., 0]
    wanted, before = np.fft.irfftn(x, lengths, range(1, x.ndim)), x.copy()
    np.testing.assert_allclose(transform(library, ops.Fft("IRFFT", lengths), x), wanted)
    given = library.irfft.call_args.args[0]
    np.testing.assert_allclose(given, np.fft.rfft(wanted))
    assert_same(x, before)


@pytest.mark.parametrize("device", ["gpu"], indirect=True)
def test_cupy_arrays_stay_on_the_device(device):
    import cupy

    negate = hlotext.compile(entry("x = f32[3,4] parameter(0) y = negate(x)"), device)
    x = cupy.arange(12, dtype="float32").reshape(4, 3).T
    assert isinstance(negate(x), cupy.ndarray)
    assert_same(negate(x).get(), -x.get())
    assert isinstance(negate(x.get()), np.ndarray)
