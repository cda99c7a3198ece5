import gc
import os

import pytest

os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
os.environ.setdefault("DS_ACCELERATOR", "cuda" if os.path.exists("/dev/nvidiactl") else "cpu")
if os.path.exists("/dev/nvidiactl"):
    # On CUDA transformers would fetch kernels from the hub.
    os.environ.setdefault("USE_HUB_KERNELS", "0")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")

pytest_plugins = ["tests.shared_fixtures"]


@pytest.fixture(scope="module", autouse=True)
def quick_collections():
    """Trainers and engines often collect garbage. With the libraries' objects in view, that takes 0.3 s."""
    gc.collect()
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()
