"""mpiexec -n N python -m mpi4py nccl_ranks.py: gpu-sim's collectives against the interpreter."""

from unittest import mock

import numpy as np
from mpi4py.MPI import COMM_WORLD

import hlotext
from hlotext.backend.gpu import SimulatorBackend
from hlotext.backend.gpu.libraries.nccl import NCCL
from hlotext.backend.gpu.runtime.simulator import SimulatedDevice

N, RANK = COMM_WORLD.size, COMM_WORLD.rank
BACKWARDS = "replica_groups={{" + ",".join(map(str, reversed(range(N)))) + "}}"
RING = ",".join(f"{{{n},{(n + 1) % N}}}" for n in range(N))
CHAIN = ",".join(f"{{{n},{n + 1}}}" for n in range(N - 1))


def reduction(opcode, t):
    return [f"{t}[5]"], f"{t}[5] all-reduce(@), replica_groups={{}}, to_apply={opcode}_{t}"


# The operands' shapes, and the instruction with @ for its operands.
ON_THE_CARD = [
    *(reduction("add", t) for t in ("f32", "f64", "c64", "s8", "u64")),
    *(reduction("multiply", t) for t in ("f32", "s32")),
    *(reduction(x, t) for x in ("maximum", "minimum") for t in ("s8", "u8", "u32", "s64")),
    (
        ["f32[]", "f32[0]", "s32[3]"],
        f"(f32[], f32[0], s32[3]) all-reduce(@), {BACKWARDS}, to_apply=add_f32",
    ),
    (
        [f"f32[{2 * N},3]"],
        f"f32[2,3] reduce-scatter(@), {BACKWARDS}, dimensions={{0}}, to_apply=add_f32",
    ),
    (["bf16[2,3]"], f"bf16[{2 * N},3] all-gather(@), {BACKWARDS}, dimensions={{0}}"),
    (["s4[1,3]"], f"s4[1,{3 * N}] all-gather(@), replica_groups={{}}, dimensions={{1}}"),
    ([f"f32[{2 * N},3]"], f"f32[{2 * N},3] all-to-all(@), {BACKWARDS}, dimensions={{0}}"),
    (["s16[3]"] * N, f"({', '.join(['s16[3]'] * N)}) all-to-all(@), {BACKWARDS}"),
    *(
        (["f32[3]"], f"f32[3] collective-permute(@), source_target_pairs={{{pairs}}}")
        for pairs in (RING, CHAIN, "{1,1}")
    ),
]
WITH_KERNELS = [reduction("maximum", "f32"), reduction("minimum", "f64"), reduction("add", "bf16")]
ON_THE_HOST = [
    reduction("xor", "s32"),
    reduction("add", "s16"),
    reduction("multiply", "c64"),
    (["f32[2,3]"], f"f32[2,{3 * N}] all-gather(@), {BACKWARDS}, dimensions={{1}}"),
    (["f32[3]"], f"f32[3] collective-broadcast(@), {BACKWARDS}"),
]
LOOP = f"""HloModule m, replica_count={N}
test {{
  s = (s32[], f32[3]) parameter(0) i = s32[] get-tuple-element(s), index=0
  four = s32[] constant(4) ROOT c = pred[] compare(i, four), direction=LT }}
step {{
  s = (s32[], f32[3]) parameter(0) one = s32[] constant(1)
  i = s32[] get-tuple-element(s), index=0 x = f32[3] get-tuple-element(s), index=1
  y = f32[3] collective-permute(x), source_target_pairs={{{RING}}}
  j = s32[] add(i, one) z = f32[3] subtract(y, x) ROOT t = (s32[], f32[3]) tuple(j, z) }}
ENTRY main {{
  x = f32[3] parameter(0) zero = s32[] constant(0) s = (s32[], f32[3]) tuple(zero, x)
  ROOT w = (s32[], f32[3]) while(s), condition=test, body=step }}"""


def module_of(cases):
    lines, reducers, count = [], set(), 0
    for number, (shapes, text) in enumerate(cases):
        names = [f"x{count + n}" for n in range(len(shapes))]
        lines += [f"x{n} = {shape} parameter({n})" for n, shape in enumerate(shapes, count)]
        lines.append(f"y{number} = {text.replace('@', ', '.join(names))}")
        count += len(shapes)
        if name := text.partition("to_apply=")[2]:
            opcode, t = name.split("_")
            operands = f"a = {t}[] parameter(0) b = {t}[] parameter(1)"
            reducers.add(f"{name} {{ {operands} ROOT c = {opcode}(a, b) }}")
    lines.append(f"ROOT all = tuple({', '.join(f'y{n}' for n in range(len(cases)))})")
    parts = f"HloModule m, replica_count={N}", *sorted(reducers), "ENTRY main {", *lines, "}"
    return hlotext.parse("\n".join(parts))


def small_numbers(random, shape):
    """Their sums are exact in any order. Each rank has a NaN in a place of its own."""
    x = random.integers(-7, 8, shape.dims).astype(shape.dtype.numpy)
    if shape.dtype.is_complex:
        x += 1j * random.integers(-7, 8, shape.dims)
    if shape.dtype.is_float and shape.dims == (N, 5):
        x[range(N), range(N)] = np.nan
    return x


def counts_of(module):
    """Checks three calls. Gives what the driver counted, less the results' own downloads."""
    random, devices = np.random.default_rng(0), []
    find = SimulatorBackend.device
    with mock.patch.object(
        SimulatorBackend, "device", lambda *x: devices.append(find(*x)) or devices[-1]
    ):
        run = hlotext.compile(module, "gpu-sim", communicator=COMM_WORLD)
    reference, counts = hlotext.compile(module, "interpreter"), devices[-1].model.counts
    for _ in range(3):
        args = [small_numbers(random, shape) for _, shape in reference.signature.parameters]
        results = run.run([x[RANK, ...] for x in args])
        for got, wanted in zip(results, reference.run(args), strict=True):
            wanted, wide = wanted[RANK], np.float32 if got.dtype.kind == "V" else got.dtype
            np.testing.assert_array_equal(got.astype(wide), wanted.astype(wide))
        counts["downloads"] -= sum(x.size > 0 for x in results)
    return counts


def without_nccl(device, library, open_library=SimulatedDevice.open):
    if library is NCCL and RANK == 1:
        raise hlotext.HloError("NVIDIA's nccl cannot be loaded")
    return open_library(device, library)


counts = counts_of(module_of(ON_THE_CARD + WITH_KERNELS + ON_THE_HOST))
assert counts["downloads"] == 3 * len(ON_THE_HOST), counts
assert counts["communicators"] == 2 + (RANK == 1), counts  # Forwards, backwards, and {1,1}.
assert counts_of(hlotext.parse(LOOP))["downloads"] == 0
for hindrance in (
    mock.patch.object(SimulatedDevice, "open", without_nccl),
    mock.patch.object(SimulatorBackend, "card_for_collectives", lambda *_: "the only card"),
):
    with hindrance:
        counts = counts_of(hlotext.parse(LOOP))
    assert (counts["downloads"], counts["communicators"]) == (3 * 4, 0), counts
print("right")
