"""Moving many adapters to their layers' GPUs, with one wait for all."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from optlinear.adapters.method import Adapter
from optlinear.layers.sites import Site
from optlinear.weight.devices import has_own_memory

# torch keeps pinned memory after it is freed, and beside the copy of a larger tensor a wait costs little.
_MOST_PINNED_BYTES = 1 << 24


def move_to_gpus(sites: Sequence[Site], adapters: Sequence[Adapter]) -> None:
    """Move each adapter whose site is frozen on a GPU. `Site.attach` would wait for each tensor."""
    devices = set()
    for site, adapter in zip(sites, adapters, strict=True):
        if site.host is not None and has_own_memory(site.base.device):
            adapter.keep_own_experts(site.base.share)
            adapter._apply(partial(_queue_copy, site.base.device))
            devices.add(site.base.device)
    # The caller may go on to use the model on another stream.
    for device in devices:
        torch.accelerator.current_stream(device).synchronize()


def _queue_copy(device: torch.device, tensor: Tensor) -> Tensor:
    if not tensor.is_cpu or not 0 < tensor.nbytes <= _MOST_PINNED_BYTES:
        return tensor.to(device)
    pinned = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
    return pinned.to(device, non_blocking=True)
