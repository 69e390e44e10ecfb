"""Ops that the random modules lack, with each of their sizes zero in turn."""

import re

import numpy as np
import pytest
from support import compile_for, entry, flat, whole_numbers, wide

HELPERS = """less { a = f32[] parameter(0) b = f32[] parameter(1) c = compare(a, b), direction=LT }
total { a = f32[M] parameter(0) b = f32[M] parameter(1) c = add(a, b) d = tuple(c, c) }"""
INPUTS = {
    "x": "f32[N,M]",
    "row": "f32[M]",
    "square": "f32[K,M,M]",
    "stack": "f32[K,M,N]",
    "sizes": "s32[K]",
    "bits": "u32[N,M]",
    "seed": "u64[2]",
    "z": "c64[N,M]",
}
NORM = ", epsilon=0.5, feature_index=1"
CALLS = [
    "batch-norm-inference(x, row, row, row, abs(row))" + NORM,
    "batch-norm-training(x, row, row)" + NORM,
    "batch-norm-grad(x, row, row, abs(row), x)" + NORM,
    "cholesky(square), lower=true",
    "triangular-solve(square, stack), left_side=true, lower=true, unit_diagonal=true",
    *(f"fft(z), fft_type={kind}, fft_length={{M}}" for kind in ("FFT", "IFFT")),
    "fft(z), fft_type=FFT, fft_length={N,M}",
    "fft(x), fft_type=RFFT, fft_length={M}",
    "ragged-dot(x, stack, and(sizes, s32[K] broadcast(s32[] constant(1)))), "
    "lhs_contracting_dims={1}, rhs_contracting_dims={1}, lhs_ragged_dims={0}, rhs_group_dims={0}",
    "scaled-dot(x, x, x, x), lhs_contracting_dims={1}, rhs_contracting_dims={1}",
    "scan(x, row), dimensions={0}, num_carries=1, to_apply=total",
    "sort(x), dimensions={0}, to_apply=less",
    "topk(x), k=M, largest=true",
    "topk(x), k=0, largest=false",
    '(f32[N,M], s32[N,M]) custom-call(x), custom_call_target="TopK"',
    *(
        f"(u64[2], u32[N,M]) rng-bit-generator(seed), algorithm=rng_{x}"
        for x in ("philox", "three_fry")
    ),
    "s32[N,M] stochastic-convert(x, bits)",
    "f32[N,M] reduce-precision(x), exponent_bits=3, mantissa_bits=1",
    "u8[N,M,4] bitcast-convert(x)",
    "get-dimension-size(x), dimensions={1}",
    "all-reduce(x), replica_groups={{0}}, to_apply=add_f32",
    "f32[N,M] all-gather(x), replica_groups={{0}}, dimensions={0}",
    "all-to-all(x), replica_groups={{0}}, dimensions={0}",
    "collective-permute(x), source_target_pairs={}",
    "copy-done(copy-start(x))",
    "f32[N,M] opt-barrier(x)",
]


def module_of(call, sizes):
    body = " ".join(f"{x} = {shape} parameter({n})" for n, (x, shape) in enumerate(INPUTS.items()))
    texts = f"{body} y = {call}", HELPERS
    return entry(*(re.sub(r"\b[NMK]\b", lambda x: str(sizes[x[0]]), text) for text in texts))


@pytest.mark.parametrize("call", CALLS, ids=lambda call: re.search(r"[a-z-]+\(", call)[0][:-1])
def test_an_empty_operand(call):
    for empty in ("N", "M", "K", "NM"):
        module = module_of(call, {"N": 3, "M": 2, "K": 2} | dict.fromkeys(empty, 0))
        args = whole_numbers(module)
        got, wanted = (compile_for(module, name)(*args) for name in ("cpu", "interpreter"))
        for x, y in zip(flat(got), flat(wanted), strict=True):
            np.testing.assert_allclose(wide(x), wide(y), 1e-5, 1e-5, err_msg=empty, strict=True)
