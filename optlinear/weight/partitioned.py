"""Reading and writing ordinary parameters that ZeRO-3 or FSDP2 has split across ranks."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor


def is_dtensor(tensor: Tensor) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def is_partitioned(parameter: Tensor) -> bool:
    return hasattr(parameter, "ds_id") or is_dtensor(parameter)


def full_shape(parameter: Tensor) -> torch.Size:
    return torch.Size(getattr(parameter, "ds_shape", parameter.shape))


@contextmanager
def gathered(parameters: Iterable[Tensor], write: bool = False) -> Iterator[None]:
    """Make ZeRO-3 parameters whole inside the block. With `write`, rank 0's changes are kept."""
    split: list[Any] = list({id(p): p for p in parameters if hasattr(p, "ds_id")}.values())
    if not write:
        # One that is whole already may be in use by a forward pass, and must not be released here.
        split = [p for p in split if p.ds_status.name != "AVAILABLE"]
    if not split:
        yield
        return
    import deepspeed

    with deepspeed.zero.GatheredParameters(split, modifier_rank=0 if write else None):
        yield


def whole(parameter: Tensor) -> Tensor:
    """The full, detached value. Every rank must call this if the parameter is partitioned."""
    if is_dtensor(parameter):
        return parameter.detach().full_tensor()  # type: ignore[attr-defined]
    if not hasattr(parameter, "ds_id"):
        return parameter.detach()
    with gathered([parameter]):
        return parameter.detach().clone()


@torch.no_grad()
def assign(parameter: Any, value: Tensor) -> None:
    """Write a full value, equal on all ranks, into a parameter that may be partitioned."""
    if is_dtensor(parameter):
        from torch.distributed.tensor import distribute_tensor

        value = distribute_tensor(
            value.to(parameter.device), parameter.device_mesh, parameter.placements, src_data_rank=None
        )
    if getattr(parameter, "_z3_optimizer", None) is not None or hasattr(parameter, "_hp_mapping"):
        from deepspeed.utils import safe_set_full_fp32_param

        # ZeRO's optimizer would otherwise overwrite the value from its own fp32 copy.
        safe_set_full_fp32_param(parameter, value.to(parameter.device, torch.float32))
    with gathered([parameter], write=True):
        parameter.copy_(value)
