"""Batches whose rows have different adapters, as PEFT's `adapter_names=` asks for."""
