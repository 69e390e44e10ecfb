"""Attention and its kin: fused while a row fits, and streamed over the keys beyond that."""

import dataclasses

import numpy as np
import pytest
from support import entry, flat, wide

import hlotext
from hlotext.compiler import compilation_of, compile_module, optimize, target_of
from hlotext.runtime.executable import Options

TINY_CACHE = Options(target=dataclasses.replace(target_of("cpu"), threads=2, l3_bytes=1024))
BATCH = "lhs_batch_dims={0}, rhs_batch_dims={0}"


def attention(heads, queries, keys, depth=8, dtype="f32", mask="", weights="w", root=None):
    """`mask` makes `s` from `products`, and `weights` names what multiplies the values."""
    whole, rows = f"[{heads},{queries},{keys}]", f"{dtype}[{heads},{queries}]"
    result = f"""
        y = T[{heads},{queries},{depth}] dot({weights}, v), {BATCH},
            lhs_contracting_dims={{2}}, rhs_contracting_dims={{1}}"""
    text = f"""
        q = T[{heads},{queries},{depth}] parameter(0)
        k = T[{heads},{keys},{depth}] parameter(1)
        v = T[{heads},{keys},{depth}] parameter(2)
        bias = T[{keys}] parameter(3)
        lowest = T[] constant(-inf)
        zero = T[] constant(0)
        zeros = S broadcast(zero), dimensions={{}}
        biases = S broadcast(bias), dimensions={{2}}
        is_on = pred{whole} compare(biases, zeros), direction=GT
        query = s32{whole} iota(), iota_dimension=1
        key = s32{whole} iota(), iota_dimension=2
        is_earlier = pred{whole} compare(key, query), direction=LE
        is_later = pred{whole} compare(key, query), direction=GT
        hidden = S broadcast(lowest), dimensions={{}}
        products = S dot(q, k), {BATCH}, lhs_contracting_dims={{2}}, rhs_contracting_dims={{2}}
        s = S {mask or "add(products, biases)"}
        peak = R reduce(s, lowest), dimensions={{2}}, to_apply=greater
        is_finite = pred[{heads},{queries}] is-finite(peak)
        safe = R select(is_finite, peak, R broadcast(zero))
        safes = S broadcast(safe), dimensions={{0,1}}
        shifts = S broadcast(peak), dimensions={{0,1}}
        e = S exponential(subtract(s, shifts))
        total = R reduce(e, zero), dimensions={{2}}, to_apply=plus
        totals = S broadcast(total), dimensions={{0,1}}
        w = S divide(e, totals)
        dropped = S select(is_on, w, zeros)
        weighted = S multiply(w, biases)
        logs = S broadcast(log(total)), dimensions={{0,1}}
        from_logs = S exponential(subtract(subtract(s, shifts), logs))
        safely = S exponential(subtract(s, safes))
        safe_total = R reduce(safely, zero), dimensions={{2}}, to_apply=plus
        logsumexp = R add(log(safe_total), safe)
        {result}
        ROOT {root or "same = copy(y)"}"""
    reducers = "".join(
        f"{name} {{ a = T[] parameter(0)  b = T[] parameter(1)  ROOT c = T[] {op}(a, b) }}\n"
        for name, op in (("greater", "maximum"), ("plus", "add"))
    )
    for old, new in ((" S ", f" T{whole} "), (" R ", f" {rows} "), ("T[", f"{dtype}[")):
        text, reducers = text.replace(old, new), reducers.replace(old, new)
    return entry(text, reducers)


def is_streamed(module, options=TINY_CACHE):
    passes = []
    optimize(module, None, "cpu", options, lambda name, _: passes.append(name))
    return "online-softmax" in passes


