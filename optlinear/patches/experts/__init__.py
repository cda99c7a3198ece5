"""Patches for expert parallelism, where the parameters of the experts' adapters differ by rank."""
