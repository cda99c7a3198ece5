"""The adapter methods, one to a file, and their base classes.

An adapter does not need to know the format of its base, or whether that is sharded.
"""

# Importing a method's file registers it.
from optlinear.adapters import dora, lora, pvera  # noqa: F401
from optlinear.adapters.method import Adapter, Size, Target, register_method
from optlinear.adapters.stored import AdapterFiles, Slot, StoredTensors
from optlinear.adapters.updates import LowRank, RowUpdate
from optlinear.config import AdapterConfig
from optlinear.interop.engines import whole

__all__ = [
    "Adapter",
    "AdapterConfig",
    "AdapterFiles",
    "LowRank",
    "RowUpdate",
    "Size",
    "Slot",
    "StoredTensors",
    "Target",
    "register_method",
    "whole",
]
