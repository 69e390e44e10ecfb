"""JAX asks LAPACK for the vectors even in `eigvalsh`, and they are most of the work."""

from __future__ import annotations

import re

from hlotext.ir import ops
from hlotext.ir.module import Instruction, Module
from hlotext.libraries.custom_calls import is_registered

_TARGETS = {f"lapack_{routine}_ffi" for routine in ("ssyevd", "dsyevd", "cheevd", "zheevd")}
_WITH_VECTORS = re.compile(rf"\bmode *= *{ord('V')}\b")


def drop_unused_eigenvectors(module: Module) -> bool:
    """syevd(a, mode=V) => syevd(a, mode=N), where nothing reads the first result"""
    changed = False
    for computation in module.computations:
        calls = [i for i in computation.instructions if _is_eigh(i) and i is not computation.root]
        users = computation.users() if calls else {}
        for call in calls:
            if all(isinstance(x.op, ops.GetTupleElement) and x.op.index for x in users[call]):
                assert isinstance(call.op, ops.CustomCall)
                config, count = _WITH_VECTORS.subn(
                    f"mode = {ord('N')}", call.op.backend_config or ""
                )
                if count:
                    call.op, changed = call.op.replace(backend_config=config), True
    return changed


def _is_eigh(i: Instruction) -> bool:
    target = i.op.custom_call_target if isinstance(i.op, ops.CustomCall) else ""
    return target in _TARGETS and not is_registered(target)
