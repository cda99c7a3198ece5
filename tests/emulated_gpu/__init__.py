"""A `cuda` device for a CPU-only torch. docs/gpus.md says what it shows and what it cannot.

    python -m tests.emulated_gpu [--devices 2] [--capability 90] COMMAND ...

Every Python process that the command starts has the device.
"""

import os

LIBRARY, DEVICES, CAPABILITY = "EMULATED_GPU_LIBRARY", "EMULATED_GPU_DEVICES", "EMULATED_GPU_CAPABILITY"


def is_active():
    return LIBRARY in os.environ
