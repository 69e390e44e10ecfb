"""The Fourier transform of a block of lines, as loop nests: Stockham's self-sorting FFT.

A block lies in work memory as [element, real or imaginary part, line], so that every butterfly is
plain arithmetic on vectors of lines. Each nest reads one of two such buffers and writes the other.
A length with a large prime factor becomes a convolution of a better length, by Bluestein's method.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np

from hlotext.ir import ops
from hlotext.ir.attributes import Array
from hlotext.ir.module import Instruction
from hlotext.kernel.complex_math import add, multiply, over_i, subtract, times_i
from hlotext.kernel.expr import Const, Expr, Load, fma
from hlotext.kernel.index import Axis, Index, fixed
from hlotext.kernel.program import Buffer, Fourier, Kernel, Nest, Role, Store
from hlotext.kernel.values import Complex
from hlotext.rounding import ceil_div

_RADICES = (4, 2, 3, 5, 7, 11, 13, 17)
"""Radix 8 would spill registers. The code of an odd butterfly grows with its radix squared."""
_LONGEST = 1 << 16
"""The roots of unity are constants in the code, and a line should stay in the cache."""
_LONGEST_CHIRP = _LONGEST // 4
"""Its convolution is over twice as long, and has twice as many constants for each element."""
_ODD_PARTS = (1, 3, 5, 9, 15, 25, 27)
"""Of a convolution's length. It is then at most an eighth too long, and has few odd passes."""


def is_generated_transform(instruction: Instruction) -> bool:
    op = instruction.op
    return (
        isinstance(op, ops.Fft)
        and instruction.array.size > 0
        and all(n <= (_LONGEST_CHIRP if radices_of(n) is None else _LONGEST) for n in op.fft_length)
    )


def lower_fft(fft: Instruction, op: ops.Fft, kernel: Kernel) -> None:
    """A stage for each axis."""
    (source,), (result,), kind = kernel.inputs, kernel.outputs, op.fft_type
    dims = fft.operands[0].dims if kind == "IRFFT" else fft.dims
    # Only the last axis can be real. It comes first on the way there, and last on the way back.
    axes, between = range(-len(op.fft_length), 0)[:: 1 if kind == "IRFFT" else -1], result
    if kind == "IRFFT" and len(axes) > 1:  # A real result has no room for the spectrum.
        between = Buffer("spectrum", source.dtype, source.size, Role.LOCAL)
        kernel.locals.append(between)
    buffers = [source, *[between] * (len(axes) - 1), result]
    sign, is_real = 1 if kind.startswith("I") else -1, kind.endswith("RFFT")
    for axis, pair in zip(axes, itertools.pairwise(buffers), strict=True):
        sizes = math.prod(dims[:axis]), op.fft_length[axis], math.prod(dims[axis:][1:])
        kernel.stages.append(Fourier(*pair, *sizes, sign, is_real and axis == -1))


def radices_of(length: int) -> list[int] | None:
    """None if the length has a prime factor that is too large."""
    found = []
    for radix in _RADICES:
        while length > 1 and length % radix == 0:
            found.append(radix)
            length //= radix
    return found if length == 1 else None


def roots_of_unity(count: int, sign: int) -> Array:
    """Whole quarter turns are taken out of each angle, so that they are exact."""
    quarters, rest = np.divmod(4 * np.arange(count), count)
    roots: Array = np.array([1, 1j, -1, -1j])[quarters] * np.exp(0.5j * np.pi * rest / count)
    return roots if sign > 0 else roots.conj()


def _conjugate(z: Complex) -> Complex:
    return Complex(z.real, -z.imag)


def _entry(table: Buffer, number: Index) -> Complex:
    return Complex(*(Load(table, number * 2 + part) for part in (0, 1)))


def _weighted(total: Complex | None, z: Complex, weight: float) -> Complex:
    if total is None:
        return Complex(z.real * weight, z.imag * weight)
    return Complex(fma(z.real, weight, total.real), fma(z.imag, weight, total.imag))


def _butterfly(xs: Sequence[Complex], sign: int) -> list[Complex]:
    if len(xs) % 2:
        return _odd_butterfly(xs, sign)
    evens, odds = _butterfly(xs[::2], sign), _butterfly(xs[1::2], sign)
    if len(xs) == 4:
        odds[1] = (times_i if sign > 0 else over_i)(odds[1])
    return [*map(add, evens, odds), *map(subtract, evens, odds)]


