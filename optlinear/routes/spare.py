"""The memory that `budget="auto"` may fill: what a device has spare, less what the step still needs."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from optlinear.weight.devices import has_own_memory

# The share of a device's memory that is not lost to the runtime and to fragmentation.
USABLE = 0.9
# A loss of the user's own holds the logits, their log-softmax and the gradients of both, in fp32.
_LOGIT_BYTES = 16
# A gradient and AdamW's two moments, in fp32. Whether they exist yet cannot be seen from the model.
_TRAINED_BYTES = 12
# A block that is recomputed holds its activations, and up to as much again in gradients and temporaries.
_WORKING_BLOCKS = 2

_OWN_GROUPS, _ALL_GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


class _GroupFiles(NamedTuple):
    """Where a control group has its limit, its use, and in `memory.stat` the cache that can be evicted."""

    limit: str
    used: str
    cache: str


# By the controller's name in /proc/self/cgroup, which is empty in the second version of control groups.
_GROUP_FILES = {
    "": _GroupFiles("memory.max", "memory.current", "inactive_file"),
    "memory": _GroupFiles("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


class _Memory(NamedTuple):
    free: int
    total: int

    @property
    def spare(self) -> int:
        return self.free - round((1 - USABLE) * self.total)


def step_reserve(logits: int, trained: int, block_bytes: int) -> int:
    """The bytes to leave for a step with that many logits and trained values, and that largest block."""
    return _LOGIT_BYTES * logits + _TRAINED_BYTES * trained + _WORKING_BLOCKS * block_bytes


def spare_bytes(device: torch.device) -> int:
    """What this process may still take on the device. It is negative if the device is too full already."""
    if has_own_memory(device):
        free, total = torch.accelerator.get_memory_info(device)
        cached = torch.accelerator.memory_reserved(device) - torch.accelerator.memory_allocated(device)
        return _Memory(free + cached, total).spare
    host = psutil.virtual_memory()
    limits = [_Memory(host.available, host.total), *_group_limits()]
    return min(limit.spare for limit in limits) // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def _group_limits() -> Iterator[_Memory]:
    """Those of a container or a scheduler's job, which psutil does not see."""
    lines = _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else []
    for line in lines:
        _, controller, path = line.split(":", 2)
        if controller not in _GROUP_FILES:
            continue
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents):
            memory = _read_group(_ALL_GROUPS / controller / group, _GROUP_FILES[controller])
            if memory is not None:
                yield memory


def _read_group(folder: Path, files: _GroupFiles) -> _Memory | None:
    try:
        limit = int((folder / files.limit).read_text())
        used = int((folder / files.used).read_text())
        counts = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
    except (OSError, ValueError):
        # A container does not show the groups above its own, and a group with no limit says "max".
        return None
    return _Memory(limit - used + int(counts.get(files.cache, 0)), limit)
