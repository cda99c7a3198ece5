"""These tests run on real GPUs and on the emulated one, where each must also leave no race."""

from pathlib import Path

import pytest
import torch
from accelerate.state import AcceleratorState

from tests import emulated_gpu


def pytest_itemcollected(item):
    if Path(__file__).parent in item.path.parents:
        item.add_marker(pytest.mark.gpu)
        count = 2 if item.get_closest_marker("two_gpus") else 1
        item.add_marker(
            pytest.mark.skipif(torch.cuda.device_count() < count, reason=f"needs {count} CUDA devices")
        )
        if item.get_closest_marker("emulated") and not emulated_gpu.is_active():
            item.add_marker(pytest.mark.skip(reason="reads the emulated GPU's events"))


@pytest.fixture(autouse=True)
def clean_slate():
    AcceleratorState._reset_state(True)
    yield
    if emulated_gpu.is_active():
        from tests.emulated_gpu import native

        assert native.claim_races() == []


@pytest.fixture
def watch():
    from tests.emulated_gpu import native

    return native.watch


@pytest.fixture
def real_grouped_kernels(monkeypatch):
    """On the emulated device Triton's interpreter runs them, and no stand-in."""
    if emulated_gpu.is_active():
        from tests.emulated_gpu.triton_launches import STAND_INS

        for name in ("grouped_kernel", "outer_kernel"):
            monkeypatch.delitem(STAND_INS, name)
