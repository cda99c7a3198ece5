"""The groups of ranks that other libraries communicate in while a block runs, or is recomputed."""

import sys
from collections.abc import Iterator

import torch.distributed as dist
from torch import nn

from optlinear.interop.engines import is_dtensor, is_under_zero3


def _groups(module: nn.Module) -> Iterator["dist.ProcessGroup | None"]:
    for parameter in module.parameters():
        if is_under_zero3(parameter):
            yield parameter.ds_process_group or dist.group.WORLD  # type: ignore[attr-defined]
        elif is_dtensor(parameter):
            yield from parameter.device_mesh.get_all_groups()  # type: ignore[attr-defined]
    for part in module.modules():
        if isinstance(part, nn.SyncBatchNorm):
            yield part.process_group or dist.group.WORLD
    ulysses = sys.modules.get("deepspeed.runtime.sequence_parallel.parallel_state_sp")
    yield getattr(ulysses, "_SEQUENCE_PARALLEL_GROUP", None)


def groups_inside(module: nn.Module) -> list["dist.ProcessGroup"]:
    """Those of ZeRO-3, FSDP2, tensor parallelism, Ulysses and batch norms, in the same order on all ranks."""
    return [group for group in dict.fromkeys(_groups(module)) if group is not None and group.size() > 1]
