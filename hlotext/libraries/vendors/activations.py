"""The functions that libraries apply to a product on its way out."""

from __future__ import annotations

import math

from hlotext.ir import ops
from hlotext.ir.emitter import Emitter
from hlotext.ir.module import Instruction


def relu(b: Emitter, x: Instruction) -> Instruction:
    return b.binary(ops.Maximum(), x, 0)


def relu6(b: Emitter, x: Instruction) -> Instruction:
    return b.binary(ops.Minimum(), relu(b, x), 6)


def leaky_relu(b: Emitter, x: Instruction, slope: float) -> Instruction:
    return b.select(b.compare("GT", x, 0), x, b.multiply(x, slope))


def elu(b: Emitter, x: Instruction) -> Instruction:
    return b.select(b.compare("GT", x, 0), x, b.add(ops.ExponentialMinusOne(), x))


def sigmoid(b: Emitter, x: Instruction) -> Instruction:
    return b.add(ops.Logistic(), x)


def tanh(b: Emitter, x: Instruction) -> Instruction:
    return b.add(ops.Tanh(), x)


def erf(b: Emitter, x: Instruction) -> Instruction:
    return b.add(ops.Erf(), x)


def silu(b: Emitter, x: Instruction) -> Instruction:
    return b.multiply(x, sigmoid(b, x))


def gelu(b: Emitter, x: Instruction) -> Instruction:
    return b.multiply(b.multiply(x, 0.5), b.plus(erf(b, b.multiply(x, math.sqrt(0.5))), 1))


def gelu_by_tanh(b: Emitter, x: Instruction) -> Instruction:
    """The approximation of Hendrycks and Gimpel, with their constant."""
    cubic = b.plus(x, b.multiply(b.multiply(b.multiply(x, x), x), 0.044715))
    curve = tanh(b, b.multiply(cubic, math.sqrt(2 / math.pi)))
    return b.multiply(b.multiply(x, 0.5), b.plus(curve, 1))
