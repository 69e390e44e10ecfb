"""What happens to a module before any backend sees it: checks, device counts, dynamic sizes."""

from __future__ import annotations

import dataclasses
from typing import Any

from hlotext.backend.registry import find_backend
from hlotext.backend.support import check_runnable
from hlotext.collector import paused_collector
from hlotext.ir import ops
from hlotext.ir.errors import HloError
from hlotext.ir.module import Instruction, Module, callees_first
from hlotext.ir.ops.base import Trait
from hlotext.passes.queries import has_dynamic_shapes, with_trait
from hlotext.runtime.executable import Executable, Options, Signature

Requested = tuple[int | None, int | None]
"""The numbers of replicas and of partitions, where the user gave them."""

_COLLECTIVES = with_trait(Trait.COLLECTIVE)
_MAX_EMBEDDED_DEVICES = 4096


def compile_module(
    module: Module,
    device: str,
    options: Options,
    requested: Requested = (None, None),
    communicator: Any = None,
) -> Executable:
    if communicator is not None:
        from hlotext.backend.collectives.mpi import compile_for_ranks

        return compile_for_ranks(module, device, options, requested, communicator)
    module = with_devices(module, requested)
    replicas, partitions = counts = module.device_counts
    if counts == (1, 1):
        return compile_for_one(module, device, options)
    if replicas * partitions > _MAX_EMBEDDED_DEVICES:
        raise HloError(
            f"one process runs up to {_MAX_EMBEDDED_DEVICES} devices, not {replicas * partitions}"
        )
    from hlotext.backend.collectives.embedded import EmbeddedDevices
    from hlotext.backend.collectives.world import ThreadWorld

    world = ThreadWorld(counts)
    return EmbeddedDevices(
        compile_for_one(module, device, dataclasses.replace(options, world=world)), world
    )


def compile_for_one(module: Module, device: str, options: Options) -> Executable:
    backend = find_backend(device)
    with paused_collector():
        static = prepared(module, device, options)
        executable = backend.compile(static, options)
    if static is module:
        return executable
    from hlotext.runtime.dynamic_sizes import PaddedExecutable

    return PaddedExecutable(Signature.of(module), executable)


def stage_text(module: Module, device: str, name: str, options: Options) -> str:
    with paused_collector():
        return find_backend(device).stage(
            prepared(with_devices(module), device, options), name, options
        )


def prepared(module: Module, device: str, options: Options) -> Module:
    check_runnable(module)
    if collectives := _collectives(module):
        from hlotext.backend.collectives.operations import check_collective

        for instruction in collectives:
            check_collective(instruction, module.device_counts)
    if device == "interpreter" or not has_dynamic_shapes(module):
        return module
    from hlotext.passes.dynamic_padder import pad_dynamic_shapes

    return pad_dynamic_shapes(module)


def _collectives(module: Module) -> list[Instruction]:
    computations = callees_first([module.entry])
    return [i for c in computations for i in c.instructions if type(i.op) in _COLLECTIVES]


def is_unpartitioned(module: Module) -> bool:
    """Whether it says how to spread over devices, but is still the program of them all together."""
    if module.entry.name.partition(".")[0].endswith("_spmd") or "is_scheduled" in module.attributes:
        return False
    instructions = [i for c in module.computations for i in c.instructions]
    return not _collectives(module) and any(map(_is_sharded, instructions))


def _is_sharded(i: Instruction) -> bool:
    if isinstance(i.op, ops.CustomCall) and i.op.custom_call_target == "Sharding":
        return True
    is_shardy = "sdy.sharding=" in i.annotations.get("frontend_attributes", "")
    return is_shardy or (i.sharding is not None and i.sharding.is_tiled)


def with_devices(module: Module, requested: Requested = (None, None)) -> Module:
    """The module, with the numbers of devices that it will run on in its header."""
    stated = module.device_counts
    if any(count is not None and count < 1 for count in requested):
        raise HloError("the numbers of replicas and of partitions must be at least 1")
    partitions = 1 if stated[1] > 1 and is_unpartitioned(module) else stated[1]
    counts = requested[0] or stated[0], requested[1] or partitions
    if counts == stated:
        return module
    return dataclasses.replace(module, replicas=counts[0], partitions=counts[1])
