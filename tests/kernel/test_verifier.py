"""Each rule of the kernel IR, broken."""

import pytest

from hlotext.ir.dtypes import F32, S32
from hlotext.kernel.expr import Const, Load
from hlotext.kernel.index import ZERO, Axis
from hlotext.kernel.program import Buffer, Kernel, Loop, Nest, Role, Store
from hlotext.kernel.verifier import InvalidKernel, verify_kernel

X, Y, T = (Buffer(name, F32, 8, role) for name, role in zip("xyt", Role, strict=False))
AXIS = Axis("i", 8)
AT = AXIS.index


def copy(source, target, at=AT):
    return Nest((AXIS,), (Store(target, AT, Load(source, at)),))


@pytest.mark.parametrize(
    ("stages", "problem"),
    [
        ([copy(X, T)], "y is never written"),
        ([copy(T, Y)], "t is read before it is set"),
        ([copy(X, Y), copy(Y, X)], "x may not be written"),
        ([copy(X, Y, AT + 1)], "out of bounds"),
        ([copy(X, Y, Axis("j", 8).index)], "outside the loop"),
        ([Nest((), (Store(Y, ZERO, Const(1, S32)),))], "y gets a s32"),
        ([Loop((T,), (), 3, (copy(X, T),)), copy(T, Y)], "carried before it is set"),
        ([Loop((), (), Load(X, ZERO), ()), copy(X, Y)], "no pred"),
    ],
)
def test_refusal(stages, problem):
    with pytest.raises(InvalidKernel, match=problem):
        verify_kernel(Kernel("k", [X], [Y], stages, locals=[T]))
