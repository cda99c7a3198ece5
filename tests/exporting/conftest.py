import bitsandbytes
import pytest


@pytest.fixture(autouse=True)
def bitsandbytes_in_the_models_dtype(monkeypatch):
    """On a CPU with bf16 instructions it would rearrange its weights, and compute in bf16."""
    monkeypatch.setattr(bitsandbytes.nn.modules, "has_avx512bf16", lambda: False)