def _odd_butterfly(xs: Sequence[Complex], sign: int) -> list[Complex]:
    """Inputs n and -n share a cosine and a sine, and so do results k and -k."""
    count, roots = len(xs), roots_of_unity(len(xs), sign)
    halves = range(1, count // 2 + 1)
    sums = [add(xs[n], xs[-n]) for n in halves]
    differences = [subtract(xs[n], xs[-n]) for n in halves]
    results = [functools.reduce(add, sums, xs[0])] * count
    for k in halves:
        even, odd = xs[0], None
        for n in halves:
            even = _weighted(even, sums[n - 1], roots[n * k % count].real)
            odd = _weighted(odd, differences[n - 1], roots[n * k % count].imag)
        assert odd
        results[k], results[-k] = add(even, times_i(odd)), subtract(even, times_i(odd))
    return results


def work_elements(length: int, is_real: bool) -> int:
    is_halved = is_real and length % 2 == 0
    count = length // 2 if is_halved else length
    return _convolution_length(count) if radices_of(count) is None else count + is_halved


def _convolution_length(count: int) -> int:
    return min(odd << (ceil_div(2 * count - 1, odd) - 1).bit_length() for odd in _ODD_PARTS)


class BlockTransform:
    """Nests that take `buffers[0]` to `result`, once that is multiplied by `scale`.

    A real line of even length lies there as half as many complex numbers, at half the work.
    """

    def __init__(self, stage: Fourier, lines: int) -> None:
        length, sign, is_real, dtype = stage.length, stage.sign, stage.is_real, stage.source.dtype
        self.length, self.sign, self._lane = length, sign, Axis("line", lines)
        self.is_halved = is_real and length % 2 == 0
        size = 2 * work_elements(length, is_real) * lines
        self.buffers = [Buffer(f"work{n}", dtype, size, Role.LOCAL) for n in range(2)]
        self.result, self.nests = self.buffers[0], list[Nest]()
        self.tables: dict[Buffer, Array] = {}
        """Complex constants. A table's name says all that its values depend on."""
        self.scale = 1 / length if sign > 0 else 0.5 if self.is_halved else 1
        if is_real and sign > 0:
            self._complete_spectrum()
        count = length // 2 if self.is_halved else length
        if radices_of(count) is None:
            self._convolve_with_chirp(count)
        else:
            self._passes(count, self._roots(length))
        if self.is_halved and sign < 0:
            self._change([], {fixed(count): self._get(fixed(0))})
            self._mix_halves(count + 1)

    def _place(self, element: Index, part: int) -> Index:
        return (element * 2 + part) * self._lane.extent + self._lane.index

    def _get(self, element: Index) -> Complex:
        return Complex(*(Load(self.result, self._place(element, part)) for part in (0, 1)))

    def _table(self, name: str, values: Array) -> Buffer:
        dtype = self.result.dtype
        name = f"{name}.{dtype}.{len(values)}{'.inverse' * (self.sign > 0)}"
        table = Buffer(name, dtype, 2 * len(values), Role.LOCAL)
        self.tables[table] = values
        return table

    def _roots(self, count: int) -> Buffer:
        return self._table("roots", roots_of_unity(count, self.sign))

    def _change(self, axes: Sequence[Axis], values: dict[Index, Complex]) -> None:
        stores = [
            Store(self.result, self._place(element, part), value)
            for element, z in values.items()
            for part, value in enumerate(z)
        ]
        self.nests.append(Nest((*axes, self._lane), tuple(stores)))

    def _move_on(self, axes: Sequence[Axis], values: dict[Index, Complex]) -> None:
        self.result = self.buffers[self.result is self.buffers[0]]
        self._change(axes, values)

    def _convolve_with_chirp(self, count: int) -> None:
        """As 2jk is j² + k² - (k - j)². The way back is the same transform of the conjugates."""
        length, numbers = _convolution_length(count), np.arange(count)
        values = roots_of_unity(2 * count, self.sign)[numbers**2 % (2 * count)]
        response = np.zeros(length, complex)
        response[numbers] = response[-numbers] = values.conj()
        chirp, roots = self._table("chirp", values), self._roots(length)
        spectrum = self._table(f"chirp{count}.spectrum", np.fft.fft(response) / length)
        n, rest, k = Axis("time", count), Axis("time", length - count), Axis("frequency", length)
        zero: Expr = Const(0, self.result.dtype)
        self._change([n], {n.index: multiply(self._get(n.index), _entry(chirp, n.index))})
        self._change([rest], {rest.index + count: Complex(zero, zero)})
        self._passes(length, roots)
        product = multiply(self._get(k.index), _entry(spectrum, k.index))
        self._change([k], {k.index: _conjugate(product)})
        self._passes(length, roots)
        result = multiply(_conjugate(self._get(n.index)), _entry(chirp, n.index))
        self._change([n], {n.index: result})

    def _passes(self, count: int, roots: Buffer) -> None:
        done = 1
        for radix in radices_of(count) or ():
            self._pass(radix, done, count // (done * radix), roots)
            done *= radix

    def _pass(self, radix: int, done: int, rest: int, roots: Buffer) -> None:
        time, frequency = Axis("time", rest), Axis("frequency", done)
        xs = [self._get((time.index + n * rest) * done + frequency.index) for n in range(radix)]
        ys, step = _butterfly(xs, self.sign), roots.size // 2 // (radix * rest)
        if rest > 1:
            ys[1:] = [
                multiply(y, _entry(roots, time.index * k * step)) for k, y in enumerate(ys) if k
            ]
        places = [(time.index * radix + k) * done + frequency.index for k in range(radix)]
        self._move_on([time, frequency], dict(zip(places, ys, strict=True)))

    def _mix_halves(self, count: int) -> None:
        """Between a real line's spectrum and that of its pairs, in either direction."""
        k = Axis("frequency", count)
        z, mirror = self._get(k.index), _conjugate(self._get(k.index * -1 + self.length // 2))
        turned = times_i(multiply(subtract(z, mirror), _entry(self._roots(self.length), k.index)))
        mixed = (add if self.sign > 0 else subtract)(add(z, mirror), turned)
        self._move_on([k], {k.index: mixed})

    def _complete_spectrum(self) -> None:
        """An entry that is its own mirror image is real, whatever the operand says."""
        half = self.length // 2
        zero: Expr = Const(0, self.result.dtype)
        own = [fixed(0), fixed(half)] if self.is_halved else [fixed(0)]
        self._change([], {k: Complex(self._get(k).real, zero) for k in own})
        if self.is_halved:
            self._mix_halves(half)
        elif half:
            k = Axis("frequency", half)
            self._change(
                [k], {k.index * -1 + (self.length - 1): _conjugate(self._get(k.index + 1))}
            )


class BlockCopies:
    """Nests that bring a block of lines into work memory, and take their transforms out."""

    def __init__(self, stage: Fourier, block: BlockTransform, lines: int) -> None:
        self._inner, self._block, self._lines = stage.inner, block, lines
        self.outer = Axis("outer", stage.outer if stage.inner > 1 else 1)
        self.line = Axis("line", line_count(stage))
        dtype, size, length = stage.source.dtype, block.result.size, stage.length
        self.ends = [Buffer(name, dtype, size, Role.LOCAL) for name in ("in", "out")]
        """The block's first and last buffer, indexed by a line's number in the whole array."""
        time = (length, 1) if stage.is_real else (length, 2)
        spectrum = (length // 2 + 1 if stage.is_real else length, 2)
        before, after = (time, spectrum) if stage.sign < 0 else (spectrum, time)
        self.copy_in = self._copy_in(stage.source, *before)
        self.copy_out = self._copy_out(stage.result, *after)

    def _places(self, count: int, parts: int) -> tuple[tuple[Axis, ...], list[tuple[Index, Index]]]:
        """Loops over lines of `count` elements, and pairs of places in the array and the block."""
        line, inner = self.line.index, self._inner
        if inner > 1:
            n = Axis("element", count)
            first = ((self.outer.index * count + n.index) * inner + line) * 2
            pairs = [(first + part, (n.index * 2 + part) * self._lines + line) for part in (0, 1)]
            return (self.outer, n, self.line), pairs
        n = Axis("number", count * parts)
        step = self._lines * (1 if parts == 2 or self._block.is_halved else 2)
        return (self.line, n), [(line * n.extent + n.index, n.index * step + line)]

    def _copy_in(self, source: Buffer, count: int, parts: int) -> Nest:
        axes, pairs = self._places(count, parts)
        stores = [Store(self.ends[0], inside, Load(source, outside)) for outside, inside in pairs]
        if parts == 1 and not self._block.is_halved:
            stores.append(Store(self.ends[0], pairs[0][1] + self._lines, stores[0].value.like(0)))
        return Nest(axes, tuple(stores))

    def _copy_out(self, result: Buffer, count: int, parts: int) -> Nest:
        (axes, pairs), scale = self._places(count, parts), self._block.scale
        loads = [(outside, Load(self.ends[1], inside)) for outside, inside in pairs]
        return Nest(
            axes, tuple(Store(result, at, x if scale == 1 else x * scale) for at, x in loads)
        )


def line_count(stage: Fourier) -> int:
    """The lines that lie side by side in a block: along the inner axis, if there is one."""
    return stage.inner if stage.inner > 1 else stage.outer
