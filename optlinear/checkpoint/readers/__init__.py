"""Checkpoints that are quantized already: one file for each layout, and what a new one is built from."""

# Importing a layout's file registers it.
from optlinear.checkpoint.readers import bitsandbytes, block_fp8, packed_base  # noqa: F401
from optlinear.checkpoint.readers.quantized import Quantized, Repacked, pack_checked, take
from optlinear.checkpoint.readers.reader import Reader, register_reader
from optlinear.checkpoint.sources import Source

__all__ = ["Quantized", "Reader", "Repacked", "Source", "pack_checked", "register_reader", "take"]
