"""Handing a CPU's freed activations back to the system.

glibc seldom reuses the place of a freed tensor under 32 MiB for another of the same size, once small objects
lie around it. The graph is made of such objects, so without this a process keeps most of the memory that
checkpointing frees.
"""

import ctypes
import mmap
import os
import sys
from pathlib import Path

_STATM = Path("/proc/self/statm")
_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None) if os.path.exists(_STATM) else None
# Pages that were handed back are slow to touch again, so some are left.
SLACK = 512 << 20

_lowest = sys.maxsize


def _resident() -> int:
    return int(_STATM.read_bytes().split()[1]) * mmap.PAGESIZE


def trim_heap() -> None:
    """Hand back what is free, if the process has grown by `SLACK` since the last time."""
    global _lowest
    if _TRIM is None:
        return
    if (now := _resident()) - _lowest > SLACK:
        _TRIM(ctypes.c_size_t(0))
        _lowest = _resident()
    else:
        _lowest = min(_lowest, now)
