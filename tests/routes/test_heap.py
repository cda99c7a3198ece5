"""A CPU's freed activations go back to the system."""

import ctypes
import platform

import psutil
import pytest
import torch

from optlinear.routes import heap

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
MIB = 1 << 20


@pytest.mark.parametrize(("slack", "is_handed_back"), [(16 * MIB, True), (1 << 40, False)])
def test_holes_in_the_heap_are_handed_back_beyond_the_slack(slack, is_handed_back, monkeypatch):
    monkeypatch.setattr(heap, "SLACK", slack)
    ctypes.CDLL(None).malloc_trim(0)
    heap.trim_heap()
    tensors = [torch.ones(100 << 10, dtype=torch.uint8) for _ in range(2000)]
    del tensors[::2]
    before = psutil.Process().memory_info().rss
    heap.trim_heap()
    assert (before - psutil.Process().memory_info().rss > 50 * MIB) == is_handed_back