def arguments(module):
    """Ordinary ones, and then each with a few values that are special."""
    generator = np.random.default_rng(0)
    shapes = [shape for _, shape in hlotext.Signature.of(module).parameters]
    plain = [generator.normal(size=x.dims).astype(x.dtype.numpy) for x in shapes]
    yield plain
    for number, x in enumerate(plain):
        for value in (np.inf, -np.inf, np.nan):
            # The last two are in the last block, and may be in the one before it too.
            for place in (0, x.size // 2, x.size - 1, x.size - x.size // 40 - 1):
                changed = x.copy()
                changed.flat[place] = value
                yield [*plain[:number], changed, *plain[number + 1 :]]
        yield [*plain[:number], np.full_like(x, -np.inf), *plain[number + 1 :]]


def assert_as_written(module, cases, tolerance=1e-4):
    run, reference = (
        compile_module(module, "cpu", TINY_CACHE),
        hlotext.compile(module, "interpreter"),
    )
    for args in cases:
        for got, wanted in zip(flat(run(*args)), flat(reference(*args)), strict=True):
            np.testing.assert_allclose(wide(got), wide(wanted), tolerance, tolerance)


LOGSUMEXP = "same = copy(logsumexp)"
CASES = {
    "plain": attention(2, 3, 150),
    "in rows": attention(1, 129, 2050, depth=2),
    "causal": attention(2, 9, 150, mask="select(is_earlier, products, hidden)"),
    "hidden": attention(2, 15, 70, mask="select(is_later, products, hidden)"),
    "dropout": attention(2, 5, 70, weights="dropped"),
    "weighted": attention(2, 5, 70, weights="weighted"),
    "not normalised": attention(2, 5, 70, weights="e"),
    "one query": attention(4, 1, 99),
    "logsumexp": attention(2, 5, 70, root=LOGSUMEXP),
    "with its logsumexp": attention(2, 5, 70, root="both = tuple(y, logsumexp)"),
    "from logarithms": attention(2, 5, 70, weights="from_logs"),
    "f64": attention(2, 5, 70, dtype="f64"),
    "bf16": attention(2, 5, 70, dtype="bf16"),
    "f16": attention(2, 5, 70, dtype="f16"),
}


@pytest.mark.parametrize("name", CASES)
def test_streamed_sums_are_as_written(name):
    module = CASES[name]
    assert is_streamed(module)
    tolerance = {"f64": 1e-12, "bf16": 8e-2, "f16": 1e-2}.get(name, 1e-4)
    assert_as_written(module, arguments(module), tolerance)


def test_finite_sums_need_no_second_pass():
    """Even if whole blocks are hidden before the first key that counts."""
    module = CASES["plain"]
    args = next(arguments(module))
    args[3][:100] = -np.inf
    streamed = optimize(module, ["dce", "online-softmax"], "cpu", TINY_CACHE)
    (branch,) = (i for i in streamed.entry.instructions if i.opcode == "conditional")
    streamed.entry.root = branch.operands[1]
    got, wanted = (hlotext.compile(x, "interpreter")(*args) for x in (streamed, module))
    np.testing.assert_allclose(got, wanted, 1e-4, 1e-5, equal_nan=False)


def test_a_sum_that_overflows_only_before_its_division():
    module = attention(1, 4, 100)
    q, k, v, bias = next(arguments(module))
    assert_as_written(module, [(q * 0, k, np.full_like(v, 3e38), bias * 0)])


def test_an_infinite_value_whose_weight_underflows():
    """As written that is 0 * inf, but each block's rescaling alone would keep it infinite."""
    module = attention(1, 4, 160)
    q, k, v, _ = next(arguments(module))
    v[0, 0, 0] = np.inf
    assert_as_written(module, [(q * 0, k, v, np.arange(160, dtype=np.float32))])


def test_axes_in_any_order():
    """Grouped queries, with batch and heads merged for one product, and the keys' axis first."""
    module = entry("""
        q = f32[6,5,2,8] parameter(0)
        k = f32[8,70,6] parameter(1)
        v = f32[2,70,3,4] parameter(2)
        bias = f32[5,70] parameter(3)
        products = f32[6,70,5,2] dot(k, q), lhs_batch_dims={2}, rhs_batch_dims={0},
            lhs_contracting_dims={0}, rhs_contracting_dims={3}
        split = f32[2,3,70,5,2] reshape(products)
        turned = f32[70,2,2,3,5] transpose(split), dimensions={2,4,0,1,3}
        biases = f32[70,2,2,3,5] broadcast(bias), dimensions={4,0}
        s = f32[70,2,2,3,5] add(turned, biases)
        peak = f32[2,2,3,5] reduce(s, f32[] constant(-inf)), dimensions={0}, to_apply=max_f32
        shifts = f32[70,2,2,3,5] broadcast(peak), dimensions={1,2,3,4}
        e = f32[70,2,2,3,5] exponential(subtract(s, shifts))
        total = f32[2,2,3,5] reduce(e, f32[] constant(0)), dimensions={0}, to_apply=add_f32
        totals = f32[70,2,2,3,5] broadcast(total), dimensions={1,2,3,4}
        y = f32[2,3,4,2,5] dot(v, divide(e, totals)), lhs_batch_dims={0,2}, rhs_batch_dims={2,3},
            lhs_contracting_dims={1}, rhs_contracting_dims={0}
        ROOT all = (f32[2,3,4,2,5], f32[2,2,3,5], f32[2,2,3,5]) tuple(y, peak, total)""")
    assert is_streamed(module)
    assert_as_written(module, arguments(module))


@pytest.mark.parametrize("kept", ["s", "e", "w"])
def test_scores_that_are_needed_whole_are_not_streamed(kept):
    assert not is_streamed(attention(2, 5, 70, root=f"both = tuple({kept}, total)"))


def test_strict_rounds_as_written():
    assert not is_streamed(CASES["plain"], dataclasses.replace(TINY_CACHE, strict=True))


def test_attention_whose_rows_fit_is_one_kernel():
    made = compilation_of(attention(8, 1024, 1024, 64), "cpu", Options(threads=2))
    assert len(made.plan.steps) == 1


@pytest.mark.parametrize(
    "sizes",
    [(8, 2040, 4096), (8, 8200, 8200), (8, 4, 300_000), (1, 100_003, 50_021), (64, 17, 9001)],
    ids=str,
)
@pytest.mark.parametrize("root", [None, LOGSUMEXP], ids=["attention", "logsumexp"])
def test_scratch_is_bounded(sizes, root):
    module = attention(*sizes, 64, mask="select(is_earlier, products, hidden)", root=root)
    assert compilation_of(module, "cpu", Options(threads=2)).plan.temp_bytes < 8 << 20
