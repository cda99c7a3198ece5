"""Checkpoints that are quantized already: one file for each layout, and what a new one is built from."""

# Importing a layout's file registers it.
from optlinear.checkpoint.readers import (  # noqa: F401
    auto_round,
    awq,
    bitsandbytes,
    bitsandbytes_int8,
    block_fp8,
    channel_fp8,
    compressed_tensors,
    gptq,
    modelopt,
    mxfp4,
    packed_base,
)
from optlinear.checkpoint.readers.quantized import Quantized, Repacked, pack_checked, take
from optlinear.checkpoint.readers.reader import Reader, StoredLayer, register_reader
from optlinear.checkpoint.sources import Source

__all__ = [
    "Quantized",
    "Reader",
    "Repacked",
    "Source",
    "StoredLayer",
    "pack_checked",
    "register_reader",
    "take",
]
