"""Adapter methods, one to a file, and what a new one is built from. They are blind to format and sharding."""

# Importing a method's file registers it.
from optlinear.adapters import dora, lora, pvera  # noqa: F401
from optlinear.adapters.method import Adapter, Size, Target, register_method
from optlinear.adapters.stored import AdapterFiles, Slot, StoredTensors
from optlinear.adapters.updates import LowRank, RowUpdate
from optlinear.config import AdapterConfig
from optlinear.integrations.internals.engines import whole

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
